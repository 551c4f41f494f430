"""Ends a rollout that takes more than its share of memory, processes or disk."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterable

from envfleet.errors import FleetError, LimitExceeded
from envfleet.node.pool import Pool, PooledServer
from envfleet.system import tree

PERIOD = 0.5
_DUTY = 20  # A check that took a second is not repeated for twenty.


class LimitChecker:
    """Measures rollouts now and then. A measurement that is slow is made less often."""

    def __init__(self) -> None:
        self._next = {"processes": 0.0, "disk": 0.0}
        self._running: dict[str, asyncio.Task[None]] = {}

    def check(self, pools: Iterable[Pool]) -> None:
        """Start the checks that are due. They run apart, so that a slow walk of the disk holds up no other."""
        for name, due in self._next.items():
            if time.monotonic() >= due and name not in self._running:
                self._running[name] = asyncio.create_task(self._timed(name, list(pools)))

    async def _timed(self, name: str, pools: list[Pool]) -> None:
        started = time.monotonic()
        try:
            for pool in pools:
                servers = [pooled for pooled in pool.servers if pooled.rollouts and pooled.removal is None]
                with contextlib.suppress(FleetError):
                    await (_check_disk if name == "disk" else _check_processes)(pool, servers)
        finally:
            pause = min(max((time.monotonic() - started) * _DUTY, PERIOD), 60 if name == "disk" else 2)
            self._next[name] = started + pause * 0.9
            del self._running[name]


async def _check_processes(pool: Pool, servers: list[PooledServer]) -> None:
    limits = pool.spec.limits
    memory: Counter[PooledServer] = Counter()
    processes: Counter[PooledServer] = Counter()
    for fork_server in pool.runtime.fork_servers:
        owners = {
            each: pooled for pooled in servers for each in pooled.server.processes if each.fork_server is fork_server
        }
        if owners:
            above = limits.memory // len(pool.runtime.fork_servers)
            usage = await fork_server.measure(list(owners), above)
            for pooled, (size, count) in zip(owners.values(), usage, strict=True):
                memory[pooled] += size
                processes[pooled] += count
    for pooled in servers:
        shares = pool.spec.rollouts_per_server
        if memory[pooled] > limits.memory * shares:
            pool.discard(
                pooled, _over("memory", f"{memory[pooled] >> 20:,} MiB of memory", f"{limits.memory >> 20:,} MiB")
            )
        elif processes[pooled] > limits.processes * shares:
            pool.discard(pooled, _over("processes", f"{processes[pooled]:,} processes", f"{limits.processes:,}"))


async def _check_disk(pool: Pool, servers: list[PooledServer]) -> None:
    limit = pool.spec.limits.workspace
    sizes = await asyncio.to_thread(lambda: [tree.size_on_disk(pooled.folder) for pooled in servers]) if servers else []
    for pooled, size in zip(servers, sizes, strict=True):
        if size > limit * pool.spec.rollouts_per_server:
            pool.discard(pooled, _over("workspace", f"{size >> 20:,} MiB of disk", f"{limit >> 20:,} MiB"))


def _over(key: str, used: str, limit: str) -> LimitExceeded:
    message = f"The rollout used {used}, over its limit of {limit}, and was ended."
    return LimitExceeded(message, hint=f"Raise `limits.{key}` in the spec if it needs more.", reason=key)
