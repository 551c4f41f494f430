"""A command's timeout, counted in the time during which it could run."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from envfleet.shell import processes, shortages

TICK = 0.05  # Whoever watches a command asks its countdown at least this often.
# The time added to a timeout is at most this many times the timeout, or this many seconds if that is more.
MAX_ADDED_TIMES = 3
MAX_ADDED_SECONDS = 30
_SHORTEST_STALL = 0.2
_MAX_SAMPLE_INTERVAL = 0.5


class ThreadTimes(NamedTuple):
    """A thread's seconds on a CPU and waiting for one, and whether it wants one now."""

    ran: float = 0
    waited: float = 0
    runnable: bool = False


class Sample(NamedTuple):
    """A command's processes at one moment. `cpu` is their CPU time, with that of their children that have ended."""

    cpu: float
    threads: dict[str, ThreadTimes]


def allowed(timeout: float | None, default: float, maximum: float) -> tuple[float, str]:
    """The seconds that a command gets, and what its result says if it asked for more. Raises `ValueError`."""
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout}.")
    wanted = timeout or default
    return min(wanted, maximum), f"[timeout lowered to the maximum, {maximum:g}s]" if wanted > maximum else ""


def most_added(timeout: float) -> float:
    """The most seconds that are added to a timeout."""
    return max(MAX_ADDED_TIMES * timeout, MAX_ADDED_SECONDS)


def seconds_lost(before: Sample, after: Sample, elapsed: float, stalled: float) -> float:
    """For how long between two samples a command could not run. For `stalled` seconds its watcher could not either."""
    waited = stalled
    for name, thread in after.threads.items():
        earlier = before.threads.get(name, ThreadTimes())
        wait = max(thread.waited - earlier.waited, 0)
        # The kernel reports a wait only once it is over, and not at all for a process that has ended since.
        starving = thread.runnable and wait >= thread.ran - earlier.ran
        waited += elapsed if starving else wait
    # A command that had a whole CPU has lost nothing, though its own threads waited for one another.
    return max(min(waited, elapsed - max(after.cpu - before.cpu, 0)), 0)


class Countdown:
    """The time that a command has left. `find` gives its processes, and is not called for a short command."""

    def __init__(
        self, timeout: float, find: Callable[[], list[int]], max_interval: float = _MAX_SAMPLE_INTERVAL
    ) -> None:
        self._timeout, self._find = timeout, find
        self._interval = min(timeout / 20, max_interval)
        self._started = self._asked = self._sampled = time.monotonic()
        self._next_sample = self._started + self._interval
        self._sample: Sample | None = None
        self._stalled = self._added = 0.0

    @property
    def added(self) -> float:
        """The seconds for which the command could not run, as far as `expired` has seen."""
        return self._added

    def seconds_to_sleep(self) -> float:
        """For how long its watcher need not ask again, in place of `TICK`. Any longer counts as a stall."""
        self._asked = self._next_sample - TICK
        return max(self._next_sample - time.monotonic(), 0)

    def expired(self) -> bool:
        """Whether the time is up. Raises `RolloutLost` if too much has had to be added to it."""
        now = time.monotonic()
        if (late := now - self._asked - TICK) > _SHORTEST_STALL:
            self._stalled += late
        self._asked = now
        if now < self._next_sample:
            return False
        self._add_lost_time(now)
        if self._added > most_added(self._timeout):
            raise shortages.overloaded(
                f"The node was frozen or had no CPU to spare for {self._added:.0f}s of a command."
            )
        left = self._started + self._timeout + self._added - now
        self._next_sample = now + max(min(left, self._interval), TICK)
        return left <= 0

    def _add_lost_time(self, now: float) -> None:
        began = time.thread_time()
        sample = _take_sample(self._find())
        self._asked += time.thread_time() - began  # Reading many threads takes long, and is not a stall.
        if self._sample is None:
            self._added += self._stalled
        else:
            self._added += seconds_lost(self._sample, sample, now - self._sampled, self._stalled)
        self._sample, self._sampled, self._stalled = sample, now, 0


def _take_sample(pids: list[int]) -> Sample:
    ticks, threads = 0, {}
    for pid in pids:
        ticks += sum(map(int, processes.stat(f"/proc/{pid}")[11:15]))
        for thread in processes.threads(pid):
            ran, waited = processes.read(f"{thread}/schedstat").split()[:2] or (b"0", b"0")
            threads[thread] = ThreadTimes(int(ran) / 1e9, int(waited) / 1e9, processes.stat(thread)[:1] == [b"R"])
    return Sample(ticks / os.sysconf("SC_CLK_TCK"), threads)
