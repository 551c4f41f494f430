"""The values that a trainer may send, and the text that it may be handed."""

import dataclasses
import enum
from collections.abc import Iterable
from typing import Any

from envfleet.errors import SpecError, printable

MAX_DEPTH = 500
_MAX_INTEGER_BITS = 14_000  # Python reads no integer of over 4,300 digits.
_PLAIN = frozenset([str, float, bool, type(None)])
_HINT = "Send dicts with text keys, lists, text, numbers, booleans or None."


class _Unsendable(Exception):
    """What is wrong with a value. Each container that it passes through adds its step, innermost first."""

    def __init__(self, what: str) -> None:
        self.what = what
        self.steps: list[str] = []


def check_value(value: object, name: str, max_depth: int = MAX_DEPTH) -> None:
    """Refuse, with its path, any part of a value that the environment would get as something else.

    A tuple counts as a list, a dataclass as a dict and an enum as its value.
    """
    if type(value) in _PLAIN or (type(value) is dict and _is_flat(value)):
        return
    try:
        _check(value, max_depth)
    except _Unsendable as error:
        path = name + "".join(reversed(error.steps))
        shown = path if len(path) <= 200 else f"{path[:200]}..."
        raise SpecError(f"{shown} is not JSON: it {error.what}.", hint=_HINT) from None


def _is_flat(value: dict[object, object]) -> bool:
    """Whether a dict holds only text keys and plain values, as the arguments of nearly every call do."""
    for key, member in value.items():
        is_plain = type(member) in _PLAIN or (type(member) is int and member.bit_length() <= _MAX_INTEGER_BITS)
        if not is_plain or type(key) is not str:
            return False
    return True


def _check(value: object, levels_left: int) -> None:
    for step, member in _members(value, levels_left):
        if type(member) not in _PLAIN and not (type(member) is int and member.bit_length() <= _MAX_INTEGER_BITS):
            try:
                _check(member, levels_left - 1)
            except _Unsendable as error:
                error.steps.append(f"[{step!r}]")
                raise


def _members(value: object, levels_left: int) -> Iterable[tuple[object, object]]:
    """What a value holds, each with its key or index."""
    if isinstance(value, dict) and levels_left:
        for key in value:
            if not isinstance(key, str):
                raise _Unsendable(f"has the key {key!r:.60}, which is not text")
        return value.items()
    if type(value) is int:
        if value.bit_length() > _MAX_INTEGER_BITS:
            raise _Unsendable(f"is an integer of over {_MAX_INTEGER_BITS:,} bits")
        return ()
    if not levels_left:
        raise _Unsendable("is nested too deeply, or holds itself")
    if isinstance(value, list | tuple):
        return enumerate(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, enum.Enum):
        return [("value", value.value)]
    raise _Unsendable(f"is of type {type(value).__name__}")


def printable_all(value: Any) -> Any:
    """A JSON value with lone surrogates escaped in all of its text, so that it can be encoded and tokenized."""
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, dict):
        return {printable(key): printable_all(member) for key, member in value.items()}
    if isinstance(value, list):
        return [printable_all(member) for member in value]
    return value
