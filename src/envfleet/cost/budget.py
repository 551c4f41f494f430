"""Turns a total budget into a deadline for each node.

The rule: if every node ran to its deadline and then took `shutdown` seconds to go, the bill would be within the total.
Nodes enforce their own deadlines, so the rule holds with the controller dead.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from envfleet.cost.ledger import Rental

# Money is handed out this far ahead and no further, which keeps the rest for nodes that do not exist yet.
HORIZON = 1800.0
RENEW_WITHIN = 1500.0


@dataclass(frozen=True)
class Allowance:
    total: float | None
    shutdown: float
    ends: float = math.inf  # The end of `max_lifetime`.

    def free(self, shifts: Sequence[Rental], now: float) -> float:
        """Dollars neither spent nor promised."""
        if self.total is None:
            return math.inf
        return self.total - sum(self._worst(shift, now) for shift in shifts)

    def paid_seconds(self, hourly_usd: float, shifts: Sequence[Rental], now: float) -> float:
        """How long the free dollars would run new nodes that together cost this much."""
        return self.free(shifts, now) / hourly_usd * 3600 - self.shutdown if hourly_usd else math.inf

    def first_deadline(self, paid_seconds: float, now: float) -> float | None:
        deadline = self.ends if math.isinf(paid_seconds) else min(self.ends, now + min(HORIZON, paid_seconds))
        return None if math.isinf(deadline) else deadline

    def renewals(self, staying: Sequence[Rental], shifts: Sequence[Rental], now: float) -> dict[str, float]:
        """New deadlines for those of `shifts` that are staying. The earliest gain first, so that all end together."""
        nodes = sorted((s.deadline, s.hourly_usd / 3600, s.node) for s in staying if s.deadline and s.hourly_usd)
        free = self.free(shifts, now)
        if not nodes or self.total is None:
            return {}
        if free < -1e-6:
            # A machine turned out dearer than its offer.
            cut = -free / sum(rate for _, rate, _ in nodes)
            return {node: max(now, deadline - cut) for deadline, _, node in nodes}
        if nodes[0][0] - now > RENEW_WITHIN:
            return {}
        level, rising = nodes[0][0], 0.0
        for deadline, rate, _ in nodes:
            if (deadline - level) * rising > free:
                break
            free -= (deadline - level) * rising
            level, rising = deadline, rising + rate
        level = min(level + free / (rising or math.inf), now + HORIZON, self.ends)
        return {node: level for deadline, _, node in nodes if level - deadline >= 1}

    def _worst(self, shift: Rental, now: float) -> float:
        if shift.hourly_usd == 0 or (shift.started is None and shift.ended is not None):
            return 0.0
        if shift.hourly_usd is None or shift.deadline is None:
            return math.inf
        if shift.ended is not None:
            return shift.hourly_usd * shift.hours(now, self.shutdown)
        started = now if shift.started is None else shift.started
        return shift.hourly_usd * max(0.0, shift.deadline + self.shutdown - started) / 3600
