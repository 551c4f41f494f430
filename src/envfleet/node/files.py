"""Files and folders into and out of workspaces. Each gets its name only when it is whole and its checksum is right."""

import asyncio
import contextlib
import errno
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from aiohttp import web
from blake3 import blake3

from envfleet.errors import FleetError, LimitExceeded, WorkspaceError, copy_of
from envfleet.node.blobs import Blobs
from envfleet.node.drafts import FileDraft, FolderDraft, Spare
from envfleet.node.outgoing import OutgoingFolder
from envfleet.node.rollout import Rollout
from envfleet.node.rollout_state import closed
from envfleet.node.snapshots.uploads import RememberedUploads
from envfleet.runtimes.image.boxes import ImageBoxes
from envfleet.system.tasks import background
from envfleet.system.threads import finish_in_thread
from envfleet.wire import messages, packing, streams
from envfleet.wire.protocol import DIGEST_HEADER, MAX_STALL, PIECE

CACHED_AT_ONCE = 32 * 2**20  # The sender of a larger file does not wait for the cache's copy.


class Files:
    """A node's file transfers. Each is written as a draft, outside every workspace, and then moved into one."""

    def __init__(self, directory: Path) -> None:
        for name in ("blobs", "drafts"):
            (directory / name).mkdir()
        self._blobs = Blobs(directory / "blobs")
        self._uploads = RememberedUploads()
        self._drafts = (f"{directory}/drafts/{number}" for number in itertools.count())

    async def write(self, rollout: Rollout, request: messages.Write) -> messages.Done:
        """Put a small file in a workspace."""
        path, data = request.path, request.data
        with (
            self._transfer(rollout, path, len(data)),
            self._draft_for(rollout, len(data), False, request.for_reward) as draft,
        ):
            _verify(path, request.digest, blake3(data).hexdigest())
            if len(data) > PIECE:
                await finish_in_thread(draft.write, data)
            else:
                draft.write(data)
            await draft.put(path, request.executable)
        return messages.Done()

    def give_way(self) -> int:
        """Drop cached content, as far as the disk is low, and give the bytes that are still being removed."""
        self._blobs.give_way()
        return self._blobs.leaving

    async def place(self, rollout: Rollout, request: messages.Place) -> bool:
        """Put content in a workspace from the cache, and say whether the cache had it.

        A key with no digest puts nothing there, and asks only whether the cache may have it.
        """
        outline, digest = streams.split_key(request.digest)
        with self._transfer(rollout, request.path, request.size):
            if not digest:
                return self._blobs.may_have(outline, request.size)
            if (cached := await self._blobs.open(request.digest, request.size)) is None:
                return False
            making = self._draft_for(rollout, request.size, request.folder, request.for_reward, request.digest)
            with cached, making as draft:
                # Piece by piece, so that many large copies leave threads for the node's other work.
                while await finish_in_thread(draft.copy_some, cached):
                    _check_size(rollout, 0)
                await draft.put(request.path, request.executable)
                self._note_folder(rollout, draft, request.digest)
        return True

    async def read(self, rollout: Rollout, request: messages.Read) -> messages.FileRead:
        """What is at a path in a workspace, with its content if it is a small file."""
        with self._transfer(rollout, request.path, 0):
            if rollout.workspace.is_folder(request.path):
                return messages.FileRead(executable=False, folder=True)
            with rollout.workspace.open(request.path) as file:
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
        """Put a file or a folder in a workspace from an HTTP request's body, and in the cache if that is asked for."""
        path, claimed = request.query.get("path", ""), request.headers.get(DIGEST_HEADER, "").lower()
        stream, key = request.headers.get(streams.STREAM_HEADER), request.headers.get(streams.CACHE_HEADER, "")
        # A folder's size is not known until it has arrived, and counts as 0.
        size = max((request.content_length or 0) - (streams.DIGEST_SIZE if stream else 0), 0)

        def check(received: int) -> None:
            _check_size(rollout, received)
            self._blobs.give_way()

        with contextlib.ExitStack() as stack:
            stack.enter_context(self._transfer(rollout, path, size))
            # Whatever keeps others waiting for this content. It passes to the task that copies a large file later.
            waiters = stack.enter_context(contextlib.ExitStack())
            if cached := bool(key) and size <= self._blobs.limit:
                self._blobs.expect(key)
                waiters.callback(self._blobs.stop_expecting, key)
            for_reward = bool(request.query.get("for_reward"))
            draft = stack.enter_context(self._draft_for(rollout, size, stream == streams.FOLDER, for_reward))
            spare = stack.enter_context(self._spare()) if cached and size <= CACHED_AT_ONCE else None
            sinks: Sequence[streams.Sink] = [draft] if spare is None else [draft, spare]
            size, digest = await streams.receive(request.content, sinks, check, ends_in_digest=bool(stream))
            check(size)
            _verify(path, claimed, digest)
            key = streams.cache_key(streams.split_key(key)[0], digest)
            later = waiters.enter_context(open(draft.path, "rb", buffering=0)) if cached and spare is None else None
            await draft.put(path, bool(request.query.get("executable")))
            self._note_folder(rollout, draft, key)
            if spare is not None:
                spare.add_as(key)
            elif later is not None:
                background(self._cache_later(later, key, size, waiters.pop_all()))
        return web.json_response({"size": size, "blake3": digest}, headers={DIGEST_HEADER: digest})

    async def _cache_later(self, source: IO[bytes], key: str, size: int, waiters: contextlib.ExitStack) -> None:
        """The rollout already has the file and may be changing it, so the copy is kept only if its hash is right."""
        with waiters, self._spare() as spare, contextlib.suppress(OSError, LimitExceeded):
            if await finish_in_thread(_measure, source, size, spare) == (size, streams.split_key(key)[1]):
                spare.add_as(key)

    async def send(self, rollout: Rollout, request: web.Request) -> web.StreamResponse:
        """Stream a workspace's file or folder as an HTTP response."""
        path, limit = request.query.get("path", ""), rollout.pooled.limits.workspace
        response = web.StreamResponse(headers={"Content-Type": "application/octet-stream"})
        with self._transfer(rollout, path, 0):
            if request.headers.get(streams.STREAM_HEADER) == streams.FOLDER:
                folder = await asyncio.to_thread(OutgoingFolder, rollout.workspace, path, limit)
                _check_size(rollout, 0)  # If it has ended, its files were being removed meanwhile.
                return await _respond(request, response, folder.stream())
            with rollout.workspace.open(path) as file:
                size, digest = await finish_in_thread(_measure, file, limit)
                response.content_length, response.headers[DIGEST_HEADER] = size, digest
                return await _respond(request, response, _file_chunks(file, size))

    @contextlib.contextmanager
    def _transfer(self, rollout: Rollout, path: str, size: int) -> Iterator[None]:
        rollout.workspace.check(path)
        _check_size(rollout, size)
        if rollout.shows_reward_files:
            raise WorkspaceError(
                "No file is copied while a reward with `reward_files` runs.", hint="Wait for its scores."
            )
        rollout.transfers += 1
        rollout.pooled.server.box.had_transfer = True
        try:
            rollout.workspace.make_once()
            yield
        except (OSError, WorkspaceError) as error:
            # A workspace that is gone must not pass for a file that the model did not write.
            if not rollout.state.live:
                raise _ended(rollout) from None
            if isinstance(error, WorkspaceError):
                raise
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            raise WorkspaceError(
                f"Copying {path[:200]!r} failed on the node: {error.strerror or 'it stalled'}.",
                hint="Give nodes more disk, or lower `limits.workspace` or `servers_per_node`." if full else "",
            ) from None
        finally:
            rollout.transfers -= 1

    def _draft_for(
        self, rollout: Rollout, size: int, folder: bool, for_reward: bool, cache_key: str = ""
    ) -> contextlib.closing[FileDraft | FolderDraft]:
        self._blobs.give_way(size)
        target = rollout.reward_files() if for_reward else rollout.workspace
        if not folder:
            return contextlib.closing(FileDraft(next(self._drafts), target))
        # An image box gets copies of a draft's files, which a scan would not know by their stamps.
        is_noted = rollout.snapshots is not None and not isinstance(rollout.pooled.server.box, ImageBoxes)
        files = self._uploads.observer_for(cache_key) if is_noted else None
        return contextlib.closing(FolderDraft(next(self._drafts), target, rollout.pooled.limits.workspace, files))

    def _note_folder(self, rollout: Rollout, draft: FileDraft | FolderDraft, cache_key: str) -> None:
        """Spare the rollout's next snapshot the reading of a folder that has just been put in place."""
        if isinstance(draft, FolderDraft) and draft.files is not None and rollout.snapshots is not None:
            rollout.snapshots.note_files(draft.known)
            self._uploads.add(cache_key, draft.files)

    def _spare(self) -> contextlib.closing[Spare]:
        return contextlib.closing(Spare(next(self._drafts), self._blobs))


async def _respond(request: web.Request, response: web.StreamResponse, chunks: packing.Chunks) -> web.StreamResponse:
    with contextlib.closing(chunks):
        try:
            await response.prepare(request)
            while chunk := await finish_in_thread(next, chunks, b""):
                await asyncio.wait_for(response.write(chunk), MAX_STALL)
        except (OSError, FleetError):
            if request.transport is not None:
                request.transport.abort()  # The only way left to say that the body is not whole.
    return response


def _file_chunks(file: IO[bytes], left: int) -> packing.Chunks:
    while left:
        if not (chunk := file.read(min(left, streams.CHUNK))):
            raise OSError("the file shrank")
        left -= len(chunk)
        yield chunk


def _measure(file: IO[bytes], limit: int, copy: Spare | None = None) -> tuple[int, str]:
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
    if size > (limit := rollout.pooled.limits.workspace):
        message = f"The upload is over the workspace limit of {limit:,} bytes."
        raise LimitExceeded(message, hint="Raise `limits.workspace` in the spec.", reason="size")


def _ended(rollout: Rollout) -> FleetError:
    return copy_of(rollout.history.ended_by or closed(rollout.id))
