"""Threads for the blocking methods of a shared server. A rollout keeps its thread, as sqlite and others demand."""

import queue
import threading
from collections.abc import Callable

MAX_LANES = 256

_Lane = queue.SimpleQueue[Callable[[], None]]


class Lanes:
    def __init__(self) -> None:
        self._of: dict[str, _Lane] = {}
        self._riders: dict[_Lane, int] = {}
        self._empty: list[_Lane] = []

    def run(self, rollout: str, work: Callable[[], None]) -> None:
        if (lane := self._of.get(rollout)) is None:
            lane = self._of[rollout] = self._pick()
            self._riders[lane] += 1
        lane.put(work)

    def leave(self, rollout: str, stuck: bool) -> None:
        """A lane that is stuck in a call gets no new rollouts."""
        lane = self._of.pop(rollout, None)
        if lane is None or lane not in self._riders:
            return
        self._riders[lane] -= 1
        if stuck:
            del self._riders[lane]
        elif not self._riders[lane]:
            self._empty.append(lane)

    def _pick(self) -> _Lane:
        if self._empty:
            return self._empty.pop()
        if len(self._riders) >= MAX_LANES:
            return min(self._riders, key=self._riders.__getitem__)
        lane: _Lane = queue.SimpleQueue()
        self._riders[lane] = 0
        threading.Thread(target=_drive, args=(lane,), daemon=True).start()
        return lane


def _drive(lane: _Lane) -> None:
    while True:
        lane.get()()
