"""Which of the node's cores each box runs on. The kernel cannot move a pinned box to an idle core, so this does."""

import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from envfleet.runtimes.image.box import ImageBox
from envfleet.shell import processes

# In cores: how much less loaded another core must be for a move, and the least demand that is worth moving.
MARGIN, LEAST_DEMAND = 0.1, 0.002
_SHORTEST_PERIOD = 0.2


class Demand(NamedTuple):
    """The cores that a box is pinned to, and the part of each that it asks for."""

    cores: Sequence[int]
    of_each: float


def spread(boxes: Sequence[Demand], other_load: Mapping[int, float]) -> list[list[int]]:
    """The cores of each box, such that no further move would even out their loads. Pure.

    `other_load` has every core, with the part of it that goes to other work.
    """
    load, placed = dict(other_load), [set(box.cores) for box in boxes]
    for box in boxes:
        for core in box.cores:
            load[core] += box.of_each
    movable = [
        (cores, box.of_each)
        for cores, box in zip(placed, boxes, strict=True)
        if box.of_each >= LEAST_DEMAND and len(cores) < len(load)
    ]
    moved = True
    while moved:  # Each move lowers the sum of the loads' squares by a fixed least amount, so this ends.
        moved = False
        for cores, demand in movable:
            source, target = max(cores, key=load.__getitem__), min(load.keys() - cores, key=load.__getitem__)
            if load[source] - load[target] > demand + MARGIN:
                cores ^= {source, target}
                load[source] -= demand
                load[target] += demand
                moved = True
    return [sorted(cores) for cores in placed]


class CoreSpreader:
    """Measures a node's pinned boxes and its cores, and moves the boxes as `spread` says."""

    def __init__(self) -> None:
        self._time = 0.0
        self._busy: dict[int, float] = {}
        self._used: dict[ImageBox, tuple[float, float]] = {}

    def check(self, boxes: Iterable[ImageBox]) -> None:
        """Move them by what they have asked for since the last check. Their `usage` should just have been measured."""
        node_cores, now = os.sched_getaffinity(0), time.monotonic()
        pinned = [box for box in boxes if set(box.cores) < node_cores]
        if not pinned:
            self._used = {}
            return
        if (seconds := now - self._time) < _SHORTEST_PERIOD:
            return
        busy = _busy_seconds()
        used = {box: (use.cpu_seconds, use.cpu_wait_seconds) for box in pinned for use in [box.totals()]}
        # Other work includes the boxes of other nodes on this machine.
        other_load = {core: (busy.get(core, 0) - self._busy.get(core, 0)) / seconds for core in node_cores}
        demands = {}
        for box in (box for box in pinned if box in self._used):
            capacity = seconds * len(box.cores)
            ran, waited = (max(new - old, 0) / capacity for new, old in zip(used[box], self._used[box], strict=True))
            demands[box] = Demand(box.cores, min(ran + waited, 1))
            for core in box.cores:
                other_load[core] = max(other_load[core] - ran, 0)
        self._time, self._busy, self._used = now, busy, used
        for box, cores in zip(demands, spread(list(demands.values()), other_load), strict=True):
            if cores != box.cores:
                box.set_cores(cores)


def _busy_seconds() -> dict[int, float]:
    """For each core, the time that it has spent on processes."""
    found = re.findall(rb"(?m)^cpu(\d+) (\d+) (\d+) (\d+)", processes.read("/proc/stat"))
    return {int(core): sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") for core, *ticks in found}
