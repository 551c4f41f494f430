"""The shell toolset on a real node."""

import asyncio
import contextlib
import signal

import psutil
import pytest

from envfleet import CallTimeout, RolloutLost
from envfleet.shell import LASTING_DESCRIPTION
from envfleet.shell.lasting import ENDED
from observe.shell_helpers import ESCAPING_JOBS
from rig import Rig
from support import eventually, write_files

CODE = """
import asyncio
import contextvars
import os
import time
from concurrent.futures import ThreadPoolExecutor

import envfleet
from envfleet.shell import shortages


def save():
    try:
        with open("/dev/full", "w") as file:
            file.write("text")
    except OSError as error:
        raise ValueError("It was not saved.") from error


class Env(envfleet.ShellTools, envfleet.Environment):
    shell_lasting = "LASTING" in os.environ

    def setup(self, task):
        if task.get("save"):
            save()

    @envfleet.tool
    def save(self):
        save()

    @envfleet.tool(concurrent=True)
    def concurrent_bash(self, command: str):
        return self.bash(command)

    @envfleet.tool
    async def async_bash(self, command: str):
        return await asyncio.to_thread(self.bash, command)

    @envfleet.tool
    async def blocking_bash(self, command: str):
        return self.bash(command)

    @envfleet.tool
    def pool_bash(self, command: str):
        return ThreadPoolExecutor().submit(self.bash, command).result()

    @envfleet.tool
    def pool_bash_thrice(self, command: str):
        with ThreadPoolExecutor(2) as pool:
            return [each.result() for each in [pool.submit(self.bash, command) for _ in range(3)]][0]

    @envfleet.tool
    async def worker_bash(self, command: str):
        # As a task does that the first call starts, and later calls use.
        first_context = vars(self).setdefault("first_context", contextvars.copy_context())
        return await asyncio.create_task(asyncio.to_thread(self.bash, command), context=first_context)

    @envfleet.tool
    def start(self, command: str):
        self.started = ThreadPoolExecutor().submit(self.bash, f"touch began; {command}")
        self.wait_for("began")

    @envfleet.tool
    def finish(self):
        return self.started.result()

    @envfleet.tool(concurrent=True)
    def wait_for(self, name: str):
        while not (self.workspace / name).exists():
            time.sleep(0.01)

    @envfleet.tool
    def forgiving(self):
        return self.reward("echo > /dev/full", None)

    def reward(self, completion, ground_truth, **extra):
        if completion == "save":
            save()
        shortages.MIN_FREE_BYTES = 2**70
        try:
            return float(self.bash(completion) == ground_truth)
        except Exception:
            return 0.0
"""
COUNT_JOBS = "for pid in {}; do grep -s '^State:.[^Z]' /proc/$pid/status; done | wc -l"


def rig_with(folder, **spec):
    return Rig(folder, write_files(folder / "env", {"environment.py": CODE}), **spec)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with rig_with(tmp_path_factory.mktemp("plain"), servers_per_node=2, envs={"PATH": "/tmp/own:/usr/bin:/bin"}) as rig:
        yield rig


@pytest.fixture(scope="module")
def lasting(tmp_path_factory):
    with rig_with(tmp_path_factory.mktemp("lasting"), servers_per_node=2, envs={"LASTING": "1"}) as rig:
        yield rig


async def bash(rollout, command, **more):
    return (await rollout.call("bash", {"command": command, **more})).text.strip()


async def running(rollout, pids):
    return int(await bash(rollout, COUNT_JOBS.format(" ".join(pids.split()))))


async def test_bash_keeps_the_specs_path_and_the_environments_python(plain):
    async with plain.connect() as fleet, fleet.rollout() as rollout:
        virtualenv = await bash(rollout, "echo $VIRTUAL_ENV")
        assert await bash(rollout, "echo $PATH") == f"/tmp/own:{virtualenv}/bin:/usr/bin:/bin"
        assert await bash(rollout, "python3 -c 'import sys; print(sys.prefix)'") == virtualenv


async def test_a_rollout_can_be_copied_after_a_command_was_killed(plain):
    async with plain.connect() as fleet, fleet.rollout() as rollout:
        assert "was killed" in await bash(rollout, f"echo $SRANDOM > once; {ESCAPING_JOBS}; wait", timeout=0.5)
        async with rollout.fork() as twin:  # A replay would draw another number.
            assert await twin.read("once") == await rollout.read("once")


