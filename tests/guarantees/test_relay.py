"""The verifiers harness gets a structured result only where that is meant for the model."""

import aiohttp
import pytest

from envfleet.adapters.lazy_fleet import LazyFleet
from envfleet.adapters.relay import Relay
from envfleet.adapters.trainer_rollout import DatasetRow, TrainerRollout
from fronts.helpers import EXAMPLES, PATIENCE
from guarantees.helpers import serving


async def relayed(rig, task, tool, args):
    fleet, relay = LazyFleet(rig.url, rig.token()), Relay()
    rollout = TrainerRollout(fleet, DatasetRow(task=task))
    try:
        await fleet.run(rollout.open(60))
        async with aiohttp.ClientSession(raise_for_status=True) as http:
            response = await http.post(await relay.url_for(rollout), json={"tool": tool, "args": args})
            reply = await response.json()
        assert rollout.fault is None and not reply["isError"] and reply["content"][0]["text"]
        return reply
    finally:
        await relay.close()
        await fleet.run(fleet.close())


async def test_a_class_environments_structured_result_is_passed_on(rig):
    assert (await relayed(rig, None, "echo", {"value": {"a": 1}}))["structuredContent"] == {"a": 1}


@pytest.mark.peer
@pytest.mark.timeout(PATIENCE)
@pytest.mark.parametrize(
    ("example", "task", "tool", "args"),
    [("openenv", {"secret": 3}, "step", {"number": 3}), ("openreward", {"word": "node"}, "answer", {"word": "node"})],
)
async def test_a_hosted_environments_structured_result_is_withheld(tmp_path, example, task, tool, args):
    with serving(tmp_path, EXAMPLES / example / "env", servers_per_node=1) as rig:
        async with rig.connect() as fleet, fleet.rollout(task) as rollout:
            assert "reward" in (await rollout.call(tool, args)).structured
        assert "structuredContent" not in await relayed(rig, task, tool, args)
