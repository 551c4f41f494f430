"""An event loop in a thread, for callers that block or that run another loop."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from envfleet.errors import SpecError

CLEANUP_TIMEOUT = 600.0  # Seconds that interrupted work gets to clean up, which for a launch means removing machines.
_T = TypeVar("_T")


class LoopThread:
    """An event loop that runs in a daemon thread. Any thread may give it work, which starts in the order given."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._stopped = False
        self._thread = threading.Thread(target=self._loop.run_forever, name="envfleet", daemon=True)
        self._thread.start()

    @property
    def usable(self) -> bool:
        """Whether it takes work. It does not once it is stopped, or in a forked process, which has no threads."""
        return not self._stopped and self._pid == os.getpid()

    def submit(self, work: Coroutine[Any, Any, _T]) -> Future[_T]:
        """Start the work, and return its future at once."""
        with self._lock:
            self._require_usable(work)
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def block(self, work: Awaitable[_T]) -> _T:
        """Do the work and return its result. Ctrl-C cancels it, and is raised once the work has cleaned up."""
        finished = threading.Event()
        task: asyncio.Future[_T]

        def start() -> None:
            nonlocal task
            task = asyncio.ensure_future(work)
            # A task that is cancelled before its first step runs no `finally`, but it does call back.
            task.add_done_callback(lambda _: finished.set())

        with self._lock:
            self._require_usable(work)
            self._loop.call_soon_threadsafe(start)
        try:
            finished.wait()
        except BaseException:
            if not finished.is_set():
                self._loop.call_soon_threadsafe(lambda: task.cancel())
                finished.wait(CLEANUP_TIMEOUT)
            raise
        if task.cancelled():
            raise _closed()
        return task.result()

    def stop(self) -> None:
        """Refuse new work, cancel what has not ended within a second, and end the thread."""

        async def end_tasks() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            if others:  # Other threads' requests have just been failed, and need a turn to hear of it.
                _, unfinished = await asyncio.wait(others, timeout=1)
                for task in unfinished:
                    task.cancel()
                await asyncio.wait(others, timeout=1)

        with self._lock:
            self._stopped = True
        asyncio.run_coroutine_threadsafe(end_tasks(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _require_usable(self, work: Awaitable[Any]) -> None:
        if not self.usable:
            if inspect.iscoroutine(work):
                work.close()  # Or Python warns that it was never awaited.
            raise _closed()


def _closed() -> SpecError:
    return SpecError("The fleet was closed, or opened in another process.", hint="Connect again.")
