"""The node agent's core: grants slots, takes requests to their rollouts, and tells balancers its load."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from envfleet.auth import Grant
from envfleet.errors import FleetBusy, FleetError, LimitExceeded, RolloutLost, SpecError, from_wire, to_wire
from envfleet.node import forking
from envfleet.node.files import Files
from envfleet.node.history import Records
from envfleet.node.leases import Leases
from envfleet.node.limits import PERIOD, Limits
from envfleet.node.pool import Pool
from envfleet.node.replies import Shelf
from envfleet.node.rollout import Rollout
from envfleet.system.tasks import background
from envfleet.wire.link import Link
from envfleet.wire.protocol import EMPTY, ROLLOUT_ID, Body, Reply, field, new_id, pack, refuse, unpack
from envfleet.wire.serving import answer_later, as_fleet_error

# With no balancer connected nobody can renew, so leases stand still for this long.
BALANCER_GRACE = 60
_OPENING = "\0open"


class Agent:
    def __init__(self, name: str, directory: Path) -> None:
        self.id, self.boot = name, new_id()
        self.state = "starting"
        self.farewell: FleetError | None = None
        self.pool: Pool | None = None
        self.rollouts: dict[str, Rollout] = {}
        self.records, self.shelf, self.leases, self.files = Records(), Shelf(), Leases(), Files(directory)
        self.commands: dict[str, Callable[[Body], Awaitable[Body]]] = {}
        self.on_empty: Callable[[], None] = lambda: None
        self.used = self._linked = time.monotonic()
        self._links: dict[Link, int] = {}  # How many opens each has sent.
        self._leaving: dict[str, Rollout] = {}
        self._ended: list[str] = []
        self._busy_seconds = 0.0
        self._news_due = False
        self._watch: asyncio.Task[None] | None = None
        self._limits = Limits()

    @property
    def free(self) -> int:
        if self.state != "ready" or self.pool is None:
            return 0
        free, room = self.pool.spec.slots_per_node - self.leases.busy, self.pool.room()
        return max(free if room is None else min(free, room), 0)

    @property
    def busy_seconds(self) -> float:
        return self._busy_seconds + self.leases.busy * (time.monotonic() - self.used)

    def join(self, link: Link) -> None:
        self._links[link] = 0
        link.push("facts", self._facts())
        link.push("hello", pack(self._load() | {"seen": 0, "ended": [], "rollouts": list(self.rollouts)}))

    def part(self, link: Link) -> None:
        del self._links[link]
        self._linked = time.monotonic()

    def announce(self) -> None:
        for link in self._links:
            link.push("facts", self._facts())
        self.changed()

    def changed(self) -> None:
        if not self._news_due:
            self._news_due = True
            asyncio.get_running_loop().call_soon(self._send_news)

    def submit(self, link: Link, grant: Grant, op: str, name: str, key: str, body: bytes, reply: Reply) -> None:
        if op == "open":
            self._links[link] += 1
            self.changed()
            self._open(name, unpack(body), reply)
        elif op == "close":
            self._close(name, body != EMPTY and bool(unpack(body).get("lost")), reply)
        elif name:
            rollout = self.find(name)
            if (once := rollout.replies.first(key, reply) if key else reply) is not None:
                try:
                    self._dispatch(rollout, op, body, once)
                except Exception as error:
                    refuse(once, as_fleet_error(error))
        elif op == "ping":
            reply(True, EMPTY)
        elif op in self.commands:
            answer_later(self.commands[op](unpack(body)), reply)
        else:
            raise SpecError(f"A node takes no request {op[:64]!r} without a rollout.")

    def find(self, name: str) -> Rollout:
        """Asking for a rollout renews its lease."""
        if (rollout := self.rollouts.get(name)) is None:
            raise self.epitaph(name) or RolloutLost(f"Node {self.id} has no rollout {name[:64]!r}.", reason="gone")
        self.leases.touch(name)
        return rollout

    def epitaph(self, name: str) -> FleetError | None:
        """Why a rollout ended here."""
        if (record := self.records.by_id.get(name)) is None or not record.ended:
            return None
        fatal = isinstance(record.error, RolloutLost | LimitExceeded) and record.error.reason not in (
            "size",
            "requests",
        )
        return from_wire(to_wire(record.error)) if record.error and fatal else _closed(name)

    def admit(self, name: str, make: Callable[[], Rollout]) -> Rollout:
        assert self.pool is not None
        self._account()
        if not self.leases.grant(name, self.pool.spec.slots_per_node):
            raise _closed(name)
        try:
            rollout = self.rollouts[name] = make()
        except OSError as error:
            self.leases.release(name)
            self.leases.cleaned(name)
            raise RolloutLost(f"Node {self.id} could not make a server: {error}.", reason="server_died") from None
        self.records.open(rollout.record)
        self._watch = self._watch or background(self._watch_rollouts())
        self.changed()
        return rollout

    def ended(self, rollout: Rollout) -> None:
        self._leaving[rollout.id] = self.rollouts.pop(rollout.id)
        self.leases.release(rollout.id)
        self.records.end(rollout.record)

    def cleaned(self, rollout: Rollout) -> None:
        self._account()
        del self._leaving[rollout.id]
        self.leases.cleaned(rollout.id)
        self._ended.append(rollout.id)
        self.changed()
        if not self.leases.busy:
            self.on_empty()

    def _open(self, name: str, body: Body, reply: Reply) -> None:
        if (rollout := self.rollouts.get(name)) is None:
            if name in self.records.by_id or not ROLLOUT_ID.fullmatch(name):
                raise self.epitaph(name) or SpecError(f"{name[:64]!r} cannot be a rollout's id.")
            if self.pool is None or not self.free:
                raise FleetBusy(f"Node {self.id} has no free slot.", reason="full")
            rollout = self.admit(name, partial(Rollout, self, self.pool, name, bool(body.get("recovered"))))
        elif not rollout.replies.knows(_OPENING):
            raise SpecError(f"Rollout {name} is already open.")
        if (once := rollout.replies.first(_OPENING, reply)) is not None:
            rollout.set_up(body.get("task"), once)

    def _close(self, name: str, lost: bool, reply: Reply) -> None:
        if (rollout := self.rollouts.get(name) or self._leaving.get(name)) is None:
            self._ended.append(name)
            self.changed()
            reply(True, EMPTY)
        else:
            rollout.after_cleaning.append(reply)
            given_up = f"Rollout {name} was given up for lost while node {self.id} did not answer."
            rollout.end(RolloutLost(given_up, reason="abandoned") if lost else None)

    def _dispatch(self, rollout: Rollout, op: str, request: bytes, reply: Reply) -> None:
        body = unpack(request)
        match op:
            case "call":
                rollout.call(body, request, reply)
            case "reward":
                given = {"completion": body.get("completion"), "ground_truth": body.get("ground_truth")}
                rollout.run_alone(op, given | {"extra": field(body, "extra", dict, {})}, body, reply)
            case "group_reward":
                group = {name: field(body, name, list) for name in ("rollouts", "completions", "ground_truths")}
                rollout.run_alone(op, group | {"extra": field(body, "extra", dict, {})}, body, reply)
            case "ask":
                rollout.run_alone(op, {"verb": field(body, "verb", str), "body": body.get("body")}, body, reply)
            case "fork":
                rollout.hold_for(partial(forking.fork, self, rollout, field(body, "twin", str)), reply)
            case "write" | "place" | "read" | "list":
                answer_later(getattr(self.files, op)(rollout, body), reply)
            case "touch":
                reply(True, EMPTY)
            case _:
                raise SpecError(f"There is no request {op[:64]!r}.", hint="The client may be newer than the node.")

    def _account(self) -> None:
        now = time.monotonic()
        self._busy_seconds += self.leases.busy * (now - self.used)
        self.used = now

    def _facts(self) -> bytes:
        facts: Body = {
            "id": self.id,
            "boot": self.boot,
            "pid": os.getpid(),
            "state": self.state,
            "name": "",
            "slots": 0,
        }
        if (pool := self.pool) is not None:
            facts |= {"name": pool.spec.name, "slots": pool.spec.slots_per_node, "notes": pool.runtime.notes}
            facts |= {"fingerprint": pool.runtime.fingerprint, "sandbox": pool.runtime.sandbox}
        return pack(facts | {"farewell": self.farewell and to_wire(self.farewell)})

    def _load(self) -> Body:
        counts = {"opened": self.records.opened, "busy_seconds": self.busy_seconds}
        return {"free": self.free, "busy": self.leases.busy, **counts}

    def _send_news(self) -> None:
        news, self._ended, self._news_due = self._load() | {"ended": self._ended}, [], False
        for link, seen in self._links.items():
            link.push("news", pack(news | {"seen": seen}))

    async def _watch_rollouts(self) -> None:
        """Runs only while there are rollouts, so that an idle node does nothing."""
        before = time.monotonic()
        while self.rollouts and self.pool is not None:
            timeout = self.pool.spec.lease_timeout
            await asyncio.sleep(min(PERIOD, timeout / 8))
            now = time.monotonic()
            elapsed, before = now - before if self._links or now - self._linked > BALANCER_GRACE else 0, now
            for name, rollout in self.rollouts.items():
                if rollout.gate.running or rollout.transfers:
                    self.leases.touch(name)
            for name in self.leases.advance(elapsed, timeout):
                message = f"The lease of rollout {name} ran out: its owner was silent for {timeout:g}s."
                self.rollouts[name].end(RolloutLost(message, hint="See `lease_timeout`.", reason="expired"))
            self._limits.check({rollout.pool for rollout in self.rollouts.values()})
        self._watch = None


def _closed(name: str) -> RolloutLost:
    return RolloutLost(f"Rollout {name} was closed.", reason="closed")
