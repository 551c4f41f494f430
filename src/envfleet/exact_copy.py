"""Lists and copies a folder with nothing left out or changed: its modes, links and empty folders too.

A build sees all of those, and an image's key is made from them.
"""

import hashlib
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from envfleet.errors import SpecError

MAX_ENTRIES = 1_000_000
MAX_DEPTH = 64


class Entry(NamedTuple):
    """A file, a folder or a link. `name` is its place in a copy, and `path` where it is now."""

    name: str
    path: str
    details: os.stat_result

    @property
    def is_folder(self) -> bool:
        """Whether it is a folder, and not a link to one."""
        return stat.S_ISDIR(self.details.st_mode)

    @property
    def is_link(self) -> bool:
        """Whether it is a symbolic link."""
        return stat.S_ISLNK(self.details.st_mode)

    @property
    def mode(self) -> int:
        """Its permissions without the set-id bits, which a node must not be given. A link's differ between systems."""
        return 0o777 if self.is_link else self.details.st_mode & 0o777


def walk(path: str, name: str, details: os.stat_result) -> Iterator[Entry]:
    """An entry and then all that is below it, in order of name. Sockets, pipes and devices are left out."""
    entry = Entry(name, path, details)
    if entry.is_folder or entry.is_link or stat.S_ISREG(details.st_mode):
        yield entry
    if entry.is_folder:
        if name.count("/") > MAX_DEPTH:
            raise SpecError(f"{path} is over {MAX_DEPTH} folders deep.", hint="Pack it in an archive.")
        for child in sorted(os.listdir(path)):
            yield from walk(f"{path}/{child}", f"{name}/{child}", os.lstat(f"{path}/{child}"))


def listed(folder: Path, entries: Iterable[Entry]) -> list[Entry]:
    """These entries of a folder as a list. Raises SpecError if they are too many."""
    found = []
    for entry in entries:
        found.append(entry)
        if len(found) > MAX_ENTRIES:
            raise SpecError(f"{folder} holds over {MAX_ENTRIES:,} files.", hint="Split it, or fetch data in a build.")
    return found


def entries_of(folder: Path) -> list[Entry]:
    """All of a folder, which is itself named `.` and comes first."""
    return listed(folder, walk(str(folder), ".", folder.stat()))


def digest(entries: Iterable[Entry]) -> str:
    """A digest of names, kinds, modes and contents."""
    whole = hashlib.sha256()
    for entry in entries:
        mode, content = stat.S_IFMT(entry.details.st_mode) | entry.mode, hashlib.sha256()
        if entry.is_link:
            content.update(os.fsencode(os.readlink(entry.path)))
        elif not entry.is_folder:
            with open(entry.path, "rb", buffering=0) as file:
                while piece := file.read(2**16):
                    content.update(piece)
        whole.update(b"%b\0%o\0%b" % (os.fsencode(entry.name), mode, content.digest()))
    return whole.hexdigest()


def copy(entries: list[Entry], target: Path) -> None:
    """Make these entries in `target`. A folder must be listed before what it holds."""
    target.mkdir(parents=True, exist_ok=True)
    for entry in entries:
        path = f"{target}/{entry.name}"
        if entry.is_link:
            os.symlink(os.readlink(entry.path), path)
        elif entry.is_folder:
            os.makedirs(path, exist_ok=True)
        else:
            shutil.copyfile(entry.path, path)
    for entry in reversed(entries):  # Afterwards, since a folder may be read-only.
        if not entry.is_link:
            os.utime(f"{target}/{entry.name}", ns=(entry.details.st_mtime_ns,) * 2)
            os.chmod(f"{target}/{entry.name}", entry.mode)
