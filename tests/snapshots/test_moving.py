"""Rollouts that leave a node which drains, or meet an updated environment."""

import asyncio
import shutil

import pytest

from envfleet import RolloutLost
from envfleet.wire import messages
from rig import ask
from snapshots.fleets import NOTES, SnapshotRig
from support import eventually

pytestmark = pytest.mark.slow


async def test_a_node_that_drains_leaves_as_soon_as_its_rollouts_can_move(tmp_path):
    with SnapshotRig(tmp_path, servers_per_node=3) as rig:
        async with rig.connect() as fleet:
            rollouts = [await fleet.rollout(rig.witness.task) for _ in range(6)]
            idle, busy, unsaved = (rollout for rollout in rollouts if rollout.node == "n0")
            others = [rollout for rollout in rollouts if rollout.node == "n1"]
            await unsaved.call("bash", {"command": "mkfifo /tmp/go"})
            await unsaved.exec("cat /tmp/go >/dev/null 2>&1 &")
            rig.node("n0").terminate()
            await eventually(lambda: "Draining" in rig.log("n0"))
            seen = (await idle.call("note", {"name": "stays"})).structured
            assert idle.node == "n0"  # No other node has a slot.

            call = await rig.witness.start_held("busy", busy.call("note", {"name": "busy"}))
            await asyncio.gather(*(other.close() for other in others))

            async def has_moved():
                return (await idle.call("show")).structured["notes"] == seen and idle.node == "n1"

            await eventually(has_moved)
            rig.witness.let_go("busy")
            await call
            await unsaved.call("bash", {"command": "echo >/tmp/go"})
            assert (busy.node, unsaved.node) == ("n0", "n0")
            await eventually(lambda: rig.node("n0").poll() is not None)
            for rollout in (busy, unsaved):
                assert ((await rollout.call("show")).structured["id"], rollout.node) == (rollout.id, "n1")
            assert rig.witness.ran == ["setup"] * 6 + ["stays", "busy"] + ["close"] * 3
            assert await rig.counts() == {"ok": 3, "recovered": 3}


async def test_a_move_that_found_no_slot_does_not_use_up_the_wait_for_recovery(tmp_path):
    with SnapshotRig(tmp_path, servers_per_node=1) as rig:
        async with rig.connect() as fleet:
            rollout, other = await fleet.rollout(rig.witness.task, wait=5), await fleet.rollout()
            call = await rig.witness.start_held("long", rollout.call("note", {"name": "long"}))
            rig.node(rollout.node).terminate()

            async def waiting(count):
                return (await fleet.status())["waiting"] == count

            await eventually(lambda: waiting(1))
            await eventually(lambda: waiting(0))
            await other.close()
            rig.kill(rollout.node)
            rig.witness.let_go("long")
            assert len((await call).structured) == 2
            assert "busy" not in await rig.counts()


async def test_saved_state_never_meets_other_code(tmp_path):
    shutil.copytree(NOTES, env := tmp_path / "env")
    with SnapshotRig(tmp_path / "rig", env) as rig:
        async with rig.connect() as fleet:
            rollout = await fleet.rollout()
            first, other = rollout.node, "n1" if rollout.node == "n0" else "n0"
            (env / "environment.py").write_text((env / "environment.py").read_text().replace("notes", "lines"))
            await ask(fleet, messages.Reload(), other)
            rig.node(first).terminate()
            await eventually(lambda: "stays on node" in rig.log("balancer2"))
            assert "notes" in (await rollout.call("show")).structured
            rig.kill(first)
            with pytest.raises(RolloutLost, match="the environment has been updated") as caught:
                await rollout.call("show")
            assert caught.value.reason == "unsaved"


async def test_without_a_sandbox_a_rollout_is_restored_unless_it_knows_its_path(tmp_path):
    with SnapshotRig(tmp_path, sandbox="none", nodes=1) as rig:
        async with rig.connect() as fleet:
            plain, knowing = await fleet.rollout(), await fleet.rollout()
            seen = (await plain.call("note", {"name": "one"})).structured
            await knowing.call("bash", {"command": "pwd"})
            rig.kill("n0")
            rig.revive()
            assert (await plain.call("show")).structured["written"] == seen[1:]
            with pytest.raises(RolloutLost, match="a result has shown the workspace's path"):
                await knowing.call("show")


async def test_code_that_resets_a_file_as_it_is_imported_is_found_out(tmp_path):
    shutil.copytree(NOTES, env := tmp_path / "env")
    with open(env / "environment.py", "a") as file:
        file.write("open('notes', 'w').close()\n")
    with SnapshotRig(tmp_path / "rig", env, nodes=1) as rig:
        async with rig.connect() as fleet:
            untouched, written = await fleet.rollout(), await fleet.rollout()
            before = (await untouched.exec("stat -c %y notes")).stdout
            await written.call("note", {"name": "one"})
            rig.kill("n0")
            rig.revive()
            assert (await untouched.exec("stat -c %y notes")).stdout == before
            with pytest.raises(RolloutLost, match="writes 'workspace/notes' as it is imported"):
                await written.call("show")
