"""Forks that a tree search makes."""

import os
import re
import sys

import pytest

from core.helpers import python, require_sandbox, sh
from rig import PROBE, Rig

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="namespaces need Linux")
MAKE = (
    "mkdir -p repo/empty; cd repo; echo a > a; chmod 751 a; ln a hard; ln -s a soft; ln -s nowhere broken; mkfifo pipe"
)
LIST = "find repo -printf '%p %y %m %n %l\\n' | sort"


async def test_forks_of_forks_keep_memory_and_links_past_the_kernels_limit_on_nesting(tmp_path):
    with Rig(tmp_path, PROBE, servers_per_node=3) as rig:
        async with rig.connect() as fleet:
            await require_sandbox(fleet)
            rollout = await fleet.rollout()
            await sh(rollout, MAKE)
            listing = await sh(rollout, LIST)
            drawn = await python(rollout, "import os; result = drawn = os.urandom(8).hex()")  # No replay repeats it.
            for depth in range(1, 41):
                origin, rollout = rollout, await rollout.fork()
                await sh(rollout, f"echo {depth} > repo/hard")
                assert await sh(origin, "cat repo/soft") != str(depth)
                await origin.close()
            assert await python(rollout, "result = drawn") == drawn
            assert await sh(rollout, LIST) == listing and await sh(rollout, "cat repo/soft") == "40"
            assert await sh(rollout, "grep -E 'Cap(Eff|Prm)' /proc/self/status | tr -dc 1-9") == ""


@pytest.mark.parametrize("depth", [0, pytest.param(26, marks=pytest.mark.slow)])
async def test_a_forks_processes_are_safe_from_its_origin_and_its_siblings(tmp_path, depth):
    if [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]] < [6, 12]:
        pytest.skip("needs Linux 6.12")
    with Rig(tmp_path, PROBE, servers_per_node=4) as rig:
        async with rig.connect() as fleet:
            await require_sandbox(fleet)
            origin = await fleet.rollout()
            for _ in range(depth):
                older, origin = origin, await origin.fork()
                await older.close()
            ann, bob = await origin.fork(), await origin.fork()
            job = await sh(ann, "echo private > anns; tail -f /dev/null >/dev/null 2>&1 & echo $!")
            each_tail = "for pid in $(grep -lx tail /proc/[0-9]*/comm | cut -d/ -f3); do {}; done"
            for other in (origin, bob):
                said = await sh(other, each_tail.format("cat /proc/$pid/cwd/anns; kill -9 $pid"))
                sees_it = other is origin or depth > 0
                assert "private" not in said and ("not permitted" in said) == sees_it, said
            assert "sleeping" in await sh(ann, f"grep State /proc/{job}/status")
            assert await sh(ann, f"kill {job} && echo killed") == "killed"
