"""What /proc says of an image box's processes, by the node's pids."""

import contextlib
import os
import re
import stat
from collections.abc import Container, Iterable, Iterator

from envfleet.shell import processes

_MARK = re.compile(rb"Max file locks +(\d+)")


def mark_of(pid: int) -> int:
    """A process's mark, or -1. Unlike prlimit(2), this needs no capability for another user's process."""
    found = _MARK.search(processes.read(f"/proc/{pid}/limits"))
    return int(found[1]) if found else -1


def with_marks(pids: Iterable[int], marks: Container[int]) -> list[int]:
    """Those that have one of these marks, and all below them."""
    return processes.with_descendants(pid for pid in pids if mark_of(pid) in marks)


def mounts_of(pid: int) -> str:
    """The name of a process's mount namespace, or "" if it has ended."""
    try:
        return os.readlink(f"/proc/{pid}/ns/mnt")
    except OSError:
        return ""


def held_memory(pids: Iterable[int]) -> int:
    """The bytes that they hold besides cached files, each with its part of what it shares."""
    rollups = (processes.read(f"/proc/{pid}/smaps_rollup") for pid in pids)
    return 1024 * sum(int(size) for text in rollups for size in re.findall(rb"Pss_(?:Anon|Shmem): +(\d+)", text))


def cpu_seconds(pids: Iterable[int]) -> float:
    """Their CPU time, with that of their children that have ended."""
    return sum(int(ticks) for pid in pids for ticks in processes.stat(f"/proc/{pid}")[11:15]) / os.sysconf("SC_CLK_TCK")


def cpu_waits(pids: Iterable[int]) -> dict[str, float]:
    """For each of their threads, the seconds that it has waited for a CPU."""
    counts = {
        thread: processes.read(f"{thread}/schedstat").split() for pid in pids for thread in processes.threads(pid)
    }
    return {thread: int(fields[1]) / 1e9 for thread, fields in counts.items() if fields}


def open_files(pids: Iterable[int]) -> Iterator[os.stat_result]:
    """The details of each of their descriptors."""
    for pid in pids:
        with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
            for descriptor in descriptors:
                with contextlib.suppress(OSError):
                    yield descriptor.stat()


def unnamed_bytes(files: Iterable[os.stat_result]) -> int:
    """The size of those of these files that no folder lists."""
    unnamed = (file for file in files if stat.S_ISREG(file.st_mode) and not file.st_nlink)
    return sum({(file.st_dev, file.st_ino): file.st_blocks * 512 for file in unnamed}.values())
