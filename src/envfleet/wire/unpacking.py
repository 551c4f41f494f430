"""Makes a folder from its stream, which `wire.packing` describes. No stream can make it write anywhere else."""

import os
from typing import Protocol

import msgspec

from envfleet.errors import WorkspaceError
from envfleet.system.merging import OPEN_FOLDER
from envfleet.wire.packing import LENGTH_SIZE, START, Entry, Kind, Tally
from envfleet.wire.streams import Chunk

MAX_HEADER = 2**16
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_decode = msgspec.msgpack.Decoder(Entry).decode


class Observer(Protocol):
    """What is shown each file as it is written."""

    def wrote(self, data: memoryview) -> None:
        """These are the next bytes of a file."""

    def finished(self, file: int) -> None:
        """The file with this descriptor is whole."""


class Unpacker:
    """Fills the new folder `draft`, which must be out of everyone else's reach, with files that belong to `owner`.

    An entry goes only in a folder that this stream has made, and never replaces another, so no link is followed.
    """

    def __init__(
        self, draft: str, owner: int | None = None, limit: int | None = None, observer: Observer | None = None
    ) -> None:
        os.mkdir(draft, 0o700)
        self._observer = observer
        self.links: list[Entry] = []
        self._top = os.open(draft, OPEN_FOLDER)
        self._owner, self._tally = owner, Tally(limit)
        self._folder_modes: dict[bytes, int] = {}
        self._files: set[bytes] = set()
        self._started = False
        self._unread = b""  # The beginning of a header.
        self._file, self._left = -1, 0  # The file that is being written, and how many bytes it lacks.

    def write(self, chunk: Chunk) -> None:
        """Take the next piece of the stream."""
        rest = memoryview(self._unread + chunk if self._unread else chunk)
        while rest and (used := self._take_content(rest) if self._left else self._take_header(rest)):
            rest = rest[used:]
        self._unread = bytes(rest)

    def finish(self) -> None:
        """Check that the stream was whole, and give the folders their modes."""
        if self._left or self._unread or not self._folder_modes:
            raise _malformed("it ends too soon")
        for path, mode in self._folder_modes.items():
            os.chmod(path or b".", mode & 0o777 | 0o500, dir_fd=self._top)
            self._give_away(path or b".")

    def close(self) -> None:
        """Let go of the draft, whole or not."""
        self._close_file()
        os.close(self._top)

    def _take_content(self, data: memoryview) -> int:
        written = os.write(self._file, data[: self._left])
        self._left -= written
        if self._observer is not None:
            self._observer.wrote(data[:written])
        if not self._left:
            self._finish_file()
        return written

    def _take_header(self, data: memoryview) -> int:
        """Act on the header that `data` begins with, and give its size, or 0 if more of it is to come."""
        if not self._started:
            if not START.startswith(data[: len(START)]):
                raise _malformed("it is in another format")
            self._started = len(data) >= len(START)
            return len(START) if self._started else 0
        end = LENGTH_SIZE + int.from_bytes(data[:LENGTH_SIZE])
        if end > MAX_HEADER:
            raise _malformed("a header is too long")
        if end > len(data):
            return 0
        try:
            self._make(_decode(data[LENGTH_SIZE:end]))
        except (ValueError, FileExistsError) as error:  # A bad header, a NUL, or a path that came twice.
            raise _malformed(str(error)[:200]) from None
        return end

    def _make(self, entry: Entry) -> None:
        self._tally.add(entry)
        path = entry.path
        if entry.kind is Kind.FOLDER and not path:
            self._folder_modes[path] = entry.mode
            return
        parent, _, name = path.rpartition(b"/")
        if parent not in self._folder_modes or name in (b"", b".", b"..") or path.startswith(b"/"):
            raise _malformed(f"{os.fsdecode(path)[:200]!r} is not in one of its folders")
        if entry.kind is Kind.FILE:
            self._begin_file(entry)
        elif entry.kind is Kind.FOLDER:
            os.mkdir(path, 0o700, dir_fd=self._top)
            self._folder_modes[path] = entry.mode
        elif entry.kind is Kind.LINK:
            os.symlink(entry.target, path, dir_fd=self._top)
            self._give_away(path)
            self.links.append(entry)
        elif entry.target in self._files:
            os.link(entry.target, path, src_dir_fd=self._top, dst_dir_fd=self._top)
        else:
            raise _malformed(f"{os.fsdecode(path)[:200]!r} is a hard link to none of its files")

    def _begin_file(self, entry: Entry) -> None:
        if entry.size < 0:
            raise _malformed("a size is negative")
        self._file, self._left = os.open(entry.path, _NEW_FILE, 0o600, dir_fd=self._top), entry.size
        self._files.add(entry.path)
        os.fchmod(self._file, entry.mode & 0o777 | 0o400)
        if self._owner is not None:
            os.fchown(self._file, self._owner, self._owner)
        if not entry.size:
            self._finish_file()

    def _finish_file(self) -> None:
        if self._observer is not None:
            self._observer.finished(self._file)
        self._close_file()

    def _close_file(self) -> None:
        file, self._file = self._file, -1
        if file >= 0:
            os.close(file)

    def _give_away(self, path: bytes) -> None:
        if self._owner is not None:
            os.chown(path, self._owner, self._owner, dir_fd=self._top, follow_symlinks=False)


def _malformed(why: str) -> WorkspaceError:
    """Damage on the way shows here before the checksum is reached, so it is the same fault."""
    return WorkspaceError(f"A folder's stream is malformed: {why}.", reason="checksum")
