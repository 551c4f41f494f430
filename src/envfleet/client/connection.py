"""A client's connection to a balancer."""

import asyncio
import itertools

import aiohttp

from envfleet.errors import FleetError, RolloutLost, Unauthorized, from_wire
from envfleet.wire.dialer import Dialer, promise
from envfleet.wire.endpoint import Endpoint, http_client
from envfleet.wire.protocol import Body, Reply, new_id, outcome, pack, refuse, unpack

# Long enough for a controller to restart its balancer on a saturated machine.
PATIENCE = 60
_KEYED = frozenset(["call", "reward", "group_reward", "ask", "write", "place", "fork"])


class _Line(Dialer):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint, "/v1/link", http_client())
        self.first: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.refusal: FleetError | None = None  # The balancer's word that the fleet is ending.
        self.verdict: FleetError | None = None

    def send(self, op: str, rollout: str, key: str, body: bytes, reply: Reply) -> None:
        if self.verdict is not None:
            refuse(reply, self.verdict)
        else:
            super().send(op, rollout, key, body, reply)

    def give_up(self, error: FleetError) -> None:
        self.verdict = error
        self.fail(error)

    def pushed(self, op: str, body: bytes) -> None:
        if op == "closed":
            error = unpack(body)["error"]
            self.refusal = error and from_wire(error)

    def connected(self) -> None:
        self.verdict = None
        if not self.first.done():
            self.first.set_result(None)

    def disconnected(self) -> None:
        # A second balancer might place the same id on another node, so an open is tried again under a new one.
        self.fail(RolloutLost("The connection broke while the rollout opened.", reason="disconnected"), "open")

    def turned_away(self, error: FleetError) -> None:
        if not self.first.done():
            self.first.set_exception(error)
        elif isinstance(error, Unauthorized):
            self.give_up(error)
        elif self.refusal is not None:
            self.give_up(self.refusal)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.tick(idle=True)
            if self.unanswered >= PATIENCE and self.link is None and self.verdict is None:
                message = f"The fleet at {self.endpoint.url} has not answered for {PATIENCE}s."
                self.give_up(RolloutLost(message, hint="See `envfleet status`.", reason="unreachable"))


class Session:
    def __init__(self, url: str, *, secret: str = "", token: str = "", authority: str = "") -> None:
        self.endpoint = Endpoint(url, secret=secret or "", token=token or "", authority=authority or "")
        self.url = self.endpoint.url
        self._keys = map(f"{new_id()[:8]}{{}}".format, itertools.count())

    @property
    def http(self) -> aiohttp.ClientSession:
        return self._line.http

    async def start(self) -> None:
        self._line = _Line(self.endpoint)
        self._watch = asyncio.create_task(self._line.watch())
        try:
            await self._line.first
        except BaseException:
            await self.close()
            raise

    def send(self, op: str, rollout: str, body: bytes, reply: Reply) -> None:
        self._line.send(op, rollout, next(self._keys) if op in _KEYED else "", body, reply)

    def submit(self, op: str, rollout: str, body: bytes) -> asyncio.Future[tuple[bool, bytes]]:
        answer, reply = promise()
        self.send(op, rollout, body, reply)
        return answer

    async def request(self, op: str, rollout: str = "", body: Body | None = None) -> Body:
        return outcome(*await self.submit(op, rollout, pack(body or {})))

    async def close(self) -> None:
        if not hasattr(self, "_line"):
            return
        self._watch.cancel()
        dialing = self._line.hang_up()
        self._line.give_up(RolloutLost("The connection to the fleet was closed.", reason="closed"))
        await asyncio.wait([dialing])
        await self._line.http.close()
