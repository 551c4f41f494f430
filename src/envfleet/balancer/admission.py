"""The way in: a rollout waits for a slot, is sent to the node that has it, and is sent elsewhere after a fault."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

from envfleet import faults
from envfleet.balancer.node_health import RolloutOpened
from envfleet.balancer.node_link import NodeLink
from envfleet.balancer.placement import Placement
from envfleet.errors import FleetBusy, FleetError, RolloutLost
from envfleet.wire import ids, messages
from envfleet.wire.dialer import Outgoing
from envfleet.wire.histogram import Histogram
from envfleet.wire.protocol import Respond, read_error, refuse, timer_seconds

MAX_WAITING = 100_000
MAX_WAITING_BYTES = 2**30
MAX_RETRIES = 9
MIN_RETRY_WAIT = 5.0  # For a slot after a fault, though the rollout's own wait is over.


@dataclass(slots=True)
class _Ticket:
    """One rollout from its `Open` to the reply."""

    name: str
    client: Hashable
    body: bytes
    alias: bool
    wait: float
    since: float
    deadline: float
    responders: list[Respond]
    node: NodeLink | None = None  # While the node has it.
    timer: asyncio.TimerHandle | None = None
    withdrawn: bool = False
    retries: int = 0
    server_deaths: int = 0


class Admission:
    """The rollouts that are being opened, by name. `summary` describes the fleet for one that gets no slot."""

    def __init__(self, summary: Callable[[], str], outcomes: Counter[str]) -> None:
        self.waits = Histogram()
        self._placement: Placement[NodeLink] = Placement()
        self._summary, self._outcomes = summary, outcomes
        self._tickets: dict[str, _Ticket] = {}
        self._bytes = 0

    @property
    def waiting(self) -> int:
        """How many have no slot yet."""
        return self._placement.waiting

    def await_same_name(self, name: str, respond: Respond) -> bool:
        """If this rollout is already being opened, answer when that is done. Returns whether it is."""
        if (ticket := self._tickets.get(name)) is not None:
            ticket.responders.append(respond)
        return ticket is not None

    def admit(self, client: Hashable, name: str, request: messages.Open, body: bytes, respond: Respond) -> None:
        """Open a rollout on the freest node, or queue it. `body` is the request, packed."""
        if self.waiting >= MAX_WAITING or self._bytes + len(body) > MAX_WAITING_BYTES:
            self._outcomes[faults.BUSY.reason] += 1
            raise FleetBusy(
                f"The queue is at its limit of {MAX_WAITING:,} rollouts or {MAX_WAITING_BYTES >> 30} GiB of tasks.",
                hint="Open fewer rollouts at once.",
            )
        now, wait = time.monotonic(), timer_seconds(request.wait)
        ticket = self._tickets[name] = _Ticket(name, client, body, request.alias, wait, now, now + wait, [respond])
        self._bytes += len(body)
        if not self.waiting and (node := self._placement.take()) is not None:
            self._send(ticket, node)
        else:
            self._queue(ticket, first=False)

    def offer(self, node: NodeLink) -> None:
        """Note how many slots a node has free, and give them to those who wait."""
        self._placement.offer(node, node.health.free, under_pressure=node.health.under_pressure)
        for name, chosen in self._placement.assign():
            self._send(self._tickets[name], chosen)

    def withdraw(self, name: str) -> bool:
        """Stop opening a rollout that its client no longer wants. Returns whether it was being opened."""
        if (ticket := self._tickets.get(name)) is None:
            return False
        ticket.withdrawn = True
        if ticket.node is None:
            self._refuse_waiting(
                ticket, RolloutLost("The rollout was closed while it waited for a slot.", reason="closed")
            )
        else:
            ticket.node.tell(messages.Withdraw(), name)
        return True

    def withdraw_client(self, client: Hashable) -> None:
        """Stop opening the rollouts of a client that has gone. It could never learn their ids."""
        for name in [name for name, ticket in self._tickets.items() if ticket.client is client]:
            self.withdraw(name)

    def turn_away(self, error: FleetError) -> None:
        """The fleet is ending: fail those who wait, and try no open again."""
        for ticket in list(self._tickets.values()):
            ticket.withdrawn = True
            if ticket.node is None:
                self._refuse_waiting(ticket, error)

    def _queue(self, ticket: _Ticket, first: bool) -> None:
        left = max(ticket.deadline - time.monotonic(), 0)
        ticket.timer = asyncio.get_running_loop().call_later(left, self._expire, ticket)
        self._placement.enqueue(ticket.name, ticket.client, first=first)

    def _expire(self, ticket: _Ticket) -> None:
        self._outcomes[faults.BUSY.reason] += 1
        message = f"No slot came free in {ticket.wait:g}s: {self._summary()}."
        self._refuse_waiting(
            ticket, FleetBusy(message, hint="Add nodes, raise `wait`, or open fewer rollouts at once.")
        )

    def _refuse_waiting(self, ticket: _Ticket, error: FleetError) -> None:
        self._placement.withdraw(ticket.name)
        refuse(partial(self._settle, ticket), error)

    def _send(self, ticket: _Ticket, node: NodeLink) -> None:
        if ticket.timer is not None:
            ticket.timer.cancel()
        ticket.node = node
        respond = partial(self._answered, ticket, node, time.monotonic())
        node.send(Outgoing(messages.Open.op, ticket.name, str(ticket.retries), ticket.body, respond))

    def _answered(self, ticket: _Ticket, node: NodeLink, granted: float, ok: bool, body: bytes) -> None:
        assert node.health.facts is not None
        ticket.node, rollout = None, ids.rollout_id(ticket.name, node.health.facts.tag, ticket.retries)
        if ok:
            node.handle(RolloutOpened(rollout))
        else:
            if node.health.lost_because is not None and not ticket.alias:
                node.tell(messages.Close(lost=True), rollout)  # Nobody else knows this id, so it is ours to close.
            if not ticket.withdrawn and self._try_again(ticket, node, read_error(body)):
                return
        self.waits.add(granted - ticket.since)
        self._settle(ticket, ok, body)

    def _try_again(self, ticket: _Ticket, node: NodeLink, error: FleetError) -> bool:
        """No call has run yet, so a fault that another slot need not have is met by queueing again, at the front."""
        fault = faults.of(error)
        if fault is not faults.NODE_FULL:  # With that one, another balancer was merely quicker.
            if not fault.recoverable or ticket.retries >= MAX_RETRIES:
                return False
            ticket.retries += 1
            ticket.server_deaths += fault.self_inflicted
            ticket.deadline = max(ticket.deadline, time.monotonic() + min(ticket.wait, MIN_RETRY_WAIT))
        if ticket.server_deaths > faults.MAX_SELF_INFLICTED:
            refuse(partial(self._settle, ticket), faults.died_too_often(error))
        else:
            self._queue(ticket, first=True)
            self.offer(node)
        return True

    def _settle(self, ticket: _Ticket, ok: bool, body: bytes) -> None:
        del self._tickets[ticket.name]
        self._bytes -= len(ticket.body)
        if ticket.timer is not None:
            ticket.timer.cancel()
        for respond in ticket.responders:
            respond(ok, body)
