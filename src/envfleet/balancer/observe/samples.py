"""The fleet's recent past, in bounded memory."""

import bisect
import itertools
import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from envfleet.balancer.observe.totals import quantile

KEPT = 2000
COARSE_SECONDS = 60
MAX_POINTS = 150
# Nodes are asked less often than samples are taken, so latency looks back further than one step.
LATENCY_SECONDS = 15


@dataclass(frozen=True, slots=True)
class Sample:
    """The fleet at one moment."""

    time: float
    slots: int = 0
    busy: int = 0
    waiting: int = 0
    spent: float | None = None
    # The rest are running totals, so any two samples give the rate between them.
    opened: float = 0
    granted: float = 0
    delayed: float = 0
    waited: float = 0
    refused: float = 0
    latency: tuple[float, ...] = ()  # Histogram buckets; empty while nobody watches.


class Samples:
    """Every sample of the last hour or more, and one a minute for a day."""

    def __init__(self) -> None:
        self._fine: deque[Sample] = deque(maxlen=KEPT)
        self._coarse: deque[Sample] = deque(maxlen=KEPT)

    def add(self, sample: Sample) -> None:
        """Keep a sample, which is newer than all the others."""
        self._fine.append(sample)
        if not self._coarse or sample.time - self._coarse[-1].time >= COARSE_SECONDS:
            self._coarse.append(sample)

    def since(self, start: float) -> list[Sample]:
        """The samples from this time on, oldest first."""
        older = (sample for sample in self._coarse if sample.time < self._fine[0].time)
        return [sample for sample in itertools.chain(older, self._fine) if sample.time >= start]


def points(samples: Sequence[Sample], now: float) -> list[dict[str, Any]]:
    """What the plots draw: at most MAX_POINTS steps, each summing up the samples in it."""
    stride = max(math.ceil((len(samples) - 1) / MAX_POINTS), 1)
    drawn = []
    for at in range(0, len(samples) - 1, stride):
        step = samples[at : at + stride + 1]
        back = bisect.bisect_left(samples, step[-1].time - LATENCY_SECONDS, hi=at, key=lambda sample: sample.time)
        drawn.append(_point(step, _calls(samples[back : at + stride + 1]), now))
    return drawn


def _calls(samples: Sequence[Sample]) -> list[float]:
    watched = [sample.latency for sample in samples if sample.latency]
    return [after - before for before, after in zip(watched[0], watched[-1], strict=True)] if watched else []


def _point(samples: Sequence[Sample], calls: Sequence[float], now: float) -> dict[str, Any]:
    first, last = samples[0], samples[-1]
    return {
        "ago": now - last.time,
        "throughput": (last.opened - first.opened) / max(last.time - first.time, 0.001),
        "slots": last.slots,
        "busy": statistics.fmean(sample.busy for sample in samples[1:]),
        "waiting": max(sample.waiting for sample in samples[1:]),
        "median": quantile(calls, 0.5),
        "p95": quantile(calls, 0.95),
        "spent": last.spent,
    }
