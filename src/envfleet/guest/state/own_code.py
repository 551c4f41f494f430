"""Tells an environment's own code from its libraries, and reads and writes the variables that this code keeps."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

# What holds variables: a module's globals or another dict, a class, or a function with its defaults and closure.
Scope = dict[str, Any] | type | FunctionType
_DEFAULTS = {"(defaults)": "__defaults__", "(keyword defaults)": "__kwdefaults__"}


class OwnCode:
    """The code in an environment's folder, and that which a bundle brought in its pickle."""

    def __init__(self, folder: str) -> None:
        self._folder = f"{folder}/"

    def modules(self) -> dict[str, dict[str, Any]]:
        """The globals of its modules that have been imported, by their names."""
        scopes = {name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items())}
        return {name: scope for name, scope in scopes.items() if self._is_in_folder(scope)}

    def has_globals(self, scope: dict[str, Any]) -> bool:
        """Whether code with these globals is its own. A bundle's functions have globals that are no module's."""
        module = sys.modules.get(str(scope.get("__name__")))
        return self._is_in_folder(scope) or ("__package__" in scope and getattr(module, "__dict__", None) is not scope)

    def defines(self, item: object) -> bool:
        """Whether this is one of its own functions or classes."""
        if type(item) is FunctionType:
            return self.has_globals(item.__globals__)
        if not isinstance(item, type):
            return False
        module = sys.modules.get(item.__module__)
        return module is None or item.__module__ == "__main__" or self._is_in_folder(vars(module))

    def is_run_by(self, target: object) -> bool:
        """Whether calling this runs one of its own functions."""
        return any(map(self.defines, functions_in(target)))

    def _is_in_folder(self, scope: Mapping[str, Any]) -> bool:
        return str(scope.get("__file__")).startswith(self._folder)


def is_code(item: object) -> bool:
    """Whether this is a module, a class, a function or a descriptor. A bound method is data, as its object is."""
    if isinstance(item, BuiltinFunctionType):
        return isinstance(item.__self__, ModuleType | type | None)
    is_descriptor = hasattr(type(item), "__get__") and not isinstance(item, MethodType | partial)
    return is_descriptor or isinstance(item, ModuleType | type)


def functions_in(item: object) -> Iterator[object]:
    """This, and the functions that it wraps."""
    yield item
    if isinstance(item, staticmethod | classmethod | MethodType):
        yield from functions_in(item.__func__)
    elif isinstance(item, cached_property | partial):
        yield from functions_in(item.func)
    elif isinstance(item, property):
        yield from (item.fget, item.fset, item.fdel)
    elif hasattr(type(item), "__get__") and (wrapped := getattr(item, "__dict__", {}).get("__wrapped__")):
        yield from functions_in(wrapped)


def variables(scope: Scope) -> dict[str, Any]:
    """What a scope holds now."""
    if not isinstance(scope, FunctionType):
        return dict(scope if isinstance(scope, dict) else vars(scope))
    found = {name: getattr(scope, attribute) for name, attribute in _DEFAULTS.items() if getattr(scope, attribute)}
    for name, cell in zip(scope.__code__.co_freevars, scope.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            found[name] = cell.cell_contents
    return found


def assign(scope: Scope, name: str, value: Any) -> None:
    """Set one of a scope's variables."""
    if isinstance(scope, dict):
        scope[name] = value
    elif isinstance(scope, type):
        type.__setattr__(scope, name, value)
    elif name in _DEFAULTS:
        setattr(scope, _DEFAULTS[name], value)
    else:
        _cell(scope, name).cell_contents = value


def delete(scope: Scope, name: str) -> None:
    """Remove one of a scope's variables."""
    if isinstance(scope, dict):
        del scope[name]
    elif isinstance(scope, type):
        type.__delattr__(scope, name)
    elif name in _DEFAULTS:
        setattr(scope, _DEFAULTS[name], None)
    else:
        del _cell(scope, name).cell_contents


def _cell(function: FunctionType, name: str) -> Any:
    return (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
