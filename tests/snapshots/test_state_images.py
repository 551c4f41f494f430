"""What a snapshot holds of an image box's shell, its services and a Harbor task."""

import asyncio
import subprocess

import pytest

from harbor_folders import write_task
from images import bases
from images.conftest import busybox, debian, registry  # noqa: F401
from rig import Rig
from snapshots.state_helpers import SHELL_FUNCTIONS, SHELL_STATE, SHOW_SHELL, bash, kill_where, why_unsaved
from support import write_files

# ruff: noqa: F811
pytestmark = [pytest.mark.slow, pytest.mark.images]

CLASS = """
import envfleet

class Env(envfleet.ShellTools, envfleet.Environment):
    def setup(self, task):
        self.calls = 0
        self.bash(task.get("setup", "true"))

    @envfleet.tool
    def count(self):
        self.calls += 1
        return self.calls
"""
WITH_SETSTATE = """
    def __setstate__(self, state):
        vars(self).update(state)
        self.bash("word=setstate; cd /; sleep 601 &")
"""
PROFILE = {"etc/profile": "echo >> /profile-runs; export FROM_PROFILE=yes DROPPED=1; conda() { echo conda $1; }\n"}
# Its service is ready only after a while, and each start leaves a line.
SERVICE = "rm -f /ready; echo $0 >> /starts; (usleep 100000; touch /ready; exec sleep 600) >/dev/null 2>&1 &"
HEALTHCHECK = 'healthcheck = {command = "test -e /ready", retries = 500, interval_sec = 0.02}'


async def lose_boxes(rig):
    await kill_where(rig, lambda process: process.cmdline()[-1:] == ["init"])


def with_entrypoint(registry, name, line):
    return registry.push(name, bases.busybox(), config={"Entrypoint": ["sh", "-c", line, "entrypoint"]})


@pytest.fixture(scope="module")
def rig(tmp_path_factory, busybox):
    folder = tmp_path_factory.mktemp("class")
    env = write_files(folder / "env", {"environment.py": CLASS})
    with Rig(folder, env, image=busybox, recovery="snapshot", servers_per_node=4) as running:
        yield running


@pytest.fixture(scope="module")
def tasks(tmp_path_factory, registry, busybox):
    top = tmp_path_factory.mktemp("tasks")
    write_task(top / "copied", image=busybox, environment='workdir = "/app"', **{"environment/seed": "first\n"})
    write_task(top / "timed", "[agent]\ntimeout_sec = 0.2", image=busybox)
    write_task(top / "separate", '[verifier]\nenvironment_mode = "separate"', image=busybox)
    served = with_entrypoint(registry, "served", f'{SERVICE} exec "$@"')
    write_task(top / "served", image=served, environment=HEALTHCHECK)
    return top


async def test_a_boxs_shell_and_its_class_come_back_and_the_profile_is_not_run_again(rig, registry, tmp_path):
    layer = write_files(tmp_path, PROFILE)
    subprocess.run(["tar", "xf", bases.busybox(), "-C", layer], check=True)
    image = registry.push("profiled", layer, config={"WorkingDir": "/work"})
    show = SHOW_SHELL + "conda $FROM_PROFILE$DROPPED; wc -l < /profile-runs"
    async with rig.connect() as fleet, fleet.rollout(image=image) as rollout:
        assert await bash(rollout, SHELL_STATE + "unset DROPPED") == "[no output]"
        await bash(rollout, SHELL_FUNCTIONS)
        before = await bash(rollout, show)
        assert before.startswith("7 2:two three d c d c a b none /extra 2\n") and before.endswith("conda yes\n1\n")
        for number in (1, 2):
            await bash(rollout, "(exit 7)")
            await lose_boxes(rig)
            assert (await rollout.call("count")).text == str(number) and await bash(rollout, show) == before
        assert rollout.recoveries == 2