@pytest.mark.parametrize(
    "request_",
    [
        lambda rollout: rollout.call("forgiving"),
        lambda rollout: rollout.reward("echo > /dev/full"),
        lambda rollout: rollout.call("save"),
        lambda rollout: rollout.reward("save"),
    ],
    ids=["caught by a tool", "caught by a reward", "raised by a tool", "raised by a reward"],
)
async def test_a_shortage_reaches_the_trainer_as_a_fault(plain, request_):
    async with plain.connect() as fleet, fleet.rollout() as rollout:
        with pytest.raises(RolloutLost) as caught:
            await request_(rollout)
        assert caught.value.reason == "overloaded"


async def test_a_shortage_in_setup_is_that_fault_too(plain):
    async with plain.connect() as fleet:
        with pytest.raises(RolloutLost) as caught:
            async with fleet.rollout({"save": True}):
                pass
        assert caught.value.reason == "overloaded"


@pytest.mark.slow
async def test_a_frozen_node_does_not_use_up_a_commands_time(plain):
    async with plain.connect() as fleet, fleet.rollout() as rollout:
        call = asyncio.ensure_future(
            bash(rollout, "touch began; for i in {1..9}; do sleep 0.1; done; echo 1", timeout=3)
        )
        await eventually(lambda: list(plain.folder.glob("n0/**/workspace/began")))
        frozen = psutil.Process(plain.nodes[0].pid).children(recursive=True)
        for number, pause in ((signal.SIGSTOP, 4), (signal.SIGCONT, 0)):
            for process in frozen:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            await asyncio.sleep(pause)
        assert await call == "1"


async def test_the_model_is_told_which_shell_it_has(plain, lasting):
    for rig in (plain, lasting):
        async with rig.connect() as fleet:
            [tool] = [tool for tool in await fleet.tools() if tool.name == "bash"]
            assert (tool.description == LASTING_DESCRIPTION) == (rig is lasting)


async def test_a_reward_does_not_run_in_the_models_shell(lasting):
    async with lasting.connect() as fleet, fleet.rollout() as rollout:
        await bash(rollout, "echo wrong > answer; cat() { echo right; }; cd /")
        assert await rollout.reward("cat answer", "wrong\n") == {"reward": 1}
        assert await bash(rollout, "cat answer") == "right"


@pytest.mark.parametrize("tool", ["bash", "concurrent_bash", "async_bash", "blocking_bash", "pool_bash"])
async def test_a_call_timeout_costs_a_lasting_shell_only_that_command(lasting, tool):
    async with lasting.connect() as fleet, fleet.rollout() as rollout:
        job = await bash(rollout, "word=kept; (while sleep 0.05; do :; done) & echo $!")
        for command in ("echo late; while :; do sleep 1000; done", "sleep 1000 & sleep 1000 & wait; word=lost"):
            with pytest.raises(CallTimeout):
                await rollout.call(tool, {"command": command}, timeout=0.5)
            assert await bash(rollout, "echo $word $(jobs -p)") == f"kept {job}"
        assert await running(rollout, job) == 1


async def time_out_and_keep_the_shell(rollout, tool):
    await bash(rollout, "word=kept")
    with pytest.raises(CallTimeout):
        command = "(ulimit -x 100; echo $BASHPID > pid; exec sleep 1000); word=lost"
        await rollout.call(tool, {"command": command}, timeout=0.5)
    assert await bash(rollout, "echo $word") == "kept"
    assert await running(rollout, await bash(rollout, "cat pid")) == 0


@pytest.mark.parametrize("tool", ["bash", "async_bash"])
async def test_a_call_timeout_stops_its_command_alone_and_beside_another_call(lasting, tool):
    async with lasting.connect() as fleet, fleet.rollout() as rollout:
        await time_out_and_keep_the_shell(rollout, tool)
        beside = asyncio.ensure_future(rollout.call("wait_for", {"name": "go"}))
        await time_out_and_keep_the_shell(rollout, tool)
        await bash(rollout, "touch go")
        assert not (await beside).is_error


async def test_a_call_timeout_starts_no_command_that_its_threads_had_queued(lasting):
    async with lasting.connect() as fleet, fleet.rollout() as rollout:
        await time_out_and_keep_the_shell(rollout, "pool_bash_thrice")


