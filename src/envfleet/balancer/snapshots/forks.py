"""Gives a fork its twin's first attempt, from a copy of its origin's snapshot."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from envfleet import faults
from envfleet.balancer.snapshots.attempts import Attempts
from envfleet.balancer.snapshots.records import Opening
from envfleet.errors import FleetError
from envfleet.system.tasks import background
from envfleet.wire import messages
from envfleet.wire.protocol import RENEWALS_PER_LEASE

MAX_TRIES = 3


async def restore_twin(attempts: Attempts, origin: Opening, name: str) -> messages.Opened:
    """Restore the snapshot that is stored under `name`, on whichever node has a slot, as a rollout of its own."""
    for tries in range(1, MAX_TRIES + 1):
        opened = await attempts.ask_for_slot(origin, name).opened()
        try:
            await _renewing(attempts, opened, attempts.restore(name, opened.id, opened.id, recovered=False))
        except FleetError as error:
            attempts.give_up(opened.id)
            if tries == MAX_TRIES or not faults.of(error).recoverable:
                raise
        else:
            break
    return opened


async def _renewing(attempts: Attempts, opened: messages.Opened, work: Coroutine[Any, Any, None]) -> None:
    """Nobody else renews the lease of a twin that is not yet followed."""
    task = background(work)
    while not (await asyncio.wait([task], timeout=opened.lease_timeout / RENEWALS_PER_LEASE))[0]:
        attempts.nodes.renew([opened.id])
    task.result()
