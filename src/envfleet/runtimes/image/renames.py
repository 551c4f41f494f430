"""Tells whether a file has been renamed, even if it has its old name again."""

import contextlib
import ctypes
import functools
import os
import threading

from envfleet.errors import RolloutLost

_WHEN_RENAMED, _ONCE = 0x800, 0x80000000
_libc = ctypes.CDLL(None, use_errno=True)
_opening = threading.Lock()


def stamp(descriptor: int) -> int:
    """A number for an open file, folder or link, which stays the same until that is renamed. Raises `RolloutLost`.

    It is that of an inotify watch, which the first rename ends. So does the end of the file, or of its box.
    """
    with _opening:
        watches = _watches()
    with contextlib.suppress(BlockingIOError):
        os.read(watches, 2**16)  # The events are of no use, and would stay in the kernel's memory.
    path = f"/proc/self/fd/{descriptor}".encode()
    return _checked(_libc.inotify_add_watch(watches, path, ctypes.c_uint32(_WHEN_RENAMED | _ONCE)))


@functools.cache
def _watches() -> int:
    """One instance serves all boxes, since by default a user may have only 128."""
    return _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))


def _checked(result: int) -> int:
    if result < 0:
        message = f"The node could not watch the reward's files: {os.strerror(ctypes.get_errno())}."
        raise RolloutLost(message, hint="Raise the sysctls under fs.inotify.", reason="overloaded")
    return result
