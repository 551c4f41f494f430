"""Removes machines, and checks that they are gone."""

import asyncio
import contextlib
import signal
import time

from envfleet.controller.providers.base import Provider
from envfleet.controller.record import FleetRecord, Node
from envfleet.errors import LaunchError

ATTEMPTS = 3
REMOVE_LIMIT = 600.0
_AT_ONCE = 32


async def remove(provider: Provider, node: Node) -> None:
    if node.shift.started is None:
        return
    async with asyncio.timeout(REMOVE_LIMIT):
        await provider.remove(node.machine)
        if node.interrupted and provider.rents:
            # A request that was on its way when the launch was cut short can make its machine after we looked.
            await asyncio.sleep(provider.boot / 20)
            await provider.remove(node.machine)


async def remove_all(record: FleetRecord, provider: Provider) -> None:
    """The record keeps every node that was not seen to go, and the error names them."""
    record.phase = "ending"
    for node in record.nodes:
        node.interrupted |= node.phase == "launching"
        node.phase, node.stage = "removing", "removing"
    _try_to_save(record)
    room = asyncio.Semaphore(_AT_ONCE)

    async def insist(node: Node) -> str:
        for attempt in range(ATTEMPTS):
            await asyncio.sleep(attempt * provider.boot / 40)
            try:
                async with room:
                    await remove(provider, node)
            except Exception as error:
                survivor = f"  {node.id}: {str(error) or repr(error)}"
            else:
                record.retire(node, time.time())
                _try_to_save(record)
                return ""
        return survivor

    if survivors := [line for line in await asyncio.gather(*map(insist, list(record.nodes))) if line]:
        raise LaunchError(
            f"Fleet {record.name!r} still has machines, which may be billing:\n" + "\n".join(survivors),
            hint=f"Run `envfleet down {record.name}` again. If you end them another way, add --forget.",
            reason="survivors",
        )


async def finish(record: FleetRecord) -> None:
    """What is left once the machines are gone."""
    if record.balancer:
        await record.balancer.stop(signal.SIGTERM, grace=5)
    record.archive()


def _try_to_save(record: FleetRecord) -> None:
    with contextlib.suppress(OSError):  # A full disk must not keep machines running.
        record.save()
