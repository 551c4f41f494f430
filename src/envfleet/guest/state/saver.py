"""Makes the parts of a snapshot from a class's rollout, and the rollout from the parts."""

import copyreg
import os
import pickle
import sys
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from envfleet.errors import Unsaveable
from envfleet.guest import contract, interface
from envfleet.guest.state import background, pickling, process
from envfleet.guest.state.own_code import OwnCode, Scope
from envfleet.guest.state.shared import Changes, SharedVariables

MAX_ATTRIBUTES = 32 * 2**20  # Bytes of the pickle of the instance's state and the variables that have changed.
MAX_SETTINGS = 2**20
_ROLLOUT_ID = object()  # Stands for the instance's `rollout_id`, which a fork does not keep.
_KEEPS_PATH = "holds its workspace's path, which only a sandbox can leave the same"


class InstanceEpisode(Protocol):
    """An episode that is an instance of a class."""

    instance: Any
    place: tuple[str, Path]  # Its rollout's id, and its workspace.

    @property
    def lasting_shell(self) -> Any:
        """Its `LastingShell`, or None."""

    def own_objects(self) -> dict[str, Any]:
        """What envfleet has put in the instance's attributes, by their names."""

    def take_instance(self, instance: Any) -> None:
        """Give an instance its rollout's id, workspace and shell."""

    def set_shell_aside(self) -> None:
        """Until the next call, have commands run in new shells."""


class ClassSaver(interface.Saver):
    """Saves one rollout of `cls`, which was made with `arguments`. It must be made before the instance is."""

    def __init__(
        self, episode: InstanceEpisode, cls: type, arguments: dict[str, Any], host: interface.SaverHost
    ) -> None:
        self._episode, self._cls, self._host = episode, cls, host
        self._code = OwnCode(host.folder)
        self._roots: dict[str, Scope] = {"class": cls, "args": arguments}
        self._shared = SharedVariables(self._code, self._roots, {})
        self._process = process.Process(host.variables)
        self._from_import = self._running()  # A new process starts these by itself.
        self._services: dict[object, str] = {}

    def changed_variables(self) -> list[str]:
        """The names of what the rollout has changed in `os.environ`."""
        return list(self._process.changed_variables())

    def mark_setup_done(self) -> None:
        self._services = self._running()

    def save(self, files_only: bool) -> interface.State:
        instance = self._episode.instance
        running = {} if files_only else self._running()
        self._episode.set_shell_aside()  # `__getstate__` must leave no trace in the model's.
        state = _state_of(instance)
        restarts = hasattr(self._cls, "__setstate__") and state is not None
        for each, words in running.items():
            if each not in self._from_import and not (restarts and each in self._services):
                raise Unsaveable(f"it has {words}")
        if type(state) is dict and state.get("rollout_id") == self._episode.place[0]:
            state = state | {"rollout_id": _ROLLOUT_ID}
        self._shared.name("self", instance)
        changes, names = self._shared.changes(files_only)
        names |= {id(item): f"self.{name}" for name, item in self._own_objects(_ROLLOUT_ID).items()}
        settings = self._process.settings(str(self._episode.place[1]), self._box_folder)
        parts: dict[contract.PartName, bytes] = {
            "attributes": self._pickle((state, changes), _named_values(state, changes), MAX_ATTRIBUTES, names),
            "globals": self._shared.first(),
            "process": self._pickle(settings, _named_settings(settings), MAX_SETTINGS, {}),
            "random": pickle.dumps(process.random_states()),
            "paths": pickle.dumps(self._paths),
        }
        if services := [words for each, words in running.items() if each not in self._from_import]:
            parts["services"] = min(services).encode()
        if (shell := self._episode.lasting_shell) is not None:
            parts["shell"] = shell.save(self._episode.place[1], self._paths)
        return interface.State(parts, restarts)

    def resume(self, parts: Mapping[str, bytes]) -> None:
        rollout, workspace = self._episode.place
        old_paths = pickle.loads(parts["paths"])
        if (contract.WORKSPACE in old_paths) != (contract.WORKSPACE in self._paths):
            raise Unsaveable("only one of its old node and its new one has a sandbox, so its paths would differ")
        moved = [old for old, new in zip(old_paths, self._paths, strict=True) if old != new]
        for path in moved:
            if os.fsencode(path) in parts["attributes"] + parts["process"]:
                raise Unsaveable(f"its state holds the path {path}, which the new node does not have")
        process.apply(pickle.loads(parts["process"]), str(workspace))
        self._episode.take_instance(instance := self._cls.__new__(self._cls))  # type: ignore[call-overload]
        self._shared.name("self", instance)
        find_shared = self._shared.take_first(parts["globals"], moved)
        own = {f"self.{name}": item for name, item in self._own_objects(rollout).items()}
        (state, changes), _ = pickling.load(
            parts["attributes"], lambda name: own[name] if name in own else find_shared(name)
        )
        self._shared.check_covers(changes)
        # The next snapshot must tell a new process of these changes too.
        noted, self._shared = self._shared, SharedVariables(self._code, self._roots, {"self": instance})
        noted.apply(changes)
        _set_state(instance, state)
        process.set_random_states(pickle.loads(parts["random"]))
        if (shell := self._episode.lasting_shell) is not None:
            shell.resume(parts["shell"], workspace, self._paths)
        self.mark_setup_done()
        if "services" in parts and self._services.keys() <= self._from_import.keys():
            raise Unsaveable(f"its setup left {parts['services'].decode()}, and `__setstate__` started none")

    @property
    def _box_folder(self) -> str | None:
        """The box's folder on the node, unless a sandbox hides it."""
        workspace = str(self._episode.place[1])
        return None if workspace == contract.WORKSPACE else os.path.dirname(workspace)

    @property
    def _paths(self) -> list[str]:
        """The folders that may have other paths in another box."""
        workspace = str(self._episode.place[1])
        return [self._box_folder or workspace, self._host.folder, sys.prefix]

    def _own_objects(self, rollout_id: object) -> dict[str, Any]:
        return self._episode.own_objects() | {"rollout_id": rollout_id}

    def _running(self) -> dict[object, str]:
        return background.running(self._code, self._host.loop())

    def _pickle(
        self, whole: Any, pieces: Iterator[tuple[str, Any]], limit: int, names: Mapping[int, Hashable]
    ) -> bytes:
        """Pickle `whole`. If that fails, raise `Unsaveable` for the one of its named `pieces` that is to blame."""
        unmovable = {self._box_folder, os.path.realpath(self._box_folder)} if self._box_folder else set()

        def dump(words: str, value: Any) -> bytes:
            try:
                data = pickling.dump(value, limit, self._shared.name_of, names)
            except pickling.TooLarge:
                raise Unsaveable(f"{words} is over the limit of {limit >> 20} MiB") from None
            except Exception as error:
                raise Unsaveable(f"{words} cannot be pickled ({error!s:.200})") from None
            if any(os.fsencode(folder) in data for folder in unmovable):
                raise Unsaveable(f"{words} {_KEEPS_PATH}")
            return data

        try:
            return dump("its state", whole)
        except Unsaveable:
            for words, value in pieces:
                dump(words, value)
            raise


