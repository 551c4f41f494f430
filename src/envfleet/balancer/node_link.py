"""A balancer's link to one node: carries out what `NodeHealth` decides."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import AsyncIterator
from typing import Any, Protocol

import aiohttp
from msgspec.structs import replace

from envfleet.balancer import node_health as health
from envfleet.errors import FleetError
from envfleet.wire import messages
from envfleet.wire.dialer import Dialer, Outgoing, promise
from envfleet.wire.endpoint import Endpoint
from envfleet.wire.messages import REQUESTS, Reply, Request
from envfleet.wire.protocol import DONE, ignore, pack, read_reply, refuse

MAX_HELD = 100_000
_ENDINGS = (messages.Close.op, messages.Withdraw.op)
_log = logging.getLogger(__name__)


class NodeObserver(Protocol):
    """What hears of the things that concern more than one node."""

    def take_action(
        self, node: "NodeLink", action: health.Changed | health.AddTag | health.RemoveTag | health.CountLost
    ) -> None:
        """Carry out an action of a node's `NodeHealth`."""

    def learn(self, aliases: list[messages.Alias]) -> None:
        """A node has named these."""


class NodeLink:
    """Sends requests to a node, or refuses them while it is lost. An owner's close is kept for when it is back."""

    def __init__(
        self, node_id: str, endpoint: Endpoint, http: aiohttp.ClientSession, observer: NodeObserver, balancer: str
    ) -> None:
        self.endpoint = endpoint
        self.health = health.NodeHealth(node_id, endpoint.url)
        self._observer = observer
        self._held: deque[Outgoing] = deque(maxlen=MAX_HELD)
        self._dialer = Dialer(endpoint, f"/node/link?balancer={balancer}", http, self)

    def send(self, request: Outgoing) -> None:
        """Pass on a packed request."""
        if (refusal := self.health.refusal(request.target)) is not None:
            self._refuse(request, refusal)
            return
        if request.op == messages.Open.op:
            self.handle(health.OpenSent())
        self._dialer.send(request)

    def tell(self, request: Request[Any], target: str = "") -> None:
        """Send a request whose reply nobody waits for."""
        self.send(Outgoing(request.op, target, "", pack(request), ignore))

    async def ask(self, request: Request[Reply]) -> Reply:
        """The node's reply to a request about itself."""
        answer, respond = promise()
        self.send(Outgoing(request.op, "", "", pack(request), respond))
        reply: Reply = read_reply(*await answer, request.reply_type)
        return reply

    @contextlib.asynccontextmanager
    async def while_alive(self, timeout: float | None = None) -> AsyncIterator[None]:
        """Raises TimeoutError once the node counts as lost, since a frozen one never closes its connections."""

        async def watch() -> None:
            while self.health.lost_because is None:
                await asyncio.sleep(1)
            limit.reschedule(0)

        async with asyncio.timeout(timeout) as limit:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()

    def tick(self) -> None:
        """Count a second."""
        self._dialer.tick(self.health.idle)
        self.handle(health.Ticked(self._dialer.silence))

    def hang_up(self) -> asyncio.Task[None]:
        """Stop dialling for good."""
        return self._dialer.hang_up()

    def handle(self, event: health.Event) -> None:
        """Tell the state machine, and do what it says."""
        for action in self.health.handle(event):
            if isinstance(action, health.GiveUp):
                self._give_up()
            else:
                self._observer.take_action(self, action)

    def connected(self) -> None:
        """A link has opened."""
        self.handle(health.Connected(sum(request.op == messages.Open.op for request in self._dialer.pending.values())))
        while self._held:
            self._dialer.send(self._held.popleft())

    def disconnected(self) -> None:
        """The link has closed."""
        self.handle(health.Disconnected())

    def turned_away(self, error: FleetError) -> None:
        """A dial has failed."""
        self.handle(health.TurnedAway(error))

    def pushed(self, push: messages.Push) -> None:
        """The node has said how it is."""
        if isinstance(push, messages.FleetNotice | messages.Restored):
            return
        load = push.load if isinstance(push, messages.NodeHello) else push
        self.handle(push)
        if isinstance(load, messages.NodeLoad) and load.aliases:
            self._observer.learn(load.aliases)

    def _give_up(self) -> None:
        error = self.health.lost_because
        assert error is not None
        if self.health.facts is not None:
            _log.warning("%s", error.message)
        if self._dialer.link is not None:
            self._dialer.link.close()
        for request in self._dialer.pending.take_all():
            self._refuse(request, error)

    def _refuse(self, request: Outgoing, error: FleetError) -> None:
        if request.op in _ENDINGS:
            self._end_later(request)
            return
        if issubclass(REQUESTS[request.op], messages.RolloutRequest):
            self.handle(health.RequestRefused(request.target))
        refuse(request.respond, error)

    def _end_later(self, request: Outgoing) -> None:
        """The owner is done with the rollout, and need not wait for its node to hear of that."""
        later = replace(request, respond=ignore)
        if request.op == messages.Close.op and self.health.called_lost(request.target):
            later = replace(later, body=pack(messages.Close(lost=True)))
        if self.health.lost_because is None:
            self._dialer.send(later)
        else:
            self._held.append(later)
        request.respond(True, DONE)
