"""Blocking work, kept off the event loop."""

import asyncio
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from envfleet.system.tasks import background

_T = TypeVar("_T")
_queued: dict[Hashable, asyncio.Task[Any]] = {}
_running: dict[Hashable, asyncio.Future[Any]] = {}


async def finish_in_thread(work: Callable[..., _T], *args: Any) -> _T:
    """As `asyncio.to_thread`, but a cancelled caller waits for the work, and so cannot close the files that it uses."""
    running = asyncio.get_running_loop().run_in_executor(None, work, *args)
    try:
        return await asyncio.shield(running)
    finally:
        await outlast(running)


async def outlast(running: asyncio.Future[Any]) -> None:
    """In a `finally`, wait for a thread's work to end. A cancellation meanwhile is raised only then."""
    cancelled = None
    while not running.done():
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError as error:
            cancelled = error
    running.exception()  # So that asyncio does not log it as overlooked.
    if cancelled is not None:
        raise cancelled


async def share_in_thread(key: Hashable, work: Callable[[], _T]) -> _T:
    """As `asyncio.to_thread`, but callers with one key share a run. None is given a run that began before its call."""
    loop = asyncio.get_running_loop()
    key = loop, key

    async def run() -> _T:
        try:
            if key in _running:
                await asyncio.wait([_running[key]])
        finally:
            del _queued[key]
        running = loop.run_in_executor(None, work)
        _running[key] = running
        running.add_done_callback(lambda _: _running.pop(key))
        return await running

    if key not in _queued:
        _queued[key] = background(run())
    result: _T = await asyncio.shield(_queued[key])
    return result