def _state_of(instance: Any) -> Any:
    """An instance's state, as pickle takes it."""
    try:
        make, arguments, *rest = instance.__reduce_ex__(5)
    except Exception as error:
        raise Unsaveable(f"its `__getstate__` raised {error!r:.200}") from None
    if make is not copyreg.__newobj__ or len(arguments) > 1 or any(rest[1:]):  # type: ignore[attr-defined]
        raise Unsaveable("its class has a `__reduce__` of its own, or a built-in type for a base")
    return rest[0] if rest else None


def _set_state(instance: Any, state: Any) -> None:
    """Give an instance its state, as pickle does."""
    if state is None:
        return
    if hasattr(type(instance), "__setstate__"):
        instance.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    vars(instance).update(attributes or {})
    for name, value in slots.items():
        setattr(instance, name, value)


def _named_values(state: Any, changes: Changes) -> Iterator[tuple[str, Any]]:
    for attributes in state if isinstance(state, tuple) else [state]:
        if isinstance(attributes, dict):
            yield from ((f"its attribute `{name}`", value) for name, value in attributes.items())
    yield from ((f"`{scope}.{name}`", value) for (scope, name), value in changes.values.items())


def _named_settings(settings: process.Settings) -> Iterator[tuple[str, Any]]:
    yield from ((f"`os.environ[{name!r}]`", value) for name, value in settings.variables.items())
    yield "`sys.path`", settings.import_path
