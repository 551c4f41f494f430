"""The snapshots on a balancer's disk: one SQLite file, in which each chunk of content is held once."""

import contextlib
import itertools
import os
import shutil
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil
from msgspec import msgpack

from envfleet.balancer.snapshots.records import Opening, Progress, Stored
from envfleet.wire.entries import BATCH_BYTES, BATCH_ENTRIES, CHUNK, MAX_KEPT_REPLIES, ZEROS, Entry, KeptReply
from envfleet.wire.messages import PutFiles, Saved
from envfleet.wire.protocol import encode, pack, unpack

VERSION = 1
MAX_CHUNKS = 5_000_000  # Each takes about 200 bytes of the balancer's memory.
_SAME_BOOT = 60  # Seconds by which a machine's time of boot may seem to move.
# Nothing is flushed, which is safe when the balancer is killed and not when its machine stops. See `_is_usable`.
_SETTINGS = """
PRAGMA page_size = 16384; PRAGMA auto_vacuum = FULL; PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = OFF;
PRAGMA journal_mode = PERSIST; PRAGMA journal_size_limit = 1048576; PRAGMA secure_delete = OFF;
PRAGMA cache_size = -32768;
"""
_TABLES = """
CREATE TABLE made (version, booted);
CREATE TABLE openings (number INTEGER PRIMARY KEY, name UNIQUE, opening);
CREATE TABLE progress (rollout INTEGER PRIMARY KEY, progress);
CREATE TABLE entries (rollout, path, entry, PRIMARY KEY (rollout, path)) WITHOUT ROWID;
CREATE TABLE replies (rollout, place, key, ok, body, PRIMARY KEY (rollout, place));
CREATE TABLE chunks (data, digest UNIQUE);
"""
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)  # The last is for a missing table.
_decode_entry = msgpack.Decoder(Entry).decode


class StoreFull(OSError):
    """The store is at one of its limits."""


