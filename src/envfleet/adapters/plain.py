"""Turns what datasets and trainers hand over into JSON values."""

import os
from collections.abc import Mapping
from typing import Any

from envfleet.errors import SpecError


def plain(value: Any, name: str) -> Any:
    """The value as dicts, lists, text, numbers and None. NumPy values become those, and paths and dates become text.

    Anything else is refused with its path, which starts with `name`.
    """
    try:
        return _plain(value, (name,))
    except RecursionError:
        raise SpecError(f"{name} is nested too deeply to be sent to a fleet, or holds itself.") from None


def _plain(value: Any, path: tuple[str | int, ...]) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # `str()` would give the name of an enum's member.
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, list | tuple):
        return [_plain(item, (*path, index)) for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        return {_key(key, path): _plain(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return _plain(os.fspath(value), path)
    for method in ("tolist", "isoformat"):
        # NumPy's widest numbers have no Python type, and convert to themselves.
        if hasattr(value, method) and type(converted := getattr(value, method)()) is not type(value):
            return _plain(converted, path)
    raise SpecError(
        f"{_spelled(path)} is of type {type(value).__name__}, which cannot be sent to a fleet.",
        hint="Turn it into JSON values.",
    )


def _key(key: Any, path: tuple[str | int, ...]) -> str:
    if not isinstance(key, str):
        raise SpecError(f"{_spelled(path)} has the key {key!r}, which is not text.", hint="Make every key a string.")
    return str.__str__(key)


def _spelled(path: tuple[str | int, ...]) -> str:
    name, *steps = path
    return str(name) + "".join(f"[{step!r}]" for step in steps)
