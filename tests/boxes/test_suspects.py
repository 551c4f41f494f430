"""A server whose node ran out of something, while the agent is still busy finding out who took it."""

import pytest

from envfleet import RolloutLost
from rig import PROBE, Rig

ENDLESS_MEASURING = """
import asyncio, pathlib
from envfleet.isolation.machine import Machine
from envfleet.node.shortage import Shortages

Machine.exhausted = lambda self: "disk" if pathlib.Path(__file__).with_name("full").exists() else None
Shortages._relieve = lambda *_: asyncio.Event().wait()
"""


async def test_a_dropped_reply_is_the_nodes_fault_and_no_timeout(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ENDLESS_MEASURING)
    rig = Rig(tmp_path / "rig", PROBE, servers_per_node=1)
    rig.prefix = ["env", f"PYTHONPATH={tmp_path}"]
    with rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            (tmp_path / "full").touch()
            with pytest.raises(RolloutLost, match="ran out of disk space") as caught:
                await rollout.call("sh", {"command": "true"}, timeout=1)
            assert caught.value.reason == "overloaded"
