"""A rollout on its node, as a state machine. Pure: events and the time come in, and actions come out."""

from typing import Generic, Literal, TypeVar

from msgspec import Struct

from envfleet.errors import CallTimeout, FleetError, RolloutLost
from envfleet.guest.contract import Order
from envfleet.moves import checked_move
from envfleet.node.gate import Gate

# `closing` runs the environment's own `close`. `cleaning` removes the rollout's processes and files.
Phase = Literal["opening", "open", "closing", "cleaning", "gone"]
PHASES: dict[Phase, tuple[Phase, ...]] = {
    "opening": ("open", "closing", "cleaning"),
    "open": ("closing", "cleaning"),
    "closing": ("cleaning",),
    "cleaning": ("gone",),
    "gone": (),
}
# A `stopping` operation has timed out and been answered, but the server may still be in it.
Stage = Literal["queued", "running", "stopping", "finished"]
STAGES: dict[Stage, tuple[Stage, ...]] = {
    "queued": ("running", "finished"),
    "running": ("stopping", "finished"),
    "stopping": ("finished",),
    "finished": (),
}

# A stopping operation is looked at this often, and stopped again: its server may only now have begun it.
STOP_CHECK_SECONDS = 0.2
MAX_STOP_CHECKS = 25
MAX_INTERRUPT_CHECKS = 300  # For an interrupt that is not yet carried out, which is no fault of the rollout's.


class Operation:
    """One request that takes its turn on a rollout's server. Only `RolloutState` changes its fields."""

    __slots__ = ("alone_since", "checks", "interrupt_checks", "kind", "order", "replied", "stage", "timeout")

    def __init__(self, kind: Literal["setup", "fork", "play"], order: Order, timeout: float) -> None:
        self.kind, self.order, self.timeout = kind, order, timeout
        self.stage: Stage = "queued"
        self.alone_since = 0.0  # A process that began earlier may be another operation's.
        self.replied = False
        self.checks = 0
        self.interrupt_checks: int | None = None  # None unless an interrupt is on its way.

    def __str__(self) -> str:
        """Its name at the start of an error."""
        return f"The {self.kind}"


Op = TypeVar("Op", bound=Operation)


# Events.


class Arrived(Struct, Generic[Op]):
    """A request has come."""

    operation: Op


class ServerReady(Struct):
    """The rollout's server has started."""


class Copied(Struct):
    """Its server now holds a copy of another rollout, or of a snapshot."""

    episode_over: bool


class Replied(Struct, Generic[Op]):
    """The server has come back from an operation."""

    operation: Op
    fault: FleetError | None = None
    ends_rollout: bool = False
    ends_episode: bool = False


class TimerFired(Struct, Generic[Op]):
    """The time that a `Start` or a `Wait` gave has passed."""

    operation: Op


class Interrupted(Struct, Generic[Op]):
    """An `Interrupt` has been carried out, and can strike nothing more."""

    operation: Op


class Ended(Struct):
    """The owner has closed the rollout, or a fault has ended it. The rest describes its server at that moment."""

    fault: FleetError | None
    server_alive: bool = True
    server_closes: bool = False


class Closed(Struct):
    """The environment's `close` has returned, or is `late`."""

    late: bool


class Cleaned(Struct):
    """The rollout's processes and files are gone."""


Event = Arrived[Op] | ServerReady | Copied | Replied[Op] | TimerFired[Op] | Interrupted[Op] | Ended | Closed | Cleaned


# Actions.


class Start(Struct, Generic[Op]):
    """Send an operation to the server, and set a timer for its timeout."""

    operation: Op


class Settle(Struct, Generic[Op]):
    """Give an operation's sender its result, or this fault."""

    operation: Op
    fault: FleetError | None = None


class Cancel(Struct, Generic[Op]):
    """Ask the server to stop an operation."""

    operation: Op


class Interrupt(Struct, Generic[Op]):
    """Stop an operation by force, with the processes begun after `since`."""

    operation: Op
    since: float


class Wait(Struct, Generic[Op]):
    """Set a timer of `STOP_CHECK_SECONDS`."""

    operation: Op


class Release(Struct):
    """The rollout has ended, by this fault or because its owner closed it. No more requests are to reach it."""

    fault: FleetError | None


class RunClose(Struct):
    """Tell the server that the rollout is over. `stuck` says that it never came back from a call that timed out."""

    stuck: bool


class Forget(Struct):
    """Tell a shared server that the rollout is over, with no need to wait for it."""


class Clean(Struct):
    """Remove the rollout's processes and files. A shared server that is `stuck` in its call takes no more rollouts."""

    stuck: bool


class FreeSlot(Struct):
    """Nothing of the rollout is left."""


Action = Start[Op] | Settle[Op] | Cancel[Op] | Interrupt[Op] | Wait[Op] | Release | RunClose | Forget | Clean | FreeSlot


