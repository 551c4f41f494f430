"""A server: the processes that play one slot, or several that share them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from envfleet.errors import FleetError, RolloutLost, from_wire
from envfleet.guest import contract
from envfleet.runtimes.box import Box, Program
from envfleet.runtimes.forked_box import ForkedBox
from envfleet.runtimes.rpc import JsonLine, RpcProcess, bad_reply
from envfleet.runtimes.stdio import Tail

_T = TypeVar("_T")


class Outcome(msgspec.Struct):
    """How a request went: its result, or else a fault. `reported` says that the environment itself raised that."""

    result: Any = None
    fault: FleetError | None = None
    reported: bool = False
    logs: dict[str, list[str]] | None = None


OnOutcome = Callable[[Outcome], None]


class Work(ABC):
    """A request that a server is working on."""

    __slots__ = ()

    @abstractmethod
    def cancel(self) -> None:
        """Ask the server to stop it. Its outcome still comes, once the server is free again. Safe to repeat."""

    @abstractmethod
    def interrupt(self, since: float, done: Callable[[], None]) -> None:
        """Stop it by force, with the processes begun after the monotonic time `since`. Then call `done`.

        This strikes whatever the server is doing, so no other request may run on it until `done` is called.
        """


class Server(ABC):
    """One environment's processes in one box.

    `closes` says that the environment has something to do when a rollout closes, and `copies` that it can be forked.
    One that `makes_workspaces` does so for the rollouts that share it.
    `is_believed` is asked before anything that its processes say is acted on.
    """

    closes = copies = makes_workspaces = False

    def __init__(self, box: Box) -> None:
        self.box = box
        self.tail = Tail()
        self.processes: list[RpcProcess] = []
        self.on_death: Callable[[RolloutLost], None] | None = None
        self.is_believed: Callable[[], bool] | None = None

    @property
    def busy(self) -> bool:
        """Whether it is in a request."""
        return any(process.busy for process in self.processes)

    @abstractmethod
    async def start(self) -> None:
        """Start its processes, and return when they take requests."""

    @abstractmethod
    async def describe(self) -> dict[str, Any]:
        """What `Kind.describe` gives, and `schemas` for the fork server to check ahead of need."""

    @abstractmethod
    def request(self, request: contract.EpisodeRequest, on_outcome: OnOutcome) -> Work:
        """Start a request. `on_outcome` is called once, and may be called before this returns."""

    @abstractmethod
    def forget(self, rollout: str) -> None:
        """Drop an idle rollout's state, in place of a `Close` that would do nothing else."""

    async def stop(self) -> None:
        """Kill its box, and return when nothing of that is left."""
        self.on_death = self.is_believed = None
        await self.box.kill()

    async def _run(self, program: Program) -> RpcProcess:
        return self._own(await self.box.run(program, self.tail))

    def _own(self, process: RpcProcess) -> RpcProcess:
        self.processes.append(process)
        process.on_death = self._died
        process.is_believed = lambda: self.is_believed is None or self.is_believed()
        return process

    def _died(self, error: RolloutLost) -> None:
        notify, self.on_death = self.on_death, None
        if notify is not None:
            notify(error)


class GuestWork(Work):
    """A request to one of our own processes."""

    __slots__ = ("_number", "_process")

    def __init__(self, process: RpcProcess, request: contract.ServerRequest, on_outcome: OnOutcome) -> None:
        self._process = process
        self._number = process.request({"request": request}, lambda reply: on_outcome(_outcome(reply)))

    def cancel(self) -> None:
        self._process.send(contract.Cancel(cancel=self._number))

    def interrupt(self, since: float, done: Callable[[], None]) -> None:
        self._process.interrupt(since, signal_it=True, done=done)


class GuestServer(Server):
    """One Python process that runs a `Kind`."""

    makes_workspaces = True

    def __init__(self, box: Box, program: Program) -> None:
        super().__init__(box)
        self._program = program

    async def start(self) -> None:
        if not self.processes:
            await self.box.start()
            await self._run(self._program)
        abilities = checked(await ask_guest(self.processes[0], {"method": "hello"}), contract.Abilities)
        self.closes, self.copies = abilities["closes"], abilities["copies"]

    async def describe(self) -> dict[str, Any]:
        return checked(await ask_guest(self.processes[0], {"method": "describe"}), dict[str, Any])

    def request(self, request: contract.EpisodeRequest, on_outcome: OnOutcome) -> Work:
        return GuestWork(self.processes[0], request, on_outcome)

    def forget(self, rollout: str) -> None:
        self.processes[0].send({"forget": rollout})

    async def copy_into(self, twin: "GuestServer", rollout: str, twin_rollout: str) -> None:
        """Copy this server's process into `twin`. Raises a `FleetError` or an OSError with why it cannot be copied."""
        assert isinstance(self.box, ForkedBox) and isinstance(twin.box, ForkedBox)
        request = contract.Copy(
            method="copy",
            rollout=rollout,
            workspace=self.box.workspace,
            twin=twin_rollout,
            twin_workspace=twin.box.workspace,
        )

        async def copy() -> None:
            if (why_not := await ask_guest(self.processes[0], request)) is not None:
                raise FleetError(str(why_not), reason="uncopied")

        twin._own(await twin.box.copy_from(self.box, twin.tail, copy))


async def ask_guest(process: RpcProcess, request: contract.ServerRequest) -> Any:
    """The result of a request to one of our own processes, or its fault raised."""
    outcome = _outcome(await process.ask({"request": request}))
    if outcome.fault is not None:
        raise outcome.fault
    return outcome.result


def checked(value: Any, kind: type[_T]) -> _T:
    """A server's value as the type that it should have. Raises the fault of a bad reply if it has another."""
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise bad_reply(str(error)) from None


def _outcome(line: JsonLine | FleetError) -> Outcome:
    if isinstance(line, FleetError):
        return Outcome(fault=line)
    if len(line) == 2 and "result" in line:  # Nearly every reply, and there is nothing in it to check.
        return Outcome(line["result"])
    try:
        reply = checked(line, contract.ServerReply)
    except FleetError as error:
        return Outcome(fault=error)
    if "error" in reply:
        return Outcome(fault=from_wire(reply["error"]), reported=True, logs=reply.get("logs"))
    return Outcome(reply.get("result"), logs=reply.get("logs"))
