"""Threads for the blocking methods of a shared server."""

import queue
import threading
from collections.abc import Callable
from functools import partial

MAX_THREADS = 256

_Inbox = queue.SimpleQueue[Callable[[], None]]  # A thread is known by the queue that it takes its work from.


class RolloutThread(threading.Thread):
    """A thread of the pool."""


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

    def leave(self, rollout: str) -> None:
        """A rollout has ended, with no work left on its thread."""
        if (thread := self._take_off(rollout)) is not None:
            self._unused.append(thread)

    def leave_after_work(self, rollout: str, stuck: bool) -> None:
        """A rollout has ended. Its thread gets new ones when its work is done, or never if it is `stuck` in a call."""
        if stuck and rollout in self._thread_of:
            self._rollouts_on.pop(self._thread_of.pop(rollout), None)
        elif (thread := self._take_off(rollout)) is not None:
            thread.put(partial(self._unused.append, thread))

    def _take_off(self, rollout: str) -> _Inbox | None:
        """Take a rollout off its thread, and give the thread if it has no others."""
        thread = self._thread_of.pop(rollout, None)
        if thread is None or thread not in self._rollouts_on:
            return None
        self._rollouts_on[thread] -= 1
        return None if self._rollouts_on[thread] else thread

    def _pick(self) -> _Inbox:
        while self._unused:
            if self._rollouts_on.get(unused := self._unused.pop()) == 0:  # Past the limit it may have been taken since.
                return unused
        if len(self._rollouts_on) >= MAX_THREADS:
            return min(self._rollouts_on, key=self._rollouts_on.__getitem__)
        thread: _Inbox = queue.SimpleQueue()
        self._rollouts_on[thread] = 0
        RolloutThread(target=_work_for_ever, args=(thread,), daemon=True).start()
        return thread


def _work_for_ever(inbox: _Inbox) -> None:
    while True:
        inbox.get()()
