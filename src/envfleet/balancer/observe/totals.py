"""Fleet-wide counts that only rise, made from node counts that restart and leave."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from envfleet.wire.histogram import BOUNDS

MAX_LABELS = 100
MAX_REMEMBERED = 2000
OTHER = "other"
BUCKETS = range(len(BOUNDS) + 1)
SUM = -1

# A count's name, its label (a tool, an outcome or ""), and a histogram's bucket or SUM.
Key = tuple[str, str, int]


class Totals:
    def __init__(self, *, count_past: bool = True) -> None:
        """Without `count_past`, what a node did before it was first seen is left out, as a rate needs."""
        self._count_past = count_past
        self._totals: dict[Key, float] = defaultdict(float)
        self._labels: dict[str, set[str]] = defaultdict(set)
        self._last: dict[str, tuple[Any, dict[Key, float]]] = {}

    def report(self, node: str, boot: Any, stats: Mapping[str, Any]) -> None:
        """`boot` tells one run of a node's agent from the next."""
        counts: dict[Key, float] = defaultdict(float)
        for name, label, bucket, value in _flatten(stats):
            if value:
                counts[name, self._admit(name, label), bucket] += value
        last_boot, last = self._last.pop(node, (boot, {} if self._count_past else counts))
        if last_boot != boot or counts.get(("opened", "", 0), 0) < last.get(("opened", "", 0), 0):
            last = {}
        for key, value in counts.items():
            self._totals[key] += max(value - last.get(key, 0), 0)
        self._last[node] = boot, last | {key: max(value, last.get(key, 0)) for key, value in counts.items()}
        if len(self._last) > MAX_REMEMBERED:
            del self._last[next(iter(self._last))]

    def count(self, name: str, label: str = "", bucket: int = 0) -> float:
        return self._totals.get((name, label, bucket), 0.0)

    def by_label(self, name: str) -> dict[str, float]:
        return {label: self.count(name, label) for label in sorted(self._labels[name])}

    def buckets(self, name: str, *labels: str) -> list[float]:
        return [sum(self.count(name, label, bucket) for label in labels) for bucket in BUCKETS]

    def _admit(self, name: str, label: str) -> str:
        # Every count of a tool shares one set of labels, so that a tool is "other" in all of them or in none.
        labels = self._labels[name if name in ("outcomes", "rewards") else "calls"]
        if label and label not in labels:
            label = label if len(labels) < MAX_LABELS else OTHER
            labels.add(label)
        return label


def quantile(buckets: Sequence[float], share: float) -> float | None:
    """Interpolated within a bucket, as Prometheus does. None when nothing was counted."""
    rank = share * sum(buckets)
    if not rank:
        return None
    for low, high, count in zip((0, *BOUNDS), BOUNDS, buckets, strict=False):
        if rank <= count:
            return float(low + (high - low) * rank / count)
        rank -= count
    return float(BOUNDS[-1])


def _flatten(stats: Mapping[str, Any]) -> Iterator[tuple[str, str, int, float]]:
    for name in ("opened", "recovered", "forked", "busy_seconds", "cpu_seconds"):
        yield name, "", 0, stats.get(name, 0)
    for name in ("outcomes", "rewards"):
        for label, count in stats.get(name, {}).items():
            yield name, label, 0, count
    for tool, counts in stats.get("tools", {}).items():
        for name in ("calls", "errors", "timeouts"):
            yield name, tool, 0, counts[name]
        for name in ("queued", "running"):
            yield name, tool, SUM, counts[name]["sum"]
            for bucket, count in enumerate(counts[name]["counts"]):
                yield name, tool, bucket, count