class Database:
    """Every method blocks, and all must be called on one thread. The file exists only while it holds something.

    A change is whole or not made. A failure is an OSError or an `sqlite3.Error`.
    """

    def __init__(self, folder: Path) -> None:
        self._file = folder / "snapshots.sqlite"
        self._connection: sqlite3.Connection | None = None
        self._numbers: dict[str, int] = {}  # Of rollouts, by name.
        self._uses: Counter[bytes] = Counter()  # By entries, and by `hold`.
        self._stored: set[bytes] = set()

    def load(self) -> Stored:
        """What an earlier run of this balancer has left."""
        stored = Stored()
        if not self._file.exists():
            return stored
        if not self._is_usable():
            self._delete_file()
            return stored
        query = "SELECT number, name, opening, progress FROM openings LEFT JOIN progress ON number = rollout"
        for number, name, opening, progress in self._open().execute(query).fetchall():
            self._numbers[name] = number
            self._uses.update(self._chunks_of(number))
            if opening is None:
                stored.copies.append(name)
            else:
                stored.rollouts.append((unpack(opening, Opening), unpack(progress, Progress)))
        self._stored = {digest for (digest,) in self._open().execute("SELECT digest FROM chunks")}
        self._drop_unused(list(self._stored))
        return stored

    def hold(self, digests: list[bytes]) -> None:
        """Keep these chunks, if they are stored or when they come, until they are given to `let_go`."""
        self._uses.update(digests)

    def let_go(self, digests: list[bytes]) -> None:
        """Undo one use of each of these chunks, and remove those that have no other."""
        self._uses.subtract(digests)
        self._drop_unused(digests)

    def lacking(self, digests: Iterable[bytes]) -> list[bytes]:
        """Those of these chunks that are not stored."""
        return [digest for digest in digests if digest not in self._stored]

    def add_chunks(self, chunks: dict[bytes, bytes]) -> None:
        """Store content by its digest."""
        new = [(data, digest) for digest, data in chunks.items() if digest not in self._stored]
        if len(self._stored) + len(new) > MAX_CHUNKS:
            raise StoreFull(f"it holds {MAX_CHUNKS:,} chunks")
        with self._open() as database:
            self._check_room(sum(len(data) for data, _ in new))
            database.executemany("INSERT INTO chunks VALUES (?, ?)", new)
        self._stored.update(chunks)

    def commit(self, opening: Opening, progress: Progress, saved: Saved) -> None:
        """Make this a rollout's snapshot. All of its chunks must be stored."""
        rows = [(entry.path, encode(entry)) for entry in saved.changed]
        with self._changing(opening, progress) as (database, number):
            self._check_room(sum(len(packed) for _, packed in rows))
            if saved.whole:
                replaced = self._chunks_of(number)
                database.execute("DELETE FROM entries WHERE rollout = ?", [number])
                database.execute("DELETE FROM replies WHERE rollout = ?", [number])
            else:
                replaced = self._take_out(number, saved.removed)
            database.executemany("INSERT INTO entries VALUES (?, ?, ?)", [(number, *row) for row in rows])
            self._add_replies(number, saved.replies)
        self.hold(digests_in(saved.changed))
        self.let_go(replaced)

    def note(self, opening: Opening, progress: Progress) -> None:
        """Change a rollout's progress, and leave its snapshot as it is."""
        with self._changing(opening, progress):
            pass

    def copy(self, origin: str, name: str) -> None:
        """Give the rollout `name` the snapshot of `origin`. It is only a copy until it has been noted."""
        with self._open() as database:
            number = database.execute("INSERT INTO openings (name) VALUES (?)", [name]).lastrowid
            copying = "INSERT INTO entries SELECT ?, path, entry FROM entries WHERE rollout = ?"
            database.execute(copying, [number, self._numbers[origin]])
        assert number is not None
        self._numbers[name] = number
        self.hold(self._chunks_of(number))

    def remove(self, name: str) -> None:
        """Remove a rollout, if it is stored, and the chunks that only it has."""
        if (number := self._numbers.get(name)) is None:
            return
        digests = self._chunks_of(number)
        self._delete_rows(number)
        del self._numbers[name]
        self.let_go(digests)

    def batches(self, name: str) -> Iterator[PutFiles]:
        """A rollout's snapshot as `Restorer` takes it. It must not change meanwhile."""
        batch, size = PutFiles([], []), 0
        inodes: set[int] = set()
        for entry in self._entries_of(self._numbers[name]):
            batch.entries.append(entry)
            is_second_name = entry.inode in inodes
            if entry.inode:
                inodes.add(entry.inode)
            for digest in () if is_second_name else digests_in([entry]):
                batch.chunks.append(
                    self._open().execute("SELECT data FROM chunks WHERE digest = ?", [digest]).fetchone()[0]
                )
                if (size := size + len(batch.chunks[-1])) > BATCH_BYTES - CHUNK:
                    yield batch
                    batch, size = PutFiles([], []), 0
            if len(batch.entries) >= BATCH_ENTRIES:
                yield batch
                batch, size = PutFiles([], []), 0
        yield batch

    def replies(self, name: str) -> list[KeptReply]:
        """The requests that a rollout's snapshot includes."""
        query = "SELECT key, ok, body FROM replies WHERE rollout = ? ORDER BY place"
        return [KeptReply(key, bool(ok), body) for key, ok, body in self._open().execute(query, [self._numbers[name]])]

    def close(self) -> None:
        """Leave the file as it is, for the next run of this balancer."""
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _open(self) -> sqlite3.Connection:
        if self._connection is None:
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.close(os.open(self._file, os.O_CREAT, 0o600))
            is_new, connection = not self._file.stat().st_size, sqlite3.connect(self._file, timeout=1)
            try:
                connection.executescript(_SETTINGS)
                if is_new:
                    made = f"INSERT INTO made VALUES ({VERSION}, {psutil.boot_time()});"
                    connection.executescript(f"BEGIN; {_TABLES} {made} COMMIT;")
            except sqlite3.Error:
                connection.close()
                raise
            self._connection = connection
        return self._connection

    def _is_usable(self) -> bool:
        """After a restart of the machine, the file may lack a change whose reply was passed on."""
        try:
            version, booted = self._open().execute("SELECT * FROM made").fetchone()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode not in _DAMAGED:
                raise
            return False
        return bool(version == VERSION and abs(booted - psutil.boot_time()) <= _SAME_BOOT)

    def _check_room(self, more: int) -> None:
        """It takes at most half of the room that the disk has for it."""
        size, free = self._file.stat().st_size, shutil.disk_usage(self._file).free
        if size + more > free - more:
            raise StoreFull(f"it takes {size >> 20:,} MiB, and its disk has only {free >> 20:,} MiB more")

    @contextlib.contextmanager
    def _changing(self, opening: Opening, progress: Progress) -> Iterator[tuple[sqlite3.Connection, int]]:
        """A transaction that stores a rollout's progress. It gives the rollout's number."""
        with self._open() as database:
            if (number := self._numbers.get(opening.name)) is None:
                number = database.execute("INSERT INTO openings (name) VALUES (?)", [opening.name]).lastrowid
                assert number is not None
            if (
                database.execute(
                    "UPDATE progress SET progress = ? WHERE rollout = ?", [pack(progress), number]
                ).rowcount
                == 0
            ):
                database.execute("INSERT INTO progress VALUES (?, ?)", [number, pack(progress)])
                database.execute("UPDATE openings SET opening = ? WHERE number = ?", [pack(opening), number])
            yield database, number
        self._numbers[opening.name] = number

    def _add_replies(self, number: int, replies: list[KeptReply]) -> None:
        database = self._open()
        (last,) = database.execute("SELECT ifnull(max(place), 0) FROM replies WHERE rollout = ?", [number]).fetchone()
        rows = [(number, place, reply.key, reply.ok, reply.body) for place, reply in enumerate(replies, last + 1)]
        database.executemany("INSERT INTO replies VALUES (?, ?, ?, ?, ?)", rows)
        no_longer_recent = last - MAX_KEPT_REPLIES, last + len(replies) - MAX_KEPT_REPLIES
        forgetting = "UPDATE replies SET body = NULL WHERE rollout = ? AND place > ? AND place <= ?"
        database.execute(forgetting, [number, *no_longer_recent])

    def _take_out(self, number: int, paths: list[bytes]) -> list[bytes]:
        """Delete these entries, and give their chunks."""
        database, where = self._open(), "FROM entries WHERE rollout = ? AND path = ?"
        rows = [row for path in paths for row in database.execute(f"SELECT path, entry {where}", [number, path])]
        database.executemany(f"DELETE {where}", [(number, path) for path, _ in rows])
        return digests_in(_decode_entry(packed) for _, packed in rows)

    def _entries_of(self, number: int) -> Iterator[Entry]:
        """In the order of their paths. No query stays open, so other rollouts may be changed meanwhile."""
        query, last = "SELECT entry FROM entries WHERE rollout = ? AND path > ? ORDER BY path LIMIT ?", b""
        while rows := self._open().execute(query, [number, last, BATCH_ENTRIES]).fetchall():
            yield from (entries := [_decode_entry(packed) for (packed,) in rows])
            last = entries[-1].path

    def _chunks_of(self, number: int) -> list[bytes]:
        return digests_in(self._entries_of(number))

    def _delete_rows(self, number: int) -> None:
        with self._open() as database:
            database.execute("DELETE FROM openings WHERE number = ?", [number])
            for table in ("progress", "entries", "replies"):
                database.execute(f"DELETE FROM {table} WHERE rollout = ?", [number])

    def _drop_unused(self, digests: list[bytes]) -> None:
        unused = {digest for digest in digests if self._uses[digest] <= 0}
        for digest in unused:
            del self._uses[digest]
        if not self._numbers and not self._uses:
            self._delete_file()
        elif unused := unused & self._stored:
            # If this fails they only take room, and the change that freed them has been made all the same.
            with contextlib.suppress(sqlite3.Error):
                with self._open() as database:
                    database.executemany("DELETE FROM chunks WHERE digest = ?", zip(unused))
                self._stored -= unused

    def _delete_file(self) -> None:
        self.close()
        self._stored.clear()
        for ending in ("", "-journal"):
            Path(f"{self._file}{ending}").unlink(missing_ok=True)


def digests_in(entries: Iterable[Entry]) -> list[bytes]:
    """The chunks that must be stored for these entries, each as often as it is used."""
    return [digest for digest in itertools.chain.from_iterable(entry.chunks for entry in entries) if digest != ZEROS]
