"""Fleet-wide counts that only rise, made from node counts that restart and leave."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from envfleet.wire.histogram import BOUNDS
from envfleet.wire.status import NodeStats

MAX_LABELS = 100
MAX_REMEMBERED = 2000
OTHER = "other"
BUCKETS = range(len(BOUNDS) + 1)
SUM = -1

# A count's name, its label (a tool, an outcome or ""), and a histogram's bucket or SUM.
Key = tuple[str, str, int]


class Totals:
    """The sums of all nodes' counts, by name, label and bucket."""

    def __init__(self, *, count_past: bool = True) -> None:
        """Without `count_past`, what a node did before it was first seen is left out, as a rate needs."""
        self._count_past = count_past
        self._totals: dict[Key, float] = defaultdict(float)
        self._labels: dict[str, set[str]] = defaultdict(set)
        self._last: dict[str, tuple[str, dict[Key, float]]] = {}

    def report(self, node: str, stats: NodeStats) -> None:
        """Add what a node has counted since it last reported. Its tag tells one run of its agent from the next."""
        counts: dict[Key, float] = defaultdict(float)
        for name, label, bucket, value in _flatten(stats):
            if value:
                counts[name, self._admit(name, label), bucket] += value
        last_tag, last = self._last.pop(node, (stats.tag, {} if self._count_past else counts))
        if last_tag != stats.tag or counts.get(("opened", "", 0), 0) < last.get(("opened", "", 0), 0):
            last = {}
        for key, value in counts.items():
            self._totals[key] += max(value - last.get(key, 0), 0)
        self._last[node] = stats.tag, last | {key: max(value, last.get(key, 0)) for key, value in counts.items()}
        if len(self._last) > MAX_REMEMBERED:
            del self._last[next(iter(self._last))]

    def count(self, name: str, label: str = "", bucket: int = 0) -> float:
        """One sum."""
        return self._totals.get((name, label, bucket), 0.0)

    def by_label(self, name: str) -> dict[str, float]:
        """A count's sum for each of its labels."""
        return {label: self.count(name, label) for label in sorted(self._labels[name])}

    def buckets(self, name: str, *labels: str) -> list[float]:
        """A histogram, summed over these labels."""
        return [sum(self.count(name, label, bucket) for label in labels) for bucket in BUCKETS]

    def _admit(self, name: str, label: str) -> str:
        # Every count of a tool shares one set of labels, so that a tool is "other" in all of them or in none.
        group = name if name in ("outcomes", "rewards") else "calls"
        labels = self._labels[group]
        if label and label not in labels:
            label = label if len(labels) < MAX_LABELS else OTHER
            labels.add(label)
        return label


def quantile(buckets: Sequence[float], share: float) -> float | None:
    """A histogram's quantile, interpolated within a bucket as Prometheus does. None when nothing was counted."""
    rank = share * sum(buckets)
    if not rank:
        return None
    for low, high, count in zip((0, *BOUNDS), BOUNDS, buckets, strict=False):
        if rank <= count:
            return float(low + (high - low) * rank / count)
        rank -= count
    return float(BOUNDS[-1])


def _flatten(stats: NodeStats) -> Iterator[tuple[str, str, int, float]]:
    for name in ("opened", "recovered", "forked", "busy_seconds", "cpu_seconds"):
        yield name, "", 0, getattr(stats, name)
    for name, by_label in (("outcomes", stats.outcomes), ("rewards", stats.rewards)):
        for label, count in by_label.items():
            yield name, label, 0, count
    for tool, counts in stats.tools.items():
        for name in ("calls", "errors", "internal_errors", "timeouts"):
            yield name, tool, 0, getattr(counts, name)
        for name, histogram in (("queued", counts.queued), ("running", counts.running)):
            yield name, tool, SUM, histogram.sum
            for bucket, count in enumerate(histogram.counts):
                yield name, tool, bucket, count
