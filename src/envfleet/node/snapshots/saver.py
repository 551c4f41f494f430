"""Answers a balancer's questions about what one rollout holds, with only what has changed since it last asked."""

import contextlib
import os
import stat
from collections.abc import Container, Mapping

from blake3 import blake3

from envfleet.errors import Unsaveable
from envfleet.node.snapshots.folders import PARTS, OpenFolders, shown, top_of
from envfleet.node.snapshots.scanner import READ_FILE, Scanner
from envfleet.runtimes.box import SavedFolder
from envfleet.wire.entries import CHUNK, ChunkPlace, Entry
from envfleet.wire.messages import Saved


class Saver:
    """The latest `version` of a rollout's snapshot, as its node knows it. Every method blocks."""

    def __init__(self, scanner: Scanner) -> None:
        self.scanner, self.version = scanner, 0
        self._tops: Mapping[bytes, SavedFolder] = {}
        self._parts: dict[bytes, tuple[bytes, Entry]] = {}  # By path.

    def save(
        self,
        base: int,
        tops: Mapping[bytes, SavedFolder],
        parts: Mapping[str, bytes],
        mapped: Container[bytes] = frozenset(),
    ) -> Saved:
        """What has changed since version `base`, or everything if that is not the latest. Raises `Unsaveable`."""
        self._tops = tops
        self.scanner.scan(tops, mapped)
        changed, removed = self.scanner.take_news()
        before, self._parts = self._parts, {}
        for name, content in parts.items():
            path = b"%b/%b" % (PARTS, name.encode())
            if path in before and before[path][0] == content:
                self._parts[path] = before[path]
            else:
                self._parts[path] = content, _entry_of(path, content)
                changed.append(self._parts[path][1])
        removed += [path for path, part in before.items() if self._parts.get(path) is not part]
        if whole := base == 0 or base != self.version:
            changed, removed = [*self.scanner.entries.values(), *(entry for _, entry in self._parts.values())], []
        self.version += 1
        return Saved(self.version, whole, changed, removed)

    def read(self, places: list[ChunkPlace]) -> list[bytes]:
        """Chunks of the latest version. Raises `Unsaveable` if one is no longer what it was."""
        with contextlib.closing(OpenFolders(self._tops)) as folders:
            return [self._read(place.path, place.index, folders) for place in places]

    def _read(self, path: bytes, index: int, folders: OpenFolders) -> bytes:
        if top_of(path) == PARTS:
            return self._parts[path][0][index * CHUNK : (index + 1) * CHUNK]
        entry, data = self.scanner.entries[path], b""
        with contextlib.suppress(OSError):
            folder, name = folders.parent_of(path)
            file = os.open(name, READ_FILE, dir_fd=folder)
            try:
                data = os.pread(file, entry.size_of(index), index * CHUNK)
            finally:
                os.close(file)
        if blake3(data).digest() != entry.chunks[index]:
            raise Unsaveable(f"{shown(path)} changed while it was being saved")
        return data


def _entry_of(path: bytes, content: bytes) -> Entry:
    chunks = (blake3(content[start : start + CHUNK]).digest() for start in range(0, len(content), CHUNK))
    return Entry(path, stat.S_IFREG, size=len(content), chunks=tuple(chunks))
