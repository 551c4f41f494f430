"""A node's servers for one version of the environment: started ahead of need, and replaced when they die."""

import asyncio
import itertools
import logging
import os
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from envfleet.errors import FleetError, LaunchError, RolloutLost
from envfleet.guest.sandbox import NOBODY
from envfleet.node import workspace
from envfleet.runtimes.runtime import Runtime
from envfleet.spec import Spec
from envfleet.system import tree
from envfleet.system.tasks import background
from envfleet.wire.protocol import Body

START_TIMEOUT = 300
MAX_BACKOFF = 30.0
_log = logging.getLogger(__name__)
_names = itertools.count(1)


class Tenant(Protocol):
    def end(self, error: FleetError | None) -> None: ...


class Host:
    """A server with its folder and its rollouts."""

    def __init__(self, pool: "Pool", origin: "Host | None" = None) -> None:
        name = str(next(_names))
        self.folder = f"{pool.runtime.site.boxes}/{name}"
        os.mkdir(self.folder)
        for inner in ("workspace", "tmp"):
            workspace.make_folder(f"{self.folder}/{inner}", pool.owner)
        self.server = pool.runtime.server(name)
        self.tenants: set[Tenant] = set()
        self.starting: asyncio.Task[None] | None = None
        self.removal: asyncio.Task[None] | None = None
        self._origin, self._users = origin, 1
        if origin is not None:
            origin._users += 1

    def remove(self) -> asyncio.Task[None]:
        self.removal = self.removal or background(self._remove())
        return self.removal

    async def _remove(self) -> None:
        if self.starting is not None:
            self.starting.cancel()
        await self.server.stop()
        if self._users > 1:
            # A twin's folders are mounted over these, and would be unmounted if these were removed.
            await asyncio.to_thread(tree.empty, f"{self.folder}/tmp", f"{self.folder}/workspace")
        host: Host | None = self
        while host is not None:
            host._users -= 1
            if host._users:
                break
            if not tree.remove_if_empty(f"{host.folder}/tmp", f"{host.folder}/workspace", host.folder):
                await asyncio.to_thread(tree.remove, host.folder)
            host = host._origin


