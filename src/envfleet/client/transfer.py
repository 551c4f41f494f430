"""Files to and from a workspace. Small ones ride the link; others stream beside it, with a checksum."""

import asyncio
import contextlib
import io
import os
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

import aiohttp
from blake3 import blake3
from yarl import URL

from envfleet import faults
from envfleet.client.connection import Connection
from envfleet.errors import FleetError, WorkspaceError
from envfleet.wire import ids, messages
from envfleet.wire.endpoint import error_in
from envfleet.wire.protocol import DIGEST_HEADER, MAX_ENTRIES, MAX_STALL

INLINE = 16 * 2**10
ATTEMPTS = 6
_CHUNK = 2**20


@dataclass(slots=True)
class Upload:
    """One file or empty folder (`content` None) to put at `path`. A file's digest is set when it is first sent."""

    path: str
    content: Path | bytes | None
    digest: str = ""
    executable: bool = False


def uploads_of(local: Path, path: str) -> list[Upload]:
    """Each file and empty folder under a local path. Links are followed, except those that lead back above them."""
    found: list[Upload] = []

    def visit(local: Path, path: str, above: tuple[Path, ...]) -> None:
        if len(found) >= MAX_ENTRIES:
            raise WorkspaceError(f"An upload holds at most {MAX_ENTRIES:,} files.", hint="Send an archive.")
        if local.is_file():
            found.append(Upload(path, local, executable=bool(local.stat().st_mode & 0o100)))
        elif not local.is_dir():
            raise WorkspaceError(f"{local} is not a file or a folder.", hint="Check the path.", reason="missing")
        elif (real := local.resolve()) not in above:
            children = sorted(local.iterdir())
            if not children:
                found.append(Upload(path, None))
            for child in children:
                visit(child, f"{path or '.'}/{child.name}", (*above, real))

    with _local(local):
        visit(local, path, ())
    return found


async def send(connection: Connection, rollout: str, upload: Upload) -> None:
    """Put one file or empty folder in a workspace. A file that was sent before must not have changed."""
    content, path = upload.content, upload.path
    if content is None:
        await connection.request(messages.MakeFolder(path), rollout)
        return
    with _local(content):
        size = len(content) if isinstance(content, bytes) else content.stat().st_size
        if size <= INLINE:
            data = content if isinstance(content, bytes) else content.read_bytes()
            digest = blake3(data).hexdigest()
        else:
            digest = await asyncio.to_thread(_digest, content)
    if upload.digest not in ("", digest):
        raise WorkspaceError(f"{upload.content!s} has changed since it was uploaded.", reason="changed")
    upload.digest = digest
    if size <= INLINE:
        await connection.request(messages.Write(path, data, digest, upload.executable), rollout)
    elif not await connection.request(messages.Place(path, digest, size, upload.executable), rollout):
        await _retrying(connection, rollout, upload.path, lambda limit: _put(connection, rollout, upload, size, limit))


async def fetch(connection: Connection, rollout: str, path: str, target: IO[bytes]) -> bool:
    """Write a workspace's file to `target`, and say whether it is executable."""
    reply = await connection.request(messages.Read(path), rollout)
    if reply.data is not None and blake3(reply.data).hexdigest() == reply.digest:
        target.write(reply.data)
    else:
        await _retrying(connection, rollout, path, lambda limit: _get(connection, rollout, path, target, limit))
    return reply.executable


async def download(connection: Connection, rollout: str, path: str, local: Path) -> None:
    """Copy a workspace's file or folder to a local path."""
    listing = await connection.request(messages.ListFiles(path), rollout)
    with _local(local):
        if not listing.folder:
            await _save(connection, rollout, path, local / Path(path).name if local.is_dir() else local)
            return
        local.mkdir(parents=True, exist_ok=True)
        for entry in listing.entries:
            name = entry.path
            if name.startswith("/") or ".." in name.split("/"):
                raise WorkspaceError(f"The node listed {name!r}, which is outside the folder.")
            if entry.folder:
                (local / name).mkdir(parents=True, exist_ok=True)
            else:
                await _save(connection, rollout, f"{path or '.'}/{name}", local / name)


async def _save(connection: Connection, rollout: str, path: str, local: Path) -> None:
    local.parent.mkdir(parents=True, exist_ok=True)
    draft = local.with_name(f".envfleet-{ids.new_name()}")
    try:
        with open(draft, "wb") as file:
            if await fetch(connection, rollout, path, file):
                draft.chmod(draft.stat().st_mode | 0o100)
        os.replace(draft, local)
    finally:
        draft.unlink(missing_ok=True)


