"""When a node as a whole runs short: the rollout that holds the most is ended, before the kernel picks for us."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from envfleet.isolation.machine import Machine, Resource, Supply
from envfleet.node import limit_faults
from envfleet.node.limits import PERIOD, InUse, disk_use, in_use
from envfleet.node.pool import Pool, PooledServer
from envfleet.runtimes.box import Usage
from envfleet.system.tasks import background

SHORTEST_PAUSE = 0.01
REMOVAL_WAIT = 10
# For each resource: the part of it that is kept free, the most that this comes to, and how much can go in a second.
# Ray kills its workers, and so an agent, when 95% of the memory is used.
_RESERVES: dict[Resource, tuple[float, float, float]] = {
    "memory": (0.1, float("inf"), 4 * 2**30),
    "threads": (0.25, 4096, 5000),
    "disk": (0.1, 2**30, 2 * 2**30),
    "files": (0.1, 100_000, 100_000),
}


def reserve(resource: Resource, supply: Supply) -> float:
    """With less than this free, the node is short."""
    part, most, _ = _RESERVES[resource]
    return min(supply.total * part, most)


def to_blame(resource: Resource, supply: Supply, holdings: Sequence[int]) -> int | None:
    """The index of the holding to end, or None if the node is not short, or is so through other programs' doing."""
    kept_free = reserve(resource, supply)
    if supply.free >= kept_free or not holdings or sum(holdings) < max(supply.free, kept_free / 4):
        return None
    return holdings.index(max(holdings))


def safe_pause(supplies: Mapping[Resource, Supply]) -> float:
    """The seconds in which no resource can run out."""
    seconds = [supply.free / 2 / _RESERVES[resource][2] for resource, supply in supplies.items()]
    return max(min(PERIOD, *seconds), SHORTEST_PAUSE)


class Shortages:
    """Watches the node's supplies while it has rollouts. `changed` is called when `low` has.

    `free_disk` is called while the disk is low, to remove what the node can do without. It gives the bytes that are
    still being removed.
    """

    def __init__(self, machine: Machine, pools: Callable[[], Iterable[Pool]], changed: Callable[[], None]) -> None:
        self.low = False  # Whether any resource is within twice its reserve.
        self._machine, self._pools, self._changed = machine, pools, changed
        self.free_disk: Callable[[], int] = lambda: 0
        self._ran_out: Resource | None = None
        self._suspects: dict[PooledServer, Pool] = {}
        self._wake = asyncio.Event()
        self._watch: asyncio.Task[None] | None = None

    def watch(self) -> None:
        """Begin to watch, unless that goes on already."""
        if self._watch is None or self._watch.done():
            self._watch = background(self._watch_supplies())

    def check(self) -> None:
        """If anything has run out, mark the servers that are at work as suspect. They are ended soon after."""
        if (resource := self._machine.exhausted()) is not None:
            self._ran_out = resource
            for pool, pooled in in_use(self._pools()):
                if (pooled.server.busy and not pooled.being_copied) or pooled.left_jobs:
                    pooled.ran_out = resource
                    self._suspects[pooled] = pool
            self._wake.set()
            self.watch()

    async def _watch_supplies(self) -> None:
        while self._ran_out or self.low or in_use(self._pools()):
            self.check()
            self._wake.clear()
            supplies, ran_out, self._ran_out = self._machine.supplies(), self._ran_out, None
            low = [name for name, each in supplies.items() if each.free < 2 * reserve(name, each)]
            if "disk" in low:
                supplies["disk"] = replace(supplies["disk"], free=supplies["disk"].free + self.free_disk())
            if bool(low) != self.low:
                self.low = bool(low)
                self._changed()
            short = [name for name, each in supplies.items() if each.free < reserve(name, each)]
            suspects, self._suspects = self._suspects, {}
            relieved = []
            if short or ran_out:
                with self._checking_often():
                    try:
                        relieved = await self._relieve(short, ran_out)
                    finally:
                        for pooled, pool in suspects.items():
                            pool.discard_if_suspect(pooled)
                    if relieved:
                        await asyncio.wait(relieved, timeout=REMOVAL_WAIT)
            pause = safe_pause(supplies)
            if short and not relieved and not self._suspects and self._ran_out in (None, ran_out):
                # The shortage is other programs' doing, and measuring every rollout again at once would only add to it.
                pause = PERIOD
                self._wake.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), pause)

    @contextlib.contextmanager
    def _checking_often(self) -> Iterator[None]:
        """Measuring and removing take a while, in which something may run out and be freed again."""

        async def check_often() -> None:
            while True:
                await asyncio.sleep(SHORTEST_PAUSE)
                self.check()

        checking = background(check_often())
        try:
            yield
        finally:
            checking.cancel()

    async def _relieve(self, short: list[Resource], ran_out: Resource | None) -> list[asyncio.Task[None]]:
        """End the largest holder of each resource that is short, and give the tasks that remove those.

        If something `ran_out`, rollouts with jobs are ended too. Without cgroups, only measuring finds those.
        """
        servers = in_use(self._pools())
        being_copied: set[PooledServer] = set()  # These have no jobs, but the process that copies one looks like a job.

        async def measure(pooled: PooledServer) -> Usage:
            if pooled.being_copied:  # A copy that begins later reaches the fork server after this question.
                being_copied.add(pooled)
            return await pooled.server.box.usage()

        usages = await asyncio.gather(*(measure(pooled) for _, pooled in servers))
        removals = []
        for resource in short:
            holdings = await _holdings(resource, servers, usages)
            if (index := to_blame(resource, self._machine.supplies()[resource], holdings)) is not None:
                pool, pooled = servers[index]
                if pooled.removal is None:
                    pooled.server.box.pause()  # Or it could fill the disk between the last check and its death.
                    strike = pooled.server.box.strike()
                    if strike is not None and strike.own_limit:
                        pool.discard(pooled, limit_faults.of_strike(strike, pooled.limits))
                    else:
                        pool.discard(pooled, limit_faults.held_the_most(resource, holdings[index]))
                removals.append(pooled.remove())
        for (pool, pooled), usage in zip(servers, usages, strict=True):
            has_jobs = usage.jobs > 0 and pooled not in being_copied
            if ran_out and pooled.removal is None and has_jobs and not pool.discard_if_struck(pooled):
                pool.discard(pooled, limit_faults.node_ran_out(ran_out))
        return removals


async def _holdings(resource: Resource, servers: InUse, usages: list[Usage]) -> list[int]:
    if resource == "memory":
        return [usage.memory for usage in usages]
    if resource == "threads":
        return [usage.threads for usage in usages]
    named = await disk_use(servers)
    if resource == "files":
        return [each.files for each in named]
    return [each.size + usage.unnamed for each, usage in zip(named, usages, strict=True)]