async def test_jobs_services_and_shared_memory_are_named_and_an_idle_entrypoint_is_not(rig, registry):
    job = "sleep 600 & until grep -q sleep /proc/$!/comm; do :; done"
    waiting = with_entrypoint(registry, "waiting", 'echo >> /starts; "$@"; exit')
    async with (
        rig.connect() as fleet,
        fleet.rollout() as with_job,
        fleet.rollout({"setup": job}) as with_service,
        fleet.rollout() as with_memory,
        fleet.rollout(image=waiting) as idle,
    ):
        await with_job.exec(job)
        await bash(with_memory, "touch /dev/shm/note")
        await bash(idle, "exit")
        await lose_boxes(rig)
        assert "a process that still runs: `sleep`" in await why_unsaved(with_job)
        assert "its setup left `sleep` running" in await why_unsaved(with_service)
        assert "'/dev/shm/note'" in await why_unsaved(with_memory)
        assert await bash(idle, "wc -l < /starts") == "1\n" and idle.recoveries == 1


async def test_setstate_starts_a_boxs_services_and_leaves_the_models_shell_alone(tmp_path, debian):
    env = write_files(tmp_path / "env", {"environment.py": CLASS + WITH_SETSTATE})
    with Rig(tmp_path, env, image=debian, recovery="snapshot", servers_per_node=1) as rig:
        async with rig.connect() as fleet, fleet.rollout({"setup": "sleep 601 &"}) as rollout:
            await bash(rollout, "cd /tmp")
            for _ in range(2):
                await lose_boxes(rig)
                assert await bash(rollout, "echo $PWD $word; pgrep -cxf 'sleep 601'") == "/tmp\n1\n"
            assert rollout.recoveries == 2


async def test_a_service_keeps_its_shared_memory_and_must_be_started_again(tmp_path, busybox):
    start = "touch /dev/shm/of-service; test -e /broken || { sleep 600 >/dev/null 2>&1 & }"
    env = write_files(tmp_path / "env", {"environment.py": CLASS})
    with Rig(tmp_path, env, image=busybox, recovery="snapshot", snapshot={"restart": start}, servers_per_node=1) as rig:
        for command, words in {"touch /dev/shm/note": "'/dev/shm/note'", "touch /broken": "started a process"}.items():
            async with rig.connect() as fleet, fleet.rollout({"setup": start}) as rollout:
                await lose_boxes(rig)
                await bash(rollout, command)
                assert rollout.recoveries == 1
                await lose_boxes(rig)
                assert words in await why_unsaved(rollout)


async def test_a_harbor_task_goes_on_with_its_files_and_its_time(tmp_path, tasks):
    with Rig(tmp_path, tasks, nodes=2, recovery="snapshot", servers_per_node=4) as rig:
        async with rig.connect() as fleet:
            async with fleet.rollout("copied") as rollout:
                await bash(rollout, "echo second > seed; word=kept")
                rig.nodes[int(rollout.node[1:])].kill()
                assert await bash(rollout, "cat seed; echo $word; touch /done") == "second\nkept\n"
                assert await rollout.reward() == {"reward": 1} and rollout.recoveries == 1
            async with (
                fleet.rollout("timed") as timed,
                fleet.rollout("separate") as separate,
                fleet.rollout("served") as served,
            ):
                await asyncio.gather(timed.exec("sleep 0.3"), separate.reward())
                await bash(served, "until pidof sleep; do :; done")
                await lose_boxes(rig)
                assert "time limit of 0.2s is up" in await bash(timed, "true") and timed.recoveries == 1
                assert "the verifier's own box" in await why_unsaved(separate)
                assert "its setup left `sleep` running" in await why_unsaved(served)


@pytest.mark.parametrize(
    ("declared", "job", "started_by"),
    [
        ({"restart": f"sh -c '{SERVICE}' restart"}, "true", "restart"),
        ({"files_only": True}, "sleep 600 &", "entrypoint"),
    ],
    ids=["restart", "files_only"],
)
async def test_a_tasks_services_are_started_again_and_waited_for(tmp_path, tasks, declared, job, started_by):
    with Rig(tmp_path, tasks, recovery="snapshot", snapshot=declared, servers_per_node=1) as rig:
        async with rig.connect() as fleet, fleet.rollout("served") as rollout:
            for number in (1, 2):
                await bash(rollout, job)
                await lose_boxes(rig)
                starts = ["entrypoint", *[started_by] * number]
                assert (await bash(rollout, "ls /ready; cat /starts")).split() == ["/ready", *starts]
