"""The order in which one rollout's requests run. Pure."""

from typing import Generic, Protocol, TypeVar


class Ordered(Protocol):
    """Whatever has a tool's order."""

    @property
    def order(self) -> str:
        """Plain, concurrent, exclusive or terminal."""


Item = TypeVar("Item", bound=Ordered)
_ALONE = ("exclusive", "terminal")


class Gate(Generic[Item]):
    """One plain item at a time, beside any concurrent ones. Nothing overtakes or overlaps an exclusive one."""

    __slots__ = ("running", "waiting")

    def __init__(self) -> None:
        self.running: list[Item] = []
        self.waiting: list[Item] = []

    def arrive(self, item: Item) -> list[Item]:
        """Add an item, and give those that may now run."""
        if not self.running:
            self.running.append(item)
            return [item]
        self.waiting.append(item)
        return self._admit()

    def finish(self, item: Item) -> list[Item]:
        """Take a running item away, and give those that may now run."""
        self.running.remove(item)
        return self._admit() if self.waiting else []

    def _admit(self) -> list[Item]:
        started = []
        orders = {item.order for item in self.running}
        for item in self.waiting:
            if not orders.isdisjoint(_ALONE) or (item.order in _ALONE and orders):
                break
            if item.order != "plain" or "plain" not in orders:
                started.append(item)
                orders.add(item.order)
        for item in started:
            self.waiting.remove(item)
        self.running += started
        return started