async def _retrying(
    connection: Connection, rollout: str, path: str, attempt: Callable[[asyncio.Timeout], Awaitable[None]]
) -> None:
    for count in range(ATTEMPTS):
        try:
            async with asyncio.timeout(MAX_STALL) as limit:
                return await attempt(limit)
        except (aiohttp.ClientError, ConnectionError, TimeoutError) as error:
            trouble = str(error) or f"no progress for {MAX_STALL}s"
        except FleetError as error:
            if not faults.of(error).transient:
                raise
            trouble = error.message
        # This waits for a balancer to return, and raises if the rollout is lost.
        await connection.request(messages.Touch(), rollout)
        await asyncio.sleep(0.05 * 2**count)
    raise WorkspaceError(f"Copying {path!r} failed {ATTEMPTS} times: {trouble}", hint="Is the file still changing?")


async def _put(connection: Connection, rollout: str, upload: Upload, size: int, limit: asyncio.Timeout) -> None:
    assert upload.content is not None
    options = connection.endpoint.options({DIGEST_HEADER: upload.digest, "Content-Length": str(size)})
    url = _url(connection, rollout, upload.path).with_query({"executable": "1"} if upload.executable else {})
    with _local(upload.content):
        file = _open(upload.content)

    with file:
        async with connection.http.put(url, data=_FileBody(file, size, limit), **options) as response:
            if response.status != 200:
                raise await error_in(response)


class _FileBody(aiohttp.Payload):
    """A file as a request's body. Where there is no TLS, the kernel sends it without a copy."""

    def __init__(self, file: IO[bytes], size: int, limit: asyncio.Timeout) -> None:
        super().__init__(file, content_type="application/octet-stream", filename="upload")
        self._total, self._limit = size, limit

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        """The body as text. aiohttp demands this method, and a file's body has no text."""
        raise TypeError("An upload is not text.")

    async def write(self, writer: Any) -> None:
        """Stream the file into the request."""
        loop, file, sent = asyncio.get_running_loop(), self._value, 0
        direct = isinstance(file, io.FileIO) and isinstance(loop, asyncio.SelectorEventLoop)
        file.seek(0)
        while left := self._total - sent:
            # The first piece goes through aiohttp, which holds the headers back until then.
            if direct and sent and not writer.transport.get_extra_info("sslcontext"):
                count = await loop.sendfile(writer.transport, file, sent, min(left, 16 * _CHUNK))
            else:
                await writer.write(chunk := await asyncio.to_thread(file.read, min(left, _CHUNK)))
                count = len(chunk)
            if not count:
                raise OSError("the file shrank")
            sent += count
            self._limit.reschedule(loop.time() + MAX_STALL)


async def _get(connection: Connection, rollout: str, path: str, target: IO[bytes], limit: asyncio.Timeout) -> None:
    target.seek(0)
    target.truncate()
    digest = blake3()

    def keep(chunk: bytes) -> None:
        digest.update(chunk)
        target.write(chunk)

    async with connection.http.get(_url(connection, rollout, path), **connection.endpoint.options()) as response:
        if response.status != 200:
            raise await error_in(response)
        async for chunk in response.content.iter_any():
            limit.reschedule(asyncio.get_running_loop().time() + MAX_STALL)
            await asyncio.to_thread(keep, chunk)
        if digest.hexdigest() != response.headers.get(DIGEST_HEADER):
            raise WorkspaceError("its checksum did not match.", reason="checksum")


def _url(connection: Connection, rollout: str, path: str) -> URL:
    return URL(f"{connection.endpoint.url}/v1/rollouts/{rollout}/files/{quote(path, safe='')}", encoded=True)


def _open(content: Path | bytes) -> IO[bytes]:
    return io.BytesIO(content) if isinstance(content, bytes) else open(content, "rb", buffering=0)


def _digest(content: Path | bytes) -> str:
    digest = blake3()
    with _open(content) as file:
        while chunk := file.read(_CHUNK // 4):
            digest.update(chunk)
    return digest.hexdigest()


@contextlib.contextmanager
def _local(name: Any) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WorkspaceError(f"{error.filename or name}: {error.strerror or error}.") from None
