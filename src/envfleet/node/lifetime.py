"""A node from start to end: building, updating, draining, and ending by itself when nobody needs it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path

from envfleet.errors import FleetError, LaunchError, LimitExceeded, RolloutLost
from envfleet.node.agent import Agent
from envfleet.node.pool import Pool
from envfleet.spec import Spec
from envfleet.system.tasks import background
from envfleet.wire.protocol import Body, field
from envfleet.wire.serving import as_fleet_error

DRAIN_TIMEOUT = 600
_MAX_SLEEP = 30
_log = logging.getLogger(__name__)


class Life:
    def __init__(self, agent: Agent, read_spec: Callable[[], Spec], directory: Path, deadline: float | None) -> None:
        self.spec = read_spec()
        self.failure: FleetError | None = None
        self._agent, self._read_spec, self._directory, self._deadline = agent, read_spec, directory, deadline
        self._born = time.monotonic()
        self._pools: list[Pool] = []
        self._building = asyncio.Lock()
        self._wake = asyncio.Event()
        self._over = False
        agent.commands |= {"drain": self._drain, "stop": self._stop, "extend": self._extend, "reload": self._reload}

    async def run(self) -> None:
        starting = background(self._start())
        try:
            while not self._over:
                self._wake.clear()
                left, why = min(self._time_limits(), key=lambda limit: limit[0], default=(_MAX_SLEEP, None))
                if left <= 0 and why is not None:
                    self.stop(why)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), min(left, _MAX_SLEEP))
        finally:
            starting.cancel()
            await asyncio.wait([starting])
            await asyncio.gather(*(pool.close() for pool in self._pools))

    def drain(self, why: str) -> None:
        agent = self._agent
        if agent.state in ("starting", "ready"):
            _log.info("Draining: %s.", why)
            agent.state = "draining"
            agent.announce()
            farewell = RolloutLost(f"Node {agent.id} left the fleet: {why}.", reason="node_lost")
            agent.on_empty = lambda: self.stop(farewell)
            asyncio.get_running_loop().call_later(DRAIN_TIMEOUT if agent.leases.busy else 0, agent.on_empty)

    def stop(self, why: FleetError) -> None:
        if self._over:
            return
        self._over = True
        agent = self._agent
        agent.state, agent.farewell = "failed" if self.failure else "draining", why
        if not self.failure:
            _log.info("%s", why.message)
        agent.announce()
        for rollout in list(agent.rollouts.values()):
            rollout.end(why)
        self._wake.set()

    def stop_because(self, why: str) -> None:
        self.stop(self._leaving(why))

    def _leaving(self, why: str) -> RolloutLost:
        return RolloutLost(f"Node {self._agent.id} ended: {why}.", reason="node_lost")

    def _time_limits(self) -> list[tuple[float, FleetError]]:
        spec, now = self.spec, time.monotonic()
        limits: list[tuple[float, FleetError]] = []
        if spec.idle_timeout:
            since = now if self._agent.leases.busy else self._agent.used
            limits.append((since + spec.idle_timeout - now, self._leaving("it was unused for its idle_timeout")))
        if spec.max_lifetime:
            limits.append((self._born + spec.max_lifetime - now, self._leaving("it reached its max_lifetime")))
        if self._deadline is not None and spec.budget.total is None:
            limits.append((self._deadline - time.time(), self._leaving("it reached its deadline")))
        elif self._deadline is not None:
            message = f"The budget ran out: node {self._agent.id} reached the deadline that its share had paid for."
            spent = LimitExceeded(message, hint="Raise `budget.total`, and start the fleet again.", reason="budget")
            limits.append((self._deadline - time.time(), spent))
        return limits

    async def _start(self) -> None:
        try:
            await self._serve(self.spec)
        except Exception as error:
            self.failure = as_fleet_error(error)
            self.stop(self.failure)

    async def _serve(self, spec: Spec) -> Pool:
        agent = self._agent
        async with self._building:
            pool = Pool(spec, self._directory, agent.changed)
            self._pools = [*(old for old in self._pools if old.hosts or old is agent.pool), pool]
            await pool.start()
            old, agent.pool, self.spec = agent.pool, pool, spec
        if old is not None:
            old.retire()
        if agent.state == "starting":
            agent.state = "ready"
        if not agent.leases.busy:
            agent.used = time.monotonic()
        sandbox = pool.runtime.sandbox
        boxed = "in a sandbox" if sandbox["namespaces"] else f"with no sandbox ({sandbox['reason']})"
        _log.info("Serving %s on %d slots, %s.", pool.runtime.fingerprint, spec.slots_per_node, boxed)
        for note in pool.runtime.notes:
            _log.info("%s", note)
        agent.announce()
        self._wake.set()
        return pool

    async def _reload(self, body: Body) -> Body:
        try:
            return {"fingerprint": (await self._serve(self._read_spec())).runtime.fingerprint}
        except FleetError as error:
            raise LaunchError(error.message, hint=error.hint, reason="build") from None

    async def _drain(self, body: Body) -> Body:
        self.drain("it was asked to")
        return {}

    async def _stop(self, body: Body) -> Body:
        asyncio.get_running_loop().call_soon(self.stop_because, "it was asked to")
        return {}

    async def _extend(self, body: Body) -> Body:
        self._deadline = None if body.get("deadline") is None else field(body, "deadline", (int, float))
        self._wake.set()
        return {}
