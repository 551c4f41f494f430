"""An upload as the body of a request, as `wire.streams` describes it."""

import asyncio
import contextlib
import io
from collections.abc import Callable
from typing import Any

import aiohttp
from blake3 import blake3

from envfleet.client.sources import FileSource, FolderSource, Source, local_errors
from envfleet.errors import FleetError, WorkspaceError
from envfleet.system.threads import finish_in_thread
from envfleet.wire import packing
from envfleet.wire.streams import CHUNK, DIGEST_SIZE


class Body(aiohttp.Payload):
    """Sends content, and then its digest. If that is not known yet, the content is hashed while it is sent.

    `failure` is set if the content could not be read, since aiohttp reports that as a broken connection.
    """

    def __init__(self, source: Source, digest: str, progress: Callable[[], None]) -> None:
        super().__init__(source, content_type="application/octet-stream")
        self.digest = digest
        self.failure: FleetError | None = None
        self._source, self._progress = source, progress
        if isinstance(source, FileSource):
            self._size = source.size + DIGEST_SIZE

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        """The body as text. aiohttp demands this method, and an upload has no text."""
        raise TypeError("An upload is not text.")

    async def write(self, writer: Any) -> None:
        """Stream the content into the request."""
        try:
            if isinstance(self._source, FileSource):
                await self._write_file(self._source, writer)
            else:
                await self._write_folder(self._source, writer)
        except FleetError as error:
            self.failure = error
            raise
        await writer.write(bytes.fromhex(self.digest))

    async def _write_folder(self, source: FolderSource, writer: Any) -> None:
        digest = blake3(packing.START)

        def read() -> bytes:
            digest.update(chunk := next(chunks, b""))
            return chunk

        await writer.write(packing.START)
        with contextlib.closing(source.chunks()) as chunks:
            while chunk := await finish_in_thread(read):
                await writer.write(chunk)
                self._progress()
        self.digest = self.digest or digest.hexdigest()

    async def _write_file(self, source: FileSource, writer: Any) -> None:
        if self.digest:
            return await self._write_content(source, writer)
        hashing = asyncio.create_task(asyncio.to_thread(source.digest))
        try:
            await self._write_content(source, writer)
            self.digest = await hashing
        finally:
            if not hashing.cancel():
                hashing.exception()  # So that asyncio does not log it as overlooked.

    async def _write_content(self, source: FileSource, writer: Any) -> None:
        """Where there is no TLS, the kernel sends the file without a copy."""
        loop = asyncio.get_running_loop()
        with local_errors(source.content):
            file = source.open()
        with file:
            direct = isinstance(file, io.FileIO) and isinstance(loop, asyncio.SelectorEventLoop)
            # The first piece goes through aiohttp, which holds the headers back until then.
            await writer.write(source.beginning)
            sent = file.seek(len(source.beginning))
            while left := source.size - sent:
                if writer.transport is None or writer.transport.is_closing():
                    raise ConnectionResetError("the connection was closed")
                if direct and not writer.transport.get_extra_info("sslcontext"):
                    count = await loop.sendfile(writer.transport, file, sent, min(left, 16 * CHUNK))
                else:
                    await writer.write(chunk := await finish_in_thread(file.read, min(left, CHUNK)))
                    count = len(chunk)
                if not count:
                    raise WorkspaceError(f"{source.content!s} shrank while it was read.", reason="changed")
                sent += count
                self._progress()
