"""Which offers new nodes should take."""

import math
from collections import Counter
from collections.abc import Sequence

from envfleet.cost.offer import Offer
from envfleet.errors import LaunchError
from envfleet.spec import Budget


def usable(offers: Sequence[Offer], budget: Budget) -> list[Offer]:
    """The offers that can be launched under this budget, in the provider's order. Raises if there is none."""
    found = [offer for offer in offers if offer.launchable]
    if not found:
        raise LaunchError("No cloud that you can launch on has such a machine.", hint="See `envfleet plan`.")
    if budget.total is None and budget.hourly is None:
        return found
    found = [offer for offer in found if offer.hourly_usd is not None]
    if not found:
        raise LaunchError(
            "The price of these machines is unknown, so no budget can be kept.",
            hint="Remove `budget` and bound the fleet with `nodes` and `max_lifetime`.",
            reason="budget",
        )
    if (cheapest := min(map(_price, found))) > (budget.hourly or math.inf):
        raise LaunchError(
            f"The cheapest node costs ${cheapest:.4g} an hour, over budget.hourly of ${budget.hourly:g}.",
            hint="Raise it, or ask for smaller `resources`.",
            reason="budget",
        )
    return found


def choose(offers: Sequence[Offer], held: Sequence[Offer], count: int, hourly_room: float) -> list[Offer]:
    """Up to `count` offers, spread over the entries of `resources` and the best within each."""
    used = Counter(offer.entry for offer in held)
    chosen = []
    for _ in range(count):
        fitting = [offer for offer in offers if _price(offer) <= hourly_room + 1e-9]
        if not fitting:
            break
        offer = min(fitting, key=lambda offer: used[offer.entry])
        chosen.append(offer)
        used[offer.entry] += 1
        hourly_room -= offer.hourly_usd or 0.0
    return chosen


def _price(offer: Offer) -> float:
    return math.inf if offer.hourly_usd is None else offer.hourly_usd
