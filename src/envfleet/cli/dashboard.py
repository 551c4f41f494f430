"""`envfleet dashboard`: a link to a fleet's live page, with a token that can only look."""

import asyncio
import contextlib
import os
import sys
import threading
import webbrowser
from argparse import ArgumentParser, Namespace
from functools import partial

from yarl import URL

from envfleet import auth
from envfleet.client.admin import Admin
from envfleet.entry import connect
from envfleet.errors import Unauthorized
from envfleet.wire.endpoint import Endpoint

TOKEN_LIFETIME = 24 * 3600


def arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME", help="a fleet's name, or its address with $ENVFLEET_SECRET or $ENVFLEET_TOKEN set")
    add("--no-browser", action="store_true", help="only print the link")


def main(args: Namespace) -> None:
    asyncio.run(_show(args.name, browse=not args.no_browser))


async def _show(name: str, browse: bool) -> None:
    async with connect(name) as fleet:
        endpoint = Admin(fleet).connection.endpoint
    token = _viewer_token(endpoint)
    if "ssl" not in endpoint.options():
        _show_link(endpoint.url, token, browse)
        return
    # No browser trusts a fleet's own authority, so the certificate is checked here and the browser talks to loopback.
    async with await asyncio.start_server(partial(_tunnel, endpoint), "127.0.0.1", 0) as server:
        _show_link(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", token, browse)
        print(f"This link leads to {endpoint.url} until you press Ctrl-C.", file=sys.stderr)
        await server.serve_forever()


def _viewer_token(endpoint: Endpoint) -> str:
    if endpoint.secret:
        return auth.mint(endpoint.secret, "viewer", TOKEN_LIFETIME)
    if (scope := auth.peek(endpoint.token).get("scope")) != "viewer":
        raise Unauthorized(
            f"This token's scope is {scope}, too wide to put in a link.",
            hint="Get one with `envfleet token NAME --scope viewer`.",
        )
    return endpoint.token


def _show_link(url: str, token: str, browse: bool) -> None:
    # What follows the # is never sent, so no server or proxy can log it.
    link = f"{url}/dashboard/#token={token}"
    print(link, flush=True)
    # With no screen, `webbrowser` would start a text browser in this terminal.
    if browse and (sys.platform == "darwin" or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))):
        # It may wait for the browser to exit, and the tunnel must serve meanwhile.
        threading.Thread(target=webbrowser.open, args=[link]).start()


async def _tunnel(endpoint: Endpoint, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    url, options = URL(endpoint.url), endpoint.options()
    with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
        async with asyncio.timeout(10):
            far_reader, far_writer = await asyncio.open_connection(
                url.host, url.port, ssl=options["ssl"], server_hostname=options["server_hostname"]
            )
        await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
