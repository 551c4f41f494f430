"""A link that is dialled again when it breaks, and then repeats the requests that had no reply."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Protocol

import aiohttp
import msgspec

from envfleet.errors import FleetError
from envfleet.pending import Pending
from envfleet.wire.endpoint import Endpoint, error_in
from envfleet.wire.link import MAX_FRAME, Link
from envfleet.wire.messages import Ping, Push
from envfleet.wire.protocol import OK, PUSH, SUBPROTOCOL, Envelope, Respond, ignore, pack, unpack_push

# Silence is counted in calls of `tick`, one a second, so that a stall on this side is not blamed on the other.
PING_AFTER = 2
PING_IDLE_AFTER = 10
REDIAL_AFTER = 10


class Outgoing(msgspec.Struct):
    """A packed request on its way, with what takes its reply."""

    op: str
    target: str
    key: str
    body: bytes
    respond: Respond


class Listener(Protocol):
    """What the owner of a `Dialer` hears from it."""

    def connected(self) -> None:
        """A link has opened. The pending requests are repeated just after this returns."""

    def disconnected(self) -> None:
        """The link has closed, and will be dialled again."""

    def turned_away(self, error: FleetError) -> None:
        """A dial has failed, and will be tried again."""

    def pushed(self, push: Push) -> None:
        """The other side has sent a push."""


class Dialer:
    """The calling end of a link. `silence` is the number of ticks for which an answer has been overdue."""

    def __init__(self, endpoint: Endpoint, path: str, http: aiohttp.ClientSession, listener: Listener) -> None:
        self.link: Link | None = None
        self.silence = 0
        self.pending: Pending[Outgoing] = Pending()
        self._endpoint, self._http, self._listener = endpoint, http, listener
        self._url = endpoint.url + path
        self._frames_seen = self._quiet = 0
        self._task = asyncio.create_task(self._keep_dialling())

    def send(self, request: Outgoing) -> None:
        """Send a request now, or as soon as there is a link."""
        number = self.pending.add(request)
        if self.link is not None:
            self.link.send(Envelope(number, request.op, request.target, request.key, request.body))

    def take_pending(self, chosen: Callable[[Outgoing], bool]) -> list[Outgoing]:
        """Stop waiting for these requests, and give them to the caller to answer."""
        return [self.pending.pop(number) for number, request in list(self.pending.items()) if chosen(request)]

    def tick(self, idle: bool) -> None:
        """Count a second: ping a quiet link, and dial a silent one again. An `idle` link is pinged less often."""
        link = self.link
        if link is not None and link.frames_received != self._frames_seen:
            self._frames_seen, self._quiet, self.silence = link.frames_received, 0, 0
            return
        self._quiet += 1
        if link is None or self.silence:
            self.silence += 1
            if link is not None and self.silence % REDIAL_AFTER == 0:
                link.close()
        elif self._quiet >= (PING_IDLE_AFTER if idle and not self.pending else PING_AFTER):
            self.silence = 1
            self.send(Outgoing(Ping.op, "", "", pack(Ping()), ignore))

    def hang_up(self) -> asyncio.Task[None]:
        """Stop for good. The task ends when the socket has closed."""
        self._task.cancel()
        return self._task

    def _receive(self, envelope: Envelope) -> None:
        if envelope.op == PUSH:
            self._listener.pushed(unpack_push(envelope.body))
        elif (request := self.pending.pop(envelope.number, None)) is not None:
            request.respond(envelope.op == OK, envelope.body)

    async def _keep_dialling(self) -> None:
        pause = 0.02
        while True:
            try:
                socket = await self._dial()
            except FleetError as error:
                self._listener.turned_away(error)
                pause = min(pause * 1.5, 1.0)
            else:
                pause = 0.02
                await self._use(socket)
            await asyncio.sleep(pause)

    async def _use(self, socket: "aiohttp.ClientWebSocketResponse[bool]") -> None:
        link = Link(socket)
        try:
            self._listener.connected()
            self.link, self._frames_seen, self.silence = link, 0, 0
            for number, request in self.pending.items():
                link.send(Envelope(number, request.op, request.target, request.key, request.body))
            await link.run(self._receive)
        finally:
            self.link = None
            self._listener.disconnected()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.2):
                    await socket.close()

    async def _dial(self) -> "aiohttp.ClientWebSocketResponse[bool]":
        options = self._endpoint.options()
        with self._endpoint.explaining_failures():
            async with asyncio.timeout(REDIAL_AFTER):
                try:
                    socket: aiohttp.ClientWebSocketResponse[bool] = await self._http.ws_connect(
                        self._url, protocols=[SUBPROTOCOL], max_msg_size=MAX_FRAME, **options
                    )
                    return socket
                except aiohttp.WSServerHandshakeError:
                    # The failed handshake drops the body, which has the cause.
                    async with self._http.get(self._url, **options) as response:
                        raise await error_in(response) from None


def promise() -> tuple[asyncio.Future[tuple[bool, bytes]], Respond]:
    """A future, and the `Respond` that settles it."""
    answer: asyncio.Future[tuple[bool, bytes]] = asyncio.get_running_loop().create_future()

    def respond(ok: bool, body: bytes) -> None:
        if not answer.done():
            answer.set_result((ok, body))

    return answer, respond
