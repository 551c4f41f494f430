"""Files and folders to and from a workspace. Small files ride the link; the rest stream beside it, with a checksum."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, TypeVar
from urllib.parse import quote

import aiohttp
from blake3 import blake3
from yarl import URL

from envfleet import faults
from envfleet.client.bodies import Body
from envfleet.client.connection import Connection
from envfleet.client.saving import save_folder
from envfleet.client.sources import FolderSource, Source, local_errors, not_copyable, survey
from envfleet.errors import FleetError, WorkspaceError
from envfleet.system.threads import share_in_thread
from envfleet.wire import ids, messages, streams
from envfleet.wire.endpoint import error_in
from envfleet.wire.protocol import DIGEST_HEADER, MAX_STALL

INLINE = 16 * 2**10
ATTEMPTS = 6

_T = TypeVar("_T")
Progress = Callable[[], None]


@dataclass(slots=True)
class Upload:
    """Bytes, or a local file or folder, to put at `path`. Its digest is set once it has arrived."""

    path: str
    content: Path | bytes
    digest: str = ""
    executable: bool = False
    for_reward: bool = False


def upload_of(local: Path, path: str) -> Upload:
    """The upload of a local file or folder."""
    with local_errors(local):
        if local.is_file():
            return Upload(path, local, executable=bool(local.stat().st_mode & 0o100))
        if local.is_dir():
            return Upload(path, local)
    raise not_copyable(local)


async def send(connection: Connection, rollout: str, upload: Upload) -> None:
    """Put a file or a folder in a workspace. One that was sent before must not have changed."""
    if (data := _read_if_small(upload.content)) is not None:
        digest = _unchanged(upload, blake3(data).hexdigest())
        write = messages.Write(upload.path, data, digest, upload.executable, upload.for_reward)
        await connection.request(write, rollout)
        upload.digest = digest
        return
    # Rollouts that are given the same content at once share the reading of it.
    same = id(upload.content) if isinstance(upload.content, bytes) else upload.content
    source = await share_in_thread(same, partial(survey, upload.content))
    is_folder, digest = isinstance(source, FolderSource), ""

    async def place() -> bool:
        key = streams.cache_key(source.outline, digest)
        request = messages.Place(upload.path, key, source.size, upload.executable, is_folder, upload.for_reward)
        return await connection.request(request, rollout)

    # Content is read an extra time only to check a replay, or if the node has something with the same outline.
    if upload.digest or await place():
        digest = _unchanged(upload, await share_in_thread((same, source.outline), source.digest))
        if await place():
            upload.digest = digest
            return
    put = partial(_put, connection, rollout, upload, source, digest)
    upload.digest = await _retrying(connection, rollout, upload.path, put)


async def fetch(connection: Connection, rollout: str, path: str, target: IO[bytes]) -> None:
    """Write a workspace's file to `target`."""
    reply = await connection.request(messages.Read(path), rollout)
    if reply.folder:
        raise WorkspaceError(f"{path!r} is not a file.", hint="`download` copies a folder.")
    await _fill(connection, rollout, path, reply, target)


async def download(connection: Connection, rollout: str, path: str, local: Path) -> None:
    """Copy a workspace's file or folder to a local path."""
    reply = await connection.request(messages.Read(path), rollout)
    with local_errors(local):
        if reply.folder:
            get = partial(_get_folder, connection, rollout, path, Path(os.path.realpath(local)))
            return await _retrying(connection, rollout, path, get)
        local = local / Path(path).name if local.is_dir() else local
        local.parent.mkdir(parents=True, exist_ok=True)
        draft = local.with_name(f".envfleet-{ids.new_name()}")
        try:
            with open(draft, "wb") as file:
                await _fill(connection, rollout, path, reply, file)
            if reply.executable:
                draft.chmod(draft.stat().st_mode | 0o100)
            os.replace(draft, local)
        finally:
            draft.unlink(missing_ok=True)


