"""Makes the agent the parent of its boxes' inits, which crun leaves behind, and reaps what else comes to it that way.

They would otherwise pass to the machine's first process, which in many a container reaps nothing. A box cannot end
until all its processes are reaped.
"""

import asyncio
import contextlib
import ctypes
import os
import time

from envfleet.shell import processes

SWEEP_DELAY = 0.3  # A sweep looks at every child, and so at every box.
UNCLAIMED_SECONDS = 60  # Whatever part of the agent started a process has waited for it by then.
_BECOME_SUBREAPER = 36


class Orphans:
    """The processes below this one whose parents have ended. From now on they become its children."""

    def __init__(self) -> None:
        ctypes.CDLL(None).prctl(_BECOME_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        self._first_seen: dict[int, float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def sweep_soon(self) -> None:
        """Have the ended children reaped that the agent cannot have started, or has left unclaimed."""
        self._timer = self._timer or asyncio.get_running_loop().call_later(SWEEP_DELAY, self._sweep)

    def _sweep(self) -> None:
        self._timer, now = None, time.monotonic()
        earlier, self._first_seen = self._first_seen, {}
        for pid in processes.children(os.getpid()):
            with contextlib.suppress(ChildProcessError, ProcessLookupError):  # Another thread has waited for it.
                if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
                    continue
                since = earlier.get(pid, now)
                if _is_adopted(pid) or now - since >= UNCLAIMED_SECONDS:
                    os.waitpid(pid, os.WNOHANG)
                else:
                    self._first_seen[pid] = since


def _is_adopted(child: int) -> bool:
    """A process that the agent has started is in its PID namespace, and in its session or at the head of a new one."""
    return _depth(child) > _depth(os.getpid()) or os.getsid(child) not in (os.getsid(0), child)


def _depth(pid: int) -> int:
    """In how many PID namespaces a process is."""
    return len(processes.read(f"/proc/{pid}/status").partition(b"\nNSpid:")[2].partition(b"\n")[0].split())
