"""When each of a rollout's requests goes to its node, and when its reply goes back. Pure.

A snapshot can be made only while nothing changes the rollout, and must be stored before a reply is passed on. So
requests go one at a time, and those that may overlap have their replies held until the last of them is done.

| Order | Starts | Its reply |
|---|---|---|
| plain | In its turn, beside no other plain one | Is held |
| overlapping | In its turn | Is held |
| upload | At once, as on a node | Is held |
| alone | In its turn, when all before it is saved. Nothing that changes the rollout starts beside it | Passes |
| reading | When all that has started is saved, since it shows the rollout's files | Passes |
| touching | At once | Passes |
"""

from collections import deque
from collections.abc import Callable
from typing import Generic, Literal, Protocol, TypeVar

Order = Literal["plain", "overlapping", "upload", "alone", "reading", "touching"]
MAX_HOLD = 30.0  # Seconds for which a reply or a read waits for the requests beside it.
_CHANGING = ("plain", "overlapping", "upload")
_OUT_OF_TURN = ("upload", "reading", "touching")


class Ordered(Protocol):
    """Whatever has an `Order`."""

    @property
    def order(self) -> Order:
        """How it may overlap with others."""


Step = TypeVar("Step", bound=Ordered)


class Turns(Generic[Step]):
    """Each step is waiting, running or held, in that order, until it is released or a loss sends it back."""

    def __init__(self) -> None:
        self._in_turn: deque[Step] = deque()
        self._out_of_turn: list[Step] = []  # These wait for no step that is itself waiting.
        self._again: list[Step] = []  # These had started in an attempt that is lost.
        self._started: list[Step] = []  # Running or held.
        self._held: list[Step] = []
        self._held_up_since: float | None = None

    def __len__(self) -> int:
        return len(self._in_turn) + len(self._out_of_turn) + len(self._again) + len(self._started)

    @property
    def is_idle(self) -> bool:
        """Whether no step is running or held."""
        return not self._started

    @property
    def can_save(self) -> bool:
        """Whether a reply is held, and nothing runs that could change the rollout."""
        return bool(self._held) and len(self._held) == sum(step.order in _CHANGING for step in self._started)

    def held_up_for(self, now: float) -> float | None:
        """The seconds for which a held reply or a read has waited for the steps beside it, if one waits."""
        return None if self._held_up_since is None else now - self._held_up_since

    def add(self, step: Step) -> None:
        """A request has come."""
        (self._out_of_turn if step.order in _OUT_OF_TURN else self._in_turn).append(step)

    def start(self, now: float, unsaved: bool = False) -> list[Step]:
        """The steps that may now run. In a rollout that is `unsaved` anyway, a read need not wait."""
        begun, left = len(self._started), []
        self._started, self._again = self._started + self._again, []
        orders = {step.order for step in self._started}
        for step in self._out_of_turn:
            if _may_start(step.order, orders) or (unsaved and step.order == "reading"):
                self._started.append(step)
                orders.add(step.order)
            else:
                left.append(step)
        self._out_of_turn = left
        while self._in_turn and _may_start(self._in_turn[0].order, orders):
            self._started.append(step := self._in_turn.popleft())
            orders.add(step.order)
        self._note_wait(now)
        return self._started[begun:]

    def finish(self, step: Step, now: float) -> bool:
        """A running step has its reply. Says whether that can be passed on at once, or else is held."""
        if step.order not in _CHANGING:
            self._started.remove(step)
            return True
        self._held.append(step)
        self._note_wait(now)
        return False

    def take_held(self) -> list[Step]:
        """The held steps, in the order of their replies, which the caller is to pass on."""
        held, self._held, self._held_up_since = self._held, [], None
        self._started = [step for step in self._started if step not in held]
        return held

    def start_over(self, cannot_repeat: Callable[[Step], bool]) -> list[Step]:
        """The attempt is lost, so the steps that had started are the first to start again. Gives those that cannot."""
        started = [*self._again, *self._started]
        self._again = [step for step in started if not cannot_repeat(step)]
        self._started, self._held, self._held_up_since = [], [], None
        return [step for step in started if cannot_repeat(step)]

    def take_all(self) -> list[Step]:
        """Every step, since the rollout has ended."""
        steps = [*self.start_over(lambda step: True), *self._in_turn, *self._out_of_turn]
        self._out_of_turn, self._in_turn = [], deque()
        return steps

    def _note_wait(self, now: float) -> None:
        if not (self._held or any(step.order == "reading" for step in self._out_of_turn)):
            self._held_up_since = None
        elif self._held_up_since is None:
            self._held_up_since = now


def _may_start(order: Order, others: set[Order]) -> bool:
    if order == "touching":
        return True
    if order == "reading":
        return others.isdisjoint(_CHANGING)
    if order == "alone":
        return others.isdisjoint((*_CHANGING, "alone"))
    return "alone" not in others and not (order == "plain" and "plain" in others)
