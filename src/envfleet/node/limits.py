"""Ends a rollout that takes more than its limits, where no cgroup stops it at once."""

import asyncio
import time
from collections.abc import Awaitable, Iterable
from weakref import WeakKeyDictionary

from envfleet.node import limit_faults
from envfleet.node.pool import Pool, PooledServer
from envfleet.runtimes.box import caps_of
from envfleet.runtimes.image.boxes import ImageBoxes
from envfleet.runtimes.image.cores import CoreSpreader
from envfleet.system import tree

PERIOD = 0.5
CROWDED_ABOVE = 0.5  # The part of its time that the average rollout waits for a CPU.
_DUTY = 20  # A check that took a second is not repeated for twenty.

InUse = list[tuple[Pool, PooledServer]]


def in_use(pools: Iterable[Pool]) -> InUse:
    """The servers that have rollouts."""
    return [(pool, pooled) for pool in pools for pooled in pool.servers if pooled.rollouts and pooled.removal is None]


class LimitChecker:
    """Measures rollouts now and then, and less often if that is slow. `crowded` says that they wait for CPUs."""

    def __init__(self) -> None:
        self.crowded = False
        self.memory: WeakKeyDictionary[PooledServer, int] = WeakKeyDictionary()  # What each held when last measured.
        self._next = {"processes": 0.0, "disk": 0.0}
        self._running: dict[str, asyncio.Task[None]] = {}
        self._cores = CoreSpreader()
        self._seen: set[PooledServer] = set()
        self._unnamed: WeakKeyDictionary[PooledServer, int] = WeakKeyDictionary()
        self._waits: WeakKeyDictionary[PooledServer, tuple[float, float]] = WeakKeyDictionary()

    def check(self, pools: Iterable[Pool]) -> None:
        """Start the checks that are due. They run apart, so that a slow walk of the disk holds up no other."""
        servers = in_use(pools)
        # Many a rollout is over before a second round, and measuring it would cost more than it does.
        lasting = [(pool, pooled) for pool, pooled in servers if pooled in self._seen]
        self._seen = {pooled for _, pooled in servers}
        for name, work, longest_pause in (("processes", self._check_processes, 2), ("disk", self._check_disk, 60)):
            if time.monotonic() >= self._next[name] and name not in self._running:
                self._running[name] = asyncio.create_task(self._timed(name, work(lasting), longest_pause))

    async def _timed(self, name: str, work: Awaitable[None], longest_pause: float) -> None:
        started = time.monotonic()
        try:
            await work
        finally:
            self._next[name] = started + min(max((time.monotonic() - started) * _DUTY, PERIOD), longest_pause) * 0.9
            del self._running[name]

    async def _check_processes(self, servers: InUse) -> None:
        usages = await asyncio.gather(*(pooled.server.box.usage() for _, pooled in servers))
        waiting = []
        for (pool, pooled), usage in zip(servers, usages, strict=True):
            if pooled.removal is not None or pool.discard_if_struck(pooled):
                continue
            self._unnamed[pooled], caps = usage.unnamed, caps_of(pooled.limits, pool.spec.rollouts_per_server)
            self.memory[pooled] = usage.memory
            waiting.append(self._part_spent_waiting(pooled))
            if usage.memory > caps.memory and pool.runtime.sandbox.cgroups == "none":
                pool.discard(pooled, limit_faults.over_limit("memory", pooled.limits))
            elif usage.processes > caps.processes or usage.threads > caps.threads:
                pool.discard(pooled, limit_faults.over_limit("threads", pooled.limits))
            elif usage.unnamed > _disk_limit(pool, pooled):
                pool.discard(pooled, limit_faults.over_limit("disk", pooled.limits))
        boxes = (pooled.server.box for _, pooled in servers if pooled.removal is None)
        self._cores.check(each for box in boxes if isinstance(box, ImageBoxes) for each in box.image_boxes)
        self.crowded = sum(waiting) > len(waiting) * CROWDED_ABOVE

    async def _check_disk(self, servers: InUse) -> None:
        for (pool, pooled), used in zip(servers, await disk_use(servers), strict=True):
            if pooled.removal is None and used.size + self._unnamed.get(pooled, 0) > _disk_limit(pool, pooled):
                pool.discard(pooled, limit_faults.over_limit("disk", pooled.limits))

    def _part_spent_waiting(self, pooled: PooledServer) -> float:
        now, waited = time.monotonic(), pooled.server.box.totals().cpu_wait_seconds
        then, waited_then = self._waits.get(pooled, (0.0, waited))
        self._waits[pooled] = now, waited
        return (waited - waited_then) / max(now - then, PERIOD / 2)


async def disk_use(servers: InUse) -> list[tree.DiskUse]:
    """What each server's named files take."""
    folders = [pooled.server.box.folders for _, pooled in servers]
    return await asyncio.to_thread(lambda: [tree.disk_use(*each) for each in folders]) if folders else []


def _disk_limit(pool: Pool, pooled: PooledServer) -> int:
    return pooled.limits.workspace * pool.spec.rollouts_per_server
