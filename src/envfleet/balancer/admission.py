"""The way in: a rollout waits for a slot, and is sent to the node that has it."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

from envfleet.balancer.node_link import Member
from envfleet.balancer.placement import Placement
from envfleet.errors import FleetBusy, FleetError, RolloutLost
from envfleet.wire.histogram import Histogram
from envfleet.wire.protocol import Reply, refuse, unpack

MAX_WAITING = 100_000
MAX_WAITING_BYTES = 2**30


@dataclass(slots=True)
class _Ticket:
    client: Hashable
    body: bytes
    wait: float
    since: float
    replies: list[Reply]
    timer: asyncio.TimerHandle | None = None
    withdrawn: bool = False


class Admission:
    def __init__(self, summary: Callable[[], str], outcomes: Counter[str]) -> None:
        self.placement: Placement[Member] = Placement()
        self.waits = Histogram()
        self._summary, self._outcomes = summary, outcomes
        self._tickets: dict[str, _Ticket] = {}
        self._bytes = 0

    def join(self, rollout: str, reply: Reply) -> bool:
        """Whether this rollout is already being opened. If so, the reply follows that one's."""
        if (ticket := self._tickets.get(rollout)) is not None:
            ticket.replies.append(reply)
        return ticket is not None

    def admit(self, client: Hashable, rollout: str, body: bytes, wait: float, reply: Reply) -> None:
        if self.placement.waiting >= MAX_WAITING or self._bytes + len(body) > MAX_WAITING_BYTES:
            self._outcomes["busy"] += 1
            raise FleetBusy(
                f"The queue is at its limit of {MAX_WAITING:,} rollouts or {MAX_WAITING_BYTES >> 30} GiB of tasks.",
                hint="Open fewer rollouts at once.",
            )
        self._tickets[rollout] = _Ticket(client, body, wait, time.monotonic(), [reply])
        self._bytes += len(body)
        if not self.placement.waiting and (member := self.placement.take()) is not None:
            self._send(rollout, member)
        else:
            self._queue(rollout, first=False)

    def offer(self, member: Member) -> None:
        self.placement.offer(member, member.free)
        for rollout, chosen in self.placement.assign():
            self._send(rollout, chosen)

    def withdraw(self, rollout: str, error: FleetError | None = None) -> bool:
        """Whether it was still waiting, and so has no slot to give back."""
        if (ticket := self._tickets.get(rollout)) is None:
            return False
        ticket.withdrawn = True
        if queued := self.placement.withdraw(rollout):
            error = error or RolloutLost("The rollout was closed while it waited for a slot.", reason="closed")
            refuse(partial(self._settle, rollout), error)
        return queued

    def turn_away(self, error: FleetError) -> None:
        for rollout in list(self._tickets):
            self.withdraw(rollout, error)

    def _queue(self, rollout: str, first: bool) -> None:
        ticket = self._tickets[rollout]
        left = ticket.since + ticket.wait - time.monotonic()
        ticket.timer = asyncio.get_running_loop().call_later(max(left, 0), self._expire, rollout)
        self.placement.enqueue(rollout, ticket.client, first=first)

    def _expire(self, rollout: str) -> None:
        self._outcomes["busy"] += 1
        message = f"No slot came free in {self._tickets[rollout].wait:g}s: {self._summary()}."
        self.withdraw(rollout, FleetBusy(message, hint="Add nodes, raise `wait`, or open fewer rollouts at once."))

    def _send(self, rollout: str, member: Member) -> None:
        ticket = self._tickets[rollout]
        if ticket.timer is not None:
            ticket.timer.cancel()
        member.hold(rollout)
        member.send("open", rollout, "", ticket.body, partial(self._answered, rollout, member, time.monotonic()))

    def _answered(self, rollout: str, member: Member, granted: float, ok: bool, body: bytes) -> None:
        ticket = self._tickets[rollout]
        if not ok:
            member.release(rollout)
            if unpack(body).get("reason") == "full" and not ticket.withdrawn:
                # Another balancer was quicker, and the node has the last word.
                self._queue(rollout, first=True)
                self.offer(member)
                return
        self.waits.add(granted - ticket.since)
        self._settle(rollout, ok, body)

    def _settle(self, rollout: str, ok: bool, body: bytes) -> None:
        ticket = self._tickets.pop(rollout)
        self._bytes -= len(ticket.body)
        if ticket.timer is not None:
            ticket.timer.cancel()
        for reply in ticket.replies:
            reply(ok, body)
