"""What each node cost. An unknown price stays unknown in every sum that holds it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

LEFT_OUT = "An estimate from catalog prices. It leaves out disks, addresses, egress and discounts."


@dataclass
class Rental:
    """One node's time on the bill: from just before it is asked for until it is seen to be gone."""

    node: str
    hourly_usd: float | None
    cloud: str = ""
    spot: bool = False
    slots: int = 1
    started: float | None = None
    ended: float | None = None
    deadline: float | None = None  # When the node ends itself, unless told a later time.
    opened: int = 0
    busy_seconds: float = 0.0

    def hours(self, now: float, shutdown: float) -> float:
        if self.started is None:
            return 0.0
        end = now if self.ended is None else self.ended
        if self.deadline is not None:
            # Nobody may have been watching when it ended itself.
            end = min(end, self.deadline + shutdown)
        return max(0.0, end - self.started) / 3600


def total(amounts: Iterable[float | None]) -> float | None:
    known = 0.0
    for amount in amounts:
        if amount is None:
            return None
        known += amount
    return known


def spent(shifts: Iterable[Rental], now: float, shutdown: float) -> float | None:
    begun = (shift for shift in shifts if shift.started is not None)
    return total(None if s.hourly_usd is None else s.hourly_usd * s.hours(now, shutdown) for s in begun)


def hourly(shifts: Iterable[Rental]) -> float | None:
    return total(shift.hourly_usd for shift in shifts if shift.ended is None)


def summary(shifts: Sequence[Rental], now: float, shutdown: float) -> dict[str, Any]:
    markets: dict[tuple[str, bool], list[Rental]] = {}
    for shift in shifts:
        if shift.started is not None:
            markets.setdefault((shift.cloud, shift.spot), []).append(shift)
    rows: list[dict[str, Any]] = [
        {
            "cloud": cloud,
            "market": "spot" if spot else "on-demand",
            "nodes": len(group),
            "node_hours": sum(shift.hours(now, shutdown) for shift in group),
            "usd": spent(group, now, shutdown),
        }
        for (cloud, spot), group in sorted(markets.items())
    ]
    usd = spent(shifts, now, shutdown)
    rollouts = sum(shift.opened for shift in shifts)
    paid_for = sum(shift.slots * shift.hours(now, shutdown) * 3600 for shift in shifts)
    used = sum(shift.busy_seconds for shift in shifts)
    return {
        "spent_usd": usd,
        "hourly_usd": hourly(shifts),
        "node_hours": sum(row["node_hours"] for row in rows),
        "rollouts": rollouts,
        "usd_per_1000_rollouts": 1000 * usd / rollouts if usd is not None and rollouts else None,
        "idle_share": max(0.0, 1 - used / paid_for) if paid_for else None,
        "markets": rows,
        "note": LEFT_OUT,
    }