def _read_if_small(content: Path | bytes) -> bytes | None:
    if isinstance(content, bytes):
        return content if len(content) <= INLINE else None
    with local_errors(content):
        if content.is_file():
            return content.read_bytes() if content.stat().st_size <= INLINE else None
        if content.is_dir():
            return None
    raise not_copyable(content)


def _unchanged(upload: Upload, digest: str) -> str:
    if upload.digest not in ("", digest):
        raise WorkspaceError(f"{upload.content!s} has changed since it was uploaded.", reason="changed")
    return digest


async def _fill(connection: Connection, rollout: str, path: str, reply: messages.FileRead, target: IO[bytes]) -> None:
    if reply.data is not None and blake3(reply.data).hexdigest() == reply.digest:
        target.write(reply.data)
    else:
        await _retrying(connection, rollout, path, partial(_get_file, connection, rollout, path, target))


async def _retrying(
    connection: Connection, rollout: str, path: str, attempt: Callable[[Progress], Awaitable[_T]]
) -> _T:
    for count in range(ATTEMPTS):
        try:
            async with asyncio.timeout(MAX_STALL) as limit:
                return await attempt(partial(_extend, limit))
        except (aiohttp.ClientError, ConnectionError, TimeoutError) as error:
            trouble = str(error) or f"no progress for {MAX_STALL}s"
        except FleetError as error:
            if not faults.of(error).transient:
                raise
            trouble = error.message
        # This waits for a balancer to return, and raises if the rollout is lost.
        await connection.request(messages.Touch(), rollout)
        await asyncio.sleep(0.05 * 2**count)
    raise WorkspaceError(f"Copying {path!r} failed {ATTEMPTS} times: {trouble}", hint="Is it still changing?")


def _extend(limit: asyncio.Timeout) -> None:
    with contextlib.suppress(RuntimeError):  # A body may still be writing when its attempt is over.
        limit.reschedule(asyncio.get_running_loop().time() + MAX_STALL)


async def _put(
    connection: Connection, rollout: str, upload: Upload, source: Source, digest: str, progress: Progress
) -> str:
    """Send content, and give its digest. If one is given, the node takes no other content."""
    is_folder = isinstance(source, FolderSource)
    headers = {
        streams.STREAM_HEADER: streams.FOLDER if is_folder else streams.FILE,
        streams.CACHE_HEADER: streams.cache_key(source.outline, digest),
    }
    flags = {"executable": upload.executable, "for_reward": upload.for_reward}
    url = _url(connection, rollout, upload.path).with_query({name: "1" for name, is_set in flags.items() if is_set})
    body = Body(source, digest, progress)
    try:
        async with connection.http.put(url, data=body, **connection.endpoint.options(headers)) as response:
            if response.status != 200:
                raise await error_in(response)
    except aiohttp.ClientError:
        if body.failure is not None:
            raise body.failure from None
        raise
    return body.digest


async def _get_file(connection: Connection, rollout: str, path: str, target: IO[bytes], progress: Progress) -> None:
    target.seek(0)
    target.truncate()
    async with connection.http.get(_url(connection, rollout, path), **connection.endpoint.options()) as response:
        if response.status != 200:
            raise await error_in(response)
        _, digest = await streams.receive(response.content, [target], lambda _: progress(), ends_in_digest=False)
        if digest != response.headers.get(DIGEST_HEADER):
            raise WorkspaceError("its checksum did not match.", reason="checksum")


async def _get_folder(connection: Connection, rollout: str, path: str, local: Path, progress: Progress) -> None:
    options = connection.endpoint.options({streams.STREAM_HEADER: streams.FOLDER})
    async with connection.http.get(_url(connection, rollout, path), **options) as response:
        if response.status != 200:
            raise await error_in(response)
        await save_folder(response.content, local, progress)


def _url(connection: Connection, rollout: str, path: str) -> URL:
    try:
        quoted = quote("./" if path in ("", ".") else path, safe="")
    except UnicodeError:
        raise WorkspaceError(
            f"{path!r} is not Unicode.", hint="Copy the folder that holds it.", reason="path"
        ) from None
    return URL(f"{connection.endpoint.url}/v1/rollouts/{rollout}/files/{quoted}", encoded=True)
