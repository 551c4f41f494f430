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
JOBS_UNSEEN = """
from envfleet.runtimes.forked_box import ForkedBox

ForkedBox.has_jobs = lambda self: False  # As on a node with no cgroups.
"""
# The disk is full only in the midst of a copy, for long enough that the agent measures the origin meanwhile.
SLOW_COPY = """
import os, pathlib, time
def while_copied(full=pathlib.Path({full!r})):
    full.touch()
    time.sleep(2)
    full.unlink()
once = [while_copied]  # It runs in the process that copies, and not again when that forks the twin.
os.register_at_fork(after_in_child=lambda: once and once.pop()())
"""
# The same in a copy that is refused because of a job, which ends before the refusal is sent.
SLOW_REFUSAL = """
import pathlib, subprocess, time
from envfleet.guest import twin
job = subprocess.Popen(["sleep", "250"])
def check_slowly(sandbox, check=twin._check_alone, full=pathlib.Path({full!r})):
    try:
        check(sandbox)
    finally:
        full.touch()
        time.sleep(2)
        job.kill()
        job.wait()
        full.unlink()
twin._check_alone = check_slowly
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
            await python(origin, SLOW_COPY.format(full=str(tmp_path / "full")))
            async with origin.fork() as twin:
                assert await python(twin, "result = len(once)") == 0  # A replay would give 1.
            assert await python(origin, "result = len(once)") == 1


@on_linux
async def test_a_job_that_met_a_shortage_during_a_copy_still_ends_its_rollout(tmp_path):
    with patched_rig(tmp_path, FULL_ON_REQUEST + JOBS_UNSEEN, servers_per_node=2, sandbox="none") as rig:
        async with rig.connect() as fleet, fleet.rollout() as origin:
            await python(origin, SLOW_REFUSAL.format(full=str(tmp_path / "full")))
            with pytest.raises(RolloutLost, match="ran out of disk space"):
                await origin.fork()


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
