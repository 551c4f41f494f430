"""Files into and out of workspaces. A file gets its name only when it is whole and its checksum is right."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from aiohttp import web
from blake3 import blake3

from envfleet.errors import FleetError, LimitExceeded, WorkspaceError, copy_of
from envfleet.node.blobs import Blobs
from envfleet.node.rollout import Rollout
from envfleet.node.rollout_state import closed
from envfleet.system.tasks import background
from envfleet.wire import messages
from envfleet.wire.protocol import DIGEST_HEADER, MAX_STALL, PIECE

CACHED_AT_ONCE = 32 * 2**20  # The sender of a larger file does not wait for the cache's copy.
_CHUNK = 2**20


class Files:
    """A node's file transfers. Each is written as a draft, outside every workspace, and then moved into one."""

    def __init__(self, directory: Path) -> None:
        for name in ("blobs", "drafts"):
            (directory / name).mkdir()
        self._blobs = Blobs(directory / "blobs")
        self._drafts = (f"{directory}/drafts/{number}" for number in itertools.count())

    async def write(self, rollout: Rollout, request: messages.Write) -> messages.Done:
        """Put a small file in a workspace."""
        path, data = request.path, request.data
        with self._transfer(rollout, path, len(data)), self._draft() as draft:
            _verify(path, request.digest, blake3(data).hexdigest())
            if len(data) > PIECE:
                await asyncio.to_thread(Path(draft).write_bytes, data)
            else:
                Path(draft).write_bytes(data)
            rollout.workspace.put(path, draft, request.executable)
        return messages.Done()

    async def make_folder(self, rollout: Rollout, request: messages.MakeFolder) -> messages.Done:
        """Put an empty folder in a workspace."""
        with self._transfer(rollout, request.path, 0):
            rollout.workspace.make_folder(request.path)
        return messages.Done()

    async def place(self, rollout: Rollout, request: messages.Place) -> bool:
        """Put a file in a workspace from the cache, and say whether the cache had it."""
        with self._transfer(rollout, request.path, request.size), self._draft() as draft:
            if placed := await self._blobs.copy(request.digest, request.size, draft):
                rollout.workspace.put(request.path, draft, request.executable)
        return placed

    async def read(self, rollout: Rollout, request: messages.Read) -> messages.FileRead:
        """A workspace's file, with its content if it is small."""
        with self._transfer(rollout, request.path, 0), rollout.workspace.open(request.path) as file:
            details = os.fstat(file.fileno())
            executable = bool(details.st_mode & 0o100)
            if details.st_size > PIECE:
                return messages.FileRead(executable)
            data = file.read(details.st_size)
            return messages.FileRead(executable, data, blake3(data).hexdigest())

    async def list(self, rollout: Rollout, request: messages.ListFiles) -> messages.Listing:
        """All that a workspace's folder holds."""
        with self._transfer(rollout, request.path, 0):
            listing = await asyncio.to_thread(rollout.workspace.listing, request.path)
        if not rollout.state.live:  # Its files were being removed meanwhile.
            raise _ended(rollout)
        return listing

    async def receive(self, rollout: Rollout, request: web.Request) -> web.Response:
        """Put a file in a workspace from an HTTP request's body, and in the cache if its digest came with it."""
        path, claimed = request.query.get("path", ""), request.headers.get(DIGEST_HEADER, "").lower()
        size = request.content_length or 0
        with self._transfer(rollout, path, size), self._draft() as draft, self._draft() as spare:
            cached = bool(claimed) and 0 < size <= self._blobs.limit
            at_once = cached and size <= CACHED_AT_ONCE
            with contextlib.ExitStack() as waiters:
                if cached:
                    self._blobs.expect(claimed)
                    waiters.callback(self._blobs.stop_expecting, claimed)
                size, digest = await _store(request, rollout, [draft, spare] if at_once else [draft])
                _verify(path, claimed, digest)
                source = waiters.enter_context(open(draft, "rb", buffering=0))
                rollout.workspace.put(path, draft, bool(request.query.get("executable")))
                if at_once:
                    self._blobs.add(digest, spare, size)
                elif cached:
                    background(self._cache_later(source, digest, size, waiters.pop_all()))
        return web.json_response({"size": size, "blake3": digest}, headers={DIGEST_HEADER: digest})

    async def _cache_later(self, source: IO[bytes], digest: str, size: int, waiters: contextlib.ExitStack) -> None:
        """The rollout already has the file and may be changing it, so the copy is kept only if its hash is right."""
        with waiters, self._draft() as spare, contextlib.suppress(OSError, LimitExceeded), open(spare, "wb") as copy:
            if await asyncio.to_thread(_measure, source, size, copy) == (size, digest):
                copy.flush()
                self._blobs.add(digest, spare, size)

    async def send(self, rollout: Rollout, request: web.Request) -> web.StreamResponse:
        """Stream a workspace's file as an HTTP response."""
        with self._transfer(rollout, path := request.query.get("path", ""), 0), rollout.workspace.open(path) as file:
            left, digest = await asyncio.to_thread(_measure, file, rollout.pool.spec.limits.workspace)
            response = web.StreamResponse(headers={DIGEST_HEADER: digest, "Content-Type": "application/octet-stream"})
            response.content_length = left
            with contextlib.suppress(OSError):
                await response.prepare(request)
                while left and (chunk := await asyncio.to_thread(file.read, min(left, _CHUNK))):
                    left -= len(chunk)
                    await asyncio.wait_for(response.write(chunk), MAX_STALL)
            if left and request.transport is not None:
                request.transport.abort()
        return response

    @contextlib.contextmanager
    def _transfer(self, rollout: Rollout, path: str, size: int) -> Iterator[None]:
        rollout.workspace.check(path)
        _check_size(rollout, size)
        rollout.transfers += 1
        try:
            if rollout.state.live:
                rollout.workspace.make_once()
            yield
        except (OSError, WorkspaceError) as error:
            # A workspace that is gone must not pass for a file that the model did not write.
            if not rollout.state.live:
                raise _ended(rollout) from None
            if isinstance(error, WorkspaceError):
                raise
            raise WorkspaceError(
                f"Copying {path[:200]!r} failed on the node: {error.strerror or 'it stalled'}."
            ) from None
        finally:
            rollout.transfers -= 1

    @contextlib.contextmanager
    def _draft(self) -> Iterator[str]:
        try:
            yield (draft := next(self._drafts))
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)


