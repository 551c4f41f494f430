"""Pickles within a limit, in which objects that a new process has too stand as their names."""

import importlib
import io
import pickle
from collections.abc import Callable, Hashable, Mapping
from pathlib import PosixPath, PurePosixPath
from types import ModuleType
from typing import Any, NamedTuple

NameOf = Callable[[Any], Hashable | None]


class TooLarge(Exception):
    """A pickle is over its limit."""


class Pickled(NamedTuple):
    """A pickle, and the objects in it by the numbers that `load` gives their copies."""

    data: bytes
    objects: dict[int, Any]


def dump(value: Any, limit: int, name_of: NameOf, names_by_id: Mapping[int, Hashable] | None = None) -> bytes:
    """Pickle a value. `name_of` is not asked about built-in containers, which only `names_by_id` can name."""
    file = _LimitedFile(limit)
    pickler = _Pickler(file, name_of) if names_by_id is None else _NamingPickler(file, name_of, names_by_id)
    pickler.dump(value)
    return file.getvalue()


def dump_numbered(value: Any, limit: int, name_of: NameOf) -> Pickled:
    """As `dump`, with the objects that the value is made of."""
    pickler = _Pickler(file := _LimitedFile(limit), name_of)
    pickler.dump(value)
    return Pickled(file.getvalue(), dict(pickler.memo.copy().values()))


def load(data: bytes, find: Callable[[Any], Any]) -> tuple[Any, dict[int, Any]]:
    """A pickle's value, and its objects by number. `find` gives the object that has a name."""
    unpickler = _Unpickler(data, find)
    return unpickler.load(), unpickler.memo.copy()


def named(name: Hashable) -> Any:
    """Stands in a pickle for the `find` of whoever loads it."""
    raise pickle.UnpicklingError(f"Only `load` can find {name!r}.")


class _LimitedFile(io.BytesIO):
    """Stops a pickle as soon as it is too large."""

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def write(self, data: Any) -> int:
        """Take the next piece, or raise `TooLarge`."""
        if self.tell() + memoryview(data).nbytes > self._limit:
            raise TooLarge
        return super().write(pickle.PickleBuffer(data).raw())


class _Pickler(pickle.Pickler):
    """Names what it can. It runs no Python code for built-in values, and so is quick."""

    def __init__(self, file: io.BytesIO, name_of: NameOf) -> None:
        super().__init__(file, protocol=5)
        self._name_of = name_of

    def reducer_override(self, item: Any) -> Any:
        """How to make an object again, where pickle's own way will not do."""
        if (name := self._name_of(item)) is not None:
            return named, (name,)
        if type(item) in (PosixPath, PurePosixPath):  # In one piece, so that a search of the pickle finds a folder.
            return type(item), (str(item),)
        if isinstance(item, ModuleType):
            return importlib.import_module, (item.__name__,)
        return NotImplemented


class _NamingPickler(_Pickler):
    """Looks up every object."""

    def __init__(self, file: io.BytesIO, name_of: NameOf, names_by_id: Mapping[int, Hashable]) -> None:
        super().__init__(file, name_of)
        self._names_by_id = names_by_id

    def persistent_id(self, item: Any) -> Hashable | None:
        """An object's name, if it has one."""
        return self._names_by_id.get(id(item))


class _Unpickler(pickle.Unpickler):
    """Turns names back into objects."""

    def __init__(self, data: bytes, find: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._find = find

    def persistent_load(self, name: Any) -> Any:
        """The object that `persistent_id` named."""
        return self._find(name)

    def find_class(self, module: str, name: str) -> Any:
        """A class or function by its name, with `find` in the place of `named`."""
        return self._find if (module, name) == (__name__, named.__name__) else super().find_class(module, name)
