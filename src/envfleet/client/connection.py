"""A client's connection to a balancer."""

import asyncio
from collections.abc import Callable
from typing import Any

from envfleet.errors import FleetError, RolloutLost, Unauthorized, from_wire
from envfleet.wire import ids, messages
from envfleet.wire.dialer import Dialer, Outgoing, promise
from envfleet.wire.endpoint import Endpoint, http_client
from envfleet.wire.messages import Reply, Request
from envfleet.wire.protocol import pack, read_reply, refuse

# Long enough for a controller to restart its balancer on a saturated machine.
PATIENCE = 60


class Connection:
    """Sends typed requests, across as many links as it takes. Make one with `Connection.to`.

    `warn` is given each warning that the fleet will soon reach a limit, once.
    """

    def __init__(self, endpoint: Endpoint, warn: Callable[[str], None] | None = None) -> None:
        self.endpoint, self.http = endpoint, http_client()
        self.on_restored: Callable[[messages.Restored], None] | None = None
        self._warn = warn
        self._ending_soon: list[str] = []
        self._keys = ids.new_keys()
        self._first_link: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._fleet_ended_because: FleetError | None = None
        self._failure: FleetError | None = None  # Why requests fail at once, until there is a link again.
        self.dialer = Dialer(endpoint, "/v1/link", self.http, self)
        self._ticking = asyncio.create_task(self._tick_for_ever())
        # At its end `asyncio.run` cancels every task, and then waits for those that are still closing their rollouts.
        self._ticking.add_done_callback(lambda _: self._give_up(_closed()))

    @classmethod
    async def to(cls, endpoint: Endpoint, warn: Callable[[str], None] | None = None) -> "Connection":
        """A connection that has its first link. Raises if the first dial fails."""
        connection = cls(endpoint, warn)
        try:
            await connection._first_link
        except BaseException:
            await connection.close()
            raise
        return connection

    async def request(self, request: Request[Reply], target: str = "") -> Reply:
        """Send a request, and give its reply or raise its fault."""
        reply: Reply = read_reply(*await self.submit(type(request), target, pack(request)), request.reply_type)
        return reply

    def submit(self, kind: type[Request[Reply]], target: str, body: bytes) -> asyncio.Future[tuple[bool, bytes]]:
        """Send a packed request now, and give the future of its packed reply. One that runs once gets its key here."""
        answer, respond = promise()
        if self._failure is not None:
            refuse(respond, self._failure)
        else:
            self.dialer.send(Outgoing(kind.op, target, next(self._keys) if kind.once else "", body, respond))
        return answer

    def tell(self, request: Request[Any], target: str) -> None:
        """Send a request whose reply nobody waits for."""
        self.submit(type(request), target, pack(request))

    async def close(self) -> None:
        """Hang up, and fail the requests that have no reply."""
        self._ticking.cancel()
        dialling = self.dialer.hang_up()
        self._give_up(_closed())
        await asyncio.wait([dialling])
        await self.http.close()

    def connected(self) -> None:
        """A link has opened."""
        self._failure = None
        if not self._first_link.done():
            self._first_link.set_result(None)

    def disconnected(self) -> None:
        """The link has closed. Another balancer might place the same name on another node, so no open is repeated."""
        for request in self.dialer.take_pending(lambda request: request.op == messages.Open.op):
            refuse(
                request.respond, RolloutLost("The connection broke while the rollout opened.", reason="disconnected")
            )

    def turned_away(self, error: FleetError) -> None:
        """A dial has failed."""
        if not self._first_link.done():
            self._first_link.set_exception(error)
        elif isinstance(error, Unauthorized):
            self._give_up(error)
        elif self._fleet_ended_because is not None:
            self._give_up(self._fleet_ended_because)

    def pushed(self, push: messages.Push) -> None:
        """The balancer has said whether the fleet is ending, or soon will, or that a rollout has been restored."""
        if isinstance(push, messages.Restored) and self.on_restored is not None:
            self.on_restored(push)
        elif isinstance(push, messages.FleetNotice):
            self._fleet_ended_because = None if push.ended_because is None else from_wire(push.ended_because)
            for warning in push.ending_soon:
                if self._warn and warning not in self._ending_soon:
                    self._warn(warning)
            self._ending_soon = push.ending_soon

    def _give_up(self, error: FleetError) -> None:
        self._failure = error
        for request in self.dialer.pending.take_all():
            refuse(request.respond, error)

    async def _tick_for_ever(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.dialer.tick(idle=True)
            if self.dialer.silence >= PATIENCE and self.dialer.link is None and self._failure is None:
                message = f"The fleet at {self.endpoint.url} has not answered for {PATIENCE}s."
                self._give_up(RolloutLost(message, hint="See `envfleet status`.", reason="unreachable"))


def _closed() -> FleetError:
    return RolloutLost("The connection to the fleet was closed.", reason="closed")