class RolloutState(Generic[Op]):
    """Decides when each operation starts, what answers it, and how the rollout ends.

    An interrupt strikes whatever the server is doing. So it is sent only for an operation that runs alone, and nothing
    else starts until the server has replied and the interrupt is known to be over.
    """

    def __init__(self, rollout: str, shared: bool) -> None:
        self.phase: Phase = "opening"
        self.episode_over = False
        self.operations = 0  # Queued, running or stopping.
        self._id, self._shared = rollout, shared
        self._gate: Gate[Op] = Gate()
        self._server_ready = self._has_episode = self._stuck = False
        self._stopping = 0
        self._ended_by: FleetError | None = None

    @property
    def live(self) -> bool:
        """Whether it still takes requests."""
        return self.phase == "open" or self.phase == "opening"

    @property
    def admitted(self) -> list[Op]:
        """The operations whose turn has come."""
        return self._gate.running

    def handle(self, event: Event[Op], now: float) -> list[Action[Op]]:
        """Take one event. One that comes too late to matter, such as a finished operation's timer, does nothing."""
        if self.phase != "open" and self.phase != "opening":
            return self._after_the_end(event)
        if type(event) is Arrived:  # Every call has these two, and `match` is five times slower.
            self.operations += 1
            return self._start_admitted(now) if self._gate.arrive(event.operation) else []
        if type(event) is Replied:
            return self._replied(event, now)
        match event:
            case ServerReady():
                self._server_ready = True
                return self._start_admitted(now)
            case Copied():
                self._move("open")
                self._server_ready = self._has_episode = True
                self.episode_over = event.episode_over
                return self._start_admitted(now)
            case TimerFired() if event.operation.stage == "running":
                return self._time_out(event.operation)
            case TimerFired() if event.operation.stage == "stopping":
                return self._check_stopping(event.operation)
            case Interrupted():
                event.operation.interrupt_checks = None
                return self._finish(event.operation, now) if event.operation.replied else []
            case Ended():
                return self._end(event)
        return []

    def _start_admitted(self, now: float) -> list[Action[Op]]:
        if self._stopping or not self._server_ready:
            return []
        actions: list[Action[Op]] = []
        for operation in self._gate.running:
            if operation.stage == "queued":
                _advance(operation, "running")
                operation.alone_since = now
                self._has_episode = True
                actions.append(Start(operation))
        return actions

    def _replied(self, event: Replied[Op], now: float) -> list[Action[Op]]:
        operation = event.operation
        operation.replied = True
        if operation.stage == "stopping":  # It has had its answer, and this one may only tell of the interrupt.
            return self._finish(operation, now) if operation.interrupt_checks is None else []
        if event.fault is not None and (event.ends_rollout or operation.kind == "setup"):
            return self._end(Ended(event.fault, server_closes=True))
        if operation.kind == "setup":
            self._move("open")
        self.episode_over |= event.ends_episode
        return [Settle(operation, event.fault), *self._finish(operation, now)]

    def _finish(self, operation: Op, now: float) -> list[Action[Op]]:
        if operation.stage == "stopping":
            self._stopping -= 1
        _advance(operation, "finished")
        self.operations -= 1
        self._gate.finish(operation)
        if not self.operations:
            return []
        for other in self._gate.running:
            other.alone_since = now
        return self._start_admitted(now)

    def _time_out(self, operation: Op) -> list[Action[Op]]:
        _advance(operation, "stopping")
        self._stopping += 1
        fault = CallTimeout(_ran_past(operation), hint="Raise `timeout`, or `call_timeout` in the spec.")
        if operation.kind != "play":  # Half a setup or half a copy is of no use.
            return [Settle(operation, fault), *self._end(Ended(RolloutLost(fault.message, reason="timeout")))]
        return [Settle(operation, fault), *self._stop(operation)]

    def _check_stopping(self, operation: Op) -> list[Action[Op]]:
        if operation.interrupt_checks is None:
            operation.checks += 1
            if operation.checks < MAX_STOP_CHECKS:
                return self._stop(operation)
        else:
            operation.interrupt_checks += 1
            if operation.interrupt_checks < MAX_INTERRUPT_CHECKS:
                return [Wait(operation)]
        message = f"{_ran_past(operation)} It could not be stopped, so the rollout was ended."
        return self._end(Ended(RolloutLost(message, reason="timeout")))

    def _stop(self, operation: Op) -> list[Action[Op]]:
        others_run = any(other is not operation and other.stage == "running" for other in self._gate.running)
        if self._shared or others_run:
            return [Cancel(operation), Wait(operation)]
        operation.interrupt_checks = 0
        return [Cancel(operation), Interrupt(operation, operation.alone_since), Wait(operation)]

    def _end(self, event: Ended) -> list[Action[Op]]:
        self._ended_by = event.fault
        operations = self._gate.running + self._gate.waiting
        self._gate, self.operations = Gate(), 0
        in_server = [operation for operation in operations if operation.stage != "queued" and not operation.replied]
        self._stuck = "stopping" in [operation.stage for operation in in_server]
        busy = bool(in_server or self._stopping)
        actions: list[Action[Op]] = [Release(event.fault)]
        for operation in operations:
            if operation.stage != "stopping":
                actions.append(Settle(operation, self._ended_by or closed(self._id)))
            _advance(operation, "finished")
        if self._has_episode and event.server_alive:
            # A shared server must be seen to come back from a call. One of its own is about to be killed.
            if (self._shared and busy) or (event.server_closes and not busy):
                self._move("closing")
                return [*actions, *(Cancel(operation) for operation in in_server), RunClose(self._stuck)]
            if self._shared:
                actions.append(Forget())
        self._move("cleaning")
        return [*actions, Clean(self._stuck)]

    def _after_the_end(self, event: Event[Op]) -> list[Action[Op]]:
        match event:
            case Arrived():
                _advance(event.operation, "finished")
                return [Settle(event.operation, self._ended_by or closed(self._id))]
            case Closed() if self.phase == "closing":
                self._move("cleaning")
                return [Clean(self._stuck or event.late)]
            case Cleaned():
                self._move("gone")
                return [FreeSlot()]
        return []

    def _move(self, phase: Phase) -> None:
        self.phase = checked_move(PHASES, self.phase, phase)


def closed(rollout: str) -> RolloutLost:
    """The fault of a request for a rollout that its owner has closed."""
    return RolloutLost(f"Rollout {rollout} was closed.", reason="closed")


def _advance(operation: Operation, stage: Stage) -> None:
    operation.stage = checked_move(STAGES, operation.stage, stage)


def _ran_past(operation: Operation) -> str:
    return f"{operation} ran past {operation.timeout:g}s."
