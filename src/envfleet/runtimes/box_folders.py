"""The folders of a node's boxes. Those that a box left untouched are kept for the next."""

import contextlib
import itertools
import os
from pathlib import Path
from typing import NamedTuple

from envfleet.system import tree

_numbers = itertools.count(1)
Stamp = tuple[int, int]  # When a folder was last changed, and its mode.


class BoxFolder(NamedTuple):
    """One box's folder, and the stamps that the two in it had while they were new."""

    name: str
    path: str
    stamps: tuple[Stamp, ...]

    @property
    def inner(self) -> tuple[str, str]:
        """Its workspace and its /tmp."""
        return f"{self.path}/workspace", f"{self.path}/tmp"


class BoxFolders:
    """Makes folders under `top`."""

    def __init__(self, top: Path) -> None:
        self.top = top
        self._spare: list[BoxFolder] = []
        self._closed = False

    def take(self, owner: int | None) -> BoxFolder:
        """A folder with an empty workspace and /tmp, which belong to `owner`. Raises OSError if it cannot be made.

        Every call must name the same owner, since a spare folder keeps its first.
        """
        if self._spare:
            return self._spare.pop()
        name = str(next(_numbers))
        folder = BoxFolder(name, f"{self.top}/{name}", ())
        os.mkdir(folder.path)
        for inner in folder.inner:
            os.mkdir(inner)
            if owner is not None:
                os.chown(inner, owner, owner)
        return folder._replace(stamps=_stamps(folder))

    def keep_if_untouched(self, folder: BoxFolder) -> bool:
        """Take back a folder in which nothing runs any more, if it is as new. Says whether it was."""
        with contextlib.suppress(OSError):
            # The kernel's clock is coarse, so a file may have come in the tick in which the folder was made.
            if not self._closed and _stamps(folder) == folder.stamps and not any(map(os.listdir, folder.inner)):
                self._spare.append(folder)
                return True
        return False

    def close(self) -> None:
        """Remove the spare folders, and keep no more."""
        self._closed = True
        while self._spare:
            folder = self._spare.pop()
            tree.remove_if_empty(*folder.inner, folder.path)


def _stamps(folder: BoxFolder) -> tuple[Stamp, ...]:
    return tuple((status.st_ctime_ns, status.st_mode) for status in map(os.stat, folder.inner))
