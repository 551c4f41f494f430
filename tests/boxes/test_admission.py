"""A node with little memory admits by what its rollouts use, and keeps room for a large one."""

import asyncio
import contextlib
import os

import pytest

from core.helpers import python, status_is
from envfleet import FleetBusy, LimitExceeded
from rig import PROBE, Rig
from small_machine import small_machine
from support import eventually, until

pytestmark = pytest.mark.slow

MB, SLOTS = 2**20, 12


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with small_machine(memory=1200 * MB, threads=2000) as machine:
        rig = Rig(tmp_path_factory.mktemp("rig"), PROBE, servers_per_node=SLOTS)
        rig.prefix = machine.prefix
        with rig:
            yield rig
        until(lambda: not machine.groups())


@pytest.fixture
async def fleet(rig):
    async with rig.connect() as fleet:
        await status_is(fleet, busy=0)
        yield fleet


async def hold(stack, fleet, megabytes, **asked):
    rollout = await stack.enter_async_context(fleet.rollout(**asked))
    await python(rollout, f"import builtins; builtins.kept = bytearray(b'x') * {megabytes * MB}")
    return rollout


@pytest.mark.parametrize("asked", [{"memory": "2GB"}, {"cpus": os.cpu_count() + 1}], ids=["memory", "cpus"])
async def test_what_no_node_could_fit_is_refused_without_a_wait(fleet, asked):
    with pytest.raises(LimitExceeded, match="at most") as caught:
        async with fleet.rollout(**asked):
            pass
    assert caught.value.reason == "too_large"


async def test_idle_rollouts_may_together_ask_for_more_than_the_node_has(fleet):
    async with contextlib.AsyncExitStack() as stack:
        await asyncio.gather(*(hold(stack, fleet, 1, memory="200MB") for _ in range(SLOTS)))
        assert (await fleet.status())["busy"] == SLOTS


async def test_rollouts_that_use_their_memory_wait_their_turn_and_none_is_ended(fleet):
    busy = set()

    async def play():
        async with contextlib.AsyncExitStack() as stack:
            rollout = await hold(stack, fleet, 200, memory="250MB")
            await asyncio.sleep(2)  # For the node to measure it.
            status = await fleet.status()
            busy.add((status["busy"], status.get("short_of_memory", False), status["nodes"][0]["fits"] < SLOTS))
            return await python(rollout, "result = len(kept)")

    assert await asyncio.gather(*(play() for _ in range(SLOTS))) == [200 * MB] * SLOTS
    assert 2 <= max(busy)[0] <= 4 and any(short and fewer for _, short, fewer in busy)


async def test_a_large_rollout_is_not_passed_for_ever_by_small_ones(rig, fleet):
    async def measured():
        return (await fleet.status())["nodes"][0]["fits"] < SLOTS

    async with rig.connect() as other, contextlib.AsyncExitStack() as later:
        async with contextlib.AsyncExitStack() as first:
            await hold(first, fleet, 300, memory="400MB")
            await eventually(measured)
            large = asyncio.create_task(hold(later, fleet, 1, memory="800MB"))
            await status_is(fleet, waiting=1, short_of_memory=True)
            with pytest.raises(FleetBusy, match="no memory for more"):  # It would fit, but the node is kept.
                await hold(first, other, 1, memory="50MB", wait=1)
            small = asyncio.create_task(hold(later, other, 1, memory="50MB"))
            await status_is(fleet, waiting=2)
        await asyncio.gather(large, small)
