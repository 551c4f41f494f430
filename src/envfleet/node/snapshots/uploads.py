"""Notes the files of an uploaded folder as they are written, so that the next scan need not read them."""

import os
import time
from collections import OrderedDict

from blake3 import blake3

from envfleet.node.snapshots.scanner import Content, Stamp, is_settled, stamp_of
from envfleet.wire.entries import CHUNK

MAX_REMEMBERED = 200_000  # Files, of the folders that a node was given last.


class UploadedFiles:
    """An `unpacking.Observer`. With the `contents` of an earlier upload of the same stream, it hashes nothing."""

    def __init__(self, contents: list[Content] | None = None) -> None:
        self.contents = contents or []  # In the order of the stream.
        self._is_hashing = contents is None
        self._stamps: list[Stamp] = []
        self._chunks: list[bytes] = []
        self._hash, self._size = blake3(), 0

    def wrote(self, data: memoryview) -> None:
        """These are the next bytes of a file."""
        while self._is_hashing and data:
            room = CHUNK - self._size % CHUNK
            self._hash.update(piece := data[:room])
            self._size, data = self._size + len(piece), data[room:]
            if len(piece) == room:
                self._end_chunk()

    def finished(self, file: int) -> None:
        """The file with this descriptor is whole."""
        self._stamps.append(stamp_of(os.fstat(file)))
        if self._is_hashing:
            if self._size % CHUNK:
                self._end_chunk()
            self.contents.append(Content(self._size, tuple(self._chunks)))
            self._chunks, self._size = [], 0

    def known(self) -> dict[Stamp, Content]:
        """As `Scanner.known_files`. This must be asked before the rollout can reach the files."""
        now = time.time_ns()
        return {stamp: each for stamp, each in zip(self._stamps, self.contents, strict=True) if is_settled(stamp, now)}

    def _end_chunk(self) -> None:
        self._chunks.append(self._hash.digest())
        self._hash.reset()


class RememberedUploads:
    """The contents of the folders in a node's cache, by their keys there."""

    def __init__(self) -> None:
        self._contents: OrderedDict[str, list[Content]] = OrderedDict()
        self._count = 0  # Of files and folders.

    def observer_for(self, key: str) -> UploadedFiles:
        """What notes the files of the cached folder with this key."""
        return UploadedFiles(self._contents.get(key))

    def add(self, key: str, files: UploadedFiles) -> None:
        """Remember a folder that has arrived whole, and forget the oldest if there are too many files."""
        if key not in self._contents:
            self._contents[key] = files.contents
            self._count += len(files.contents) + 1
        self._contents.move_to_end(key)
        while self._count > MAX_REMEMBERED:
            self._count -= len(self._contents.popitem(last=False)[1]) + 1
