"""State on nodes that differ from the usual, and in environments that need packages."""

import contextlib
import os
import shutil

import pytest

from rig import Rig
from snapshots.state_helpers import STATEFUL, bash, kill_where, lose, run, why_unsaved
from support import ROOT, write_files

pytestmark = pytest.mark.slow

PROXY = """
import envfleet

class Unbound:
    @property
    def __class__(self):
        raise RuntimeError("outside a request")

def peek(request=None):
    return request

peek.request = Unbound()

class Env(envfleet.ShellTools, envfleet.Environment):
    pass
"""


async def kill_servers(rig):
    await kill_where(rig, lambda process: "fork_server" in " ".join(process.cmdline()))


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to hide the cgroups in a mount namespace")
async def test_without_cgroups_jobs_are_found_and_a_shell_is_not_taken_for_one(tmp_path):
    rig = Rig(tmp_path, STATEFUL, recovery="snapshot", servers_per_node=1)
    # Such a node counts the whole machine's kills for memory, so it is shown a count that other programs cannot raise.
    script = 'umount -l /sys/fs/cgroup && cat /proc/vmstat >"$0" && mount --bind "$0" /proc/vmstat && exec "$@"'
    rig.prefix = ["unshare", "-m", "sh", "-c", script, tmp_path / "vmstat"]
    with rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            assert (await fleet.status())["nodes"][0]["sandbox"]["cgroups"] == "none"
            await bash(rollout, "word=kept")
            await rollout.exec("true")
            await lose(rig, rollout)
            assert await bash(rollout, "echo $word") == "kept\n"
            await rollout.exec("setsid -f sleep 600")
            await lose(rig, rollout)
            assert "a process that still runs" in await why_unsaved(rollout)


@pytest.mark.manual
async def test_where_the_code_lies_elsewhere_globals_and_the_shell_follow_and_a_kept_path_is_refused(tmp_path):
    rig = Rig(tmp_path, STATEFUL, nodes=2, recovery="snapshot", servers_per_node=4)
    rig.prefix = ["sh", "-c", f'ENVFLEET_CACHE={tmp_path}/cache$$ exec "$@"', "sh"]
    with rig:
        async with rig.connect() as fleet, contextlib.AsyncExitStack() as opened:
            rollouts = [await opened.enter_async_context(fleet.rollout()) for _ in range(6)]
            first, second, *_ = (each for each in rollouts if each.node == "n0")
            for other in set(rollouts) - {first, second}:
                await other.close()
            await bash(first, "PATH=$PATH:/extra")
            old = await run(first, "self.folder = HERE\nHERE")
            await run(second, "self.file = HERE / 'late.py'\nNone")
            rig.nodes[0].kill()
            assert await run(first, "HERE") != old and await run(first, "self.folder is HERE") == "True"
            assert (
                await bash(first, "test $(command -v python) = $VIRTUAL_ENV/bin/python; echo $? ${PATH##*:}")
                == "0 /extra\n"
            )
            assert "which the new node does not have" in await why_unsaved(second)


@pytest.mark.manual
async def test_a_global_that_raises_when_it_is_looked_at_does_not_stop_the_rollout(tmp_path):
    env = write_files(tmp_path / "env", {"environment.py": PROXY})
    with Rig(tmp_path, env, recovery="snapshot", servers_per_node=1) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            assert await bash(rollout, "echo runs") == "runs\n"
            await kill_servers(rig)
            assert "outside a request" in await why_unsaved(rollout)


@pytest.mark.manual
async def test_numpys_arrays_and_generators_come_back(tmp_path):
    env = shutil.copytree(STATEFUL, tmp_path / "env")
    (env / "requirements.txt").write_text("numpy\n")
    with open(env / "environment.py", "a") as file:
        file.write("import numpy\nGRID, GENERATOR = numpy.zeros((300, 300), order='F'), numpy.random.default_rng()\n")
    drawn = "numpy.random.rand(), GENERATOR.random(), GRID.sum(), self.board.sum()"
    with Rig(tmp_path, env, recovery="snapshot", servers_per_node=2) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            await run(rollout, "GRID[1, 2] = 3; self.board = numpy.ones((400, 400)).T; numpy.random.rand()\nNone")
            async with await rollout.fork() as twin:
                await lose(rig, rollout)
                for _ in range(2):
                    assert await run(rollout, drawn) == await run(twin, drawn)
                assert await run(rollout, "self.board += 1; GRID[0, 0] = 1\nint(GRID.sum())") == "4"


@pytest.mark.manual
@pytest.mark.timeout(1200)
async def test_a_hosted_environment_is_pointed_to_replay(tmp_path):
    with Rig(tmp_path, ROOT / "examples/hosted/openenv/env", recovery="snapshot", servers_per_node=1) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            await kill_servers(rig)
            assert "benchmax environment cannot be saved" in await why_unsaved(rollout)
