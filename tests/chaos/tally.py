"""What the run has seen so far."""

from collections import Counter, defaultdict

FAILURES = ("wrong_rewards", "wrong_results", "hangs", "other_errors", "lost_to_other_balancer", "failed_faults")
_EXAMPLES = 8


class Tally:
    """Counts of what was played and of what went wrong, with the first few examples of each kind of failure."""

    def __init__(self, kinds=FAILURES):
        self.played = Counter()
        self._failures = Counter(dict.fromkeys(kinds, 0))
        self._examples = defaultdict(list)

    def fail(self, kind, example):
        assert kind in self._failures
        self._failures[kind] += 1
        if self._failures[kind] <= _EXAMPLES:
            self._examples[kind].append(example[:600])

    def report(self):
        return {"played": dict(sorted(self.played.items())), **self._failures, "examples": self._examples}
