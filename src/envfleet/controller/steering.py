"""The controller's decisions. No I/O and no clock: events come in, the record changes, and chores come out."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

from envfleet.controller import offer_choice
from envfleet.controller.providers.base import Machine, Offer, Provider
from envfleet.controller.record import PENDING, REACHABLE, STAYING, FleetRecord, Node, NodePhase
from envfleet.cost import ledger
from envfleet.cost.scaling import Scaler
from envfleet.errors import FleetError, LaunchError, LimitExceeded, to_wire

LOST_AFTER = 120.0  # Of silence, from a node that its provider still believes in.
START_LIMIT = 3600.0
DRAIN_WINDOW = 120.0
MAX_FAILURES = 5
MAX_BACKOFF = 1800.0
WARN_AT = 0.8

Chore = Literal["launch", "probe", "drain", "extend", "reload", "remove"]


@dataclass
class Watch:
    """What is known of a node that a restarted controller can learn again."""

    used: float | None = None
    silent: float | None = None
    answered: bool = False
    busy: int = 0
    deadline: float | None = None  # The last one that the node is known to hold.
    told_to_drain: bool = False


class Steering:
    def __init__(self, record: FleetRecord, provider: Provider, now: float) -> None:
        """Only `provider`'s attributes are read."""
        self.record, self.spec, self._provider = record, record.spec, provider
        self.watches: defaultdict[str, Watch] = defaultdict(Watch)
        self._scaler = Scaler(self.spec.slots_per_node)
        self._boot = provider.boot
        self._used = now
        self._demand = 0
        self._ceiling = math.inf
        self._dry: dict[Offer, float] = {}
        self._no_capacity: FleetError | None = None
        self._failures, self._failed = 0, -math.inf
        self._warned_of: float | None = None
        for node in record.within("launching"):
            self.move(node, "removing")

    def move(self, node: Node, phase: NodePhase) -> None:
        node.interrupted |= node.phase == "launching" and phase == "removing"
        node.phase, node.stage = phase, phase

    def end(self, error: FleetError | None, *, gently: bool = False) -> None:
        if self.record.live:
            self.record.error = to_wire(error) if error else None
        self.record.phase = "closing" if gently else "ending"
        for node in self.record.within(*STAYING) if gently else ():
            self._dismiss(node)

    def warn(self, text: str, now: float) -> None:
        self.record.warnings = [*self.record.warnings[-19:], (now, text)]

    def wake_rested(self) -> None:
        """Let nodes that ended for want of work be replaced after all."""
        self._ceiling = math.inf

    def observe(self, status: dict[str, Any], now: float) -> None:
        views = {view["id"]: view for view in status["nodes"]}
        self._demand = status["busy"] + status["waiting"]
        if self._demand:
            self._used = now
        if status["waiting"]:
            self.wake_rested()
        for node in self.record.within(*REACHABLE):
            self._see(node, views.get(node.id, {}), now)

    def lose(self, node: Node, error: FleetError, now: float) -> None:
        """The node failed to start, or is gone."""
        phase = node.phase
        if phase == "removing" or (not self._provider.grows and self.record.phase == "serving"):
            return  # An attached node is someone else's to restart, and the balancer keeps dialling it.
        self.move(node, "removing")
        if phase == "draining" or not self.record.live:
            return
        if phase in PENDING:
            self._launch_failed(node, error, now)
        elif not self._let_rest(node, now):
            self.warn(f"{error.message.splitlines()[0]} It will be replaced.", now)

    def step(self, now: float) -> None:
        record, allowance = self.record, self.record.allowance(self.spec)
        for node in record.within(*STAYING, "draining"):
            if now >= (node.shift.deadline or math.inf):
                self.move(node, "removing")
        if record.phase == "closing" and not record.nodes:
            record.phase = "ending"
        if not record.live:
            return
        if now >= allowance.ends:
            return self.end(self._limit("lifetime"))
        if record.phase == "serving" and now - self._used >= (self.spec.idle_timeout or math.inf):
            return self.end(self._limit("idle"))
        self._resize(now)
        if record.live:
            self._keep_budget(now)
        # A rented fleet is worth using from its first node. Any other comes up in seconds, so it comes up whole.
        whole = self._provider.rents or not record.within(*PENDING)
        if record.phase == "starting" and record.within("serving") and whole:
            record.phase, self._used = "serving", now
        if record.previous and all(node.revision == record.revision for node in record.within(*STAYING)):
            record.previous = None

    def chores(self) -> list[tuple[Chore, Node]]:
        """All that is outstanding. A chore is listed until its effect is seen, so a failed one is tried again."""
        record = self.record
        room = self._provider.parallel - len(record.within("launching"))
        chores: list[tuple[Chore, Node]] = [("launch", node) for node in record.within("queued")[: max(0, room)]]
        chores += [("remove", node) for node in record.within("removing")]
        for node in record.within(*REACHABLE):
            watch = self.watches[node.id]
            if watch.silent is not None:
                chores.append(("probe", node))
            elif not self._provider.grows:
                continue
            elif node.phase == "draining" and not watch.told_to_drain:
                chores.append(("drain", node))
            elif watch.answered and watch.deadline != node.shift.deadline:
                chores.append(("extend", node))
        stale = [node for node in record.within("serving") if node.revision != record.revision]
        return chores + [("reload", node) for node in stale[:1]]

    def revise(self, revision: int, keys: dict[str, Any]) -> None:
        self.record.revision, self.record.keys = revision, keys
        self.spec = self.record.spec
        for node in self.record.within("queued"):
            node.revision = revision

    def reload_failed(self, node: Node, error: FleetError, now: float) -> None:
        """Go back to what worked. Nodes that took the update are now the stale ones."""
        if self.record.previous:
            self.record.update_error = f"Node {node.id} could not take the update. {error.message}"
            self.revise(*self.record.previous)
            self.record.previous = None
        elif self._provider.grows:
            self.warn(f"Node {node.id} could not reload, and will be replaced. {error.message}", now)
            self._dismiss(node)
        else:
            node.revision = self.record.revision

    def _see(self, node: Node, view: dict[str, Any], now: float) -> None:
        watch, seen = self.watches[node.id], view.get("state", "connecting")
        shift, opened = node.shift, view.get("opened", 0)
        watch.used = watch.used or now
        if view.get("busy") or opened > shift.opened:
            watch.used = self._used = now
        if opened and (opened >= shift.opened or seen == "ready"):  # An attached node counts anew when restarted.
            shift.opened, shift.busy_seconds = opened, view["busy_seconds"]
        if seen == "failed":
            return self.lose(node, LaunchError(f"Node {node.id} failed while starting.\n{view.get('error')}"), now)
        if seen in ("connecting", "unreachable"):
            watch.silent = watch.silent or now
            fresh = node.phase == "starting" and not watch.answered
            if now - watch.silent > (self._provider.patience if fresh else LOST_AFTER):
                said = f" ({view['error']})" if view.get("error") else ""
                text = f"Node {node.id} has not answered at {node.machine.url} for {now - watch.silent:.0f}s{said}."
                self.lose(node, LaunchError(text, hint="Check that no firewall blocks that port."), now)
            return
        watch.silent, watch.answered, watch.busy = None, True, view["busy"]
        shift.slots = view["slots"] or shift.slots
        age = now - (shift.started or now)
        if seen == "draining" and node.phase != "draining" and self._provider.grows:
            self.move(node, "draining")
            watch.told_to_drain = True
            self._let_rest(node, now)
        elif seen == "ready" and node.phase == "starting":
            self.move(node, "serving")
            watch.used = now
            self._boot, self._failures = (self._boot + age) / 2, 0
        elif node.phase == "starting" and age > START_LIMIT:
            self.lose(node, LaunchError(f"Node {node.id} was still building after {START_LIMIT / 60:g} minutes."), now)
        elif node.phase == "starting":
            node.stage = "building the environment"

    def _let_rest(self, node: Node, now: float) -> bool:
        """Whether it left for want of work. Its replacement would idle too, and so on for ever, so it gets none."""
        watch, nearly = self.watches[node.id], 0.8 * (self.spec.idle_timeout or math.inf)
        if watch.busy or (watch.silent or now) - (watch.used or now) <= nearly:
            return False
        others = len(self.record.within(*STAYING))
        self._ceiling = max(1, others)
        if not others and now - self._used > nearly and self.record.live:
            self.end(self._limit("idle"))
        return True

    def _launch_failed(self, node: Node, error: FleetError, now: float) -> None:
        if error.reason == "capacity":
            self._dry[node.machine.offer], self._no_capacity = now, error
            for other in self.record.within("queued"):
                if other.machine.offer == node.machine.offer:
                    self.move(other, "removing")
            return
        if (node.shift.started or now) >= self._failed:  # Launches that fail side by side count once.
            self._failures, self._failed = self._failures + 1, now
        if self.record.phase == "starting" or (self._failures >= MAX_FAILURES and not self.record.within("serving")):
            self.end(error)
        else:
            self.warn(error.message, now)

    def _resize(self, now: float) -> None:
        staying = self.record.within(*STAYING)
        wanted = self._wanted(len(staying), now)
        self.record.shortfall = self._grow(wanted - len(staying), now) if wanted > len(staying) else ""
        staying.sort(key=lambda n: (STAYING.index(n.phase), self.watches[n.id].busy, -(n.shift.hourly_usd or 0)))
        for node in staying[: max(0, len(staying) - wanted)]:
            self._dismiss(node)

    def _wanted(self, size: int, now: float) -> int:
        if not self._provider.grows:
            return len(self.spec.addresses)
        least, most = self.spec.nodes.min, self.spec.nodes.max
        if self.record.pinned is not None:
            least = most = self.record.pinned
        elif self.record.phase == "starting":
            least = max(1, least)
        wanted = self._scaler.wanted(now, demand=self._demand, size=size, least=least, most=most, boot=self._boot)
        return int(min(wanted, self._ceiling))

    def _grow(self, count: int, now: float) -> str:
        """Queue what may be had of `count` more nodes, and say what stood in the way of the rest."""
        record, allowance, starting = self.record, self.record.allowance(self.spec), self.record.phase == "starting"
        if self._failures and now < self._failed + min(MAX_BACKOFF, self._boot / 4 * 2 ** min(self._failures, 20)):
            return "a launch failed, and will be tried again"
        if not starting and allowance.ends - now < self._boot + self._window(allowance.ends):
            return "max_lifetime is nearly over"
        cooled = -math.inf if starting else now - 5 * self._boot
        offers = [offer for offer in record.offers if self._dry.get(offer, -math.inf) <= cooled]
        room = (self.spec.budget.hourly or math.inf) - (ledger.hourly(record.shifts) or 0.0)
        chosen = offer_choice.choose(offers, [node.machine.offer for node in record.within(*STAYING)], count, room)
        obstacle = "" if len(chosen) == count else "budget.hourly allows no more" if offers else "no capacity"
        if not chosen and starting and not record.nodes:
            self.end(self._no_capacity or LaunchError("No offer is within budget.hourly.", reason="budget"))
        while chosen:
            paid = allowance.paid_seconds(sum(offer.hourly_usd or 0.0 for offer in chosen), record.shifts, now)
            if paid > 1.25 * self._boot:
                for offer in chosen:
                    self._queue(offer, allowance.first_deadline(paid, now))
                break
            chosen.pop()
            obstacle = "budget.total pays for no more"
            if not chosen and not record.nodes:
                self.end(self._limit("budget"))
        return obstacle

    def _queue(self, offer: Offer, deadline: float | None) -> None:
        record = self.record
        name = f"n{len(record.past) + len(record.nodes) + 1}"
        cloud = offer.cloud or self.spec.provider
        shift = ledger.Rental(name, offer.hourly_usd, cloud, offer.spot, self.spec.slots_per_node, deadline=deadline)
        record.nodes.append(Node(Machine(name, offer), shift, revision=record.revision))

    def _keep_budget(self, now: float) -> None:
        record, allowance = self.record, self.record.allowance(self.spec)
        working = record.within(*STAYING, "draining")
        renewed = allowance.renewals([node.shift for node in working], record.shifts, now)
        for node in working:
            node.shift.deadline = renewed.get(node.id, node.shift.deadline)
        if allowance.total and self._warned_of != allowance.total:
            owed = ledger.spent(record.shifts, now + record.shutdown, record.shutdown) or 0.0
            if owed >= WARN_AT * allowance.total:
                self._warned_of = allowance.total
                self.warn(
                    f"With shutdown, fleet {record.name!r} has used ${owed:.2f} of its ${allowance.total:g} budget.",
                    now,
                )
        staying = record.within(*STAYING)
        due = [node for node in staying if (end := node.shift.deadline) and end - now <= self._window(end)]
        if due and len(due) == len(staying):
            aged = any(node.shift.deadline == allowance.ends for node in due)
            return self.end(self._limit("lifetime" if aged else "budget"), gently=True)
        for node in due:
            self._dismiss(node)

    def _window(self, deadline: float) -> float:
        return min(DRAIN_WINDOW, (deadline - self.record.created) / 10)

    def _dismiss(self, node: Node) -> None:
        # A starting node may have become ready, and taken a rollout, since it was last seen.
        has_work = node.phase == "serving" or (node.phase == "starting" and self.watches[node.id].answered)
        self.move(node, "draining" if has_work else "removing")

    def _limit(self, reason: str) -> FleetError:
        spec = self.spec
        if reason == "budget" and not self.record.shifts:
            text = f"budget.total of ${spec.budget.total:g} does not pay for one node to boot and shut down."
            return LaunchError(text, hint="Raise it.", reason=reason)
        what, key = {
            "budget": (f"its budget of ${spec.budget.total or 0:g} ran out", "budget.total"),
            "idle": (f"it had no rollout for {spec.idle_timeout or 0:g}s", "idle_timeout"),
            "lifetime": (f"it reached its lifetime of {spec.max_lifetime or 0:g}s", "max_lifetime"),
        }[reason]
        return LimitExceeded(
            f"Fleet {spec.name!r} ended: {what}.", hint=f"Raise `{key}` and start it again.", reason=reason
        )
