"""Rollouts that share a server do not meet."""

import asyncio

import pytest

from guarantees.helpers import AWKWARD, serving
from support import eventually


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    keys = {"servers_per_node": 1, "rollouts_per_server": 4, "sandbox": "none"}
    with serving(tmp_path_factory.mktemp("shared"), AWKWARD, **keys) as rig:
        yield rig


async def test_a_rollout_closed_in_a_call_keeps_its_thread_from_the_next(fleet, tmp_path):
    async def reached():
        return (tmp_path / "reached").exists()

    first = await fleet.rollout()
    call = asyncio.create_task(first.call("wait_at", {"gate": str(tmp_path)}))
    await eventually(reached)
    closing = asyncio.create_task(first.close())
    try:
        await asyncio.wait([call])
        async with fleet.rollout() as second:
            assert (await second.call("append", {"item": "a"})).text == "a"
        assert call.exception().reason == "closed" and not closing.done()
    finally:
        (tmp_path / "open").touch()
        await closing


async def test_a_workspace_is_there_for_whichever_side_uses_it_first(fleet, tmp_path):
    async with fleet.rollout() as tool_first, fleet.rollout() as trainer_first, fleet.rollout() as unused:
        assert (await tool_first.call("files")).structured == []
        for rollout in (tool_first, trainer_first):
            await rollout.write("a.txt", "a")
            assert (await rollout.call("files")).structured == ["a.txt"]
        await unused.download(".", tmp_path / "copy")
    assert list((tmp_path / "copy").iterdir()) == []
