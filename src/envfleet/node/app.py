"""The node agent as a server."""

import asyncio
import contextlib
import fcntl
import logging
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aiohttp import web

from envfleet import faults
from envfleet.errors import LaunchError
from envfleet.guest.contract import NOBODY
from envfleet.isolation.machine import Cluster, Machine, spare_the_agent
from envfleet.isolation.network.firewall import Block, protect
from envfleet.node.agent import Agent
from envfleet.node.dispatch import Dispatcher
from envfleet.node.files import Files
from envfleet.node.image_transfers import ImageTransfers
from envfleet.node.lifetime import Lifetime
from envfleet.node.monitoring import LogBuffer
from envfleet.node.notices import wait_for_notice
from envfleet.spec import Spec
from envfleet.system import tree
from envfleet.system.home import home
from envfleet.system.process import wait_for_exit
from envfleet.system.tasks import background
from envfleet.wire.access import GRANT, application
from envfleet.wire.serving import Address, listening, serve_link

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def machine_for_node(given: Path | None, cluster: Cluster | None) -> Iterator[Machine]:
    """The node's folder and cgroups. The folder is cleared of workspaces before, and both are removed after."""
    spare_the_agent()
    os.umask(0o022)  # What is built must be readable in a sandbox, whose user is another.
    directory = (given or Path(tempfile.mkdtemp(prefix="envfleet-node-"))).resolve()
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise LaunchError(f"Another node is using {directory}.", hint="Give each its own --dir.") from None
    work = directory / "envfleet-work"
    if work.exists():
        tree.remove(str(work))
    work.mkdir(mode=0o700)
    (work / "boxes").mkdir()
    try:
        with contextlib.closing(Machine(work, cluster, _first_use() if cluster == "SkyPilot" else None)) as machine:
            yield machine
    finally:
        tree.remove(str(work if given else directory))
        os.close(lock)


def _first_use() -> float:
    """When an agent first ran on this machine, in Unix time. Whatever a setup.sh has started is younger."""
    mark = home() / "first-use"
    if not mark.exists():
        mark.touch()
    return mark.stat().st_mtime - 1  # A process's start is known only to the second.


@dataclass(frozen=True)
class Options:
    """How a node is run, besides what its spec says. The flags of `envfleet node` describe each."""

    id: str
    read_spec: Callable[[], Spec]
    machine: Machine
    deadline: float | None = None
    owner: int | None = None
    spot: str | None = None
    rented: bool = False


class NodeServer:
    """A node with all of its parts put together. More routes may be added to `app` before it runs."""

    def __init__(self, options: Options, secret: str) -> None:
        self._options, self._secret = options, secret
        self._agent, self._files = Agent(options.id, options.machine), Files(options.machine.directory)
        self._agent.shortages.free_disk = self._files.give_way
        log = LogBuffer()
        logging.getLogger().addHandler(log)
        self.lifetime = Lifetime(self._agent, options.read_spec, options.deadline)
        images = ImageTransfers(self._agent.images, options.machine, secret)
        self._dispatcher_for = partial(Dispatcher, self._agent, self.lifetime, self._files, images, log)
        self.app = application(secret)
        self.app.router.add_get("/node/link", self._link, allow_head=False)
        self.app.router.add_get("/node/files/{rollout}", self._file, allow_head=False)
        self.app.router.add_put("/node/files/{rollout}", self._file)
        self.app.add_routes(images.routes())

    async def run(self, address: Address, on_listening: Callable[[str], None]) -> None:
        """Serve until the node ends. Raises if its environment could not be built."""
        self._watch_for_the_end()
        if self._options.rented and self._options.machine.has_own_firewall:
            blocked = "blocked" if protect(NOBODY, Block()) else "NOT blocked"
            _log.info("Link-local addresses are %s for the user `nobody`. Other users are not held back.", blocked)
        async with listening(self.app, address, self._secret) as url:
            _log.info("Node %s listens at %s.", self._agent.id, url)
            on_listening(url)
            await self.lifetime.run()
            await asyncio.sleep(0.05)  # For the last replies to leave.
        if (failure := self.lifetime.failure) is not None:
            reason = "sandbox" if faults.of(failure) is faults.SANDBOX else ""
            raise LaunchError(failure.message, hint=failure.hint, reason=reason)

    async def _link(self, request: web.Request) -> web.StreamResponse:
        request[GRANT].require("admin")
        return await serve_link(request, self._dispatcher_for(request.query.get("balancer", "")))

    async def _file(self, request: web.Request) -> web.StreamResponse:
        request[GRANT].require("admin")
        rollout = self._agent.find(request.match_info["rollout"])
        if request.method == "PUT":
            rollout.check_sender(request.query.get("balancer", ""))
            return await self._files.receive(rollout, request)
        return await self._files.send(rollout, request)

    def _watch_for_the_end(self) -> None:
        """Listen for each way in which a node is told to leave."""
        loop, lifetime = asyncio.get_running_loop(), self.lifetime

        def terminated() -> None:
            lifetime.drain("it got SIGTERM")
            loop.add_signal_handler(signal.SIGTERM, lifetime.stop, "it got a second SIGTERM")

        async def after_owner(pid: int) -> None:
            await wait_for_exit(pid)
            lifetime.stop("its owner is gone")

        async def after_notice(cloud: str) -> None:
            lifetime.drain(f"its cloud is taking it back ({await wait_for_notice(cloud)})")

        loop.add_signal_handler(signal.SIGTERM, terminated)
        loop.add_signal_handler(signal.SIGINT, lifetime.stop, "it got SIGINT")
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
            loop.add_signal_handler(signal.SIGHUP, lifetime.stop, "it got SIGHUP")
        if self._options.owner:
            background(after_owner(self._options.owner))
        if self._options.spot:
            background(after_notice(self._options.spot))
