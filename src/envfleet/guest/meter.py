"""What a process tree uses, as far as /proc shows it."""

import contextlib
import os
import resource
import stat
import sys
import time

from envfleet.guest import contract, linux

_PAGE = os.sysconf("SC_PAGE_SIZE")
_TICKS = os.sysconf("SC_CLK_TCK")
_MAX_OPEN_FILES = 10_000  # Of one process, looked at in one measurement.


class Meter:
    """Measures one tree now and then. `totals` miss what began and ended between two measurements."""

    def __init__(self) -> None:
        self.totals = contract.Totals(cpu_seconds=0.0, cpu_wait_seconds=0.0, peak_memory=0)
        self._waits: dict[str, int] = {}
        self._noted = time.monotonic()

    def measure(self, pids: list[int], exact_above: int | None) -> contract.Measured:
        """Shared pages are slow to apportion, so only memory over `exact_above` is."""
        stats = [fields for fields in map(linux.stat, pids) if fields]
        memory = sum(int(fields[21]) for fields in stats) * _PAGE
        if exact_above is not None and memory > exact_above:
            shares = [linux.status(f"/proc/{pid}/smaps_rollup", "Pss") for pid in pids]
            memory = sum(int(share[0]) * 1024 for share in shares if share) if shares[0] else memory
        # A process's own time, and that of the children which it has reaped.
        self._raise_to(sum(int(ticks) for fields in stats for ticks in fields[11:15]) / _TICKS, memory)
        threads = [f"/proc/{thread}" for pid in pids for thread in linux.threads(pid)]
        self.note_waits(threads)
        return contract.Measured(
            memory=memory, processes=len(pids), threads=len(threads), unnamed=_unnamed_bytes(pids), totals=self.totals
        )

    def note_waits(self, threads: list[str]) -> None:
        """Add the time that these threads, by their folders in /proc, have waited for a CPU since the last look."""
        waits = {thread: int(words[1]) for thread in threads if (words := linux.read(f"{thread}/schedstat").split())}
        added = sum(max(wait - self._waits.get(thread, 0), 0) for thread, wait in waits.items()) / 1e9
        now = time.monotonic()
        self.totals["cpu_wait_seconds"] += min(added, now - self._noted)  # Threads may have waited side by side.
        self._waits, self._noted = waits, now

    def note_exit(self, used: resource.struct_rusage) -> None:
        """Take what the kernel says of the main process, and of all that it reaped."""
        self._raise_to(used.ru_utime + used.ru_stime, used.ru_maxrss * (1024 if sys.platform == "linux" else 1))

    def _raise_to(self, cpu_seconds: float, memory: int) -> None:
        self.totals["cpu_seconds"] = max(self.totals["cpu_seconds"], cpu_seconds)
        self.totals["peak_memory"] = max(self.totals["peak_memory"], memory)


def _unnamed_bytes(pids: list[int]) -> int:
    """The bytes in open files that no folder lists: deleted ones, temporary ones and those in memory."""
    sizes = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd")[:_MAX_OPEN_FILES]:
                with contextlib.suppress(FileNotFoundError):
                    details = os.stat(f"/proc/{pid}/fd/{descriptor}")
                    if stat.S_ISREG(details.st_mode) and not details.st_nlink:
                        sizes[details.st_dev, details.st_ino] = details.st_blocks * 512
    return sum(sizes.values())
