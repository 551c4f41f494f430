"""Uploaded content by its hash, so that what many rollouts are given crosses the network once."""

import asyncio
import contextlib
import itertools
import os
import shutil
from collections import Counter, OrderedDict
from pathlib import Path
from typing import IO

from envfleet.isolation.machine import Supply
from envfleet.node.shortage import reserve
from envfleet.wire.streams import cache_key, split_key

MAX_BYTES = 8 * 2**30
MAX_BLOBS = 10_000
SENDER_WAIT = 10
TRANSFER_WAIT = 600


class Blobs:
    """A node's cache of files and of folders' streams, by `cache_key`.

    Workspaces get copies, never links, so no rollout's writes reach another's file. It takes only the disk that the
    node can do without, since a node that runs short ends rollouts.
    """

    def __init__(self, folder: Path) -> None:
        disk = shutil.disk_usage(folder)
        self.limit = min(MAX_BYTES, disk.free // 4)
        self._folder, self._kept_free = folder, 2 * int(reserve("disk", Supply(disk.free, disk.total)))
        self._paths = (folder / str(number) for number in itertools.count())
        self._kept: OrderedDict[str, tuple[Path, int]] = OrderedDict()  # With each one's size.
        self._outlines: Counter[str] = Counter()
        self._total = 0
        self.leaving = 0  # The bytes that were dropped, and are still being removed.
        self._coming: dict[str, tuple[asyncio.Event, asyncio.TimerHandle]] = {}

    def may_have(self, outline: str, size: int) -> bool:
        """Whether content with this outline is here or on its way. If not, the caller is to send it."""
        if outline in self._outlines or any(split_key(key)[0] == outline for key in self._coming):
            return True
        if size <= self.limit:
            self.expect(cache_key(outline), SENDER_WAIT)
        return False

    async def open(self, key: str, size: int) -> IO[bytes] | None:
        """Open cached content. None means that the caller is to send it, and others then wait for that."""
        unhashed = cache_key(split_key(key)[0])
        while key not in self._kept:
            if size > self.limit:
                return None
            if (coming := self._coming.get(key) or self._coming.get(unhashed)) is None:
                self.expect(key, SENDER_WAIT)
                return None
            await coming[0].wait()
        self._kept.move_to_end(key)
        try:
            return open(self._kept[key][0], "rb", buffering=0)
        except FileNotFoundError:  # Something that cleans the node's disk has removed it.
            self._drop(key)
            return None

    def expect(self, key: str, seconds: float = TRANSFER_WAIT) -> None:
        """Make those who ask for this content wait, for at most this long."""
        event, timer = self._coming.get(key) or (asyncio.Event(), None)
        if timer is not None:
            timer.cancel()
        self._coming[key] = event, asyncio.get_running_loop().call_later(seconds, self.stop_expecting, key)

    def stop_expecting(self, key: str) -> None:
        """Wake those who wait for this content, whether or not it has come."""
        if coming := self._coming.pop(key, None):
            coming[1].cancel()
            coming[0].set()

    def add(self, key: str, draft: str, size: int) -> None:
        """Move a finished file into the cache, and drop the least recently used if that is over its limit."""
        if key in self._kept or size > self.limit:
            return
        os.rename(draft, path := next(self._paths))
        self._kept[key] = path, size
        self._outlines[split_key(key)[0]] += 1
        self._total += size
        while self._total > self.limit or len(self._kept) > MAX_BLOBS:
            self._drop(next(iter(self._kept)))

    def room(self) -> int:
        """The bytes that the disk can still give to the cache, or less than 0 if the cache should give some back."""
        return shutil.disk_usage(self._folder).free - self._kept_free

    def give_way(self, size: int = 0) -> None:
        """Drop the least recently used, as far as the disk is low or will be with `size` more bytes on it."""
        if self._kept:
            goal = self._total + self.room() + self.leaving - size
            while self._kept and self._total > goal:
                self._drop(next(iter(self._kept)))

    def _drop(self, key: str) -> None:
        path, size = self._kept.pop(key)
        self._total -= size
        outline = split_key(key)[0]
        self._outlines[outline] -= 1
        if not self._outlines[outline]:
            del self._outlines[outline]

        def removed(_: object) -> None:
            self.leaving -= size

        self.leaving += size
        asyncio.get_running_loop().run_in_executor(None, _unlink, path).add_done_callback(removed)


def _unlink(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
