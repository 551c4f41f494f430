"""Finds what has changed in a box's folders since they were last scanned."""

import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Container, Mapping
from typing import NamedTuple

from blake3 import blake3

from envfleet.errors import Unsaveable
from envfleet.node.snapshots import watches
from envfleet.node.snapshots.folders import OpenFolders, shown, top_of
from envfleet.runtimes.box import SavedFolder
from envfleet.system.merging import OPEN_FOLDER
from envfleet.wire.entries import CHUNK, Entry
from envfleet.wire.packing import MAX_DEPTH
from envfleet.wire.protocol import MAX_ENTRIES

WATCHED_ABOVE = 200  # Fewer entries are quicker to look at than to watch.
MAX_ATTRIBUTES = 4096  # Bytes of one entry's extended attributes.
READ_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | getattr(os, "O_NOATIME", 0)
# In nanoseconds. A file's times move in steps, so one that has just changed may change again and keep its times.
_CLOCK_STEP, _SECOND = 20_000_000, 1_000_000_000
# The others of an overlay's attributes are about this node's disk, as a security label is about its policy.
_OVERLAY = ("trusted.overlay.", "user.overlay.")
_PORTABLE = ("opaque", "redirect", "metacopy", "whiteout", "whiteouts", "protattr")
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)

Stamp = tuple[int, int, int, int]


def stamp_of(details: os.stat_result) -> Stamp:
    """What differs once an entry has changed in any way."""
    return details.st_ino, details.st_size, details.st_mtime_ns, details.st_ctime_ns


def is_settled(stamp: Stamp, now: int) -> bool:
    """Whether any change after the time `now` would give the entry another stamp."""
    changed = stamp[-1]
    return now - changed > (_CLOCK_STEP if changed % _SECOND else 2 * _SECOND)


class Content(NamedTuple):
    """What reading a file would find."""

    size: int
    chunks: tuple[bytes, ...]
    attributes: dict[bytes, bytes] | None = None


class Stopped(Exception):
    """The scan was told to stop."""


