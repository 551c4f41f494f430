"""The variables that an environment's code keeps outside its instance: globals, class attributes and closures.

They are noted before `setup`. A snapshot holds them as they were then, and with the instance those that have changed.
An object that has not changed stands there as a name, so whatever was one object is one object again.
"""

import enum
import gc
import importlib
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
from envfleet.guest.state.measures import digest, measure
from envfleet.guest.state.own_code import OwnCode, Scope

MAX_VARIABLE = 16 * 2**20  # Bytes of one variable's pickle.
MAX_VARIABLES = 32 * 2**20
_SMALL = 2**16  # A variable of this size is followed even when a data set has taken all the room.
_MAX_COPIED = 8 * 2**20  # Of the variables as they were noted. The rest, the largest, stand in a snapshot as digests.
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
        self._too_large: list[str] = []  # The names of what could be altered, and is over the limits.
        self._different: list[Variable] = []  # Those that `take_first` could not make as they were.
        self._by_value: dict[int, _Group] = {}  # So that what several modules import takes room once.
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
            room, copied = _MAX_COPIED, set()
            for group in sorted(self._groups, key=lambda group: len(group.pickled)):
                if (room := room - len(group.pickled)) >= 0:
                    copied.add(id(group))
            groups = [
                (
                    list(each.values),
                    each.pickled if id(each) in copied else None,
                    digest(each.pickled),
                    len(each.objects),
                )
                for each in self._groups
            ]
            self._first = pickle.dumps((self._modules, groups, self._measures))
        return self._first

    def changes(self, files_only: bool = False) -> tuple[Changes, dict[int, Hashable]]:
        """What has changed since, and by their ids the names of the objects that have not.

        With `files_only`, a variable that is too large to follow is only measured.
        """
        if len(sys.modules) != self._module_count:
            self._note_new_modules({})
        if self._too_large and not files_only:
            limits = f"{MAX_VARIABLE >> 20} MiB each and {MAX_VARIABLES >> 20} MiB in all"
            raise Unsaveable(
                f"`{self._too_large[0]}` is over the limits for globals ({limits}), "
                "and the spec has no `snapshot.files_only`"
            )
        for name, measured in self._measures.items():
            if measure(self._objects[name], self._code) != measured:
                raise Unsaveable(f"`{name}` has changed, and cannot be pickled or is too large")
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
        for name, measured in measures.items():
            if name not in self._measures or self._measures[name] != measured:
                raise Unsaveable(f"`{name}` is not what it was, and could not be pickled")
        own = {tuple(group.values): group for group in self._groups}
        paths, objects = list(map(os.fsencode, moved)), dict(self._objects)

        def find(name: Hashable) -> Any:
            if name not in objects:
                if isinstance(name, tuple):  # An object of a group.
                    raise _not_as_it_was(groups[name[0]][0][0])
                raise Unsaveable(f"its state refers to {name!r}, which the new process does not have")
            return objects[name]

        for place, (keys, pickled, digested, count) in enumerate(groups):
            group, has_moved = own.get(tuple(keys)), any(path in (pickled or b"") for path in paths)
            if group is not None and (digest(group.pickled) == digested or (has_moved and len(group.objects) == count)):
                numbered = group.objects
            elif pickled is None:
                self._different += keys
                continue
            elif has_moved:
                raise Unsaveable(f"`{'.'.join(keys[0])}` holds a path that the new node does not have")
            else:
                values, numbered = pickling.load(pickled, find)
                self.apply(Changes(dict(zip(keys, values, strict=True)), []))
            objects |= {(place, number): item for number, item in numbered.items()}
        return find

    def check_covers(self, changes: Changes) -> None:
        """Raise `Unsaveable` unless these changes replace each variable that `take_first` left different."""
        for variable in self._different:
            if variable not in changes.values and variable not in changes.deleted:
                raise _not_as_it_was(variable)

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
        self._by_value.clear()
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
            if issubclass(item, enum.Enum):  # Its attributes are its members, and its library's tables of them.
                for member in item.__members__.values():
                    self.name(f"{label}.{member.name}", member)
                    self._add_scope(f"{label}.{member.name}", vars(member))
            else:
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
            if not self._is_data(value) or _is_pythons(name) or id(value) in self._names:
                continue
            try:
                if id(value) not in self._by_value:
                    self._by_value[id(value)] = self._group_of_one(label, name, value)
                    self._room -= len(self._by_value[id(value)].pickled)
                groups.append(self._by_value[id(value)]._replace(values={(label, name): value}))
            except Exception as error:
                self._add_unpickled(f"{label}.{name}", value, error)
        return groups

    def _is_data(self, value: Any) -> bool:
        """An object of one of its own classes is, though it be a descriptor."""
        return not own_code.is_code(value) or (
            not isinstance(value, type | ModuleType) and self._code.defines(type(value))
        )

    def _group_of_one(self, label: str, name: str, value: Any) -> _Group:
        limit = min(MAX_VARIABLE, max(self._room, _SMALL))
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
            except Exception as error:
                self._add_unpickled(f"{label}.{name}[{key!r}]", item, error)
        return self._group_of({(label, name): value}, limit)

    def _add_unpickled(self, label: str, value: Any, error: Exception) -> None:
        self.name(label := _unused(label, self._objects), value)
        if self._code.defines(type(value)) and hasattr(value, "__dict__"):
            self._add_definition(type(value))
            self._add_scope(label, vars(value))
        elif isinstance(value, SimpleNamespace | threading.local):
            self._add_scope(label, vars(value))
        if type(value) is dict and len(value) <= _MAX_ITEMS and all(type(key) is str for key in value):
            self._add_scope(label, value)
            return
        self._measures[label] = measure(value, self._code)
        if isinstance(error, pickling.TooLarge) and not _is_constant(value):
            self._too_large.append(label)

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


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_constant, value))
    return type(value) in (str, bytes, int, float, complex, bool, type(None))


def _not_as_it_was(variable: Variable) -> Unsaveable:
    return Unsaveable(f"`{'.'.join(variable)}` is not what it was when it was first imported, and is too large to copy")


def _is_pythons(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def _unused(label: str, taken: Mapping[Any, Any]) -> str:
    unused, number = label, 1
    while unused in taken:
        number += 1
        unused = f"{label}#{number}"
    return unused
