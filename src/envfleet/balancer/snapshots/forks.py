"""Gives a fork its twin's first attempt, from a copy of its origin's snapshot."""

from envfleet import faults
from envfleet.balancer.snapshots.attempts import Attempts
from envfleet.balancer.snapshots.records import Opening
from envfleet.errors import FleetError
from envfleet.wire import messages

MAX_TRIES = 3


async def restore_twin(attempts: Attempts, origin: Opening, name: str) -> messages.Opened:
    """Restore the snapshot that is stored under `name`, on whichever node has a slot, as a rollout of its own."""
    for tries in range(1, MAX_TRIES + 1):
        opened = await attempts.ask_for_slot(origin, name).opened()
        try:
            await attempts.restore(name, opened.id, opened.id, recovered=False)
        except FleetError as error:
            attempts.give_up(opened.id)
            if tries == MAX_TRIES or not faults.of(error).recoverable:
                raise
        else:
            break
    return opened
