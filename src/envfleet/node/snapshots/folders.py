"""Opens the folders in a snapshot's paths. What they hold is the model's, so no link is ever followed."""

import itertools
import os
from collections.abc import Mapping

from envfleet.runtimes.box import SavedFolder
from envfleet.system.merging import OPEN_FOLDER

PARTS = b"parts"  # Entries under this name are a server's parts. They stay in memory, out of the box's reach.


class OpenFolders:
    """Keeps the folders on the way to the last path open, since the next one is usually near. Close it after use."""

    def __init__(self, tops: Mapping[bytes, SavedFolder]) -> None:
        self._tops = tops
        self._names: list[bytes] = []
        self._descriptors: list[int] = []
        self._last = b""

    def parent_of(self, path: bytes) -> tuple[int, bytes]:
        """The open folder that holds an entry, until the next call, and the entry's name in it."""
        folder, _, name = path.rpartition(b"/")
        if not folder:
            folder, name = name, b"."
        if folder != self._last:
            self._enter(folder)
        return self._descriptors[-1], name

    def close(self) -> None:
        """Close them all."""
        self._leave(0)

    def _enter(self, folder: bytes) -> None:
        names = folder.split(b"/")
        shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(names, self._names, strict=False))
        self._leave(len(list(shared)))
        for name in names[len(self._names) :]:
            if self._descriptors:
                self._descriptors.append(os.open(name, OPEN_FOLDER, dir_fd=self._descriptors[-1]))
            else:
                self._descriptors.append(os.open(self._tops[name].path, OPEN_FOLDER))
            self._names.append(name)
        self._last = folder

    def _leave(self, depth: int) -> None:
        self._last = b""
        while len(self._names) > depth:
            self._names.pop()
            os.close(self._descriptors.pop())


def top_of(path: bytes) -> bytes:
    """The name of the saved folder that a path lies in."""
    return path.partition(b"/")[0]


def shown(path: bytes) -> str:
    """A path as an error names it."""
    return repr(os.fsdecode(path.removeprefix(b"layer"))[:200])
