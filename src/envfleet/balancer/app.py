"""The balancer as a server."""

import asyncio
import logging
import signal

from aiohttp import web

from envfleet.balancer import files, frontends, observe
from envfleet.balancer.router import HUB, Hub
from envfleet.system.process import wait_for_exit
from envfleet.system.tasks import background
from envfleet.wire.access import application
from envfleet.wire.serving import Address, listening, serve_link

_log = logging.getLogger(__name__)


def mount(app: web.Application, hub: Hub) -> None:
    app[HUB] = hub
    app.router.add_get("/v1/link", _link, allow_head=False)
    resource = app.router.add_resource(r"/v1/rollouts/{rollout}/files/{path:[\s\S]+}")
    resource.add_route("GET", files.relay)
    resource.add_route("PUT", files.relay)
    frontends.mount(app)
    observe.mount(app)


async def serve(name: str, secret: str, address: Address, nodes: list[str], owner: int | None) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    if owner:
        background(wait_for_exit(owner)).add_done_callback(lambda _: stop.set())
    hub, app = Hub(name, secret), application(secret)
    try:
        mount(app, hub)
        if nodes:
            hub.configure([("", url) for url in nodes])
        async with listening(app, address, secret) as hub.url:
            _log.info("The balancer listens at %s.", hub.url)
            await stop.wait()
    finally:
        await hub.close()


async def _link(request: web.Request) -> web.StreamResponse:
    hub = request.app[HUB]
    return await serve_link(request, hub.submit, hub.greet, hub.part)
