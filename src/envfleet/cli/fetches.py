"""Shows the pulls and builds that a command is waiting for, on standard error."""

import asyncio
import contextlib
import sys
from collections.abc import Iterator

from envfleet.cli.text import harmless
from envfleet.client import Fleet
from envfleet.client.admin import Admin
from envfleet.errors import FleetError
from envfleet.system.tasks import background

LOOK_EVERY = 10.0  # Seconds.
MAX_LINES = 4  # At each look.


@contextlib.contextmanager
def fetches_shown(fleet: Fleet) -> Iterator[None]:
    """While the block runs, print a line for each fetch that has got further since it was last shown."""
    showing = background(_show(Admin(fleet)))
    try:
        yield
    finally:
        showing.cancel()


async def _show(admin: Admin) -> None:
    shown: set[str] = set()
    while True:
        await asyncio.sleep(LOOK_EVERY)
        with contextlib.suppress(FleetError):  # The rollouts meet the same fault, and report it.
            nodes = (await admin.status()).nodes
            lines = [f"  {node.id}  {image}: {line}" for node in nodes for image, line in node.fetching.items()]
            new = [line for line in lines if line not in shown][:MAX_LINES]
            shown = shown.intersection(lines).union(new)
            for line in new:
                print(harmless(line), file=sys.stderr, flush=True)
