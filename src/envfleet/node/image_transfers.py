"""A node's end of the copies of images between nodes, and of clients' build folders."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import aiohttp
from aiohttp import web

from envfleet.errors import RolloutLost
from envfleet.images.store import ImageStore
from envfleet.isolation.machine import Machine
from envfleet.node.shortage import reserve
from envfleet.runtimes.progress import silent
from envfleet.system.threads import finish_in_thread
from envfleet.wire import image_routes, messages, streams
from envfleet.wire.access import GRANT
from envfleet.wire.endpoint import Endpoint, http_client
from envfleet.wire.protocol import unpack

_SHOWN_EVERY = 32 * 2**20
_numbers = itertools.count(1)


class ImageTransfers:
    """Each transfer passes through a file in the node's folder, which is removed when it ends."""

    def __init__(self, store: ImageStore, machine: Machine, secret: str) -> None:
        self._store, self._machine, self._secret = store, machine, secret

    def routes(self) -> list[web.RouteDef]:
        """Its HTTP routes, which only the fleet's balancers and nodes may use."""
        return [
            web.post(image_routes.EXPORT, self._export),
            web.put(image_routes.IMAGE, self._receive_image),
            web.put(image_routes.FOLDER, self._receive_folder),
        ]

    async def list_layers(self, request: messages.ListLayers) -> messages.Layers:
        """The layers of an image that the node holds."""
        return messages.Layers(await self._store.layers(request.image), await self._store.sizes(request.image))

    async def find_lacking(self, request: messages.FindLacking) -> messages.Layers:
        """Those of the layers that it must be sent."""
        return messages.Layers(await self._store.lacking(request.layers))

    async def copy(self, request: messages.CopyImage) -> messages.Done:
        """Get an image from another node."""
        source = Endpoint(request.source, secret=self._secret)
        try:
            async with (
                asyncio.timeout(image_routes.COPY_TIMEOUT),
                http_client() as http,
                image_routes.exported(http, source, request.image, request.layers) as body,
            ):
                await self._store_image(request.image, body)
        except (aiohttp.ClientError, OSError) as error:
            raise RolloutLost(f"The copy from {source.url} broke: {error!r}.", reason="transfer") from None
        return messages.Done()

    async def _export(self, request: web.Request) -> web.StreamResponse:
        request[GRANT].require("admin")
        layers = unpack(await request.read(), messages.Layers).digests
        async with self._file() as path:
            await self._store.export(request.query["key"], layers, path, request.query.get("id", ""))
            response = web.StreamResponse(headers={"Content-Length": str(path.stat().st_size)})
            await response.prepare(request)
            with open(path, "rb") as file:
                while chunk := await finish_in_thread(file.read, streams.CHUNK):
                    await response.write(chunk)
        return response

    async def _receive_image(self, request: web.Request) -> web.Response:
        request[GRANT].require("admin")
        await self._store_image(request.query["key"], request.content, replace=bool(request.query.get("replace")))
        return web.json_response({})

    async def _receive_folder(self, request: web.Request) -> web.Response:
        request[GRANT].require("admin")
        async with self._file() as path:
            await self._save(request.content, path)
            await self._store.add_folder(request.query["key"], path)
        return web.json_response({})

    async def _store_image(self, key: str, body: aiohttp.StreamReader, replace: bool = False) -> None:
        async with self._file() as path:
            with self._store.showing(key) as show:
                await self._save(body, path, show)
                await self._store.receive(key, path, replace)

    async def _save(self, body: aiohttp.StreamReader, path: Path, show: Callable[[str], None] = silent) -> None:
        """As it is stored it is on the disk up to three times, so it may take a third of what that can spare."""
        disk = self._machine.supplies()["disk"]
        limit = max(int(disk.free - reserve("disk", disk)) // 3, 0)

        def check(size: int) -> None:
            if size > limit:
                message = f"The node's disk has room for only {limit >> 20:,} MiB of an image or a build folder."
                raise RolloutLost(message, hint="Use larger disks, or lower `images.disk`.", reason="node_unfit")
            show(f"receiving it from another node: {size // _SHOWN_EVERY * _SHOWN_EVERY >> 20:,} MiB")

        with open(path, "wb") as file:
            await streams.receive(body, [file], check, ends_in_digest=False)

    @contextlib.asynccontextmanager
    async def _file(self) -> AsyncIterator[Path]:
        path = self._machine.directory / f"image-transfer-{next(_numbers)}"
        try:
            yield path
        finally:
            await finish_in_thread(path.unlink, True)
