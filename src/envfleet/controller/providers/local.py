"""Nodes as processes on this machine."""

import asyncio
import signal
from collections.abc import Callable
from pathlib import Path

from envfleet.auth import SECRET_VARIABLE
from envfleet.controller.providers.base import Machine, Provider
from envfleet.errors import LaunchError
from envfleet.spec import url_of
from envfleet.system import tree
from envfleet.system.home import write_atomically
from envfleet.system.process import ProcessId, read_port, spawn, tail


class LocalProvider(Provider):
    boot = 2.0
    shutdown = 0.0
    patience = 120.0

    async def launch(self, machine: Machine, deadline: float | None, report: Callable[[str], None]) -> None:
        place = self._place(machine)
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        await self.update(machine)
        arguments: list[object] = ["node", place / "fleet.json", "--id", machine.id]
        arguments += ["--port-file", place / "port", "--dir", place / "work"]
        arguments += ["--owner", self.owner] if self.owner else []
        arguments += ["--deadline", deadline] if deadline else []

        def record(agent: ProcessId) -> None:
            machine.handle.update(pid=agent.pid, born=agent.born)
            report("starting")

        agent = spawn("envfleet", arguments, place / "log", {SECRET_VARIABLE: self.secret}, record=record)
        port = await read_port(agent, place / "port", self.patience)
        if port is None:
            raise LaunchError(await self.failure(machine) or f"Its agent did not listen within {self.patience:g}s.")
        machine.url = url_of("127.0.0.1", port)

    async def failure(self, machine: Machine) -> str | None:
        agent = _agent(machine)
        if agent is None or agent.alive():
            return None
        return f"Its agent {agent.ending()}.\n{tail(self._place(machine) / 'log', 8000)}".rstrip()

    async def remove(self, machine: Machine) -> None:
        if (agent := _agent(machine)) and not await agent.stop(signal.SIGINT):
            raise LaunchError(f"Process {agent.pid} does not end, even when killed.")
        # A killed agent leaves its workspaces.
        await asyncio.to_thread(tree.remove, str(self._place(machine) / "work"))

    async def update(self, machine: Machine) -> None:
        write_atomically(self._place(machine) / "fleet.json", self.spec.model_dump_json().encode())

    async def logs(self, machine: Machine) -> str:
        return tail(self._place(machine) / "log")

    def _place(self, machine: Machine) -> Path:
        return self.folder / "nodes" / machine.id


def _agent(machine: Machine) -> ProcessId | None:
    return ProcessId(machine.handle["pid"], machine.handle["born"]) if "pid" in machine.handle else None