async def _store(request: web.Request, rollout: Rollout, drafts: list[str]) -> tuple[int, str]:
    digest, size = blake3(), 0
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(open(draft, "wb")) for draft in drafts]

        def keep(chunks: list[bytes]) -> None:
            for chunk in chunks:
                digest.update(chunk)
                for file in files:
                    file.write(chunk)

        while not request.content.at_eof():
            chunks, goal = [], size + _CHUNK
            async with asyncio.timeout(MAX_STALL):
                while size < goal and not request.content.at_eof():
                    chunks.append((await request.content.readchunk())[0])
                    size += len(chunks[-1])
            _check_size(rollout, size)
            await asyncio.to_thread(keep, chunks)
    return size, digest.hexdigest()


def _measure(file: IO[bytes], limit: int, copy: IO[bytes] | None = None) -> tuple[int, str]:
    digest, size = blake3(), 0
    while chunk := file.read(PIECE):
        digest.update(chunk)
        if copy is not None:
            copy.write(chunk)
        if (size := size + len(chunk)) > limit:
            raise LimitExceeded(f"The file is over the workspace limit of {limit:,} bytes.", reason="size")
    file.seek(0)
    return size, digest.hexdigest()


def _verify(path: str, claimed: str | None, digest: str) -> None:
    if claimed and claimed != digest:
        raise WorkspaceError(f"{path[:200]!r} arrived with the wrong checksum.", reason="checksum")


def _check_size(rollout: Rollout, size: int) -> None:
    if not rollout.state.live:
        raise _ended(rollout)
    if size > (limit := rollout.pool.spec.limits.workspace):
        message = f"The file is over the workspace limit of {limit:,} bytes."
        raise LimitExceeded(message, hint="Raise `limits.workspace` in the spec.", reason="size")


def _ended(rollout: Rollout) -> FleetError:
    return copy_of(rollout.history.ended_by or closed(rollout.id))
