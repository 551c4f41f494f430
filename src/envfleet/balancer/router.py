"""The balancer's core: checks each request's scope, and takes it to the node that holds its rollout."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable
from functools import partial

from aiohttp import web

from envfleet import auth
from envfleet.balancer import fleet_requests
from envfleet.balancer.admission import Admission
from envfleet.balancer.node_link import LOST_AFTER, Member
from envfleet.errors import FleetError, RolloutLost, SpecError, from_wire, to_wire
from envfleet.system.tasks import background
from envfleet.wire.dialer import promise
from envfleet.wire.endpoint import ROLLOUT_TOKEN_LIFETIME, Endpoint, http_client
from envfleet.wire.link import Link
from envfleet.wire.protocol import (
    EMPTY,
    ROLLOUT_ID,
    Body,
    Reply,
    duration,
    field,
    ignore,
    new_id,
    outcome,
    pack,
    refuse,
    unpack,
)
from envfleet.wire.serving import answer_later

DEFAULT_WAIT = 600
ASK_TIMEOUT = 5
_REMEMBERED = 100_000
_SCOPES: dict[str, auth.Scope] = {
    **dict.fromkeys(["call", "reward", "ask", "close", "touch", "write", "read", "list"], "rollout"),
    **dict.fromkeys(["group_reward", "fork", "place"], "trainer"),
}


class Hub:
    def __init__(self, name: str, secret: str) -> None:
        self.name, self.secret, self.url = name, secret, ""
        self.members: dict[str, Member] = {}
        self.placed: dict[str, Member] = {}
        self.links: set[Link] = set()
        self.notes: Body = {}
        self.outcomes: Counter[str] = Counter()
        self.lost: deque[Body] = deque(maxlen=1000)
        self.admission = Admission(lambda: fleet_requests.summary(self), self.outcomes)
        self.waits = self.admission.waits
        self.http = http_client()
        self._closed: FleetError | None = None
        self._configured = asyncio.Event()
        self._verdicts: OrderedDict[str, FleetError] = OrderedDict()
        self._keys = map(f"{new_id()[:8]}{{}}".format, itertools.count())
        self._watch = background(self._check_members())

    async def request(
        self, grant: auth.Grant, op: str, rollout: str = "", body: Body | None = None, key: str = ""
    ) -> Body:
        answer, reply = promise()
        started = time.monotonic()
        self.submit(
            None, grant, op, rollout, key or ("" if op == "open" else next(self._keys)), pack(body or {}), reply
        )
        try:
            result = outcome(*await answer)
        except asyncio.CancelledError:
            # With a key the caller may ask again; without, nobody will learn of this rollout.
            if op == "open" and not key:
                self.submit(None, grant, "close", rollout, "", EMPTY, ignore)
            raise
        return result | {"waited": time.monotonic() - started} if op == "open" else result

    def submit(
        self, client: Hashable, grant: auth.Grant, op: str, rollout: str, key: str, body: bytes, reply: Reply
    ) -> None:
        if (scope := _SCOPES.get(op)) is not None:
            grant.require(scope, rollout)
            if op == "fork":
                twin = field(fields := unpack(body), "twin", str)
                reply = partial(self._with_token, twin, reply) if fields.get("token") else reply
                reply = partial(self._forked, rollout, twin, reply)
            if op == "close" and self.admission.withdraw(rollout):
                reply(True, EMPTY)
            elif (member := self.placed.get(rollout)) is not None:
                member.send(op, rollout, key, body, reply)
            else:
                background(self._forward(op, rollout, key, body, reply))
        elif op == "open":
            grant.require("trainer")
            self._open(client, rollout, key, body, reply)
        elif op == "ping":
            reply(True, EMPTY)
        else:
            answer_later(fleet_requests.handle(self, grant, op, {"rollout": rollout} | unpack(body)), reply)

    def status(self) -> Body:
        return fleet_requests.status(self)

    async def ask_all(self, op: str, body: Body | None = None) -> dict[str, Body]:
        answers = {}

        async def ask(member: Member) -> None:
            with contextlib.suppress(FleetError, TimeoutError):
                answers[member.id] = await asyncio.wait_for(member.ask(op, body or {}), ASK_TIMEOUT)

        await asyncio.gather(*(ask(member) for member in self.members.values() if member.link is not None))
        return answers

    async def locate(self, rollout: str) -> Member:
        """The node that holds a rollout. One that another balancer opened is found by asking all."""
        if rollout not in self.placed and rollout not in self._verdicts:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._configured.wait(), LOST_AFTER)
            await self._find(rollout)
        if (member := self.placed.get(rollout)) is not None:
            return member
        unknown = RolloutLost(f"No node holds rollout {rollout[:64]!r}: it has ended, or its node has.", reason="gone")
        raise self.refusal() or from_wire(to_wire(self._verdicts.get(rollout, unknown)))

    def refusal(self) -> FleetError | None:
        """Why the fleet takes no more rollouts."""
        error = self._closed
        if error is None and not any(m.state in ("starting", "ready") for m in self.members.values()):
            error = next((f for m in self.members.values() if (f := m.farewell) and f.reason == "budget"), None)
        return error and from_wire(to_wire(error))

    def configure(self, nodes: list[tuple[str, str]], closed: FleetError | None = None) -> None:
        """`nodes` are (id, url). A node with an empty id goes by the one it reports."""
        wanted = {f"{name} {url}": (name, Endpoint(url, secret=self.secret)) for name, url in nodes}
        if closed is not None or self._closed is not None:
            self._closed = closed
            for link in self.links:
                self.greet(link)
        if closed is not None:
            self.admission.turn_away(closed)
        for gone in self.members.keys() - wanted.keys():
            member = self.members.pop(gone)
            member.give_up("was removed from the fleet")
            member.hang_up()
        for new, (name, endpoint) in wanted.items():
            if new not in self.members:
                self.members[new] = Member(name, endpoint, self.http, self)
        self._configured.set()

    def greet(self, link: Link) -> None:
        self.links.add(link)
        refusal = self.refusal()
        link.push("closed", pack({"error": refusal and to_wire(refusal)}))

    def part(self, link: Link) -> None:
        self.links.discard(link)
        for rollout in self.admission.placement.queued_by(link):
            self.admission.withdraw(rollout)

    def changed(self, member: Member) -> None:
        self.admission.offer(member)
        if member.facts.get("farewell") and (refusal := self.refusal()) is not None:
            self.admission.turn_away(refusal)
            for link in self.links:
                self.greet(link)

    def mourn(self, member: Member, rollouts: set[str], error: FleetError) -> None:
        now = time.time()
        for rollout in rollouts:
            self._remember(rollout, error)
            self.outcomes[error.reason] += 1
            self.lost.append(
                {"id": rollout, "node": member.id, "started": now, "ended": now, "outcome": error.reason}
                | {"error": str(error), "recovered": False, "calls": [], "rewards": None, "logs": [], "stderr": ""}
            )

    def introduce(self, member: Member) -> None:
        """A node that is listed under two addresses is used under one."""
        if any(
            other is not member and other.facts.get("boot") == member.facts["boot"] for other in self.members.values()
        ):
            self.members = {name: other for name, other in self.members.items() if other is not member}
            member.verdict = RolloutLost(f"Node {member.id} is known by another address.", reason="node_lost")
            member.fail(member.verdict)
            member.hang_up()

    async def close(self) -> None:
        self._watch.cancel()
        await asyncio.gather(*(member.hang_up() for member in self.members.values()), return_exceptions=True)
        await self.http.close()

    def _remember(self, rollout: str, verdict: FleetError) -> None:
        self._verdicts[rollout] = verdict
        if len(self._verdicts) > _REMEMBERED:
            self._verdicts.popitem(last=False)

    def _open(self, client: Hashable, rollout: str, key: str, body: bytes, reply: Reply) -> None:
        if not ROLLOUT_ID.fullmatch(rollout):
            raise SpecError("A rollout's id is 1 to 64 letters, digits, dots, dashes or underscores.")
        fields = unpack(body)
        wait = duration(fields, "wait", DEFAULT_WAIT)
        if field(fields, "token", bool, False):
            reply = partial(self._with_token, rollout, reply)

        def admit() -> None:
            if self.admission.join(rollout, reply):
                return
            if (member := self.placed.get(rollout)) is not None:
                member.send("open", rollout, "", body, reply)
            elif (refusal := self.refusal()) is not None:
                raise refusal
            else:
                self.admission.admit(client, rollout, body, wait, reply)

        async def admit_once() -> None:
            with contextlib.suppress(FleetError):
                await self.locate(rollout)
            try:
                admit()
            except FleetError as error:
                refuse(reply, error)

        if key:  # It may be a retry, of an open that another balancer handled.
            background(admit_once())
        else:
            admit()

    def _forked(self, origin: str, twin: str, reply: Reply, ok: bool, body: bytes) -> None:
        if ok and unpack(body)["forked"] and (member := self.placed.get(origin)) is not None:
            member.hold(twin)
        reply(ok, body)

    def _with_token(self, rollout: str, reply: Reply, ok: bool, body: bytes) -> None:
        if ok:
            token = auth.mint(self.secret, "rollout", ROLLOUT_TOKEN_LIFETIME, rollout=rollout)
            body = pack(unpack(body) | {"token": token})
        reply(ok, body)

    async def _forward(self, op: str, rollout: str, key: str, body: bytes, reply: Reply) -> None:
        try:
            member = await self.locate(rollout)
        except FleetError as error:
            if op == "close":
                reply(True, EMPTY)
            else:
                refuse(reply, error)
        else:
            member.send(op, rollout, key, body, reply)

    async def _find(self, rollout: str) -> None:
        """Returns once a node has claimed the rollout, or each has denied it or is lost."""
        settled, left = asyncio.Event(), len(self.members)

        def answered(member: Member, ok: bool, body: bytes) -> None:
            nonlocal left
            left -= 1
            found = unpack(body) if ok else {}
            if found.get("held"):
                member.hold(rollout)
            elif found.get("error"):
                self._remember(rollout, from_wire(found["error"]))
            if not left or rollout in self.placed or rollout in self._verdicts:
                settled.set()

        for member in list(self.members.values()):
            member.send("find", "", "", pack({"rollout": rollout}), partial(answered, member))
        if self.members:
            await settled.wait()

    async def _check_members(self) -> None:
        while True:
            await asyncio.sleep(1)
            for member in list(self.members.values()):
                member.check()


HUB = web.AppKey("hub", Hub)
