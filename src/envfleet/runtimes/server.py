"""A server: the processes that play one slot, or several that share them."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from envfleet.errors import RolloutLost
from envfleet.guest.sandbox import WORKSPACE
from envfleet.runtimes.rpc import Done, Message, Process, failure
from envfleet.runtimes.stdio import Tail
from envfleet.runtimes.zygote import Site, Zygote


class Server(ABC):
    """Its methods are those of `guest.kind.Episode`, and its replies those of `Process`."""

    closes = copies = False

    def __init__(self, site: Site, box: str) -> None:
        self.box, self.site = box, site
        # Its workspace as its own processes name it.
        self.workspace = WORKSPACE if site.sandbox else f"{site.boxes}/{box}/workspace"
        self.tail = Tail()
        self.processes: list[Process] = []
        self.on_death: Callable[[RolloutLost], None] | None = None
        self._stopped = False

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def describe(self) -> Message: ...

    @abstractmethod
    def request(self, method: str, params: Message, done: Done) -> Any:
        """Gives a ticket for `cancel`."""

    @abstractmethod
    def cancel(self, ticket: Any, age: float | None) -> None:
        """The request's `done` is still called if the server comes back from it. With `age`, its children are ended."""

    async def stop(self) -> None:
        self._stopped, self.on_death = True, None
        for process in self.processes:
            process.kill()
        for process in self.processes:
            if not process.gone.done():
                await asyncio.wait([process.gone])

    async def spawn(self, zygote: Zygote) -> Process:
        await zygote.ready()
        if self._stopped:
            raise RolloutLost("The server was stopped.", reason="server_died")
        return self.own(await zygote.spawn(self.box, self.tail))

    def own(self, process: Process) -> Process:
        self.processes.append(process)
        process.on_death = self._died
        return process

    def _died(self, error: RolloutLost) -> None:
        notify, self.on_death = self.on_death, None
        if notify is not None:
            notify(error)


class GuestServer(Server):
    """One Python process that runs a `Kind`."""

    def __init__(self, site: Site, box: str, zygote: Zygote) -> None:
        super().__init__(site, box)
        self._zygote = zygote

    async def start(self) -> None:
        if not self.processes:
            await self.spawn(self._zygote)
        hello = await result_of(self.processes[0], "hello", {})
        self.closes, self.copies = hello["closes"], hello["copies"]

    async def describe(self) -> Message:
        return await result_of(self.processes[0], "describe", {})

    def request(self, method: str, params: Message, done: Done) -> int:
        return self.processes[0].request(method, params, done)

    def cancel(self, ticket: int, age: float | None) -> None:
        self.processes[0].send({"method": "cancel", "params": {"id": ticket}})
        if age is not None:
            self._zygote.send({"do": "interrupt", "box": self.processes[0].number, "age": age, "nudge": True})

    async def copy_into(self, twin: "GuestServer", rollout: str, twin_rollout: str) -> str:
        """Why that was not possible, or nothing."""
        twin.own(await self._zygote.prepare_twin(self.processes[0], twin.box, twin.tail))
        if twin.processes[0].death is not None:
            return twin.tail.text().strip()
        params = {"rollout": rollout, "workspace": self.workspace, "twin": twin_rollout}
        reply = await result_of(self.processes[0], "fork", params | {"twin_workspace": twin.workspace})
        return str(reply["why"])


async def result_of(process: Process, method: str, params: Message) -> Message:
    reply = await process.ask(method, params)
    if (error := failure(reply)) is not None:
        raise error
    result: Message = reply["result"]
    return result
