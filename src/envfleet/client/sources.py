"""What an upload is read from: bytes, a local file or a local folder."""

import contextlib
import io
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from blake3 import blake3

from envfleet.errors import LimitExceeded, WorkspaceError
from envfleet.wire import packing
from envfleet.wire.protocol import PIECE, encode

_SAMPLE = 16 * 2**10


@dataclass(frozen=True)
class FileSource:
    """A file's content. Its outline is of its size and its two ends."""

    content: Path | bytes
    size: int
    outline: str
    beginning: bytes

    def open(self) -> IO[bytes]:
        """The content, to be read from its start."""
        return _open(self.content)

    def digest(self) -> str:
        """Read the content, and give its hash."""
        digest, left = blake3(), self.size
        with local_errors(self.content), self.open() as file:
            while chunk := file.read(min(left, PIECE)):
                digest.update(chunk)
                left -= len(chunk)
        return digest.hexdigest()


@dataclass(frozen=True)
class FolderSource:
    """A folder's entries. Its outline is of their names, modes and sizes."""

    content: Path
    size: int
    outline: str
    entries: list[packing.Entry]

    def chunks(self) -> packing.Chunks:
        """The folder's stream after `packing.START`."""
        top = os.fsencode(self.content) + b"/"
        with local_errors(self.content):
            yield from packing.pack(self.entries, lambda path: os.open(top + path, os.O_RDONLY | os.O_NONBLOCK))

    def digest(self) -> str:
        """Read every file, and give the hash of the folder's stream."""
        digest = blake3(packing.START)
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()


Source = FileSource | FolderSource


def survey(content: Path | bytes) -> Source:
    """Learn what can be known of content without reading all of it."""
    with local_errors(content):
        if isinstance(content, Path) and content.is_dir():
            contents = _Walk(str(content)).run()
            return FolderSource(content, contents.tally.size, _outline(contents.entries), contents.entries)
        with _open(content) as file:
            beginning, size = file.read(_SAMPLE), file.seek(0, os.SEEK_END)
            file.seek(max(size - _SAMPLE, 0))
            return FileSource(content, size, _outline([size, beginning, file.read(_SAMPLE)]), beginning[:size])


def not_copyable(path: str | Path) -> WorkspaceError:
    """The error for a path with nothing at it, or with such a thing as a pipe."""
    return WorkspaceError(f"{path} is not a file or a folder.", hint="Check the path.", reason="missing")


@contextlib.contextmanager
def local_errors(name: Path | bytes) -> Iterator[None]:
    """Turn a failure of this machine's disk into a fault that names the file."""
    try:
        yield
    except OSError as error:
        where = os.fsdecode(error.filename) if isinstance(error.filename, str | bytes | Path) else name
        raise WorkspaceError(f"{where!s}: {error.strerror or error}.") from None


class _Walk:
    """Lists a local folder. Links are kept, but for those that lead to something outside it, which are followed."""

    def __init__(self, top: str) -> None:
        self._top = os.path.realpath(top)
        self._contents = packing.Contents()
        self._above: list[str] = []

    def run(self) -> packing.Contents:
        """The folder's entries."""
        try:
            self._visit(self._top, b"", self._top)
        except LimitExceeded as error:
            message = f"{self._top} cannot be uploaded. {error.message}"
            raise WorkspaceError(message, hint=error.hint, reason="path") from None
        return self._contents

    def _visit(self, local: str, path: bytes, top: str) -> None:
        """`top` is where the last link that was followed led, or else the folder that is being uploaded."""
        details = os.lstat(local)
        if stat.S_ISREG(details.st_mode):
            self._contents.add_file(path, details, followed=top != self._top)
        elif stat.S_ISLNK(details.st_mode):
            self._visit_link(local, path, top)
        elif not stat.S_ISDIR(details.st_mode):
            raise not_copyable(local)
        elif local not in self._above:  # A link that was followed may lead back here.
            self._contents.add_folder(path, details)
            self._above.append(local)
            prefix = path + b"/" if path else b""
            for name in packing.sorted_names(local):
                self._visit(f"{local.rstrip('/')}/{name}", prefix + os.fsencode(name), top)
            self._above.pop()

    def _visit_link(self, local: str, path: bytes, top: str) -> None:
        target, place = os.readlink(local), os.path.relpath(local, top)
        if not packing.stays_inside(os.fsencode(place), os.fsencode(target)):
            real = os.path.realpath(local)
            if not Path(real).is_relative_to(top):
                if os.path.exists(local):
                    return self._visit(real, path, real)
            elif not packing.stays_inside(os.fsencode(place), os.fsencode(os.path.normpath(target))):
                # It names the folder by its place on this machine.
                target = os.path.relpath(real, os.path.dirname(local))
        self._contents.add_link(path, os.fsencode(target))


def _open(content: Path | bytes) -> IO[bytes]:
    return io.BytesIO(content) if isinstance(content, bytes) else open(content, "rb", buffering=0)


def _outline(known: object) -> str:
    return blake3(encode(known)).hexdigest(16)
