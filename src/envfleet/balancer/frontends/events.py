"""Server-sent events, for an answer that may take longer than a client waits on a silent connection."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from aiohttp import web

# The official MCP client's default is to give up after 5 s of silence, and openreward's after 30 s.
BEAT = 2.0

T = TypeVar("T")


class Events(web.StreamResponse):
    """A response that is a stream of events."""

    def __init__(self) -> None:
        super().__init__(
            headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        )

    async def send(self, event: str, line: bytes) -> None:
        """Send one event, whose data is one line."""
        await self.write(b"event: %s\ndata: %s\n\n" % (event.encode(), line))

    async def during(self, work: Awaitable[T]) -> T:
        """Await some work, and send comments until it is done."""
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=BEAT))[0]:
                await self.write(b": running\n\n")
            return task.result()
        finally:
            task.cancel()
