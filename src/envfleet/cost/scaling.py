"""How many nodes an elastic fleet should have."""

import math
from dataclasses import dataclass

LEAST_HOLD = 30.0  # Seconds for which a node that is not needed is kept, at the least.
LONGEST_PAUSE = 1800.0  # A longer quiet spell is the end of a job, not a pause between its steps.
PAUSE_KEPT = 7200.0  # Seconds for which a pause is remembered.
_MARGIN = 1.25


@dataclass
class _NodeNeed:
    """What is known of the need for an n-th node."""

    last_needed: float = -math.inf
    pause: float = 0.0  # The longest recent time for which it went unneeded and was then needed again.
    pause_ended: float = -math.inf


class Scaler:
    """Decides the size of an elastic fleet from its demand over time.

    It grows when rollouts queue. It keeps a spare node for two boot times, or through the pauses it has seen before.
    """

    def __init__(self, slots_per_node: int) -> None:
        self._slots = slots_per_node
        self._needs: list[_NodeNeed] = []
        self._short_since: float | None = None

    def wanted(
        self, now: float, *, demand: int, size: int, least: int, most: int, boot: float, fits: float | None = None
    ) -> int:
        """The number of nodes to have now. `demand` counts open and waiting rollouts, and `size` booting nodes too.

        `fits` is how many rollouts a node holds, if its memory makes that fewer than its slots.
        """
        need = min(most, math.ceil(demand / (fits or self._slots)))
        if need <= size:
            self._short_since = None
        else:
            self._short_since = now if self._short_since is None else self._short_since
            familiar = need <= len(self._needs) and now - self._needs[need - 1].last_needed <= LONGEST_PAUSE
            # A first short queue would be gone long before a node could boot.
            if size and not familiar and now - self._short_since < boot / 10:
                need = size
        self._needs += [_NodeNeed(now) for _ in range(len(self._needs), max(need, size))]
        for nth in self._needs[:need]:
            pause = now - nth.last_needed
            if now - nth.pause_ended > PAUSE_KEPT:
                nth.pause = 0.0
            if nth.pause / _MARGIN <= pause <= LONGEST_PAUSE:
                nth.pause, nth.pause_ended = max(pause, nth.pause), now
            nth.last_needed = now
        floor = max(LEAST_HOLD, 2 * boot)
        held = [n for n, nth in enumerate(self._needs, 1) if now - nth.last_needed < max(floor, _MARGIN * nth.pause)]
        return max(least, min(most, max(held, default=0)))
