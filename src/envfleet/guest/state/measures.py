"""Tells, as far as that can be done, whether an object that cannot be pickled has changed."""

import contextlib
import gc
import hashlib
import inspect
from collections.abc import Iterable
from types import MemberDescriptorType
from typing import Any

from envfleet.guest.state import pickling
from envfleet.guest.state.own_code import OwnCode

_MAX_HELD = 16 * 2**20  # Bytes of the pickle of one thing that a generator or a slot holds.


def measure(value: Any, code: OwnCode) -> object:
    """A value that is the same in a new process, unless the object has changed."""
    kind = type(value)
    with contextlib.suppress(Exception):
        if inspect.isgenerator(value):
            frame = value.gi_frame
            return frame and (frame.f_lasti, _digests(gc.get_referents(value)))
        if hasattr(kind, "total_changes"):  # A connection of sqlite3.
            return value.total_changes, _database_in_memory(value)
        if code.defines(kind) and (slots := _slots_of(kind)):
            return _length(value), _digests(getattr(value, name, None) for name in slots)
    return _length(value)


def digest(data: bytes) -> bytes:
    """What stands for these bytes."""
    return hashlib.sha256(data).digest()


def _length(value: Any) -> int | None:
    with contextlib.suppress(Exception):
        return int(value.qsize()) if hasattr(type(value), "qsize") else len(value)
    return None


def _digests(items: Iterable[Any]) -> list[object]:
    found: list[object] = []
    for item in items:
        try:
            found.append(digest(pickling.dump(item, _MAX_HELD, lambda _: None)))
        except Exception:
            found.append(_length(item))
    return found


def _database_in_memory(connection: Any) -> bytes | None:
    with contextlib.suppress(Exception):  # An empty database cannot be serialized.
        cursor = connection.cursor()
        cursor.row_factory = None
        (_, _, file), *_ = cursor.execute("pragma database_list").fetchall()
        return None if file else digest(connection.serialize())
    return None


def _slots_of(kind: type) -> list[str]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member.__name__ for member in members if isinstance(member, MemberDescriptorType)]
