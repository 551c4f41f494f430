"""The folder in which a balancer keeps built images. It never looks inside what a node has sent.

A piece is a node's export of an image with one of its layers, or with none. So images share the pieces of their base.

| In the folder | What |
|---|---|
| DIGEST-CHECKSUM.tar | A piece, by its layer's digest, or by the image's id if it has no layer |
| HASH.json | An image's `Record`, by a hash of its key. It is written after its pieces |
| .NAME | A file that is being written |
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import Annotated, NamedTuple

import aiohttp
import msgspec
from blake3 import blake3

from envfleet.errors import LimitExceeded
from envfleet.system import home
from envfleet.system.threads import finish_in_thread
from envfleet.wire import streams

MAX_SHARE = 0.25  # Of what would be free on the disk without the pieces.
MIN_FREE = 2**30
_PIECE_FILE = re.compile(r"(?P<digest>[0-9a-f]{64})-(?P<checksum>[0-9a-f]{64})\.tar")
_log = logging.getLogger(__name__)

Digest = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]


class Record(msgspec.Struct, frozen=True):
    """A build of the image with this key. `layers` are lowest first."""

    key: str
    id: Digest
    layers: list[Digest]

    @property
    def pieces(self) -> list[str]:
        """The digests of all its pieces."""
        return [*self.layers, self.id]


class _Piece(NamedTuple):
    """A piece that is whole on the disk. Its `checksum` is the BLAKE3 digest of its file."""

    path: Path
    checksum: str
    size: int


def room(free: int, taken: int) -> int:
    """How many more bytes pieces may take, on a disk that has `free` beside the `taken` of those that it holds."""
    return max(min(int((free + taken) * MAX_SHARE) - taken, free - MIN_FREE), 0)


class KeptImageFiles:
    """`records` has the images that are whole, by key. What an earlier process left unfinished is removed at once."""

    def __init__(self, folder: Path) -> None:
        self.records: dict[str, Record] = {}
        self._folder = folder
        self._pieces: dict[str, _Piece] = {}
        for draft in folder.glob(".*"):
            draft.unlink()
        for path in folder.glob("*.tar"):
            if named := _PIECE_FILE.fullmatch(path.name):
                self._pieces[named["digest"]] = _Piece(path, named["checksum"], path.stat().st_size)
        for path in folder.glob("*.json"):
            self._load(path)
        self.remove_pieces(but=())

    def has_piece(self, digest: str) -> bool:
        """Whether this piece is whole on the disk."""
        return digest in self._pieces

    def room(self) -> int:
        """How many more bytes it may take. This makes the folder."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return room(shutil.disk_usage(self._folder).free, sum(piece.size for piece in self._pieces.values()))

    async def add_piece(self, digest: str, body: aiohttp.StreamReader, limit: int) -> None:
        """Write a piece of at most `limit` bytes. It is whole or not there at all, even across a power cut."""

        def check(size: int) -> None:
            if size > limit:
                raise LimitExceeded("A node sent more of an image than it had said that there is.")
            if shutil.disk_usage(self._folder).free < MIN_FREE:
                raise LimitExceeded(f"The disk of {self._folder} has less than {MIN_FREE >> 30} GiB free.")

        descriptor, draft = tempfile.mkstemp(dir=self._folder, prefix=".")
        try:
            with open(descriptor, "wb") as file:
                size, checksum = await streams.receive(body, [file], check, ends_in_digest=False)
                file.flush()
                await finish_in_thread(os.fsync, descriptor)
            path = Path(draft).replace(self._folder / f"{digest}-{checksum}.tar")
        except BaseException:
            _remove(Path(draft))
            raise
        self._pieces[digest] = _Piece(path, checksum, size)

    async def add_record(self, record: Record) -> None:
        """Note an image whose pieces have all been added."""
        await finish_in_thread(home.write_atomically, self._path_of(record.key), msgspec.json.encode(record))
        self.records[record.key] = record

    async def read(self, digests: Iterable[str]) -> AsyncIterator[bytes]:
        """These pieces, one after another. A damaged one raises OSError, and is removed with its images."""
        for digest in digests:
            if (piece := self._pieces.get(digest)) is None:
                raise OSError(f"the piece {digest} has been removed")
            checksum = blake3()
            try:
                with open(piece.path, "rb") as file:
                    while chunk := await finish_in_thread(file.read, streams.CHUNK):
                        checksum.update(chunk)
                        yield chunk
            except FileNotFoundError:
                pass  # It fails the check below. Other errors, such as too many open files, may pass.
            if checksum.hexdigest() != piece.checksum:
                self._discard(digest)
                raise OSError(f"{piece.path} is damaged")

    def remove_record(self, key: str) -> None:
        """Forget an image. Its pieces stay until `remove_pieces`."""
        del self.records[key]
        _remove(self._path_of(key))

    def remove_pieces(self, but: Iterable[str]) -> None:
        """Remove the pieces that no record names, except for these."""
        needed = {*but, *(digest for record in self.records.values() for digest in record.pieces)}
        for digest in self._pieces.keys() - needed:
            _remove(self._pieces.pop(digest).path)

    def _load(self, path: Path) -> None:
        with contextlib.suppress(msgspec.DecodeError):
            record = msgspec.json.decode(path.read_bytes(), type=Record)
            if all(map(self.has_piece, record.pieces)):
                self.records[record.key] = record
                return
        _log.warning("The kept image that %s describes is damaged, and is removed.", path)
        path.unlink()

    def _discard(self, digest: str) -> None:
        for record in [record for record in self.records.values() if digest in record.pieces]:
            _log.warning("The kept image %s is damaged, and is removed.", record.key)
            self.remove_record(record.key)
        if (piece := self._pieces.pop(digest, None)) is not None:
            _remove(piece.path)

    def _path_of(self, key: str) -> Path:
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def _remove(path: Path) -> None:
    """Freeing a large file's blocks is slow. That happens when it is last closed, so a thread does the closing."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as closing:
        closing.enter_context(open(path, "rb"))
        path.unlink()
        asyncio.get_running_loop().run_in_executor(None, closing.pop_all().close)
