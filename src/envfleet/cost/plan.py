"""What a fleet would cost, before anything is rented."""

import math
from collections.abc import Sequence
from typing import TypedDict

from envfleet.cost.offer import Offer
from envfleet.spec import Spec


class FleetCost(TypedDict):
    """The figures for a whole fleet, as `plan --json` gives them. Each amount is None if one price is unknown."""

    nodes: int
    hourly_usd: float | None
    server_hourly_usd: float | None
    worst_case_usd: float | None  # At its largest until `max_lifetime`, within its budget.


def totals(spec: Spec, chosen: Sequence[Offer]) -> FleetCost:
    """What a fleet would cost that starts with one node of each of these offers."""
    prices = [offer.hourly_usd for offer in chosen if offer.hourly_usd is not None]
    hourly = round(sum(prices), 6) if chosen and len(prices) == len(chosen) else None
    worst = None
    if hourly is not None and spec.max_lifetime:
        at_most = min(hourly + max(prices) * max(spec.nodes.max - len(chosen), 0), spec.budget.hourly or math.inf)
        worst = round(min(at_most * spec.max_lifetime / 3600, spec.budget.total or math.inf), 6)
    return {
        "nodes": len(chosen),
        "hourly_usd": hourly,
        "server_hourly_usd": None if hourly is None else hourly / (len(chosen) * spec.servers_per_node),
        "worst_case_usd": worst,
    }
