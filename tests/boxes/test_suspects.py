"""Which servers are ended when their node runs out of something, and which are spared."""

import sys

import pytest

from core.helpers import python, status_is
from envfleet import RolloutLost
from rig import PROBE, Rig

FULL_ON_REQUEST = """
import pathlib
from envfleet.isolation.machine import Machine

Machine.exhausted = lambda self: "disk" if pathlib.Path(__file__).with_name("full").exists() else None
"""
ENDLESS_MEASURING = """
import asyncio
from envfleet.node.shortage import Shortages

Shortages._relieve = lambda *_: asyncio.Event().wait()
"""
# The disk is full only in the midst of a copy, for long enough that the agent measures the origin meanwhile.
SLOW_COPY = """
import os, pathlib, subprocess, time
def while_copied(full=pathlib.Path({full!r})):
    full.touch()
    time.sleep(2)
    full.unlink()
once = [while_copied]
os.register_at_fork(before=lambda: {before}, after_in_child=lambda: once and once.pop()())
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="servers are measured and copied only on Linux")


def patched_rig(tmp_path, patch=FULL_ON_REQUEST, **spec):
    (tmp_path / "sitecustomize.py").write_text(patch)
    rig = Rig(tmp_path / "rig", PROBE, **spec)
    rig.prefix = ["env", f"PYTHONPATH={tmp_path}"]
    return rig


async def test_a_dropped_reply_is_the_nodes_fault_and_no_timeout(tmp_path):
    with patched_rig(tmp_path, FULL_ON_REQUEST + ENDLESS_MEASURING, servers_per_node=1) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            (tmp_path / "full").touch()
            with pytest.raises(RolloutLost, match="ran out of disk space") as caught:
                await rollout.call("sh", {"command": "true"}, timeout=1)
            assert caught.value.reason == "overloaded"


@on_linux
async def test_the_process_that_copies_a_server_is_not_taken_for_its_job(tmp_path):
    with patched_rig(tmp_path, servers_per_node=2, sandbox="none") as rig:
        async with rig.connect() as fleet, fleet.rollout() as origin:
            await python(origin, SLOW_COPY.format(full=str(tmp_path / "full"), before="None"))
            async with origin.fork() as twin:
                assert await python(twin, "result = len(once)") == 0  # A replay would give 1.
            assert await python(origin, "result = len(once)") == 1


@on_linux
async def test_a_job_that_met_a_shortage_during_a_copy_still_ends_its_rollout(tmp_path):
    job = "once and subprocess.Popen(['sleep', '250'])"
    with patched_rig(tmp_path, servers_per_node=2, sandbox="none") as rig:
        async with rig.connect() as fleet, fleet.rollout() as origin:
            await python(origin, SLOW_COPY.format(full=str(tmp_path / "full"), before=job))
            with pytest.raises(RolloutLost, match="ran out of disk space"):
                async with origin.fork():
                    await origin.call("sh", {"command": "sleep 30"})


@on_linux
async def test_a_rollout_that_has_used_exec_is_spared_unless_it_left_a_job(tmp_path):
    with patched_rig(tmp_path, servers_per_node=2) as rig:
        async with rig.connect() as fleet, fleet.rollout() as idle, fleet.rollout() as with_job:
            await idle.exec("true")
            await with_job.exec("sleep 250 >/dev/null 2>&1 &")
            (tmp_path / "full").touch()
            await status_is(fleet, busy=1)
            (tmp_path / "full").unlink()
            with pytest.raises(RolloutLost, match="ran out of disk space"):
                await with_job.exec("true")
            assert await python(idle, "result = 42") == 42
