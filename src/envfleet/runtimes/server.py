"""A server: the processes that play one slot, or several that share them."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

import msgspec

from envfleet.errors import FleetError, RolloutLost, SpecError, from_wire, to_wire
from envfleet.guest import contract
from envfleet.runtimes.box import Box, Program, Unsaveable
from envfleet.runtimes.forked_box import ForkedBox
from envfleet.runtimes.rpc import JsonLine, RpcProcess, bad_reply
from envfleet.runtimes.stdio import Tail
from envfleet.spec import Snapshot
from envfleet.system.tasks import background
from envfleet.wire.access import as_fleet_error
from envfleet.wire.messages import Executed

_TASKS_TIMEOUT = 10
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


class _TaskWork(Work):
    """Work that the agent does itself. It cleans up after itself when it is cancelled, so no force is needed."""

    __slots__ = ("_task",)

    def __init__(self, task: asyncio.Task[Any]) -> None:
        self._task = task

    def cancel(self) -> None:
        if not self._task.cancelling():
            self._task.cancel()

    def interrupt(self, since: float, done: Callable[[], None]) -> None:
        asyncio.get_running_loop().call_soon(done)


class Tools(Protocol):
    """The shell toolset, acting in a rollout's image box."""

    async def call(self, tool: str, args: dict[str, Any]) -> contract.ToolResult:
        """Run one of the tools."""

    async def answer(self, request: contract.BoxToolRequest) -> contract.BoxToolReply:
        """Run one of the tools for the rollout's class."""

    def close(self) -> None:
        """Let go of what it holds in the box."""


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
        self.box_tools: Tools | None = None  # Once its rollout's image box has started.
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def busy(self) -> bool:
        """Whether it is in a request."""
        return bool(self._tasks) or any(process.busy for process in self.processes)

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

    async def save(self, rollout: str, declared: Snapshot) -> dict[str, bytes]:
        """An idle rollout's state besides its files, as parts by name. Raises `Unsaveable` if there is more to it."""
        raise Unsaveable("its server's memory cannot be saved")

    async def resume(self, setup: contract.Setup, parts: dict[str, bytes], declared: Snapshot) -> None:
        """In place of `setup`, in a box that holds a snapshot's files: take up what `save` gave."""
        raise RolloutLost("This kind of environment cannot go on from a snapshot.", reason="unsaved")

    def timeout_of(self, method: str) -> float | None:
        """The seconds that its task allows for a request, or None if that is up to the spec."""
        return None

    async def solve(self) -> Executed:
        """Play the task's own solution."""
        raise no_solution()

    def start_work(self, work: Coroutine[Any, Any, Any], on_outcome: OnOutcome) -> Work:
        """Do something in its box from the agent. As with a reply, an outcome that is not believed is dropped."""

        def finished(task: asyncio.Task[Any]) -> None:
            if task.cancelled():
                outcome = Outcome(fault=FleetError("The request was stopped."))
            elif isinstance(error := task.exception(), Exception):
                outcome = Outcome(fault=as_fleet_error(error))
            else:
                outcome = Outcome(task.result())
            believed = self.is_believed is None or self.is_believed()
            self._tasks.discard(task)  # Only now, since a shortage makes suspects of the servers that are busy.
            if believed:
                on_outcome(outcome)

        self._tasks.add(task := background(work))
        task.add_done_callback(finished)
        return _TaskWork(task)

    async def stop(self) -> None:
        """Kill its box, and return when nothing of that is left."""
        self.on_death = self.is_believed = None
        for task in self._tasks:
            task.cancel()
        self.box.abandon_commands()
        if self.box_tools is not None:
            self.box_tools.close()
        if self._tasks:  # They may be writing to the box's folder.
            await asyncio.wait(self._tasks, timeout=_TASKS_TIMEOUT)
        await self.box.kill()

    async def _run(self, program: Program) -> RpcProcess:
        return self._own(await self.box.run(program, self.tail))

    def _own(self, process: RpcProcess) -> RpcProcess:
        self.processes.append(process)
        process.on_death = self.died
        process.is_believed = lambda: self.is_believed is None or self.is_believed()
        return process

    def died(self, error: RolloutLost) -> None:
        """One of its processes or boxes has ended by itself."""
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
        self._box_work: dict[int, Work] = {}  # By the id of its `BoxToolRequest`, until it is answered or stopped.

    async def start(self) -> None:
        if not self.processes:
            await self.box.start()
            (await self._run(self._program)).on_request = self._use_box_tool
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

    def _use_box_tool(self, message: JsonLine) -> None:
        """Start or stop a shell tool that the environment's class uses in its rollout's image box."""
        number, tools = message.get("id"), self.box_tools
        if type(number) is not int or tools is None:
            return

        async def answer() -> contract.BoxToolReply:
            return await tools.answer(checked(message, contract.BoxToolRequest))

        def reply(outcome: Outcome) -> None:
            failure = contract.BoxToolReply(answers_box_tool=number, text="")
            if self._box_work.pop(number, None) is not None and outcome.fault is not None:
                failure["fault"] = to_wire(outcome.fault)
            self.processes[0].send(outcome.result or failure)

        if message["method"] == "box_tool":
            self._box_work[number] = self.start_work(answer(), reply)
        elif (work := self._box_work.pop(number, None)) is not None:
            work.cancel()


def no_solution() -> SpecError:
    """The fault of asking for a solution in an environment whose tasks have none."""
    return SpecError("This environment's tasks have no solutions to play.", hint="Harbor tasks do.")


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
