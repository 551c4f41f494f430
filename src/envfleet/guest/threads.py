"""Threads for the blocking methods of a shared server."""

import queue
import threading
from collections.abc import Callable

MAX_THREADS = 256

_Inbox = queue.SimpleQueue[Callable[[], None]]  # A thread is known by the queue that it takes its work from.


class RolloutThreads:
    """A pool in which each rollout keeps its thread, as sqlite and others demand. Past the limit, rollouts share."""

    def __init__(self) -> None:
        self._thread_of: dict[str, _Inbox] = {}
        self._rollouts_on: dict[_Inbox, int] = {}
        self._unused: list[_Inbox] = []

    def run(self, rollout: str, work: Callable[[], None]) -> None:
        """Queue work on a rollout's thread."""
        if (thread := self._thread_of.get(rollout)) is None:
            thread = self._thread_of[rollout] = self._pick()
            self._rollouts_on[thread] += 1
        thread.put(work)

    def leave(self, rollout: str, stuck: bool) -> None:
        """A rollout has ended. A thread that is `stuck` in its call gets no new ones."""
        thread = self._thread_of.pop(rollout, None)
        if thread is None or thread not in self._rollouts_on:
            return
        self._rollouts_on[thread] -= 1
        if stuck:
            del self._rollouts_on[thread]
        elif not self._rollouts_on[thread]:
            self._unused.append(thread)

    def _pick(self) -> _Inbox:
        if self._unused:
            return self._unused.pop()
        if len(self._rollouts_on) >= MAX_THREADS:
            return min(self._rollouts_on, key=self._rollouts_on.__getitem__)
        thread: _Inbox = queue.SimpleQueue()
        self._rollouts_on[thread] = 0
        threading.Thread(target=_work_for_ever, args=(thread,), daemon=True).start()
        return thread


def _work_for_ever(inbox: _Inbox) -> None:
    while True:
        inbox.get()()
