"""The balancer as a server."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import web

from envfleet.balancer import files, frontends, observe
from envfleet.balancer.router import ROUTER, Router
from envfleet.system.process import wait_for_exit
from envfleet.system.tasks import background
from envfleet.wire.access import application
from envfleet.wire.serving import Address, listening, serve_link

_log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def mounted(app: web.Application, name: str, secret: str) -> AsyncIterator[Router]:
    """Add a balancer's routes to an application, and keep its router for the length of the block."""
    router = app[ROUTER] = Router(name, secret)
    try:
        app.router.add_get("/v1/link", _link, allow_head=False)
        resource = app.router.add_resource(r"/v1/rollouts/{rollout}/files/{path:[\s\S]+}")
        resource.add_route("GET", files.relay)
        resource.add_route("PUT", files.relay)
        app.router.add_put("/v1/images/{key}", files.relay_build_folder)
        frontends.mount(app)
        observe.mount(app)
        yield router
    finally:
        router.snapshots.close()
        router.images.close()
        await router.nodes.close()


async def serve(
    name: str, secret: str, address: Address, nodes: list[str], owner: int | None, folder: Path | None
) -> None:
    """Run a balancer until it is signalled, or its owner ends. It keeps snapshots in `folder`."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    if owner:
        background(wait_for_exit(owner)).add_done_callback(lambda _: stop.set())
    app = application(secret)
    async with mounted(app, name, secret) as router, listening(app, address, secret) as url:
        router.start(url, nodes, folder)
        _log.info("The balancer listens at %s.", url)
        await stop.wait()


async def _link(request: web.Request) -> web.StreamResponse:
    return await serve_link(request, request.app[ROUTER])
