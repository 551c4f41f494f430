"""Removes machines, and checks that they are gone."""

import asyncio
import signal
from collections.abc import Callable

from envfleet.controller import events
from envfleet.controller.providers.base import Provider
from envfleet.controller.record import FleetRecord
from envfleet.errors import FleetError, LaunchError
from envfleet.system import tree

ATTEMPTS = 3
REMOVE_LIMIT = 600.0

# Gives an event to `Steering`, saves the record if it can, and returns the chores that were set.
Tell = Callable[[events.Event], list[events.Chore]]


async def remove(provider: Provider, chore: events.Remove) -> None:
    """Return once a node's machine is seen to be gone."""
    if not chore.asked_for:
        return
    async with asyncio.timeout(REMOVE_LIMIT):
        await provider.remove(chore.machine)
        if chore.interrupted and provider.rents:
            # A request that was on its way when the launch ended can make its machine after we looked.
            await asyncio.sleep(provider.boot / 20)
            await provider.remove(chore.machine)


async def remove_all(name: str, provider: Provider, tell: Tell) -> None:
    """Remove every node of a fleet. The record keeps those that were not seen to go, and the error names them."""
    room = asyncio.Semaphore(provider.removals_at_once(provider.spec.launches_at_once))

    async def remove_with_retries(chore: events.Remove) -> str | None:
        for attempt in range(ATTEMPTS):
            await asyncio.sleep(attempt * provider.boot / 40)
            try:
                async with room:
                    await remove(provider, chore)
            except Exception as error:
                survivor = f"  {chore.machine.id}: {str(error) or repr(error)}"
                tell(events.ChoreFailed(chore, as_launch_error(error)))
            else:
                tell(events.ChoreDone(chore))
                return None
        return survivor

    removals = [chore for chore in tell(events.TeardownBegan()) if isinstance(chore, events.Remove)]
    removals.sort(key=lambda chore: not chore.interrupted)  # Those have no agent yet, so they cannot end themselves.
    if survivors := [line for line in await asyncio.gather(*map(remove_with_retries, removals)) if line]:
        raise LaunchError(
            f"Fleet {name!r} still has machines, which may be billing:\n" + "\n".join(survivors),
            hint=f"Run `envfleet down {name}` again. If you end them another way, add --forget.",
            reason="survivors",
        )


async def finish(record: FleetRecord) -> None:
    """Stop the balancer, drop its snapshots, and archive the record of a fleet whose machines are gone."""
    if record.balancer:
        await record.balancer.stop(signal.SIGTERM, grace=5)
    tree.remove(str(record.snapshots_folder))  # First, since they may have filled the disk that the record goes to.
    record.archive()


def as_launch_error(error: Exception) -> FleetError:
    """Whatever a provider raised, as a fault."""
    return error if isinstance(error, FleetError) else LaunchError(repr(error))
