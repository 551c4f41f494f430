"""Has the kernel say which files have been touched, so that a large folder need not be read through after each call.

Each file has its own watch. One on its folder would miss a write through a hard link that is then removed.
"""

import contextlib
import os
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

if sys.platform == "linux":
    from inotify_simple import INotify, flags

    _CHANGES = flags.MODIFY | flags.ATTRIB | flags.CLOSE_WRITE | flags.MOVE_SELF | flags.DELETE_SELF
    _CHANGES |= flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO
    _MASK = _CHANGES | flags.ONESHOT | flags.DONT_FOLLOW

_in_use: set["Watches"] = set()


class Watches:
    """One rollout's watches. Each tells of one change, and is then gone. All methods block."""

    def __init__(self) -> None:
        self._inotify: Any = INotify()
        self._paths: dict[int, list[bytes]] = {}  # By watch. A file may have several names.
        self._room = 0
        _in_use.add(self)
        self._find_room()

    @classmethod
    def if_possible(cls) -> "Watches | None":
        """New watches, unless the system has none, or none to spare."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                if len(_in_use) < _share_of("max_user_instances"):
                    return cls()
        return None

    def add(self, folder: int, name: bytes, path: bytes) -> bool:
        """Watch an entry of an open folder, under the name `path`. Says whether that could be done."""
        if self._room <= 0:
            return False
        try:
            watch = self._inotify.add_watch(b"/proc/self/fd/%d/%b" % (folder, name), _MASK)
        except OSError:
            return False
        if (paths := self._paths.get(watch)) is None:
            self._paths[watch] = [path]
            self._room -= 1
        elif path not in paths[-1:]:
            paths.append(path)
        return True

    def take_touched(self) -> list[bytes] | None:
        """The paths whose watches have told of a change, or None if the kernel has lost count."""
        events = self._inotify.read(timeout=0)
        touched = [path for event in events for path in self._paths.pop(event.wd, ())]
        if overflowed := any(event.mask & flags.Q_OVERFLOW for event in events):
            self._paths.clear()
        self._find_room()
        return None if overflowed else touched

    def close(self) -> None:
        """Give them all back."""
        _in_use.discard(self)
        self._inotify.close()

    def _find_room(self) -> None:
        self._room = _share_of("max_user_watches") - sum(len(each._paths) for each in list(_in_use))


@cache
def see_through_overlays() -> bool:
    """Whether a write to an overlay's file is told to a watch on its upper folder."""
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 5)


@cache
def _share_of(limit: str) -> int:
    """Half of one of the user's limits. The rest is left to editors and the like."""
    return int(Path("/proc/sys/fs/inotify", limit).read_text()) // 2