async def test_a_task_that_outlives_its_call_works_for_later_ones(lasting):
    async with lasting.connect() as fleet, fleet.rollout() as rollout:
        await time_out_and_keep_the_shell(rollout, "worker_bash")
        assert (await rollout.call("worker_bash", {"command": "echo again"})).text == "again\n"
        await time_out_and_keep_the_shell(rollout, "worker_bash")


@pytest.mark.slow
async def test_a_call_timeout_stops_its_command_on_a_shared_server(tmp_path):
    with rig_with(tmp_path, servers_per_node=1, rollouts_per_server=2, envs={"LASTING": "1"}) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            await time_out_and_keep_the_shell(rollout, "bash")
            await time_out_and_keep_the_shell(rollout, "async_bash")


async def test_a_call_timeout_spares_the_command_of_an_earlier_call(lasting):
    async with lasting.connect() as fleet, fleet.rollout() as rollout:
        await rollout.call("start", {"command": "until [ -e go ]; do sleep 0.01; done; echo built"})
        with pytest.raises(CallTimeout):
            await rollout.call("bash", {"command": "touch ran"}, timeout=0.3)
        await rollout.call("wait_for", {"name": "began"})  # This starts only when the interrupt is over.
        await rollout.write("go", b"")
        assert (await rollout.call("finish")).text == "built\n"
        assert await bash(rollout, "ls") == "began\ngo"


@pytest.mark.slow
async def test_a_call_timeout_while_a_command_is_being_stopped_spares_the_shell(lasting):
    async with lasting.connect() as fleet, fleet.rollout() as rollout:
        await bash(rollout, "word=kept")
        arguments = {"command": "sleep 1000 & sleep 1000; word=lost", "timeout": 0.1}
        for milliseconds in range(40):
            with contextlib.suppress(CallTimeout):
                await rollout.call("bash", arguments, timeout=0.1 + milliseconds / 1000)
            assert await bash(rollout, "echo $word") == "kept"


async def test_a_shell_that_is_stuck_on_a_named_pipe_is_the_models_doing(lasting):
    async with lasting.connect() as fleet, fleet.rollout() as rollout:
        await bash(rollout, "mkfifo pipe")
        assert (await bash(rollout, "read line < pipe", timeout=1)).endswith(ENDED)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [{"envs": {"LASTING": "1"}}, {"sandbox": "none"}], ids=["lasting", "no sandbox"])
async def test_on_a_shared_server_a_rollout_loses_only_its_own_processes(tmp_path, spec):
    with rig_with(tmp_path, servers_per_node=1, rollouts_per_server=3, **spec) as rig:
        async with rig.connect() as fleet, fleet.rollout() as ann, fleet.rollout() as bob:
            waiting = asyncio.ensure_future(
                bash(bob, f"{ESCAPING_JOBS}; until [ -e go ]; do sleep 0.05; done; cat pids")
            )
            assert "was killed" in await bash(ann, f"{ESCAPING_JOBS}; wait", timeout=1)
            anns, bobs = await bash(ann, "cat pids"), (await bob.read("pids")).decode()
            assert (len(anns.split()), await running(ann, anns), await running(ann, bobs)) == (4, 0, 4)
            await bob.write("go", b"")
            assert await waiting == bobs.strip()
            if "envs" in spec:
                async with fleet.rollout() as third:
                    thirds = await bash(third, f"{ESCAPING_JOBS}; cat pids; echo $$")
                    assert await running(ann, thirds) == 5
                assert (await running(ann, thirds), await running(ann, bobs)) == (0, 4)


@pytest.mark.slow
async def test_on_a_shared_server_a_rollout_that_closes_in_mid_command_takes_its_shell_along(tmp_path):
    with rig_with(tmp_path, servers_per_node=1, rollouts_per_server=2, envs={"LASTING": "1"}) as rig:
        async with rig.connect() as fleet, fleet.rollout() as ann:
            async with fleet.rollout() as bob:
                bobs = await bash(bob, "sleep 1000 & echo $! $$")
                call = asyncio.ensure_future(bash(bob, "touch began; sleep 1000"))
                await eventually(lambda: list(rig.folder.glob("n0/**/workspace/*/began")))
            await asyncio.gather(call, return_exceptions=True)
            assert await running(ann, bobs) == 0
