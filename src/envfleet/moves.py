"""The tables of legal moves that the state machines keep to."""

from collections.abc import Collection, Mapping
from typing import TypeVar

_State = TypeVar("_State")


class IllegalMove(Exception):
    """A state machine was about to make a move that its table does not allow. This is always a bug of ours."""


def checked_move(table: Mapping[_State, Collection[_State]], old: _State, new: _State) -> _State:
    """Give `new`, if the table lists it among the states that may follow `old`."""
    if new not in table[old]:
        raise IllegalMove(f"{old!r} cannot be followed by {new!r}.")
    return new
