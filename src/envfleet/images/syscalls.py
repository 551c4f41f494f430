"""The system calls for mounts and namespaces that `os` lacks. Only the standard library is used, as jail.py needs.

Each raises OSError. A `step` is what its message begins with.
"""

import ctypes
import os

# The flags of unshare(2) and setns(2), and those of mount(2).
OWN_FOLDERS, NEW_MOUNTS, NEW_USERS, NEW_PIDS, NEW_NETWORK = 0x200, 0x20000, 0x10000000, 0x20000000, 0x40000000
READ_ONLY, NO_SUID, NO_DEVICES, NO_PROGRAMS, REMOUNT = 0x1, 0x2, 0x4, 0x8, 0x20
BIND, RECURSIVE, PRIVATE, FOLLOWER = 0x1000, 0x4000, 0x40000, 0x80000
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_HERE, _COPY, _WITH_INNER_MOUNTS, _NO_PATH, _FROM_DESCRIPTOR = -100, 0x1, 0x8000, 0x1000, 0x4
_ID_MAPPED = 0x100000
_libc = ctypes.CDLL(None, use_errno=True)


def call(step: str, function: str, *args: object) -> int:
    """Call a function of the C library."""

    def c_value(value: object) -> object:
        if isinstance(value, str):
            return os.fsencode(value)
        return ctypes.c_long(value) if isinstance(value, int) else value

    result: int = getattr(_libc, function)(*map(c_value, args))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{step}: {os.strerror(number)}")
    return result


def mount(step: str, source: str, place: str, kind: str | None, flags: int, options: str | None = None) -> None:
    """Mount a file system, or change a mount."""
    call(step, "mount", source, place, kind, flags, options)


def copy_mount(path: str, *, recursive: bool = False) -> int:
    """The descriptor of a new mount of this folder, which is attached nowhere."""
    flags = _COPY | os.O_CLOEXEC | (_WITH_INNER_MOUNTS if recursive else 0)
    return call(f"copying the mount of {path}", "syscall", _OPEN_TREE, _HERE, path, flags)


def make_read_only(copy: int) -> None:
    """Make a copied mount read-only."""
    _set_attributes("making a mount read-only", copy, READ_ONLY, 0)


def map_ids(step: str, copy: int, user_namespace: int) -> None:
    """Have a copied mount show its files' ids as this namespace maps them."""
    _set_attributes(step, copy, _ID_MAPPED, user_namespace)


def attach(copy: int, place: str) -> None:
    """Show a copied mount at a place that exists."""
    call(f"mounting {place}", "syscall", _MOVE_MOUNT, copy, "", _HERE, place, _FROM_DESCRIPTOR)


def _set_attributes(step: str, copy: int, attributes: int, user_namespace: int) -> None:
    request = (ctypes.c_uint64 * 4)(attributes, 0, 0, user_namespace)
    call(step, "syscall", _MOUNT_SETATTR, copy, "", _NO_PATH, request, ctypes.sizeof(request))
