"""When each of a rollout's requests goes to its node, and when its reply goes back. Pure.

A snapshot can be made only while nothing changes the rollout, and must be stored before a reply is passed on. So
requests go one at a time, and those that may overlap have their replies held until the last of them is done.
"""

from collections import deque
from typing import Generic, Literal, Protocol, TypeVar

# `reading` changes nothing. `overlapping` runs beside one `plain` request. `alone` waits until all else is saved.
Order = Literal["reading", "overlapping", "plain", "alone"]
MAX_HOLD = 30.0  # Seconds for which a reply waits for requests that overlap with it.


class Ordered(Protocol):
    """Whatever has an `Order`."""

    @property
    def order(self) -> Order:
        """How it may overlap with others."""


Step = TypeVar("Step", bound=Ordered)


class Turns(Generic[Step]):
    """Each step is waiting, running or held, in that order, until it is released or a loss sends it back."""

    def __init__(self) -> None:
        self._waiting: deque[Step] = deque()
        self._reads: list[Step] = []  # Those that are waiting. They need not wait for any other step.
        self._started: list[Step] = []  # Running or held, in the order in which they came.
        self._held: list[Step] = []
        self._held_since = 0.0

    def __len__(self) -> int:
        return len(self._waiting) + len(self._reads) + len(self._started)

    @property
    def is_idle(self) -> bool:
        """Whether no step is running or held."""
        return not self._started

    @property
    def can_save(self) -> bool:
        """Whether a reply is held, and nothing runs that could change the rollout."""
        return bool(self._held) and len(self._held) == len(self._changing())

    def held_for(self, now: float) -> float | None:
        """The seconds for which the oldest held reply has waited, if there is one."""
        return now - self._held_since if self._held else None

    def add(self, step: Step) -> None:
        """A request has come."""
        (self._reads if step.order == "reading" else self._waiting).append(step)

    def start(self) -> list[Step]:
        """The steps whose turn has come."""
        starting, self._reads = self._reads, []
        self._started += starting
        while self._waiting and self._may_start(self._waiting[0]):
            starting.append(step := self._waiting.popleft())
            self._started.append(step)
        return starting

    def finish(self, step: Step, now: float) -> bool:
        """A running step has its reply. Says whether that can be passed on at once, or else is held."""
        if step.order in ("reading", "alone"):
            self._started.remove(step)
            return True
        if not self._held:
            self._held_since = now
        self._held.append(step)
        return False

    def take_held(self) -> list[Step]:
        """The held steps, in the order of their replies, which the caller is to pass on."""
        held, self._held = self._held, []
        self._started = [step for step in self._started if step not in held]
        return held

    def take_all(self) -> list[Step]:
        """Every step, with those that change the rollout in the order in which they came."""
        steps = [*self._started, *self._waiting, *self._reads]
        self._started, self._held, self._reads, self._waiting = [], [], [], deque()
        return steps

    def _changing(self) -> list[Step]:
        return [step for step in self._started if step.order != "reading"]

    def _may_start(self, step: Step) -> bool:
        others = {each.order for each in self._changing()}
        if not others:
            return True
        if step.order == "alone" or "alone" in others:
            return False
        return step.order == "overlapping" or "plain" not in others
