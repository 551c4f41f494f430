"""A fleet that any thread or event loop of a trainer can use."""

import asyncio
import functools
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, TypeVar

from envfleet.client import Fleet
from envfleet.entry import connect, launch
from envfleet.errors import SpecError
from envfleet.play.target import is_spec
from envfleet.system.exiting import at_exit

T = TypeVar("T")
_guard = threading.Lock()


class Link:
    """Launches or connects on first use. Its own loop renews the leases while the trainer's is blocked, or gone."""

    def __init__(self, source: str | Path, token: str | None = None) -> None:
        self.source = Path(source).expanduser().absolute() if is_spec(source) else str(source)
        self._token = token
        self._pid: int | None = None
        self._starting: asyncio.Task[Fleet] | None = None
        self._stack = AsyncExitStack()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._pid not in (None, os.getpid()):
            work.close()
            raise SpecError("This adapter was first used in another process.", hint="Make a new one after the fork.")
        with _guard:
            if self._pid is None:
                self._pid = os.getpid()
                at_exit(self._is_open, lambda: self.block(self.close()))
            return asyncio.run_coroutine_threadsafe(work, _background(self._pid))

    def block(self, work: Coroutine[Any, Any, T]) -> T:
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(self.submit(work))

    async def ask(self, question: Callable[[Fleet], Awaitable[T]]) -> T:
        """For `submit`, `block` or `run`, as is `close`."""
        failed = self._starting and self._starting.done() and (self._starting.cancelled() or self._starting.exception())
        if self._starting is None or failed:
            self._starting = asyncio.create_task(self._start())
        # One caller's timeout must not cancel the launch that the others wait for.
        return await question(await asyncio.shield(self._starting))

    async def close(self) -> None:
        """Releases its rollouts, and tears down a fleet that it launched. Safe to repeat."""
        starting, self._starting = self._starting, None
        if starting is not None:
            starting.cancel()
            await asyncio.gather(starting, return_exceptions=True)
        await asyncio.shield(self._stack.aclose())

    async def _start(self) -> Fleet:
        if isinstance(self.source, Path):
            return await self._stack.enter_async_context(launch(self.source))
        return await self._stack.enter_async_context(connect(self.source, token=self._token))

    def _is_open(self) -> bool:
        return self._starting is not None and self._pid == os.getpid()


_links: dict[tuple[str, str | None], Link] = {}


def shared_link(source: str | Path, token: str | None = None) -> Link:
    """One for each fleet in this process, closed at exit."""
    link = Link(source, token)
    return _links.setdefault((f"{os.getpid()}:{link.source}", token), link)


@functools.cache
def _background(pid: int) -> asyncio.AbstractEventLoop:
    """By process, since a fork has no threads."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="envfleet", daemon=True).start()
    return loop