class Pool:
    def __init__(self, spec: Spec, directory: Path, changed: Callable[[], None]) -> None:
        self.spec, self.runtime = spec, Runtime(spec, directory)
        self.shared = spec.rollouts_per_server > 1
        self.description: Body = {}
        self.orders: dict[str, str] = {}
        self.overlaps = False
        self.owner: int | None = None
        self.hosts: set[Host] = set()
        self._changed = changed
        self._open: deque[Host] = deque()  # Those that can take a rollout, oldest first.
        self._starts = asyncio.Semaphore(max(4, 2 * (os.cpu_count() or 1)))
        self._failures, self._failed = 0, 0.0
        self._backoff: asyncio.TimerHandle | None = None
        self._retired = False

    async def start(self) -> None:
        """Build the environment and try one server. Raises with the cause if that fails."""
        try:
            await self.runtime.prepare()
            self.owner = NOBODY if self.runtime.sandbox["namespaces"] and os.geteuid() == 0 else None
            self.description = await self._describe()
            await asyncio.gather(*(zygote.ready() for zygote in self.runtime.zygotes))
        except BaseException as error:
            await self.runtime.close()
            if isinstance(error, RolloutLost):
                raise LaunchError(f"The environment did not start. {error.message}", reason="build") from None
            raise
        self.orders = {tool["name"]: tool.get("order") or "plain" for tool in self.description["tools"]}
        self.overlaps = "concurrent" in self.orders.values()
        self._fill()

    def room(self) -> int | None:
        """While dead servers wait to be replaced, how many more rollouts the others can take."""
        if self._backoff is None:
            return None
        return sum(self.spec.rollouts_per_server - len(host.tenants) for host in self._open)

    def take(self, tenant: Tenant) -> Host:
        if self.shared:
            host = min(self._open, key=lambda host: len(host.tenants))
        else:
            host = self._open.popleft() if self._open else self._launch()
        host.tenants.add(tenant)
        return host

    def adopt(self, host: Host) -> Host:
        self.hosts.add(host)
        host.server.on_death = lambda error: self.discard(host, error)
        return host

    def leave(self, host: Host, tenant: Tenant, stuck: bool) -> asyncio.Task[None] | None:
        """Gives the removal of the server, if it is done with. One with a stuck call takes no more rollouts."""
        host.tenants.discard(tenant)
        if self._failures and host.removal is None:  # It lasted a whole rollout, so servers work again.
            self._failures = 0
            self._resume()
        if stuck and host in self._open:
            self._open.remove(host)
            self._fill()
        if self.shared and (host.tenants or host in self._open):
            return None
        removal = host.remove()
        removal.add_done_callback(lambda _: self._forget(host))
        return removal

    def discard(self, host: Host, error: FleetError) -> None:
        """The server has died, or must."""
        if was_open := host in self._open:
            self._open.remove(host)
        if (was_open or host.starting is not None) and not self._retired:
            _log.warning("A server was lost. %s", error)
            if self._backoff is None:
                now = time.monotonic()
                self._failures = self._failures + 1 if now - self._failed < 2 * MAX_BACKOFF else 1
                self._failed, pause = now, min(0.05 * 2 ** min(self._failures, 20), MAX_BACKOFF)
                self._backoff = asyncio.get_running_loop().call_later(pause, self._resume)
        for tenant in list(host.tenants):
            tenant.end(error)
        host.remove().add_done_callback(lambda _: self._forget(host))
        self._changed()

    def retire(self) -> None:
        """Start no more servers, and close once the open rollouts have ended."""
        self._retired = True
        idle, self._open = [host for host in self._open if not host.tenants], deque()
        for host in idle:
            host.remove().add_done_callback(lambda _, host=host: self._forget(host))  # type: ignore[misc]
        if not self.hosts:
            background(self.runtime.close())

    async def close(self) -> None:
        self._retired = True
        await self.runtime.close()

    async def _describe(self) -> Body:
        host = Host(self)
        try:
            async with asyncio.timeout(START_TIMEOUT):
                await host.server.start()
                return await self.runtime.describe(host.server)
        except TimeoutError:
            raise _too_slow(host) from None
        finally:
            await asyncio.shield(host.remove())

    def _forget(self, host: Host) -> None:
        self.hosts.discard(host)
        if self._retired and not self.hosts:
            background(self.runtime.close())
        self._fill()

    def _resume(self) -> None:
        if self._backoff is not None:
            self._backoff.cancel()
        self._backoff = None
        self._fill()
        self._changed()

    def _fill(self) -> None:
        while self._backoff is None and not self._retired:
            if len(self._open if self.shared else self.hosts) >= self.spec.servers_per_node:
                return
            try:
                self._open.append(self._launch())
            except OSError as error:
                _log.warning("A server's folder could not be made: %s", error)
                self._backoff = asyncio.get_running_loop().call_later(5, self._resume)

    def _launch(self) -> Host:
        host = self.adopt(Host(self))
        host.starting = background(self._start(host))
        return host

    async def _start(self, host: Host) -> None:
        try:
            async with self._starts, asyncio.timeout(START_TIMEOUT):
                await host.server.start()
        except TimeoutError:
            self.discard(host, _too_slow(host))
        except Exception as error:
            if host.removal is None:
                self.discard(host, RolloutLost(f"A server did not start. {error}", reason="server_died"))
        else:
            host.starting = None


def _too_slow(host: Host) -> RolloutLost:
    message = f"The server did not answer in {START_TIMEOUT}s. The end of its log:\n{host.server.tail.text(4000)}"
    return RolloutLost(message, reason="server_died")
