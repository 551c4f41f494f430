"""The private bodies that a client and a node exchange on the file routes: content, and then its BLAKE3 digest."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Protocol

import aiohttp
from blake3 import blake3

from envfleet.errors import WorkspaceError
from envfleet.system.threads import outlast
from envfleet.wire.protocol import MAX_STALL, PIECE

# Marks such a body, and says whether it is a `FILE` or a `FOLDER`.
STREAM_HEADER = "X-Envfleet-Stream"
FILE, FOLDER = "file", "folder"
# Asks the node to cache an upload, and holds its `cache_key`.
CACHE_HEADER = "X-Envfleet-Cache"
DIGEST_SIZE = 32
CHUNK = 2**20
# Large batches keep the writing thread busy. Transfers share this much, so that many at once do not fill the memory.
_BATCH_BYTES = 4 * CHUNK
_receiving: set[aiohttp.StreamReader] = set()

Chunk = bytes | memoryview


class Sink(Protocol):
    """What a body's content is written to."""

    def write(self, chunk: Chunk, /) -> object:
        """Take the next piece. It is called in a thread."""


def cache_key(outline: str, digest: str = "") -> str:
    """The name of content in a node's cache. With no digest it stands for any content that has this outline.

    An outline is a hash of what is quick to learn about content. If a node has none like it, it need not be asked more.
    """
    return f"{outline}-{digest}"


def split_key(key: str) -> tuple[str, str]:
    """The outline and the digest in a `cache_key`."""
    outline, _, digest = key.partition("-")
    return outline, digest


async def chunks_of(body: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """A body as it arrives. aiohttp's own `iter_chunks` never ends on an empty body, once it has been used on one."""
    while not body.at_eof():
        if chunk := (await body.readchunk())[0]:
            yield chunk


async def receive(
    body: aiohttp.StreamReader, sinks: Sequence[Sink], progress: Callable[[int], None], *, ends_in_digest: bool = True
) -> tuple[int, str]:
    """Write a body's content to each sink, and give its size and digest. `progress` is told the size before writes."""
    digest, size = blake3(), 0
    held: list[Chunk] = []

    def keep(chunks: list[Chunk]) -> None:
        for chunk in chunks:
            digest.update(chunk)
            for sink in sinks:
                sink.write(chunk)

    # One batch is written while the next arrives.
    writing: asyncio.Future[None] | None = None
    _receiving.add(body)
    try:
        while not body.at_eof():
            chunks = held + await _read_batch(body)
            held = _take_end(chunks, DIGEST_SIZE if ends_in_digest else 0)
            progress(size := size + sum(map(len, chunks)))
            if writing is not None:
                await asyncio.shield(writing)
            writing = asyncio.get_running_loop().run_in_executor(None, keep, chunks)
        if writing is not None:
            await asyncio.shield(writing)
    finally:
        _receiving.discard(body)
        if writing is not None:
            await outlast(writing)
    if ends_in_digest and b"".join(held) != digest.digest():
        raise WorkspaceError("It arrived with the wrong checksum.", reason="checksum")
    return size, digest.hexdigest()


async def _read_batch(body: aiohttp.StreamReader) -> list[Chunk]:
    chunks: list[Chunk] = []
    size, goal = 0, max(_BATCH_BYTES // len(_receiving), PIECE)
    async with asyncio.timeout(MAX_STALL):
        while size < goal and not body.at_eof():
            chunks.append((await body.readchunk())[0])
            size += len(chunks[-1])
    return chunks


def _take_end(chunks: list[Chunk], count: int) -> list[Chunk]:
    """Remove the last `count` bytes from these chunks, and give them."""
    end: list[Chunk] = []
    while count and chunks:
        last = memoryview(chunks.pop())
        if len(last) > count:
            chunks.append(last[:-count])
        end.insert(0, bytes(last[-count:]))
        count -= len(end[0])
    return end
