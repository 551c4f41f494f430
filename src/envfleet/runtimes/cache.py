"""The machine's cache of built folders, which its agents share. A folder is whole once its `.done` file exists."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from envfleet.runtimes.progress import MAX_LINE, Progress
from envfleet.system.home import cache

KEPT_UNUSED = 30 * 86400
_in_use: dict[Path, int] = {}


def digest(*key: object) -> str:
    """A short name for these values."""
    return hashlib.sha256(repr(list(key)).encode(errors="replace")).hexdigest()[:20]


async def cached(
    kind: str, key: list[object], make: Callable[[Path, Progress], Awaitable[None]], progress: Progress
) -> Path:
    """The cache's folder for this key, filled by `make` if need be. One agent makes it, and others wait."""
    place = cache() / f"{kind}-{digest(*key)}"
    if not is_whole(place):
        async with alone(place.name, progress) as shared_progress:
            if not is_whole(place):
                async with making(place):
                    await make(place, shared_progress)
    use(place)
    return place


@contextlib.asynccontextmanager
async def alone(name: str, progress: Progress) -> AsyncIterator[Progress]:
    """Run a block in one agent at a time. Those that wait are shown the progress that the block is given."""
    with open(cache() / f"{name}.lock", "a+b", buffering=0) as lock:

        def share(line: str) -> None:
            with contextlib.suppress(OSError):  # On a full disk, the step itself has the better message.
                lock.truncate(0)
                lock.write(line.encode(errors="replace"))

        tries = 0
        while not locked(lock.fileno(), fcntl.LOCK_EX):
            if tries % 10 == 0:
                theirs = os.pread(lock.fileno(), 4 * MAX_LINE, 0).decode(errors="replace")
                progress.say(f"Waiting for another node's build. {theirs}")
            tries += 1
            await asyncio.sleep(0.1)
        share("")
        yield progress.copied_to(share)


@contextlib.asynccontextmanager
async def making(place: Path) -> AsyncIterator[None]:
    """Give a block an empty folder, which is whole if the block succeeds."""
    await asyncio.to_thread(_clear, place)
    yield
    place.with_suffix(".done").touch()


def is_whole(place: Path) -> bool:
    """Whether a folder was made to the end."""
    return place.with_suffix(".done").exists() and place.is_dir()


def use(place: Path) -> None:
    """Keep a folder from being dropped while this process lives."""
    if place not in _in_use:
        done = place.with_suffix(".done")
        done.touch()
        _in_use[place] = os.open(done, os.O_RDONLY)
        locked(_in_use[place], fcntl.LOCK_SH)


def drop(place: Path) -> None:
    """Remove a folder, unless some agent uses it."""
    if not is_held(place.with_suffix(".done")):
        _remove(place)


def locked(descriptor: int, kind: int) -> bool:
    """Take a lock on a file if it is free, and say whether it was."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_held(file: Path, against: int = fcntl.LOCK_EX) -> bool:
    """Whether some process has a lock on this file that bars one of the kind `against`."""
    try:
        with open(file) as opened:
            return not locked(opened.fileno(), against)
    except FileNotFoundError:
        return False


def _clear(place: Path) -> None:
    """Make `place` empty, and drop the folders that nobody has used for long."""
    for done in cache().glob("*.done"):
        with contextlib.suppress(OSError):
            if time.time() - done.stat().st_mtime > KEPT_UNUSED:
                drop(done.with_suffix(""))
    _remove(place)
    place.mkdir()


def _remove(place: Path) -> None:
    place.with_suffix(".done").unlink(missing_ok=True)
    shutil.rmtree(place, ignore_errors=True)
    for mark in cache().glob(f"{place.name}.*.compiled"):
        mark.unlink(missing_ok=True)
