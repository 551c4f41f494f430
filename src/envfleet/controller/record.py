"""All that is needed to adopt a fleet, remove it or price it from another process."""

import contextlib
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from envfleet.controller import store
from envfleet.controller.providers import provider_for
from envfleet.controller.providers.base import Machine, Offer, Provider
from envfleet.cost import ledger
from envfleet.cost.budget import Allowance
from envfleet.errors import FleetError, LaunchError, from_wire
from envfleet.spec import Spec
from envfleet.system.process import ProcessId

NodePhase = Literal["queued", "launching", "starting", "serving", "draining", "removing"]
# `closing` lets open rollouts finish. `ended` has no machines, and only tells trainers why.
FleetPhase = Literal["starting", "serving", "closing", "ending", "ended"]
PENDING = ("queued", "launching", "starting")
STAYING = (*PENDING, "serving")
REACHABLE = ("starting", "serving", "draining")


@dataclass
class Node:
    machine: Machine
    shift: ledger.Rental
    phase: NodePhase = "queued"
    stage: str = "queued"  # The phase in the provider's own words, for people.
    revision: int = 0
    interrupted: bool = False  # Its launch was cut short, so the machine may yet appear.

    @property
    def id(self) -> str:
        return self.machine.id


@dataclass
class FleetRecord:
    name: str
    keys: dict[str, Any]  # The spec. Its `env` is the fleet's own copy of the folder.
    created: float
    offers: list[Offer] = field(default_factory=list)
    shutdown: float = 0.0
    rents: bool = False
    phase: FleetPhase = "starting"
    owner: ProcessId | None = None
    controller: ProcessId | None = None
    balancer: ProcessId | None = None
    url: str = ""
    nodes: list[Node] = field(default_factory=list)
    past: list[ledger.Rental] = field(default_factory=list)
    pinned: int | None = None  # The size given to `envfleet scale`.
    wish: int = 0  # The serial of the last wish taken up.
    revision: int = 0  # The serial of the wish that brought `keys`.
    previous: tuple[int, dict[str, Any]] | None = None  # What to go back to if an update fails.
    update_error: str = ""
    shortfall: str = ""  # Why there are fewer nodes than wanted.
    warnings: list[tuple[float, str]] = field(default_factory=list)
    error: dict[str, Any] | None = None  # Why the fleet ends.

    @property
    def spec(self) -> Spec:
        return Spec.model_validate(self.keys)

    @property
    def folder(self) -> Path:
        return store.folder(self.name)

    @property
    def live(self) -> bool:
        return self.phase in ("starting", "serving")

    @property
    def controlled(self) -> bool:
        return self.controller is not None and self.controller.alive()

    @property
    def orphaned(self) -> bool:
        return self.owner is not None and not self.owner.alive()

    @property
    def shifts(self) -> list[ledger.Rental]:
        return [*self.past, *(node.shift for node in self.nodes)]

    def within(self, *phases: str) -> list[Node]:
        return [node for node in self.nodes if node.phase in phases]

    def allowance(self, spec: Spec) -> Allowance:
        return Allowance(spec.budget.total, self.shutdown, self.created + (spec.max_lifetime or math.inf))

    def cost(self, now: float) -> dict[str, Any]:
        return ledger.summary(self.shifts, now, self.shutdown) | {"budget_usd": self.keys["budget"]["total"]}

    def cause(self) -> FleetError:
        return from_wire(self.error) if self.error else LaunchError(f"Fleet {self.name!r} was taken down.")

    def provider(self) -> Provider:
        provider = provider_for(self.spec, store.secret(self.name), self.folder)
        provider.owner = self.owner.pid if self.owner else None
        return provider

    def retire(self, node: Node, now: float) -> None:
        node.shift.ended = now
        self.nodes.remove(node)
        self.past.append(node.shift)

    def save(self) -> None:
        store.write(store.record_file(self.name), msgspec.to_builtins(self))

    def archive(self) -> None:
        self.phase = "ended"
        ended = store.ended_file(self.name)
        with contextlib.suppress(OSError):  # A full disk is no reason to keep a record of machines that are gone.
            store.write(ended, msgspec.to_builtins(self))
            os.replace(self.folder / "controller.log", ended.with_suffix(".log"))
            store.forget_old()
        store.discard(self.name)


def load(name: str, *, ended: bool = False) -> FleetRecord | None:
    """The fleet's record. With `ended`, that of the last fleet of this name will do if none is running."""
    for file in (store.record_file(name), store.ended_file(name))[: 1 + ended]:
        if (data := store.read(file)) is not None:
            try:
                return msgspec.convert(data, FleetRecord)
            except msgspec.ValidationError:
                raise store.damaged(file) from None
    return None


def require(name: str, *, ended: bool = False) -> FleetRecord:
    if record := load(name, ended=ended):
        return record
    last = load(name, ended=True)
    why = f" {last.cause().message}" if last and last.error else ""
    others = f"Running: {', '.join(store.names())}." if store.names() else "Start one with `envfleet up FILE`."
    raise LaunchError(f"No fleet named {name!r} is running.{why}", hint=others)
