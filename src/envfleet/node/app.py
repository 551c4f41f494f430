"""The node agent as a server."""

import asyncio
import contextlib
import fcntl
import os
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path

from aiohttp import web

from envfleet.errors import LaunchError
from envfleet.node.agent import Agent
from envfleet.node.lifetime import Life
from envfleet.node.queries import Queries
from envfleet.system import tree
from envfleet.system.process import wait_for_exit
from envfleet.system.tasks import background
from envfleet.wire.access import GRANT
from envfleet.wire.serving import serve_link


@contextlib.contextmanager
def scratch(given: Path | None) -> Iterator[Path]:
    """The node's folder, cleared of workspaces before and after."""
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
        yield work
    finally:
        tree.remove(str(work if given else directory))
        os.close(lock)


def mount(app: web.Application, agent: Agent) -> None:
    async def link(request: web.Request) -> web.StreamResponse:
        request[GRANT].require("admin")
        return await serve_link(request, agent.submit, agent.join, agent.part)

    async def file(request: web.Request) -> web.StreamResponse:
        request[GRANT].require("admin")
        move = agent.files.receive if request.method == "PUT" else agent.files.send
        return await move(agent.find(request.match_info["rollout"]), request)

    Queries(agent)
    app.router.add_get("/node/link", link, allow_head=False)
    app.router.add_get("/node/files/{rollout}", file, allow_head=False)
    app.router.add_put("/node/files/{rollout}", file)


def watch(life: Life, owner: int | None, spot: str | None) -> None:
    """The ways in which a node is told to leave."""
    loop = asyncio.get_running_loop()

    def terminated() -> None:
        life.drain("it got SIGTERM")
        loop.add_signal_handler(signal.SIGTERM, life.stop_because, "it got a second SIGTERM")

    async def after_owner(pid: int) -> None:
        await wait_for_exit(pid)
        life.stop_because("its owner is gone")

    async def after_notice(cloud: str) -> None:
        from envfleet.node.notices import wait_for_notice

        life.drain(f"its cloud is taking it back ({await wait_for_notice(cloud)})")

    loop.add_signal_handler(signal.SIGTERM, terminated)
    for number in (signal.SIGINT, signal.SIGHUP):
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
            loop.add_signal_handler(number, life.stop_because, f"it got {number.name}")
    if owner:
        background(after_owner(owner))
    if spot:
        background(after_notice(spot))
