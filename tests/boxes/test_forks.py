"""Forks that a tree search makes."""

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
