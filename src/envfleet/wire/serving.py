"""What the node and the balancer share as servers."""

import asyncio
import contextlib
import gc
import logging
import resource
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aiohttp import web

from envfleet.auth import SKEW, Grant
from envfleet.errors import FleetError, LaunchError, SpecError
from envfleet.system.home import write_atomically
from envfleet.system.tasks import background
from envfleet.wire.access import GRANT
from envfleet.wire.endpoint import is_loopback
from envfleet.wire.link import MAX_FRAME, Link
from envfleet.wire.protocol import SUBPROTOCOL, Body, Reply, pack, refuse

_log = logging.getLogger(__name__)

Submit = Callable[[Link, Grant, str, str, str, bytes, Reply], None]


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    port_file: Path | None
    public_hosts: list[str]


def prepare_process() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for wanted in (2**20, 10240):  # macOS refuses the first.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))
            break
    # Most objects here die by their reference count, and a collection walks every open rollout.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)


@contextlib.asynccontextmanager
async def listening(app: web.Application, address: Address, secret: str) -> AsyncIterator[str]:
    """Gives the URL at which this machine reaches the server."""
    context = None
    if not is_loopback(address.host):
        from envfleet import tls

        context = tls.server_context(secret, ["localhost", "127.0.0.1", address.host, *address.public_hosts])
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.2, read_bufsize=2**20)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, address.host, address.port, ssl_context=context, backlog=2048).start()
        except OSError as error:
            raise LaunchError(
                f"Cannot listen on {address.host}:{address.port}: {error.strerror}.", hint="Choose another port."
            ) from None
        port = runner.addresses[0][1]
        if address.port_file:
            write_atomically(address.port_file, str(port).encode())
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host)
        yield f"{'https' if context else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    finally:
        await runner.cleanup()


async def serve_link(
    request: web.Request, submit: Submit, joined: Callable[[Link], None], left: Callable[[Link], None]
) -> web.WebSocketResponse:
    grant: Grant = request[GRANT]
    socket = web.WebSocketResponse(protocols=[SUBPROTOCOL], max_msg_size=MAX_FRAME, compress=False, timeout=0.2)
    if socket.can_prepare(request).protocol is None:
        raise SpecError(f"This route takes a WebSocket that speaks {SUBPROTOCOL}.", hint="Use the envfleet client.")
    try:
        await socket.prepare(request)
    except ConnectionError:  # It gave up waiting while this process was stalled.
        raise web.HTTPRequestTimeout from None
    link = Link(socket)

    def receive(number: int, op: str, rollout: str, key: str, body: bytes) -> None:
        reply = partial(link.reply, number)
        try:
            submit(link, grant, op, rollout, key, body, reply)
        except Exception as error:
            refuse(reply, as_fleet_error(error))

    # The other side dials again, and its token is checked anew.
    expiry = asyncio.get_running_loop().call_later(max(grant.expires + SKEW - 1 - time.time(), 0.5), link.close)
    joined(link)
    try:
        await link.run(receive)
    finally:
        expiry.cancel()
        left(link)
    return socket


def as_fleet_error(error: BaseException) -> FleetError:
    if isinstance(error, FleetError):
        return error
    _log.error("A request failed.", exc_info=error)
    return FleetError(f"The fleet failed: {error!r}.", hint="Its log has the traceback.", reason="internal")


def answer_later(work: Awaitable[Body], reply: Reply) -> None:
    async def answer() -> None:
        try:
            packed = pack(await work)
        except Exception as error:
            refuse(reply, as_fleet_error(error))
        else:
            reply(True, packed)

    background(answer())
