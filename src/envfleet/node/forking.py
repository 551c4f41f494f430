"""Forks a rollout by copying its server. Where that cannot be done, a snapshot or a replay is used instead."""

import asyncio
import sys

from envfleet.errors import FleetError
from envfleet.node.pool import START_TIMEOUT
from envfleet.node.rollout import Rollout
from envfleet.runtimes.server import GuestServer


def obstacle(origin: Rollout, free_slots: int) -> str | None:
    """The reason why a rollout cannot be copied, or None if there is none that can be told without trying."""
    if origin.pooled.server.box_tools is not None:
        return "an image box is not copied"
    if origin.pool.shared or not origin.pooled.server.copies or sys.platform != "linux":
        return "only a class environment with a process of its own is copied, on Linux"
    return None if free_slots else "its node has no free slot"


async def copy(origin: Rollout, twin: Rollout) -> str | None:
    """Make `twin` a copy of `origin`. Returns None, or why that failed, and then the twin has been ended."""
    source, target = origin.pooled.server, twin.pooled.server
    assert isinstance(source, GuestServer) and isinstance(target, GuestServer)
    try:
        async with asyncio.timeout(START_TIMEOUT):
            # Jobs go on working until the copy is refused, so a shortage meanwhile must still end their rollout.
            origin.pooled.being_copied = not (await source.box.usage()).jobs
            await source.copy_into(target, origin.known_as, twin.id)
            await target.start()
        if not (origin.state.live and twin.state.live):
            return "it ended meanwhile"
        twin.pool.resize(twin.pooled, origin.pooled.limits, origin.pooled.cpus)
        twin.pool.watch(twin.pooled)
        twin.inherit(origin)
        return None
    except (FleetError, OSError) as error:
        return str(error) or f"the copy did not start in {START_TIMEOUT}s"
    finally:
        origin.pooled.being_copied = False
        if twin.state.phase == "opening":
            twin.end(None)
