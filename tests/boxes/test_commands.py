"""`exec`, `setup_files` and `reward_files` in forked boxes."""

import asyncio
import os

import aiohttp
import pytest

from envfleet import FleetError, SpecError
from envfleet.runtimes.cover import Cover
from envfleet.runtimes.workspace import Workspace
from envfleet.shell.lasting import RESTARTED
from rig import Rig
from support import ROOT, eventually, write_files

CLASS = """
import envfleet


class Env(envfleet.ShellTools, envfleet.Environment):
    shell_lasting = True

    def setup(self, task):
        if task:
            self.bash(task["command"])

    def reward(self, completion, ground_truth):
        text = self.bash(completion)
        assert text == ground_truth, text
        return 1
"""
IS_RUNNING = "grep -qs '^State:.[^Z]' /proc/$(cat {})/status"


@pytest.fixture(scope="module", params=["auto", "none"])
def rig(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    env = write_files(folder / "env", {"environment.py": CLASS})
    with Rig(folder, env, servers_per_node=2, sandbox=request.param, envs={"GIVEN": "yes"}) as rig:
        yield rig


@pytest.fixture
async def fleet(rig):
    async with rig.connect() as fleet:
        yield fleet


async def bash(rollout, command):
    return (await rollout.call("bash", {"command": command})).text


async def test_a_command_has_the_rollouts_files_user_network_and_cgroup(fleet):
    where = "pwd; id -u; echo $GIVEN; readlink /proc/self/ns/net; cat /proc/self/cgroup"
    async with fleet.rollout() as rollout:
        assert (await rollout.exec(where)).stdout == await bash(rollout, f"mkdir sub; {where}")
        done = await rollout.exec("cat; echo $A ${PWD##*/} >&2; exit 3", cwd="sub", env={"A": "a"}, stdin=b"\xff in")
        assert (done.stdout, done.stderr, done.exit_code, done.timed_out) == ("� in", "a sub\n", 3, False)
        assert (await rollout.exec(["echo", "$A *"], user=(await bash(rollout, "id -u")).strip())).stdout == "$A *\n"
        assert (await rollout.exec("kill $$")).exit_code == 143
        assert (await rollout.exec(["missing"])).exit_code == (await rollout.exec("true", cwd="none")).exit_code == 127
        with pytest.raises(SpecError, match="cannot run a command as 'other'"):
            await rollout.exec("true", user="other")


async def test_commands_run_beside_calls_and_their_jobs_outlast_a_timeout(fleet):
    async with fleet.rollout() as rollout:
        call = asyncio.ensure_future(bash(rollout, "touch began; until [ -e go ]; do sleep 0.01; done"))
        await rollout.exec("until [ -e began ]; do sleep 0.01; done; touch go; yes & echo $! >job")
        await call
        done = await rollout.exec("setsid sleep 1000 & echo $! >killed; echo begun; wait", timeout=0.3)
        assert done.timed_out and done.stdout == "begun\n"
        assert (await rollout.exec(f"{IS_RUNNING.format('job')} && ! {IS_RUNNING.format('killed')}")).exit_code == 0


async def test_a_twin_runs_commands_in_its_own_box(fleet):
    async with fleet.rollout() as rollout:
        await rollout.exec("echo first >file")
        async with rollout.fork() as twin:
            assert (await twin.exec("cat file; echo twin >file")).stdout == "first\n"
            assert await twin.read("file") == b"twin\n"
        assert await rollout.read("file") == b"first\n"


async def test_setup_has_its_files(fleet, tmp_path):
    files = {"data": write_files(tmp_path, {"start": "begun"})}
    async with fleet.rollout({"command": "cp data/start copy"}, setup_files=files) as rollout:
        assert await rollout.read("copy") == b"begun"


async def test_only_the_reward_sees_its_files(fleet, tmp_path):
    write_files(tmp_path, {"tests/answer": "hidden ", "tests/more/deep": "deeper "})
    spy = "while :; do cat tests/answer >>seen; sleep 0.01; done 2>/dev/null"
    task, files = {"command": "sleep 1000 & echo $! >server"}, {"tests": tmp_path / "tests"}
    async with fleet.rollout(task, reward_files=files) as rollout:
        await bash(rollout, f"mkdir tests; echo own >tests/own; echo forged >tests/answer; setsid sh -c '{spy}' &")
        await rollout.exec(f"{spy} &")
        await rollout.exec("until grep -qs forged seen; do sleep 0.01; done")
        grading = f"setsid sh -c '{spy}' >/dev/null & sleep 0.1; cat tests/answer tests/more/deep tests/own"
        for _ in range(2):
            await rollout.reward(f"sleep 0.1; grep hidden seen; {grading}; rm seen", "hidden deeper own\n")
            await rollout.exec("rm -f seen; touch seen")
        after = await bash(rollout, f"sleep 0.1; cat seen tests/answer; ls tests; {IS_RUNNING.format('server')}")
        assert after == f"{RESTARTED}\nforged\nanswer\nown\n"


async def test_a_rollouts_token_reads_no_file_while_a_reward_sees_its_own(rig, fleet, tmp_path):
    async def is_refused():
        async with http.get(f"{rig.url}/v1/rollouts/{rollout.id}/files/answer") as answer:
            text = await answer.text()
        assert text == "own\n" or "while a reward" in text
        return not answer.ok

    files = {"answer": write_files(tmp_path, {"answer": "hidden"}) / "answer"}
    async with fleet.rollout(reward_files=files) as rollout:
        await rollout.exec("echo own >answer")
        token = rig.token("rollout", rollout.id)
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {token}"}) as http:
            assert not await is_refused()
            grading = asyncio.ensure_future(rollout.reward("sleep 1000", ""))
            await eventually(is_refused)
            for _ in range(20):
                assert await is_refused()
                await asyncio.sleep(0.01)
            grading.cancel()


@pytest.mark.manual
async def test_a_command_that_stops_what_keeps_its_time_does_not_hold_its_slot(fleet):
    async with fleet.rollout() as rollout:
        with pytest.raises(FleetError) as caught:
            await rollout.exec("kill -STOP $PPID; sleep 1000", timeout=0.1)
        assert caught.value.reason == "timeout"

    async def is_free():
        return (await fleet.status())["busy"] == 0

    await eventually(is_free)


@pytest.mark.manual
async def test_a_folder_of_mcp_servers_takes_commands_and_reward_files(tmp_path):
    env = ROOT / "tests" / "guarantees" / "handmade"
    files = {"key": write_files(tmp_path, {"key": "hidden"}) / "key"}
    with Rig(tmp_path / "rig", env, servers_per_node=1) as rig:
        async with rig.connect() as fleet, fleet.rollout(reward_files=files) as rollout:
            assert (await rollout.exec("echo own >key; cat key")).stdout == "own\n"
            assert await rollout.reward("", "")
            assert await rollout.read("key") == b"own\n"


def test_a_cover_follows_no_link_and_puts_back_whatever_was_in_its_way(tmp_path):
    files = write_files(tmp_path / "files", {"linked/a": "1", "file": "2", "folder/b": "3", "both/c": "4"})
    outside = write_files(tmp_path / "outside", {"a": "outside"})
    root = write_files(tmp_path / "root", {"file/inner": "5", "folder": "6", "both/own": "7"})
    (root / "linked").symlink_to(outside)
    (root / "both" / "c").symlink_to(outside / "a")
    (private := tmp_path / "private").mkdir()

    def contents():
        found = [path for path in root.rglob("*") if path.is_symlink() or path.is_file()]
        return {str(path.relative_to(root)): "link" if path.is_symlink() else path.read_text() for path in found}

    before, cover = contents(), Cover(Workspace(str(root), "/workspace", None), private)
    cover.put_on(files)
    assert contents() == {"linked/a": "1", "file": "2", "folder/b": "3", "both/c": "4", "both/own": "7"}
    (root / "linked" / "compiled").write_text("8")
    cover.take_off()
    assert contents() == before and (outside / "a").read_text() == "outside" and not os.listdir(private)
