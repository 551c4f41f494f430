"""The controller's rules that need no memory: what an update may change, what can be afforded, and why a fleet ends."""

import math
from typing import Literal, NamedTuple

from envfleet.controller import offer_choice
from envfleet.controller.providers.base import Offer
from envfleet.controller.record import STAYING, FleetRecord
from envfleet.cost import ledger
from envfleet.errors import FleetError, LaunchError, LimitExceeded, SpecError
from envfleet.spec import Spec

# A running node or balancer cannot change these.
_FIXED = (
    *("provider", "resources", "addresses", "listen", "servers_per_node", "rollouts_per_server"),
    *("idle_timeout", "max_lifetime", "secrets"),
)
_LEAST_BOOTS = 1.25  # A node is launched only if it can be paid for this many boot times.


def check_update(record: FleetRecord, new: Spec) -> None:
    """Raise unless a running fleet can take this spec."""
    old = record.spec
    changed = [f"`{key}`" for key in _FIXED if getattr(old, key) != getattr(new, key)]
    before, after = old.budget.total, new.budget.total
    if before != after and (before is None or after is None or after < before):
        changed.append("`budget.total`, other than to raise it")  # Nodes already hold deadlines paid from it.
    if changed:
        raise SpecError(
            f"Fleet {new.name!r} is running, and cannot change {', '.join(changed)}.",
            hint=f"Run `envfleet down {new.name}` first, or give the new fleet another `name`.",
        )
    offer_choice.usable(record.offers, new.budget)


class Growth(NamedTuple):
    """The new nodes that can be had, their first deadline, and what stood in the way of the rest."""

    offers: list[Offer]
    deadline: float | None
    obstacle: str
    out_of_money: bool = False


def plan_growth(record: FleetRecord, spec: Spec, offers: list[Offer], count: int, boot: float, now: float) -> Growth:
    """Up to `count` nodes from `offers`, within both budgets."""
    allowance = record.allowance(spec)
    room = (spec.budget.hourly or math.inf) - (ledger.hourly(record.rentals) or 0.0)
    chosen = offer_choice.choose(offers, [node.machine.offer for node in record.within(*STAYING)], count, room)
    obstacle = ""
    if len(chosen) < count:
        obstacle = "budget.hourly allows no more" if offers else "no capacity"
    if not chosen:
        return Growth([], None, obstacle)
    while chosen:
        paid = allowance.paid_seconds(sum(offer.hourly_usd or 0.0 for offer in chosen), record.rentals, now)
        if paid > _LEAST_BOOTS * boot:
            return Growth(chosen, allowance.first_deadline(paid, now), obstacle)
        chosen.pop()
        obstacle = "budget.total pays for no more"
    return Growth([], None, obstacle, out_of_money=True)


def limit_reached(record: FleetRecord, spec: Spec, limit: Literal["budget", "idle", "lifetime"]) -> FleetError:
    """The error with which a fleet ends that has reached one of its limits."""
    if limit == "budget" and not record.rentals:
        text = f"budget.total of ${spec.budget.total:g} does not pay for one node to boot and shut down."
        return LaunchError(text, hint="Raise it.", reason="budget")
    what, key = {
        "budget": (f"its budget of ${spec.budget.total or 0:g} ran out", "budget.total"),
        "idle": (f"it had no rollout for {spec.idle_timeout or 0:g}s", "idle_timeout"),
        "lifetime": (f"it reached its lifetime of {spec.max_lifetime or 0:g}s", "max_lifetime"),
    }[limit]
    return LimitExceeded(f"Fleet {spec.name!r} ended: {what}.", hint=f"Raise `{key}` and start it again.", reason=limit)
