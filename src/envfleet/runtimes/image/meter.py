"""What an image box holds and has used."""

import asyncio
import itertools
from collections.abc import Callable

from envfleet.isolation.cgroups import Cgroup
from envfleet.runtimes.box import Usage
from envfleet.runtimes.image import processes as box_processes
from envfleet.shell import processes
from envfleet.wire.status import ResourceUse

_MAX_FILES_ON_LOOP = 500  # They take about 4 ms, and a process may have a million open.


class Meter:
    """Reads a box's cgroup. What that does not count, or all with none, is added up each time that `usage` is asked."""

    def __init__(self, cgroup: Cgroup | None) -> None:
        self._cgroup = cgroup
        self._sampled = ResourceUse(cpu_seconds=0, cpu_wait_seconds=0, peak_memory_bytes=0)
        self._waits: dict[str, float] = {}
        self._usage: Usage | None = None
        self._ran_for: float | None = None  # Its CPU time when that was measured.

    async def usage(self, find_pids: Callable[[], list[int]]) -> Usage:
        """What the box holds. Most boxes are idle, and one that has not run holds what it did."""
        ran_for = self._cgroup.cpu_seconds() if self._cgroup else None
        if self._usage is None or ran_for is None or ran_for != self._ran_for:
            self._usage, self._ran_for = await self._measure(find_pids()), ran_for
        return self._usage

    def totals(self) -> ResourceUse:
        """What it has used so far."""
        cgroup, sampled = self._cgroup, self._sampled
        wait = cgroup.cpu_wait_seconds() if cgroup else None
        return ResourceUse(
            cpu_seconds=round(cgroup.cpu_seconds() if cgroup else sampled.cpu_seconds, 4),
            cpu_wait_seconds=round(sampled.cpu_wait_seconds if wait is None else wait, 4),
            peak_memory_bytes=(cgroup.peak_memory() if cgroup else 0) or sampled.peak_memory_bytes,
        )

    def stop(self) -> None:
        """Keep the totals, since the cgroup is about to go to another box."""
        self._sampled, self._cgroup = self.totals(), None

    async def _measure(self, pids: list[int]) -> Usage:
        cgroup, sampled, waits = self._cgroup, self._sampled, box_processes.cpu_waits(pids)
        sampled.cpu_wait_seconds += sum(max(wait - self._waits.get(thread, 0), 0) for thread, wait in waits.items())
        self._waits = waits
        if cgroup is None:
            memory, threads = box_processes.held_memory(pids), sum(len(processes.threads(pid)) for pid in pids)
            sampled.cpu_seconds = max(sampled.cpu_seconds, box_processes.cpu_seconds(pids))
        else:
            memory, threads = cgroup.memory(), cgroup.threads()
        sampled.peak_memory_bytes = max(sampled.peak_memory_bytes, memory)
        return Usage(memory, len(pids), threads, await _unnamed_bytes(pids), jobs=len(pids))


async def _unnamed_bytes(pids: list[int]) -> int:
    """Most boxes have so few files open that a thread would cost more than reading those does."""
    rest = box_processes.open_files(pids)
    first = list(itertools.islice(rest, _MAX_FILES_ON_LOOP))
    if len(first) < _MAX_FILES_ON_LOOP:
        return box_processes.unnamed_bytes(first)
    return await asyncio.to_thread(box_processes.unnamed_bytes, itertools.chain(first, rest))
