"""Finds and kills the processes that a command started, by their marks, which `envfleet.marks` explains."""

import contextlib
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Container, Iterable, Iterator

KILL_SECONDS = 5
PAUSE = 0.002  # Between two looks at processes that were sent a signal.
RLIMIT_LOCKS = 10
_MAX_PROCESSES = 100_000


def mark_of(pid: int) -> int:
    """A process's mark. It is -1 if it has none, has gone, or is another user's."""
    try:
        return resource.prlimit(pid, RLIMIT_LOCKS)[0]
    except OSError:
        return -1


def marked(marks: Container[int]) -> list[int]:
    """The pids of the processes that have one of these marks."""
    if sys.platform != "linux":
        return []
    return [pid for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if mark_of(pid) in marks]


def with_descendants(roots: Iterable[int]) -> list[int]:
    """These pids and all below them, which finds a process that has changed its mark."""
    found = set(roots)
    queue = list(found)
    while queue and len(found) < _MAX_PROCESSES:
        new = set(children(queue.pop())) - found
        found |= new
        queue += new
    return sorted(found)


def children(pid: int) -> list[int]:
    """The pids of a process's children."""
    return [int(child) for thread in threads(pid) for child in read(f"{thread}/children").split()]


def threads(pid: int) -> list[str]:
    """The folders in /proc of a process's threads."""
    try:
        return [f"/proc/{pid}/task/{thread}" for thread in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def in_our_session(pid: int) -> bool:
    """Whether a process has stayed in this one's session, which it leaves by `setsid`."""
    try:
        return os.getsid(pid) == os.getsid(0)
    except OSError:
        return False


def is_pending(pid: int, number: int) -> bool:
    """Whether a process has yet to take a signal that was sent to it."""
    mask = read(f"/proc/{pid}/status").partition(b"\nShdPnd:")[2].partition(b"\n")[0]
    return bool(int(mask or b"0", 16) & 1 << (number - 1))


def read(path: str) -> bytes:
    """A file of /proc, which is empty where the process has gone."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def stat(folder: str) -> list[bytes]:
    """The fields after the name in a `stat` file: 0 is the state, 11 to 14 are CPU times, 17 counts the threads."""
    return read(f"{folder}/stat").rpartition(b") ")[2].split()


def kill(find: Callable[[], list[int]], unreaped: int = 0) -> bool:
    """Kill what `find` gives until none of it runs, and say whether all of it was killed.

    `unreaped` is a child whose exit code the caller will collect.
    """
    rounds = killing(find, lambda pid: pid != unreaped)
    while (all_killed := next(rounds)) is None:
        time.sleep(PAUSE)
    return all_killed


def killing(find: Callable[[], list[int]], may_reap: Callable[[int], bool]) -> Iterator[bool | None]:
    """The rounds of `kill`. Each gives None, for a pause, until the last says whether all was killed."""
    deadline = time.monotonic() + KILL_SECONDS
    killed: set[int] = set()
    refused: set[int] = set()
    while True:
        running = {pid for pid in find() if pid not in refused and not _has_ended(pid, may_reap(pid))}
        # One that has been sent SIGKILL runs no more of its code, however long it takes to go.
        if not running or (running <= killed and time.monotonic() > deadline):
            yield not refused
            return
        # All are stopped first, or a script could see its child die and go on to its next line.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            refused |= {pid for pid in sorted(running - killed) if not _signal(pid, number)}
        killed |= running
        if time.monotonic() > deadline + KILL_SECONDS:
            yield False
            return
        yield None


def _signal(pid: int, number: int) -> bool:
    """Send a signal, and say whether that was allowed."""
    try:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    except PermissionError:
        return False
    return True


def _has_ended(pid: int, reap: bool) -> bool:
    fields = stat(f"/proc/{pid}")
    if fields and (fields[0] not in (b"Z", b"X") or int(fields[17]) > 1):
        return False
    if reap:  # Without a sandbox, orphans become the server's children.
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)
    return True
