"""Uploaded content by its hash, so that what many rollouts are given crosses the network once."""

import asyncio
import contextlib
import os
import shutil
from collections import OrderedDict
from pathlib import Path

MAX_BYTES = 8 * 2**30
MAX_BLOBS = 10_000
SENDER_WAIT = 10
TRANSFER_WAIT = 600


class Blobs:
    """A node's cache of uploads. Workspaces get copies, never links, so no rollout's writes reach another's file."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.limit = min(MAX_BYTES, shutil.disk_usage(folder).free // 4)
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._total = 0
        self._coming: dict[str, tuple[asyncio.Event, asyncio.TimerHandle]] = {}

    async def copy(self, digest: str, size: int, target: str) -> bool:
        """Copy cached content to `target`. False means that the caller is to send it, and others then wait for that."""
        while digest not in self._sizes:
            if size > self.limit:
                return False
            if digest not in self._coming:
                self.expect(digest, SENDER_WAIT)
                return False
            await self._coming[digest][0].wait()
        self._sizes.move_to_end(digest)
        try:
            await asyncio.to_thread(shutil.copyfile, self._folder / digest, target)
        except FileNotFoundError:  # Evicted just now.
            return False
        return True

    def expect(self, digest: str, seconds: float = TRANSFER_WAIT) -> None:
        """Make those who ask for this content wait, for at most this long."""
        event, timer = self._coming.get(digest) or (asyncio.Event(), None)
        if timer is not None:
            timer.cancel()
        self._coming[digest] = event, asyncio.get_running_loop().call_later(seconds, self.stop_expecting, digest)

    def stop_expecting(self, digest: str) -> None:
        """Wake those who wait for this content, whether or not it has come."""
        if coming := self._coming.pop(digest, None):
            coming[1].cancel()
            coming[0].set()

    def add(self, digest: str, draft: str, size: int) -> None:
        """Move a finished file into the cache, and drop the least recently used if that is over its limit."""
        os.rename(draft, self._folder / digest)
        self._total += size - self._sizes.pop(digest, 0)
        self._sizes[digest] = size
        while self._total > self.limit or len(self._sizes) > MAX_BLOBS:
            oldest, freed = self._sizes.popitem(last=False)
            self._total -= freed
            asyncio.get_running_loop().run_in_executor(None, _unlink, self._folder / oldest)


def _unlink(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
