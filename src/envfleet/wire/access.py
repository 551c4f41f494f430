"""What every server does with an HTTP connection: a token on each route, errors as JSON, and no endless waits."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from aiohttp import web

from envfleet import auth, faults
from envfleet.errors import FleetError, LimitExceeded, SpecError, to_wire
from envfleet.wire.protocol import MAX_MESSAGE

GRANT = "envfleet.grant"
# Seconds that a connection which has shown no valid token may take to send its next request.
STRANGER_WAIT = 30.0
_log = logging.getLogger(__name__)

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_Marked = TypeVar("_Marked")


def own_auth(handler: _Marked) -> _Marked:
    """Mark a handler that finds its token somewhere other than the Authorization header, or needs none."""
    handler.own_auth = True  # type: ignore[attr-defined]
    return handler


def admit(request: web.Request, secret: str, token: str) -> auth.Grant:
    """What a request's token allows. Its connection may then stay open for as long as its client likes."""
    grant = auth.verify(secret, token.strip())
    if isinstance(request.protocol, HttpConnection):
        request.protocol.trust()
    return grant


def bearer_token(request: web.Request) -> str:
    """The token in the Authorization header, if there is one."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else ""


def as_fleet_error(error: BaseException) -> FleetError:
    """Any exception as a fault. One that is not ours is a bug, so its traceback is logged."""
    if isinstance(error, FleetError):
        return error
    _log.error("A request failed.", exc_info=error)
    return FleetError(f"The fleet failed: {error!r}.", hint="Its log has the traceback.", reason="internal")


def application(secret: str) -> web.Application:
    """A web application whose routes need a token, and whose faults are the documented JSON."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if not getattr(request.match_info.handler, "own_auth", False):
                request[GRANT] = admit(request, secret, bearer_token(request))
            return await handler(request)
        except FleetError as error:
            return _error_response(error, faults.of(error).status)

    app = web.Application(middlewares=[guard], client_max_size=MAX_MESSAGE)
    app.router.add_get("/health", _health)
    return app


class HttpConnection(web.RequestHandler):
    """aiohttp's connection, with a limit on strangers' waits, and with the errors that aiohttp makes as JSON."""

    def __init__(self, server: web.Server) -> None:
        no_log: Any = None  # aiohttp takes None here, though its annotation does not say so.
        super().__init__(server, loop=asyncio.get_running_loop(), access_log=no_log, read_bufsize=2**20)
        self._trusted = False
        self._drop: asyncio.TimerHandle | None = None

    def trust(self) -> None:
        """The client has shown a valid token."""
        self._trusted = True
        self._cancel_drop()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        """Take up a new connection."""
        super().connection_made(transport)
        self._drop_later()

    def connection_lost(self, exc: BaseException | None) -> None:
        """Let go of a connection that has closed."""
        self._cancel_drop()
        super().connection_lost(exc)

    async def finish_response(self, request: web.BaseRequest, resp: web.StreamResponse, start_time: Any) -> Any:
        """Send a response, with aiohttp's own error pages turned into the documented JSON."""
        if not self._trusted and self.transport is not None:
            self._drop_later()
        if resp.status >= 400 and not resp.prepared and resp.content_type != "application/json":
            resp = _as_json(resp)
        return await super().finish_response(request, resp, start_time)

    def _drop_later(self) -> None:
        self._cancel_drop()
        self._drop = asyncio.get_running_loop().call_later(STRANGER_WAIT, self.force_close)

    def _cancel_drop(self) -> None:
        if self._drop is not None:
            self._drop.cancel()


def _as_json(plain: web.StreamResponse) -> web.Response:
    """The JSON error for a wrong route or method, a broken request, or a handler that failed."""
    said = f"{(getattr(plain, 'text', None) or plain.reason)[:300].rstrip('.')}."
    routes = "GET /v1/openapi.json lists the routes."
    if plain.status >= 500:
        error = FleetError("The fleet failed.", hint="Its log has the traceback.", reason="internal")
    elif plain.status == 404:
        error = FleetError("There is no such route.", hint=routes, reason="unknown")
    elif plain.status == 413:
        error = LimitExceeded(said, hint="Send large data as a file.")
    else:
        error = SpecError(said, hint=routes)
    response = _error_response(error, plain.status)
    if "Allow" in plain.headers:
        response.headers["Allow"] = plain.headers["Allow"]
    if plain.keep_alive is False:
        response.force_close()
    return response


def _error_response(error: FleetError, status: int) -> web.Response:
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    return web.json_response({"error": to_wire(error)}, status=status, headers=headers)


@own_auth
async def _health(request: web.Request) -> web.Response:
    return web.Response(text="ok\n")
