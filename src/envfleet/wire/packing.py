"""A folder as one stream of bytes. It is not tar, since Python's `tarfile` takes ten times as long as `tar` does.

After `START` come the entries, each after the folder that holds it. An entry is the length of its header, the header in
msgpack, and a file's content. Times and owners are left out, so that equal folders give equal streams.
"""

import enum
import errno
import os
import stat
from collections.abc import Callable, Generator, Iterator
from itertools import islice

import msgspec

from envfleet.errors import LimitExceeded
from envfleet.wire.protocol import MAX_ENTRIES, encode
from envfleet.wire.streams import CHUNK

START = b"envfleet folder 1\n"
LENGTH_SIZE = 4
MAX_DEPTH = 128
MAX_PATH_BYTES = 64 * 2**20  # Of all entries together.
_LEAST_SIZE = 512  # What an entry counts for against `limits.workspace`, as it does once it is on the disk.

Chunks = Generator[bytes, None, None]


class Kind(enum.IntEnum):
    """What an entry is."""

    FOLDER = 0
    FILE = 1
    LINK = 2
    HARD_LINK = 3


class Entry(msgspec.Struct, array_like=True, gc=False):
    """One header. The top folder's path is empty. `target` is a link's text, or the path of a hard link's file."""

    kind: Kind
    path: bytes
    mode: int = 0
    size: int = 0
    target: bytes = b""


class Tally:
    """Counts a folder's entries against the limits. `limit` is the most bytes that it may take, if that is known."""

    def __init__(self, limit: int | None) -> None:
        self.size = 0
        self._limit, self._entries, self._path_bytes = limit, 0, 0

    def add(self, entry: Entry) -> None:
        """Count an entry, or raise if it is one too many."""
        self._entries += bool(entry.path)
        self._path_bytes += len(entry.path) + len(entry.target)
        self.size += max(entry.size, _LEAST_SIZE)
        if self._entries > MAX_ENTRIES:
            raise _too_large(f"has over {MAX_ENTRIES:,} entries")
        if entry.path.count(b"/") >= MAX_DEPTH:
            raise _too_large(f"is over {MAX_DEPTH} levels deep")
        if self._path_bytes > MAX_PATH_BYTES:
            raise _too_large(f"has over {MAX_PATH_BYTES >> 20} MiB of paths")
        if self._limit is not None and self.size > self._limit:
            message = f"The folder is over the workspace limit of {self._limit:,} bytes."
            raise LimitExceeded(message, hint="Raise `limits.workspace` in the spec.", reason="size")


class Contents:
    """A folder's entries, in the order in which a walk finds them."""

    def __init__(self, limit: int | None = None) -> None:
        self.entries: list[Entry] = []
        self.tally = Tally(limit)
        self._first_paths: dict[tuple[int, int], bytes] = {}

    def add_folder(self, path: bytes, details: os.stat_result) -> None:
        """Note a folder, before what it holds."""
        self._add(Entry(Kind.FOLDER, path, details.st_mode & 0o777))

    def add_file(self, path: bytes, details: os.stat_result, followed: bool = False) -> None:
        """Note a file. One that was reached by following a link is a copy, and so is no other's hard link."""
        if details.st_nlink > 1 and not followed:
            first = self._first_paths.setdefault((details.st_dev, details.st_ino), path)
            if first != path:
                return self._add(Entry(Kind.HARD_LINK, path, target=first))
        self._add(Entry(Kind.FILE, path, details.st_mode & 0o777, details.st_size))

    def add_link(self, path: bytes, target: bytes) -> None:
        """Note a symbolic link."""
        self._add(Entry(Kind.LINK, path, target=target))

    def _add(self, entry: Entry) -> None:
        self.tally.add(entry)
        self.entries.append(entry)


def sorted_names(folder: str | int) -> list[str]:
    """The names in a folder, unless it holds too many."""
    with os.scandir(folder) as found:
        names = sorted(entry.name for entry in islice(found, MAX_ENTRIES + 1))
    if len(names) > MAX_ENTRIES:
        raise _too_large(f"has over {MAX_ENTRIES:,} entries")
    return names


def stays_inside(path: bytes, target: bytes) -> bool:
    """Whether a link at this path leads inside the top folder, provided that the same is true of the other links.

    A `..` after a name does not count as staying, since that name may be, or become, a link to a higher folder.
    """
    parts = [part for part in target.split(b"/") if part not in (b"", b".")]
    ups = parts.count(b"..")
    return not target.startswith(b"/") and b".." not in parts[ups:] and ups <= path.count(b"/")


def pack(entries: list[Entry], open_file: Callable[[bytes], int], limit: int | None = None) -> Chunks:
    """The stream after `START`, in chunks. A file is read at the size that it has when `open_file` opens it."""
    tally, pieces, size = Tally(limit), [], 0
    for entry in entries:
        for piece in _file(entry, open_file, tally) if entry.kind is Kind.FILE else [_header(entry)]:
            pieces.append(piece)
            if (size := size + len(piece)) >= CHUNK:
                yield b"".join(pieces)
                pieces, size = [], 0
    if pieces:
        yield b"".join(pieces)


def _file(entry: Entry, open_file: Callable[[bytes], int], tally: Tally) -> Iterator[bytes]:
    file = open_file(entry.path)
    try:
        details = os.fstat(file)
        if not stat.S_ISREG(details.st_mode):
            raise OSError(errno.EINVAL, "It is no longer a file", os.fsdecode(entry.path))
        left = details.st_size
        tally.add(entry := Entry(Kind.FILE, entry.path, entry.mode, left))
        yield _header(entry)
        while left:
            if not (piece := os.read(file, min(left, CHUNK))):
                raise OSError(errno.EIO, "It shrank while it was read", os.fsdecode(entry.path))
            left -= len(piece)
            yield piece
    finally:
        os.close(file)


def _header(entry: Entry) -> bytes:
    packed = encode(entry)
    return len(packed).to_bytes(LENGTH_SIZE) + packed


def _too_large(how: str) -> LimitExceeded:
    return LimitExceeded(f"The folder {how}.", hint="Pack it into an archive, and copy that.", reason="size")
