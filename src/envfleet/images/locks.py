"""Locks on files, by which the agents of one machine share its cache. The kernel frees those of an agent that dies."""

import asyncio
import contextlib
import fcntl
import os
from collections.abc import AsyncIterator
from pathlib import Path

_RETRY_SECONDS = 0.05


def try_lock(file: Path, *, shared: bool = False) -> int | None:
    """A descriptor that holds the lock until it is closed, or None if another has it. A holder may remove the file."""
    while True:
        descriptor = os.open(file, os.O_RDONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                return None
            raise
        if os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)


async def lock(file: Path, *, shared: bool = False) -> int:
    """As `try_lock`, but wait. This asks again and again, since a thread that waits could not be cancelled."""
    while (descriptor := try_lock(file, shared=shared)) is None:
        await asyncio.sleep(_RETRY_SECONDS)
    return descriptor


@contextlib.asynccontextmanager
async def locked(file: Path, *, shared: bool = False) -> AsyncIterator[int]:
    """Hold the lock in a block, which gets its descriptor."""
    descriptor = await lock(file, shared=shared)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
