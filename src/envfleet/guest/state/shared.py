"""The variables that an environment's code keeps outside its instance: globals, class attributes and closures.

They are noted before `setup`. A snapshot holds them as they were then, and with the instance those that have changed.
An object that has not changed stands there as a name, so whatever was one object is one object again.
"""

import contextlib
import enum
import gc
import importlib
import inspect
import os
import pickle
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from envfleet.errors import Unsaveable
from envfleet.guest.state import own_code, pickling
from envfleet.guest.state.own_code import OwnCode, Scope

MAX_VARIABLE = 2**20  # Bytes of one variable's pickle. A larger one is only measured.
MAX_VARIABLES = 8 * 2**20
_MAX_ITEMS = 100  # Of a container that cannot be pickled, for them to be followed one by one.
_WITHOUT_IDENTITY = (str, bytes, tuple, frozenset, type, ModuleType, FunctionType, BuiltinFunctionType)

Variable = tuple[str, str]  # The name of a scope, and a name in it.


class Changes(NamedTuple):
    """The variables that have been assigned or altered, and those that have been deleted."""

    values: dict[Variable, Any]
    deleted: list[Variable]


class _Group(NamedTuple):
    """Variables that share objects, and so are pickled together. `objects` are those that could be altered."""

    values: dict[Variable, Any]
    pickled: bytes
    objects: dict[int, Any]
    links: list[int]


