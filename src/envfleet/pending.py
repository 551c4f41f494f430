"""Matches replies to the requests that wait for them. Standard library only: servers use it too."""

import itertools
from typing import TypeVar

_Waiter = TypeVar("_Waiter")


class Pending(dict[int, _Waiter]):
    """The requests that have no reply yet, by number, oldest first. Numbers start at 1 and are never used twice."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers = itertools.count(1)

    def add(self, waiter: _Waiter) -> int:
        """Give the number to send with the request. Its reply brings the number back, for `pop`."""
        number = next(self._numbers)
        self[number] = waiter
        return number

    def take_all(self) -> list[_Waiter]:
        """Remove and give every waiter, for when no reply can come any more."""
        waiters = list(self.values())
        self.clear()
        return waiters
