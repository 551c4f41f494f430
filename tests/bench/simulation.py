"""A day of training against `Scaler`, in simulated time: `PYTHONPATH=tests python -m bench.simulation`.

docs/cost.md gives the assumptions and the results.
"""

import heapq
import math
import random
from dataclasses import dataclass, field, replace
from statistics import fmean

from envfleet.cost.scaling import Scaler

DAY = 86400
HOUR = 3600


@dataclass(frozen=True)
class Workload:
    """Jobs run in steps: a batch of rollouts, then an update that needs no tools."""

    jobs: tuple[tuple[int, int, int], ...]  # The second at which each is started, its steps, and its batch.
    update: int = 90
    rollout: float = 45.0  # The median of a log-normal, in seconds.
    spread: float = 0.5


@dataclass(frozen=True)
class Policy:
    least: int
    most: int = 16
    spot: bool = False
    slots: int = 32
    boot: int = 150
    shutdown: int = 30
    spot_price: float = 0.35  # Of the on-demand price.
    preemptions: float = 0.05  # For each node and hour. They come with no notice, and rollouts start over.


@dataclass
class Outcome:
    node_hours: float = 0.0
    cost: float = 0.0  # In on-demand node-hours.
    waiting: int = 0  # Seconds from handing in a batch until its last rollout is done, over all batches.
    queueing: int = 0  # Those of the seconds in which some rollout had no slot.
    launches: int = 0
    rollouts: int = 0


@dataclass
class _Node:
    ready: int
    draining: bool = False
    work: list[tuple[int, int]] = field(default_factory=list)  # A heap of (end, length).


class _Fleet:
    def __init__(self, policy: Policy, chance: random.Random) -> None:
        self.policy, self.outcome, self._chance = policy, Outcome(), chance
        self.nodes = [_Node(0) for _ in range(policy.least)]
        self.queue: list[int] = []
        self._scaler = Scaler(policy.slots)

    @property
    def demand(self) -> int:
        return len(self.queue) + sum(len(node.work) for node in self.nodes)

    def advance(self, now: int) -> None:
        policy = self.policy
        for node in list(self.nodes):
            while node.work and node.work[0][0] <= now:
                heapq.heappop(node.work)
                self.outcome.rollouts += 1
            preempted = policy.spot and self._chance.random() < policy.preemptions / HOUR
            if preempted or (node.draining and not node.work):
                self.queue += [length for _, length in node.work]
                self.nodes.remove(node)
                self.outcome.node_hours += policy.shutdown / HOUR
        staying = [node for node in self.nodes if not node.draining]
        free = [node for node in staying if node.ready <= now]
        while self.queue and free and len((node := min(free, key=lambda node: len(node.work))).work) < policy.slots:
            length = self.queue.pop()
            heapq.heappush(node.work, (now + length, length))
        wanted = self._scaler.wanted(
            now, demand=self.demand, size=len(staying), least=policy.least, most=policy.most, boot=policy.boot
        )
        for _ in range(wanted - len(staying)):
            self.nodes.append(_Node(now + policy.boot))
            self.outcome.launches += 1
        for node in sorted(staying, key=lambda node: (node.ready <= now, len(node.work)))[
            : max(0, len(staying) - wanted)
        ]:
            node.draining = True
        self.outcome.node_hours += len(self.nodes) / HOUR


def simulate(workload: Workload, policy: Policy, seed: int, length: int = DAY) -> Outcome:
    """Every policy gets the same rollouts for one seed. The day runs over if the work does."""
    lengths, fleet = random.Random(seed), _Fleet(policy, random.Random(-seed - 1))
    steps = [(start, batch) for start, count, batch in reversed(workload.jobs) for _ in range(count)]
    now, updated, generating = 0, 0, False
    while now < length or steps or generating:
        if not generating and steps and now >= max(updated, steps[-1][0]):
            draws = (lengths.lognormvariate(math.log(workload.rollout), workload.spread) for _ in range(steps.pop()[1]))
            fleet.queue, generating = [math.ceil(draw) for draw in draws], True
        fleet.advance(now)
        if generating and not fleet.demand:
            generating, updated = False, now + workload.update
        fleet.outcome.waiting += generating
        fleet.outcome.queueing += bool(fleet.queue)
        now += 1
    fleet.outcome.cost = fleet.outcome.node_hours * (policy.spot_price if policy.spot else 1)
    return fleet.outcome


WORKLOADS = {
    "four jobs": Workload(((HOUR, 40, 512), (6 * HOUR, 30, 128), (10 * HOUR, 60, 512), (18 * HOUR, 40, 256))),
    "one job all day": Workload(((0, 280, 512),)),
}
_FIXED, _ELASTIC = Policy(least=16), Policy(least=1)
POLICIES = {
    "fixed, on-demand": _FIXED,
    "fixed, spot": replace(_FIXED, spot=True),
    "elastic, on-demand": _ELASTIC,
    "elastic, spot": replace(_ELASTIC, spot=True),
    "elastic, spot, 4x preemptions": replace(_ELASTIC, spot=True, preemptions=0.2),
}


def main(seeds: int = 5) -> None:
    print("| Workload | Fleet | Node-hours | Money | Waiting | Queueing | Launches |\n|---|---|--:|--:|--:|--:|--:|")
    for title, workload in WORKLOADS.items():
        base = None
        for name, policy in POLICIES.items():
            runs = [vars(simulate(workload, policy, seed)) for seed in range(seeds)]
            mean = {key: fmean(run[key] for run in runs) for key in runs[0]}
            base = base or mean
            money, waiting = (f"{mean[key] / base[key] - 1:+.1%}" for key in ("cost", "waiting"))
            figures = f"{mean['node_hours']:.0f} | {money} | {mean['waiting'] / 60:.0f} min, {waiting}"
            print(f"| {title} | {name} | {figures} | {mean['queueing'] / 60:.0f} min | {mean['launches']:.0f} |")


if __name__ == "__main__":
    main()
