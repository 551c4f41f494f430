"""Ends a rollout that takes more than its share of memory, processes or disk."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterable

from envfleet.errors import FleetError, LimitExceeded
from envfleet.node.pool import Host, Pool
from envfleet.system import tree

PERIOD = 0.5
_DUTY = 20  # A check that took a second is not repeated for twenty.


class Limits:
    def __init__(self) -> None:
        self._next = {"processes": 0.0, "disk": 0.0}
        self._running: dict[str, asyncio.Task[None]] = {}

    def check(self, pools: Iterable[Pool]) -> None:
        """Starts the checks that are due. A slow walk of the disk must not hold up the check of memory."""
        for name, due in self._next.items():
            if time.monotonic() >= due and name not in self._running:
                self._running[name] = asyncio.create_task(self._timed(name, list(pools)))

    async def _timed(self, name: str, pools: list[Pool]) -> None:
        started = time.monotonic()
        try:
            for pool in pools:
                hosts = [host for host in pool.hosts if host.tenants and host.removal is None]
                with contextlib.suppress(FleetError):
                    await (_check_disk if name == "disk" else _check_processes)(pool, hosts)
        finally:
            pause = min(max((time.monotonic() - started) * _DUTY, PERIOD), 60 if name == "disk" else 2)
            self._next[name] = started + pause * 0.9
            del self._running[name]


async def _check_processes(pool: Pool, hosts: list[Host]) -> None:
    limits = pool.spec.limits
    memory: Counter[Host] = Counter()
    processes: Counter[Host] = Counter()
    for zygote in pool.runtime.zygotes:
        owners = {each.number: host for host in hosts for each in host.server.processes if each.zygote is zygote}
        if owners:
            above = limits.memory // len(pool.runtime.zygotes)
            answer = await zygote.ask({"do": "usage", "boxes": list(owners), "above": above})
            for host, (size, count) in zip(owners.values(), answer["usage"], strict=True):
                memory[host] += size
                processes[host] += count
    for host in hosts:
        shares = pool.spec.rollouts_per_server
        if memory[host] > limits.memory * shares:
            pool.discard(host, _over("memory", f"{memory[host] >> 20:,} MiB of memory", f"{limits.memory >> 20:,} MiB"))
        elif processes[host] > limits.processes * shares:
            pool.discard(host, _over("processes", f"{processes[host]:,} processes", f"{limits.processes:,}"))


async def _check_disk(pool: Pool, hosts: list[Host]) -> None:
    limit = pool.spec.limits.workspace
    sizes = await asyncio.to_thread(lambda: [tree.size_on_disk(host.folder) for host in hosts]) if hosts else []
    for host, size in zip(hosts, sizes, strict=True):
        if size > limit * pool.spec.rollouts_per_server:
            pool.discard(host, _over("workspace", f"{size >> 20:,} MiB of disk", f"{limit >> 20:,} MiB"))


def _over(key: str, used: str, limit: str) -> LimitExceeded:
    message = f"The rollout used {used}, over its limit of {limit}, and was ended."
    return LimitExceeded(message, hint=f"Raise `limits.{key}` in the spec if it needs more.", reason=key)