class SharedVariables:
    """Those of one process. `roots` are scopes besides its modules, and `given` are objects that have names."""

    def __init__(self, code: OwnCode, roots: Mapping[str, Scope], given: Mapping[str, Any]) -> None:
        self._code = code
        self._scopes: dict[str, tuple[Scope, dict[str, Any]]] = {}  # Each with what it held when it was noted.
        self._noted: set[int] = set()
        self._unread: deque[str] = deque()
        self._objects: dict[Hashable, Any] = {}  # What a new process has too, by name.
        self._names: dict[int, Hashable] = {}
        self._groups: list[_Group] = []
        self._measures: dict[str, object] = {}  # Of the objects that cannot be pickled, by name.
        self._modules: list[str] = []
        self._module_count = 0
        self._room = MAX_VARIABLES
        self._first: bytes | None = None
        for name, item in {**_libraries_objects(), **given}.items():
            self.name(name, item)
        self._note_new_modules(roots)

    def name(self, name: str, item: Any) -> None:
        """Have an object stand in pickles as this name."""
        self._objects[name], self._names[id(item)] = item, name

    def name_of(self, item: Any) -> Hashable | None:
        """An object's name, if it has one."""
        return self._names.get(id(item))

    def first(self) -> bytes:
        """The variables as they were noted."""
        if self._first is None:
            groups = [(list(group.values), group.pickled, len(group.objects)) for group in self._groups]
            self._first = pickle.dumps((self._modules, groups, self._measures))
        return self._first

    def changes(self) -> tuple[Changes, dict[int, Hashable]]:
        """What has changed since, and by their ids the names of the objects that have not."""
        if len(sys.modules) != self._module_count:
            self._note_new_modules({})
        for name, measure in self._measures.items():
            if _measure(self._objects[name]) != measure:
                raise Unsaveable(f"`{name}` has changed, and cannot be pickled or is over {MAX_VARIABLE >> 20} MiB")
        found, names = self._assignments(), dict(self._names)
        touched = {*found.values, *found.deleted}
        for place, group in enumerate(self._groups):
            if touched.isdisjoint(group.values) and self._is_unaltered(group):
                names |= {id(item): (place, number) for number, item in group.objects.items()}
            else:
                found.values.update({key: value for key, value in group.values.items() if key not in touched})
        return found, names

    def take_first(self, first: bytes, moved: Iterable[str]) -> Callable[[Any], Any]:
        """Make the variables what `first` gave in another process. Returns what finds objects by that one's names.

        A variable that holds one of that node's `moved` paths stays as this node has it.
        """
        modules, groups, measures = pickle.loads(first)
        for module in modules:
            importlib.import_module(module)
        self._note_new_modules({})
        for name, measure in measures.items():
            if name not in self._measures or self._measures[name] != measure:
                raise Unsaveable(f"`{name}` is not what it was, and could not be pickled")
        own = {tuple(group.values): group for group in self._groups}
        paths, objects = list(map(os.fsencode, moved)), dict(self._objects)

        def find(name: Hashable) -> Any:
            if name not in objects:
                raise Unsaveable(f"its state refers to {name!r}, which the new process does not have")
            return objects[name]

        for place, (keys, pickled, count) in enumerate(groups):
            group, has_moved = own.get(tuple(keys)), any(path in pickled for path in paths)
            if group is not None and (group.pickled == pickled or (has_moved and len(group.objects) == count)):
                numbered = group.objects
            elif has_moved:
                raise Unsaveable(f"`{'.'.join(keys[0])}` holds a path that the new node does not have")
            else:
                values, numbered = pickling.load(pickled, find)
                self.apply(Changes(dict(zip(keys, values, strict=True)), []))
            objects |= {(place, number): item for number, item in numbered.items()}
        return find

    def apply(self, changes: Changes) -> None:
        """Make these changes."""
        for (scope, name), value in changes.values.items():
            own_code.assign(self._scopes[scope][0], name, value)
        for scope, name in changes.deleted:
            own_code.delete(self._scopes[scope][0], name)

    def _assignments(self) -> Changes:
        found = Changes({}, [])
        for label, (scope, before) in self._scopes.items():
            now = own_code.variables(scope)
            for name, value in now.items():
                if (name not in before or before[name] is not value) and not _is_pythons(name):
                    found.values[label, name] = value
            found.deleted.extend((label, name) for name in before if name not in now and not _is_pythons(name))
        return found

    def _is_unaltered(self, group: _Group) -> bool:
        if not group.objects:
            return True
        if _links_among(group.objects) != group.links:
            return False
        try:
            return pickling.dump(list(group.values.values()), len(group.pickled), self.name_of) == group.pickled
        except Exception:  # Saving it will say why.
            return False

    def _note_new_modules(self, roots: Mapping[str, Scope]) -> None:
        self._module_count = len(sys.modules)
        modules = {name: scope for name, scope in self._code.modules().items() if name not in self._modules}
        self._modules += modules
        alone: list[_Group] = []
        # One at a time, so that names are the same whether a module was imported early or late.
        for label, scope in [*roots.items(), *modules.items()]:
            if isinstance(scope, type):
                self._add_definition(scope)
            else:
                self._add_scope(label, scope)
            while self._unread:
                alone += self._read_scope(self._unread.popleft())
        self._groups += [self._group_of(values, 2 * MAX_VARIABLES) for values in _sharing_objects(alone)]
        if modules:
            self._first = None

    def _add_scope(self, label: str, scope: Scope) -> None:
        if id(scope) not in self._noted:
            self._noted.add(id(scope))
            label = _unused(label, self._scopes)
            self._scopes[label] = scope, own_code.variables(scope)
            self._unread.append(label)

    def _add_definition(self, item: Any) -> None:
        """Name a function or a class, since pickle cannot find a lambda or a bundle's class, and follow its scopes."""
        if id(item) in self._names:
            return
        self.name(label := _unused(f"{item.__module__}.{item.__qualname__}", self._objects), item)
        if isinstance(item, type):
            if not issubclass(item, enum.Enum):  # Its attributes are its members, and its library's tables of them.
                self._add_scope(label, item)
            for base in filter(self._code.defines, item.__bases__):
                self._add_definition(base)
            return
        self._add_scope(f"{item.__globals__.get('__name__')}", item.__globals__)
        if vars(item):
            self._add_scope(label, vars(item))
        # What a dataclass generates has its library's markers for defaults.
        if own_code.variables(item) and item.__code__.co_filename != "<string>":
            self._add_scope(label, item)

    def _name_adding(self, item: Any) -> Hashable | None:
        if self._code.defines(item):
            self._add_definition(item)
        return self.name_of(item)

    def _read_scope(self, label: str) -> list[_Group]:
        """Follow a scope's code, and give a group for each of its variables that can be pickled."""
        groups = []
        for name, value in self._scopes[label][1].items():
            for function in own_code.functions_in(value):
                self._name_adding(function)
            if own_code.is_code(value) or _is_pythons(name) or id(value) in self._names:
                continue
            try:
                groups.append(self._group_of_one(label, name, value))
                self._room -= len(groups[-1].pickled)
            except Exception:
                self._add_unpickled(f"{label}.{name}", value)
        return groups

    def _group_of_one(self, label: str, name: str, value: Any) -> _Group:
        limit = min(MAX_VARIABLE, self._room // 2)  # So that a data set leaves room for the small variables after it.
        try:
            return self._group_of({(label, name): value}, limit)
        except pickling.TooLarge:
            raise
        except Exception:
            if not (items := _items_to_follow(value)):
                raise
        for key, item in items:
            try:
                pickling.dump(item, limit, self._name_adding)
            except Exception:
                self._add_unpickled(f"{label}.{name}[{key!r}]", item)
        return self._group_of({(label, name): value}, limit)

    def _add_unpickled(self, label: str, value: Any) -> None:
        self.name(label := _unused(label, self._objects), value)
        if self._code.defines(type(value)) and hasattr(value, "__dict__"):
            self._add_definition(type(value))
            self._add_scope(label, vars(value))
        elif isinstance(value, SimpleNamespace | threading.local):
            self._add_scope(label, vars(value))
        if type(value) is dict and len(value) <= _MAX_ITEMS and all(type(key) is str for key in value):
            self._add_scope(label, value)
        else:
            self._measures[label] = _measure(value)

    def _group_of(self, values: dict[Variable, Any], limit: int) -> _Group:
        listed = list(values.values())
        pickled = pickling.dump_numbered(listed, limit, self._name_adding)
        objects = {
            number: item
            for number, item in pickled.objects.items()
            if item is not listed and not isinstance(item, _WITHOUT_IDENTITY) and id(item) not in self._names
        }
        return _Group(values, pickled.data, objects, _links_among(objects))


def _sharing_objects(groups: list[_Group]) -> list[dict[Variable, Any]]:
    """The variables of these groups, with those together that have an object in common."""
    leaders = list(range(len(groups)))

    def leader_of(place: int) -> int:
        while leaders[place] != place:
            place = leaders[place]
        return place

    first_holders: dict[int, int] = {}
    for place, group in enumerate(groups):
        for other in {first_holders.setdefault(id(item), place) for item in group.objects.values()}:
            earlier, later = sorted((leader_of(other), leader_of(place)))
            leaders[later] = earlier
    joined: dict[int, dict[Variable, Any]] = {}
    for place, group in enumerate(groups):
        joined.setdefault(leader_of(place), {}).update(group.values)
    return list(joined.values())


def _links_among(objects: dict[int, Any]) -> list[int]:
    """The ids by which these objects refer to each other. A pickle does not show that an equal one has replaced one."""
    ids = set(map(id, objects.values()))
    return list(filter(ids.__contains__, map(id, gc.get_referents(*objects.values()))))


def _items_to_follow(value: Any) -> list[tuple[object, Any]]:
    """The keys and items of a small list, tuple or dict. A dict of names is a scope instead."""
    if type(value) not in (list, tuple, dict) or len(value) > _MAX_ITEMS:
        return []
    if type(value) is not dict:
        return list(enumerate(value))
    return list(value.items()) if all(type(key) is int for key in value) else []


def _libraries_objects() -> dict[str, Any]:
    """What `from random import choice` and the like refer to. A copy of one would be cut off from its library."""
    found = {"random": random.seed.__self__, "os.environ": os.environ, "sys.path": sys.path}  # type: ignore[attr-defined]
    if (generators := sys.modules.get("numpy.random.mtrand")) is not None:
        found["numpy.random"] = generators._rand
    return found | {"sys.modules": sys.modules}


def _measure(value: Any) -> object:
    """The little that can be told of whether an object that cannot be pickled has changed."""
    kind = type(value)
    with contextlib.suppress(Exception):
        if inspect.isgenerator(value):
            return inspect.getgeneratorstate(value)
        if hasattr(kind, "total_changes"):  # A connection of sqlite3.
            return value.total_changes
        return value.qsize() if hasattr(kind, "qsize") else len(value)
    return None


def _is_pythons(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def _unused(label: str, taken: Mapping[Any, Any]) -> str:
    unused, number = label, 1
    while unused in taken:
        number += 1
        unused = f"{label}#{number}"
    return unused
