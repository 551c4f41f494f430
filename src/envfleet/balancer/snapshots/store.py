"""The database as the event loop uses it, and the way by which content comes into it."""

import asyncio
import concurrent.futures
import itertools
import logging
import os
import sqlite3
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from envfleet.balancer.snapshots.database import Database, digests_in
from envfleet.balancer.snapshots.records import Opening, Progress, Stored
from envfleet.errors import LaunchError
from envfleet.wire.entries import BATCH_BYTES, BATCH_ENTRIES, ZEROS, ChunkPlace, Entry, KeptReply
from envfleet.wire.messages import Chunks, PutFiles, ReadChunks, Saved

_READ_AHEAD = 3
_T = TypeVar("_T")
_log = logging.getLogger(__name__)
ChunkReader = Callable[[ReadChunks], Awaitable[Chunks]]
_Wanted = dict[bytes, tuple[Entry, int]]  # An entry that has each chunk, and its index there, by digest.


class NotStored(Exception):
    """A snapshot could not be stored or read. The message is a clause that says why."""


class Store:
    """Work on the database is done in the order in which it was asked for, even if nobody waits for it any more."""

    def __init__(self) -> None:
        self._is_loaded = False
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "snapshots")
        self._coming: dict[bytes, asyncio.Event] = {}  # Chunks that some rollout is fetching.

    def load(self, folder: Path) -> Stored:
        """First of all: use this folder, and give what an earlier run has left there. This blocks."""
        self._folder, self._database, self._is_loaded = folder, Database(folder), True
        if not os.path.exists(folder):
            return Stored()
        try:
            return self._thread.submit(self._database.load).result()
        except (OSError, sqlite3.Error) as error:
            message = f"The snapshots in {self._folder} cannot be opened: {error}."
            raise LaunchError(message, hint="Give each balancer a --dir of its own.") from None

    async def commit(self, opening: Opening, progress: Progress, saved: Saved, read: ChunkReader) -> None:
        """Make this a rollout's snapshot. `read` is asked for the content that no other snapshot has."""
        if not (digests := digests_in(saved.changed)):
            return await self._do(lambda: self._database.commit(opening, progress, saved))
        self._do(lambda: self._database.hold(digests))
        try:
            await self._fetch(saved.changed, read)
            await self._do(lambda: self._database.commit(opening, progress, saved))
        finally:
            self._do(lambda: self._database.let_go(digests))

    def note(self, opening: Opening, progress: Progress) -> Awaitable[None]:
        """Change a rollout's progress, and leave its snapshot as it is."""
        return self._do(lambda: self._database.note(opening, progress))

    def copy(self, origin: str, name: str) -> Awaitable[None]:
        """Give the rollout `name` the snapshot that `origin` has at this moment."""
        return self._do(lambda: self._database.copy(origin, name))

    def remove(self, name: str) -> asyncio.Future[None]:
        """Remove a rollout."""
        return self._do(lambda: self._database.remove(name))

    def replies(self, name: str) -> Awaitable[list[KeptReply]]:
        """The requests that a rollout's snapshot includes."""
        return self._do(lambda: self._database.replies(name))

    async def batches(self, name: str) -> AsyncGenerator[PutFiles, None]:
        """A rollout's snapshot, as the requests that put it in a box."""
        batches = self._database.batches(name)
        while (batch := await self._do(lambda: next(batches, None))) is not None:
            yield batch

    def close(self) -> None:
        """Finish the work that has been asked for. This blocks."""
        if self._is_loaded:
            self._thread.submit(self._database.close)
        self._thread.shutdown()

    async def _fetch(self, entries: list[Entry], read: ChunkReader) -> None:
        wanted = {digest: (entry, index) for entry in entries for index, digest in enumerate(entry.chunks)}
        wanted.pop(ZEROS, None)
        while lacking := await self._do(lambda: self._database.lacking(wanted)):
            from_others = {self._coming[digest] for digest in lacking if digest in self._coming}
            own = {digest: wanted[digest] for digest in lacking if digest not in self._coming}
            self._coming.update(dict.fromkeys(own, arrived := asyncio.Event()))
            try:
                await self._fetch_own(own, read)
            finally:
                for digest in own:
                    del self._coming[digest]
                arrived.set()
            for other in from_others:  # It may fail, and then they are fetched from here.
                await other.wait()

    async def _fetch_own(self, wanted: _Wanted, read: ChunkReader) -> None:
        """The node reads one batch while the one before it travels, and the one before that is written."""
        reading: deque[tuple[list[bytes], Awaitable[Chunks]]] = deque()
        batches, writing = _in_batches(wanted), None
        while True:
            for digests in itertools.islice(batches, _READ_AHEAD - len(reading)):
                places = [ChunkPlace(wanted[digest][0].path, wanted[digest][1]) for digest in digests]
                reading.append((digests, read(ReadChunks(places))))
            if writing is not None:
                await writing
            if not reading:
                return
            digests, reply = reading.popleft()
            if (chunks := await reply).why_not:
                raise NotStored(chunks.why_not)
            writing = self._do(partial(self._database.add_chunks, dict(zip(digests, chunks.data, strict=True))))

    def _do(self, work: Callable[[], _T]) -> asyncio.Future[_T]:
        def run() -> _T:
            try:
                return work()
            except (OSError, OverflowError, sqlite3.Error) as error:
                _log.warning("The store of snapshots in %s failed: %s.", self._folder, error)
                raise NotStored(f"the balancer's store failed: {error}") from None

        waited_for = asyncio.shield(asyncio.get_running_loop().run_in_executor(self._thread, run))
        waited_for.add_done_callback(_overlook_failure)
        return waited_for


def _overlook_failure(work: asyncio.Future[_T]) -> None:
    """A failure of the store has been logged already, and a bug is logged here."""
    if not work.cancelled() and (error := work.exception()) and not isinstance(error, NotStored):
        _log.error("The store of snapshots failed.", exc_info=error)


def _in_batches(wanted: _Wanted) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    size = 0
    for digest, (entry, index) in wanted.items():
        batch.append(digest)
        if (size := size + entry.size_of(index)) >= BATCH_BYTES or len(batch) >= BATCH_ENTRIES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
