"""Writes a snapshot's files into the empty folders of a box in which nothing runs yet."""

import contextlib
import os
import stat
from collections import deque
from collections.abc import Mapping

from blake3 import blake3

from envfleet.errors import Unsaveable
from envfleet.node.snapshots.folders import PARTS, OpenFolders, shown, top_of
from envfleet.node.snapshots.scanner import Content, Stamp, stamp_of
from envfleet.runtimes.box import SavedFolder
from envfleet.system.merging import OPEN_FOLDER
from envfleet.wire.entries import CHUNK, ZEROS, Entry

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW


class Restorer:
    """Takes entries in the order of their paths, and their chunks in the same order. Every method blocks.

    No chunk is given for a hole, or for the second name of a file. Raises OSError if the node cannot write, and
    `Unsaveable` if the snapshot does not fit this box.
    """

    def __init__(self) -> None:
        self.parts: dict[str, bytes] = {}
        self.files: dict[Stamp, Content] = {}  # As `Scanner.known_files`.
        self._tops: Mapping[bytes, SavedFolder] = {}
        self._entries: deque[Entry] = deque()
        self._chunks: deque[bytes] = deque()
        self._written = 0  # Chunks of the first of `_entries`.
        self._done: list[Entry] = []
        self._first_names: dict[int, bytes] = {}  # By inode.

    def add(self, tops: Mapping[bytes, SavedFolder], entries: list[Entry], chunks: list[bytes]) -> None:
        """Write as much as has come."""
        self._tops = tops
        self._entries += entries
        self._chunks += chunks
        with contextlib.closing(OpenFolders(tops)) as folders:
            while self._entries and self._write(self._entries[0], folders):
                self._done.append(self._entries.popleft())

    def finish(self) -> None:
        """Give the folders their modes and times, which writing in them would have been barred by or changed."""
        if self._entries or self._chunks:
            raise Unsaveable("its snapshot is not whole")
        with contextlib.closing(OpenFolders(self._tops)) as folders:
            for entry in (entry for entry in reversed(self._done) if stat.S_ISDIR(entry.mode)):
                parent, name = folders.parent_of(entry.path)
                folder = os.open(name, OPEN_FOLDER, dir_fd=parent)
                try:
                    self._describe(folder, entry)
                finally:
                    os.close(folder)

    def check_kept(self, found: Mapping[bytes, Entry]) -> None:
        """Raise `Unsaveable` unless the files that are `found` now are those that were written, and mend their times.

        An environment's code runs again as it is imported. It may only have added to /tmp, as many libraries do.
        """
        written = {entry.path: entry for entry in self._done if top_of(entry.path) != PARTS}
        differing = [path for path in found.keys() - written.keys() if top_of(path) != b"tmp"]
        with contextlib.closing(OpenFolders(self._tops)) as folders:
            for path, old in written.items():
                if (new := found.get(path)) is None or _content_of(new) != _content_of(old):
                    differing.append(path)
                elif new.mtime != old.mtime:
                    folder, name = folders.parent_of(path)
                    os.utime(name, ns=(old.mtime, old.mtime), dir_fd=folder, follow_symlinks=False)
        if differing:
            raise Unsaveable(f"the environment's code writes {shown(min(differing))} as it is imported, not in `setup`")

    def _write(self, entry: Entry, folders: OpenFolders) -> bool:
        """Says whether the entry is done, or waits for more chunks."""
        if (top := top_of(entry.path)) == PARTS:
            return self._keep_part(entry)
        if top not in self._tops or b"/../" in entry.path + b"/":
            raise Unsaveable(f"its snapshot holds {shown(entry.path)}, which this box has no place for")
        folder, name = folders.parent_of(entry.path)
        if entry.inode and (first := self._first_names.setdefault(entry.inode, entry.path)) != entry.path:
            with contextlib.closing(OpenFolders(self._tops)) as others:
                source, old_name = others.parent_of(first)
                os.link(old_name, name, src_dir_fd=source, dst_dir_fd=folder, follow_symlinks=False)
        elif stat.S_ISREG(entry.mode):
            return self._write_file(folder, name, entry)
        elif stat.S_ISDIR(entry.mode):
            if entry.path != top:
                os.mkdir(name, 0o700, dir_fd=folder)
        else:
            self._write_special(folder, name, entry)
        return True

    def _write_file(self, folder: int, name: bytes, entry: Entry) -> bool:
        if not self._written and not self._can_go_on(entry):
            return False
        file = os.open(name, os.O_WRONLY | os.O_NOFOLLOW if self._written else _NEW_FILE, 0o600, dir_fd=folder)
        try:
            while self._written < len(entry.chunks):
                if not self._can_go_on(entry):
                    return False
                offset, data = self._written * CHUNK, memoryview(self._next_chunk(entry))
                if not data:
                    os.ftruncate(file, offset + CHUNK)
                while data:
                    count = os.pwrite(file, data, offset)
                    offset, data = offset + count, data[count:]
            self._written = 0
            self._describe(file, entry)
            self.files[stamp_of(os.fstat(file))] = Content(entry.size, entry.chunks, entry.attributes)
            return True
        finally:
            os.close(file)

    def _write_special(self, folder: int, name: bytes, entry: Entry) -> None:
        if stat.S_ISLNK(entry.mode):
            os.symlink(entry.link_target, name, dir_fd=folder)
        else:
            os.mknod(name, stat.S_IFMT(entry.mode), dir_fd=folder)
        if (owner := self._owner_of(entry)) is not None:
            os.chown(name, *owner, dir_fd=folder, follow_symlinks=False)
        if not stat.S_ISLNK(entry.mode):
            os.chmod(name, stat.S_IMODE(entry.mode), dir_fd=folder)
        os.utime(name, ns=(entry.mtime, entry.mtime), dir_fd=folder, follow_symlinks=False)

    def _keep_part(self, entry: Entry) -> bool:
        if sum(digest != ZEROS for digest in entry.chunks) > len(self._chunks):
            return False
        pieces = [self._next_chunk(entry) or bytes(CHUNK) for _ in entry.chunks]
        self.parts[entry.path.partition(b"/")[2].decode()], self._written = b"".join(pieces), 0
        return True

    def _can_go_on(self, entry: Entry) -> bool:
        return bool(self._chunks) or not entry.chunks or entry.chunks[self._written] == ZEROS

    def _next_chunk(self, entry: Entry) -> bytes:
        """It is empty for a hole."""
        digest = entry.chunks[self._written]
        self._written += 1
        if digest == ZEROS:
            return b""
        if blake3(data := self._chunks.popleft()).digest() != digest:
            raise Unsaveable(f"the stored copy of {shown(entry.path)} is damaged")
        return data

    def _describe(self, descriptor: int, entry: Entry) -> None:
        if (owner := self._owner_of(entry)) is not None:  # First, since it takes away setuid bits and capabilities.
            os.fchown(descriptor, *owner)
        for name, value in (entry.attributes or {}).items():
            os.setxattr(descriptor, name, value)
        os.fchmod(descriptor, stat.S_IMODE(entry.mode))
        os.utime(descriptor, ns=(entry.mtime, entry.mtime))

    def _owner_of(self, entry: Entry) -> tuple[int, int] | None:
        top = self._tops[top_of(entry.path)]
        if top.layer:
            return entry.owner
        return None if top.owner is None else entry.owner or (top.owner, top.owner)


def _content_of(entry: Entry) -> object:
    return stat.S_IFMT(entry.mode), entry.chunks, entry.link_target