class Scanner:
    """What a box's folders held when they were last scanned, and what of that is news. `scan` and `close` block.

    A scan that raises leaves what it did not finish to the next. No file or link may name the path `unmovable`.
    """

    def __init__(self, max_bytes: int, unmovable: bytes = b"") -> None:
        self.entries: dict[bytes, Entry] = {}
        self.must_stop = False
        self.known_files: dict[Stamp, Content] = {}  # The next scan need not read files with these stamps.
        self._max_bytes, self._unmovable = max_bytes, unmovable
        self._tops: Mapping[bytes, SavedFolder] = {}
        self._stamps: dict[bytes, Stamp] = {}  # Of those entries that are as they were read, if this is unchanged.
        self._inside: dict[bytes, tuple[int, set[bytes]]] = {}  # Each folder's inode, and the names in it.
        self._unwatched: set[bytes] = set()
        self._mapped: Container[bytes] = frozenset()
        self._news: dict[bytes, bool] = {}  # Whether each path that has changed had an entry before.
        self._bytes = self._began = 0
        self._watches: watches.Watches | None = None
        self._may_watch = True

    def scan(self, tops: Mapping[bytes, SavedFolder], mapped: Container[bytes] = frozenset()) -> None:
        """Bring `entries` up to date with these folders. Raises `Unsaveable` for what a snapshot cannot hold.

        Files with the `mapped` names are read now and next time: a write through memory shows in no time and no watch.
        """
        self._tops, self._mapped, self._began = tops, mapped or frozenset(), time.time_ns()
        for path in (path for path in self.entries if path.rpartition(b"/")[2] in mapped) if mapped else ():
            self._stamps.pop(path, None)
            self._unwatched.add(path)
        self._may_watch = not any(top.layer for top in tops.values()) or watches.see_through_overlays()
        self._unwatched.update(tops.keys() - self.entries.keys())
        if self._watches is not None:
            touched = self._watches.take_touched()
            self._unwatched.update(self.entries if touched is None else touched)
        with contextlib.closing(OpenFolders(tops)) as folders:
            for path in sorted(self._unwatched):  # A folder comes before what it holds.
                if path not in self.entries and path not in tops:
                    self._unwatched.discard(path)
                    continue
                try:
                    self._look(*folders.parent_of(path), path, tops[top_of(path)].layer)
                except OSError as error:
                    raise Unsaveable(f"{shown(path)} could not be read ({error.strerror})") from None
        self.known_files = {}
        if self._bytes > self._max_bytes:
            raise self._too_large()

    def take_news(self) -> tuple[list[Entry], list[bytes]]:
        """The entries that have changed, and the paths of those replaced or gone, since this was last called."""
        news, self._news = self._news, {}
        changed = [self.entries[path] for path in sorted(news) if path in self.entries]
        return changed, [path for path, had_entry in news.items() if had_entry]

    def close(self) -> None:
        """Let go of its watches."""
        if self._watches is not None:
            self._watches.close()

    def _look(self, folder: int, name: bytes, path: bytes, in_layer: bool) -> None:
        """Update one entry of an open folder. A new folder is read all the way down."""
        if self.must_stop:
            raise Stopped
        if self._watches is None and self._may_watch and len(self.entries) > WATCHED_ABOVE:
            self._watches = watches.Watches.if_possible()
            self._may_watch = self._watches is not None
        # The watch comes first, so that no change falls between it and the reading.
        is_watched = self._watches is not None and self._watches.add(folder, name, path)
        self._unwatched.add(path)
        try:
            details = os.lstat(name, dir_fd=folder)
            if (stamp := stamp_of(details)) != self._stamps.get(path):
                self._stamps.pop(path, None)
                self._read(folder, name, path, in_layer, details)
                if is_settled(stamp, self._began) and name not in self._mapped:
                    self._stamps[path] = stamp
        except OSError as error:
            if error.errno not in _GONE or name == b".":
                raise Unsaveable(f"{shown(path)} could not be read ({error.strerror})") from None
            self._forget(path)
        else:
            if is_watched and name not in self._mapped:
                self._unwatched.discard(path)

    def _read(self, folder: int, name: bytes, path: bytes, in_layer: bool, details: os.stat_result) -> None:
        mode = details.st_mode
        # In another user's folder, root's folders are those that the sandbox has made to mount things at.
        of_sandbox = stat.S_ISDIR(mode) and details.st_uid == 0 and self._tops[top_of(path)].owner is not None
        owner = (details.st_uid, details.st_gid) if in_layer or of_sandbox else None
        entry = Entry(path, mode, details.st_mtime_ns, owner)
        if path in self._inside and not (stat.S_ISDIR(mode) and self._inside[path][0] == details.st_ino):
            self._forget_inside(path)
        if stat.S_ISREG(mode):
            self._read_file(folder, name, entry, details)
        elif stat.S_ISDIR(mode):
            self._read_folder(folder, name, entry, details.st_ino)
            return
        elif stat.S_ISLNK(mode):
            entry.link_target = os.readlink(name, dir_fd=folder)
            self._check_movable(path, entry.link_target)
        elif details.st_rdev:  # A device with no number is how a layer records a deletion.
            raise Unsaveable(f"{shown(path)} is a device")
        if details.st_nlink > 1 and not stat.S_ISCHR(mode):
            entry.inode = details.st_ino
        self._keep(entry)

    def _read_file(self, folder: int, name: bytes, entry: Entry, details: os.stat_result) -> None:
        old = self.entries.get(entry.path)
        # Other files may be about to go from the total, so the exact check comes at the end of the scan.
        if details.st_size > self._max_bytes or self._bytes - (old.size if old else 0) > 2 * self._max_bytes:
            raise self._too_large()
        if (content := self.known_files.get(stamp_of(details))) is not None and name not in self._mapped:
            entry.size, entry.chunks, entry.attributes = content
            return
        file = os.open(name, READ_FILE, dir_fd=folder)
        try:
            entry.attributes = _attributes(file, entry.path)
            chunks, last = [], b""
            while entry.size < details.st_size and (data := os.read(file, min(CHUNK, details.st_size - entry.size))):
                if self.must_stop:
                    raise Stopped
                if self._unmovable and not name.endswith(b".pyc"):  # Python mends the path in those as it loads them.
                    self._check_movable(entry.path, last[-len(self._unmovable) :] + data)
                chunks.append(blake3(data).digest())
                entry.size, last = entry.size + len(data), data
            entry.chunks = tuple(chunks)
        finally:
            os.close(file)

    def _read_folder(self, parent: int, name: bytes, entry: Entry, inode: int) -> None:
        path = entry.path
        if path.count(b"/") > MAX_DEPTH:
            raise Unsaveable(f"{shown(path)} is over {MAX_DEPTH} folders deep")
        folder = os.open(name, OPEN_FOLDER, dir_fd=parent)
        try:
            entry.attributes = _attributes(folder, path)
            self._keep(entry)
            known = self._inside.setdefault(path, (inode, set()))[1]
            names = set(map(os.fsencode, os.listdir(folder)))
            for gone in known - names:
                self._forget(b"%b/%b" % (path, gone))
            in_layer = self._tops[top_of(path)].layer
            for new in names - known:
                self._look(folder, new, b"%b/%b" % (path, new), in_layer)
        finally:
            os.close(folder)

    def _keep(self, entry: Entry) -> None:
        if (old := self.entries.get(entry.path)) is None:
            if len(self.entries) >= MAX_ENTRIES:
                raise Unsaveable(f"it has over {MAX_ENTRIES:,} files and folders")
            parent, _, name = entry.path.rpartition(b"/")
            if parent:
                self._inside[parent][1].add(name)
        if entry != old:
            self._bytes += entry.size - (old.size if old else 0)
            self.entries[entry.path] = entry
            self._news.setdefault(entry.path, old is not None)

    def _forget(self, path: bytes) -> None:
        self._unwatched.discard(path)
        if (entry := self.entries.pop(path, None)) is None:
            return
        self._forget_inside(path)
        parent, _, name = path.rpartition(b"/")
        self._inside[parent][1].discard(name)
        self._stamps.pop(path, None)
        self._bytes -= entry.size
        self._news.setdefault(path, True)

    def _forget_inside(self, path: bytes) -> None:
        if path in self._inside:
            for name in list(self._inside[path][1]):
                self._forget(b"%b/%b" % (path, name))
            del self._inside[path]

    def _check_movable(self, path: bytes, content: bytes) -> None:
        if self._unmovable and self._unmovable in content:
            raise Unsaveable(f"{shown(path)} holds the workspace's path, which only a sandbox keeps the same")

    def _too_large(self) -> Unsaveable:
        return Unsaveable(f"its files are over `limits.workspace`, of {self._max_bytes:,} bytes, if holes are counted")


def _attributes(descriptor: int, path: bytes) -> dict[bytes, bytes] | None:
    if sys.platform != "linux":
        return None
    try:
        names = os.listxattr(descriptor)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return None
    if not names:
        return None
    found = {os.fsencode(name): os.getxattr(descriptor, name) for name in names if _is_portable(name)}
    if sum(len(name) + len(value) for name, value in found.items()) > MAX_ATTRIBUTES:
        raise Unsaveable(f"{shown(path)} has over {MAX_ATTRIBUTES:,} bytes of extended attributes")
    return found or None


def _is_portable(attribute: str) -> bool:
    if attribute.startswith(_OVERLAY):
        return attribute.rpartition(".")[2] in _PORTABLE
    return not attribute.startswith("security.") or attribute == "security.capability"
