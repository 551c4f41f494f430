"""A node as one balancer sees it."""

import logging
from typing import Protocol

import aiohttp

from envfleet.errors import FleetError, RolloutLost, Unauthorized, from_wire
from envfleet.wire.dialer import SUSPECT_AFTER, Dialer
from envfleet.wire.endpoint import Endpoint
from envfleet.wire.protocol import Body, Reply, ignore, pack, refuse, unpack

LOST_AFTER = 20
_log = logging.getLogger(__name__)


class Roster(Protocol):
    placed: dict[str, "Member"]

    def changed(self, member: "Member") -> None: ...
    def introduce(self, member: "Member") -> None: ...
    def mourn(self, member: "Member", rollouts: set[str], error: FleetError) -> None: ...


class Member(Dialer):
    def __init__(self, name: str, endpoint: Endpoint, http: aiohttp.ClientSession, roster: Roster) -> None:
        super().__init__(endpoint, "/node/link", http)
        self.facts: Body = {}
        self.load: Body = {"free": 0, "seen": 0, "busy": 0, "opened": 0, "busy_seconds": 0.0}
        self.rollouts: set[str] = set()
        self.verdict: FleetError | None = None  # Why its rollouts count as lost, until it answers again.
        self._name, self._roster = name, roster
        self._greeted = self._suspect = False
        self._claims = 0
        self._trouble = ""
        self._abandoned: set[str] = set()

    @property
    def id(self) -> str:
        return self._name or str(self.facts.get("id", self.endpoint.url))

    @property
    def state(self) -> str:
        if self.facts.get("state") == "failed":
            return "failed"
        if self._greeted and not self._suspect:
            return str(self.facts["state"])
        return "unreachable" if self.facts else "connecting"

    @property
    def free(self) -> int:
        """The node's own count, less the slots we asked for that it had not yet seen."""
        if not self._greeted or self._suspect:
            return 0
        return int(self.load["free"] - (self._claims - self.load["seen"]))

    @property
    def farewell(self) -> FleetError | None:
        """Why the node said that it was ending."""
        return from_wire(self.facts["farewell"]) if self.facts.get("farewell") else None

    def status(self) -> Body:
        state = self.state
        return {
            "id": self.id,
            "url": self.endpoint.url,
            "state": state,
            "pid": self.facts.get("pid"),
            "slots": self.facts["slots"] if state in ("ready", "draining") else 0,
            "busy": self.load["busy"] if state in ("ready", "draining") else 0,
            "opened": self.load["opened"],
            "busy_seconds": self.load["busy_seconds"],
            "error": str(self.farewell or self._trouble),
            "fingerprint": self.facts.get("fingerprint", ""),
            "sandbox": self.facts.get("sandbox", {}),
            "notes": self.facts.get("notes", []),
        }

    def send(self, op: str, rollout: str, key: str, body: bytes, reply: Reply) -> None:
        if self.verdict is not None:
            refuse(reply, self.verdict)
            return
        if op == "open":
            self._claims += 1
        super().send(op, rollout, key, body, reply)

    def hold(self, rollout: str) -> None:
        self.rollouts.add(rollout)
        self._roster.placed[rollout] = self

    def release(self, rollout: str) -> None:
        self.rollouts.discard(rollout)
        if self._roster.placed.get(rollout) is self:
            del self._roster.placed[rollout]

    def check(self) -> None:
        self.tick(idle=not self.rollouts)
        if self.unanswered >= LOST_AFTER:
            self.give_up(f"has not answered for {LOST_AFTER}s")
        elif self._suspect != (self.unanswered >= SUSPECT_AFTER):
            self._suspect = not self._suspect
            self._roster.changed(self)

    def give_up(self, why: str) -> None:
        if self.verdict is not None:
            return
        farewell = self.farewell
        self.verdict = RolloutLost(
            f"Node {self.id} ({self.endpoint.url}) {why}. {farewell or ''}".strip(),
            hint="Play the task again, or set `recovery: replay`.",
            reason="node_lost",
        )
        if self.facts:
            _log.warning("%s", self.verdict.message)
        if farewell is not None and farewell.reason == "budget":
            self.verdict = farewell
        if self.link is not None:
            self.link.close()
        rollouts = set(self.rollouts)
        self._abandoned |= rollouts
        for rollout in rollouts:
            self.release(rollout)
        self._greeted = False
        self._roster.changed(self)
        self._roster.mourn(self, rollouts, self.verdict)
        self.fail(self.verdict)

    def connected(self) -> None:
        self.verdict, self._trouble, self._suspect = None, "", False
        self._claims = sum(request[0] == "open" for request in self.pending.values())
        # Their clients were told that they are lost, so they only hold slots.
        for rollout in self._abandoned:
            self.send("close", rollout, "", pack({"lost": True}), ignore)

    def disconnected(self) -> None:
        self._greeted = False
        self._roster.changed(self)

    def turned_away(self, error: FleetError) -> None:
        self._trouble = str(error)
        if error.reason == "refused" or isinstance(error, Unauthorized):
            self.give_up("is gone")

    def pushed(self, op: str, body: bytes) -> None:
        news = unpack(body)
        if op == "facts":
            known, self.facts = self.facts.get("boot"), news
            if known != news["boot"]:
                self._roster.introduce(self)
        elif self.verdict is None:
            self.load = news
            for rollout in news["ended"]:
                self.release(rollout)
            if op == "hello":
                self._greet(set(news.pop("rollouts")))
        self._roster.changed(self)

    def _greet(self, held: set[str]) -> None:
        opening = {request[1] for request in self.pending.values() if request[0] == "open"}
        for rollout in self.rollouts - held - opening:
            self.release(rollout)
        for rollout in held - self._abandoned:
            self.hold(rollout)
        self._abandoned.clear()
        self._greeted = True
