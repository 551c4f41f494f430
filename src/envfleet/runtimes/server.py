"""A server: the processes that play one slot, or several that share them."""

import asyncio
import base64
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from envfleet.errors import FleetError, RolloutLost, SpecError, Unsaveable, from_wire, to_wire
from envfleet.guest import contract
from envfleet.memory_maps import MappedFiles
from envfleet.runtimes import jobs
from envfleet.runtimes.box import Box, Command, Program
from envfleet.runtimes.forked_box import ForkedBox
from envfleet.runtimes.rpc import JsonLine, RpcProcess, bad_reply
from envfleet.runtimes.stdio import Tail
from envfleet.spec import Snapshot
from envfleet.system.tasks import background
from envfleet.wire.access import as_fleet_error
from envfleet.wire.messages import Executed

RESTART_TIMEOUT = 120
_TASKS_TIMEOUT = 10
_SHOWN = 1000  # Characters of a failed restart's output.
_BOX_SHELL, _BOX_SERVICES = "box_shell", "box_services"  # The names of parts.
_T = TypeVar("_T")


class Outcome(msgspec.Struct):
    """How a request went: its result, or else a fault. `reported` says that the environment itself raised that."""

    result: Any = None
    fault: FleetError | None = None
    reported: bool = False
    logs: dict[str, list[str]] | None = None


OnOutcome = Callable[[Outcome], None]


class EpisodeState(NamedTuple):
    """What an environment holds of a rollout. It `restarts` if it starts its own services again when it resumes.

    `mapped` is what `memory_maps.written_names` gives for its process, or None if the box must be asked for that.
    """

    parts: dict[str, bytes]
    restarts: bool = False
    mapped: Sequence[str] | None = ()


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

    @property
    def shell_pids(self) -> list[int]:
        """The node's pid of the lasting shell, if that runs."""

    def keep_state(self) -> None:
        """Before any tool is used: make it ready for `save`."""

    async def save(self, declared: Snapshot) -> bytes:
        """The lasting shell's state. Raises `Unsaveable` if that, or anything else in the box's memory, cannot be."""

    async def restart(self, declared: Snapshot) -> None:
        """In a restored box: start its services again, in the way that the spec declares."""

    async def resume(self, part: bytes) -> None:
        """Take up what `save` gave."""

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
        # The names of the files that its processes could write to through memory, as of the last `save`.
        self.mapped_files = MappedFiles()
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
        # Processes come first: one that has ended by now has also printed and written all that it will.
        running = [] if declared.files_only else await self._jobs()
        jobs.check_only_services(running)
        state = await self._save_episode(rollout, declared)
        if not declared.restart and not state.restarts:
            jobs.check_none(running)
        parts, mapped = dict(state.parts), list(state.mapped or ())
        if running:
            parts[_BOX_SERVICES] = jobs.names_of(running).encode(errors="replace")
        if self.box_tools is not None:
            parts[_BOX_SHELL] = await self.box_tools.save(declared)
        if running or declared.files_only:
            mapped += await self.box.mapped_files(with_programs=state.mapped is None)
        self.mapped_files = MappedFiles(mapped)
        return parts

    async def resume(self, setup: contract.Setup, parts: dict[str, bytes], declared: Snapshot) -> None:
        """In place of `setup`, in a box that holds a snapshot's files: take up what `save` gave."""
        try:
            if self.box_tools is not None:
                self.box_tools.keep_state()
                await self.box_tools.restart(declared)
            elif declared.restart:
                await run_restart(self.box, declared.restart)
            own = {name: parts[name] for name in parts if name not in (_BOX_SHELL, _BOX_SERVICES)}
            await self._resume_episode(setup, own, declared)
            if self.box_tools is not None:  # Last, so that `__setstate__` finds a shell as `setup` did.
                await self.box_tools.resume(parts[_BOX_SHELL])
            self.box.mark_setup_done()
            if _BOX_SERVICES in parts:
                jobs.check_restarted(parts[_BOX_SERVICES].decode(), await self._jobs())
        except Unsaveable as error:
            raise RolloutLost(f"The rollout could not go on from its snapshot: {error}.", reason="unsaved") from None

    async def _jobs(self) -> list[jobs.Job]:
        return await self.box.jobs(self.box_tools.shell_pids if self.box_tools else [])

    @abstractmethod
    async def _save_episode(self, rollout: str, declared: Snapshot) -> EpisodeState:
        """The environment's own share of `save`."""

    @abstractmethod
    async def _resume_episode(self, setup: contract.Setup, parts: dict[str, bytes], declared: Snapshot) -> None:
        """The environment's own share of `resume`. Raises `Unsaveable` if it fails."""

    def _prepare_for(self, request: contract.EpisodeRequest) -> None:
        """Have the shell tools keep their state, if this is the setup of a rollout that will be saved."""
        if request["method"] == "setup" and request.get("snapshots") and self.box_tools is not None:
            self.box_tools.keep_state()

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
        self._saved: dict[str, bytes] = {}  # What the process last sent, and so need not send again.

    async def start(self) -> None:
        if not self.processes:
            await self.box.start()
            (await self._run(self._program)).on_request = self._use_box_tool
        abilities = checked(await ask_guest(self.processes[0], {"method": "hello"}), contract.Abilities)
        self.closes, self.copies = abilities["closes"], abilities["copies"]

    async def describe(self) -> dict[str, Any]:
        return checked(await ask_guest(self.processes[0], {"method": "describe"}), dict[str, Any])

    def request(self, request: contract.EpisodeRequest, on_outcome: OnOutcome) -> Work:
        self._prepare_for(request)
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

    async def _save_episode(self, rollout: str, declared: Snapshot) -> EpisodeState:
        known, self._saved = self._saved, {}  # If this is cancelled, the process has sent what is not known here.
        request = contract.Save(
            method="save", rollout=rollout, files_only=declared.files_only, changes_only=bool(known)
        )
        try:
            answer = await ask_guest(self.processes[0], request)
            if isinstance(answer, str):
                raise Unsaveable(f"{answer:.1000}")
            saved = checked(answer, contract.Saved)
            sent = saved["parts"].items()
            self._saved = {name: known[name] if text is None else checked(text, bytes) for name, text in sent}
        except (FleetError, KeyError) as error:
            if self.processes[0].death is not None:
                raise
            raise Unsaveable(f"saving it failed ({error!s:.1000})") from None
        return EpisodeState(self._saved, saved["restarts"], saved["mapped"])

    async def _resume_episode(self, setup: contract.Setup, parts: dict[str, bytes], declared: Snapshot) -> None:
        request = contract.Resume(
            method="resume",
            rollout=setup["rollout"],
            workspace=setup["workspace"],
            image=setup.get("image", False),
            parts={name: base64.b64encode(data).decode() for name, data in parts.items()},
        )
        if (why_not := await ask_guest(self.processes[0], request)) is not None:
            raise Unsaveable(f"{why_not!s:.1000}")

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


async def run_restart(box: Box, line: str, user: str = "") -> None:
    """Run a spec's `snapshot.restart` in a box. Raises `Unsaveable` if it fails."""
    ran = await box.execute(Command(line, user=user, timeout=RESTART_TIMEOUT))
    if ran.timed_out or ran.exit_code:
        ending = f"did not end in {RESTART_TIMEOUT}s" if ran.timed_out else f"exited with {ran.exit_code}"
        raise Unsaveable(f"`snapshot.restart` {ending}, and printed {(ran.stdout + ran.stderr).strip()[-_SHOWN:]!r}")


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
