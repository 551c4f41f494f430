"""The kind of environment that is a subclass of `envfleet.Environment`."""

import importlib
import inspect
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from envfleet import calls, schemas
from envfleet.environment import Environment
from envfleet.errors import SpecError
from envfleet.guest import contract, values
from envfleet.guest.interface import Episode, Kind, Saver, SaverHost, make_workspace

_OWN_ATTRIBUTES = ("_envfleet_", "_make_workspace")  # How their names begin.


def load(folder: Path) -> Kind:
    """The one subclass of `Environment` in the folder's environment.py."""
    module = importlib.import_module("environment")
    found = {item for item in vars(module).values() if isinstance(item, type) and issubclass(item, Environment)}
    found -= {base for each in found for base in each.__mro__[1:]} | {Environment}
    found = {each for each in found if each.__module__ == module.__name__} or found
    if len(found) != 1:
        names = ", ".join(sorted(each.__name__ for each in found)) or "none"
        raise SpecError(f"environment.py must hold one subclass of envfleet.Environment, and has {names}.")
    return ClassKind(found.pop())


class ClassKind(Kind):
    """A subclass of `Environment`, with an instance for each rollout. `arguments` are its constructor's."""

    copies = makes_workspace = True

    def __init__(self, cls: type[Environment], arguments: dict[str, Any] | None = None) -> None:
        self.cls, self.arguments = cls, arguments or {}
        self.sets_up_in_loop = inspect.iscoroutinefunction(cls.setup)
        self.lasting_shell = hasattr(cls, "shell_lasting") and _shell().is_lasting(cls)
        self.closes = cls.close is not Environment.close or self.lasting_shell
        members = {name: item for base in reversed(cls.__mro__[:-1]) for name, item in vars(base).items()}
        orders = {
            name: getattr(getattr(item, "__func__", item), "envfleet_order", None) for name, item in members.items()
        }
        self.orders = {name: order for name, order in orders.items() if isinstance(order, str)}
        self._shapes: dict[str, schemas.Shape] = {}
        self._blocking = {
            name
            for name in (*self.orders, "setup", "reward", "group_reward", "close")
            if not inspect.iscoroutinefunction(getattr(cls, name))
            and getattr(cls, name) is not getattr(Environment, name, None)
        }
        if cls.__init__ is not object.__init__ and not inspect.iscoroutinefunction(cls.setup):
            self._blocking.add("setup")  # The instance is made there.
        if self.lasting_shell and not inspect.iscoroutinefunction(cls.close):
            self._blocking.add("close")

    def shape(self, tool: str) -> schemas.Shape:
        """A tool's schema, and how its arguments are converted."""
        if tool not in self._shapes:
            self._shapes[tool] = schemas.of_call(inspect.getattr_static(self.cls, tool).__get__(self, self.cls))
        return self._shapes[tool]

    def describe(self) -> dict[str, Any]:
        tools = [
            {"name": name, "description": self._description(name), "order": order}
            | {"input_schema": self.shape(name).schema}
            for name, order in self.orders.items()
        ]
        return {"tools": tools, "system_prompt": self.cls.system_prompt}

    def episode(self, rollout: str, workspace: Path) -> Episode:
        return (_LastingShellEpisode if self.lasting_shell else _ClassEpisode)(self, rollout, workspace)

    def saver(self, episode: Episode, host: SaverHost) -> Saver:
        from envfleet.guest.state.saver import ClassSaver  # Here, so that other servers need not load it.

        assert isinstance(episode, _ClassEpisode)
        saver = ClassSaver(episode, self.cls, self.arguments, host)
        episode.changed_variables = saver.changed_variables
        return saver

    def blocks(self, method: str, tool: str = "") -> bool:
        return (tool if method == "call" else method) in self._blocking

    def _description(self, tool: str) -> str:
        text = inspect.getdoc(getattr(self.cls, tool)) or ""
        if self.lasting_shell and text == inspect.getdoc(_shell().ShellTools.bash):
            text = _shell().LASTING_DESCRIPTION
        return text


class _ClassEpisode(Episode):
    """One rollout's instance."""

    def __init__(self, kind: ClassKind, rollout: str, workspace: Path) -> None:
        self._kind, self.place = kind, (rollout, workspace)
        self.instance: Any = None
        self._box_tools: Any = None
        self.changed_variables: Callable[[], Iterable[str]] | None = None  # Its saver's, if it has one.

    @property
    def lasting_shell(self) -> Any:
        """The instance's `LastingShell`, or None."""
        return None

    def use_box_tools(self, client: Any) -> None:
        self._box_tools = client

    def setup(self, task: Any) -> Any:
        self.take_instance(self._kind.cls(**self._kind.arguments))
        return self.instance.setup(task)

    def take_instance(self, instance: Any) -> None:
        """Give an instance its rollout's id, workspace and shell."""
        self.instance = instance
        if self._box_tools is not None:
            _shell().act_in_box(self.instance, self._box_tools)
        if self._kind.cls.workspace is Environment.workspace and "workspace" not in vars(self.instance):
            self.instance.rollout_id, workspace = self.place
            self.instance._make_workspace = partial(make_workspace, workspace)
        else:  # The author's own attribute of that name hides ours.
            self.move(self.place[0], make_workspace(self.place[1]))

    def own_objects(self) -> dict[str, Any]:
        """What envfleet has put in the instance's attributes, by their names."""
        ours = {name: item for name, item in vars(self.instance).items() if name.startswith(_OWN_ATTRIBUTES)}
        return ours | {"workspace": self.place[1]}

    def set_shell_aside(self) -> None:
        """Until the next call, have commands run in new shells."""
        if self._box_tools is not None:
            self._box_tools.new_shells = True
        if self.lasting_shell is not None:
            self.lasting_shell.set_aside = True

    def move(self, rollout: str, workspace: Path) -> None:
        vars(self.instance).pop("_make_workspace", None)
        self.place = self.instance.rollout_id, self.instance.workspace = rollout, workspace

    def call(self, tool: str, args: dict[str, Any]) -> Any:
        self._use_new_shells(False)
        if tool not in self._kind.orders:
            return contract.unknown_tool(tool, self._kind.orders)
        try:
            args = self._kind.shape(tool).convert(args)
        except schemas.BadArguments as error:
            return contract.tool_error(f"Bad arguments for {tool}: {error}.")
        # Through the class, since an attribute that shares a tool's name would hide it.
        method = inspect.getattr_static(self._kind.cls, tool) if tool in vars(self.instance) else None
        bound = getattr(self.instance, tool) if method is None else method.__get__(self.instance, self._kind.cls)
        return values.then(bound(**args), values.tool_result)

    def reward(self, completion: Any, ground_truth: Any, extra: dict[str, Any]) -> Any:
        self._use_new_shells(True)
        return _call_with_extra(self.instance.reward, [completion, ground_truth], extra)

    def group_reward(
        self, rollouts: list[str], completions: list[Any], ground_truths: list[Any], extra: dict[str, Any]
    ) -> Any:
        self._use_new_shells(True)
        return _call_with_extra(self.instance.group_reward, [rollouts, completions, ground_truths], extra)

    def close(self) -> Any:
        return None if self.instance is None else self.instance.close()

    def _use_new_shells(self, for_reward: bool) -> None:
        """Rewards run their commands in new shells: in a lasting one, the model may have redefined any command."""
        if self._box_tools is not None:
            self._box_tools.new_shells = for_reward


class _LastingShellEpisode(_ClassEpisode):
    """An instance whose shell must end with it."""

    @property
    def lasting_shell(self) -> Any:
        return _shell().lasting_shell_of(self.instance)

    def take_instance(self, instance: Any) -> None:
        super().take_instance(instance)
        # An episode that is stuck in a call is dropped, and never closed.
        weakref.finalize(self, self.lasting_shell.close).atexit = False
        if self.changed_variables is not None:
            self.lasting_shell.keep_state(self.changed_variables)

    def _use_new_shells(self, for_reward: bool) -> None:
        super()._use_new_shells(for_reward)
        if for_reward:
            self.lasting_shell.set_aside_for_reward()
        else:
            self.lasting_shell.set_aside = False
            self.lasting_shell.latest_call = calls.current.get()

    def stop_waiting(self) -> None:
        if self.instance is not None:
            self.lasting_shell.kill_if_busy()

    def close(self) -> Any:
        if self.instance is None:
            return None
        shell = self.lasting_shell
        if inspect.iscoroutinefunction(self.instance.close):
            return self._close_async(shell.close)
        try:
            return super().close()
        finally:
            shell.close()

    async def _close_async(self, close_shell: Callable[[], None]) -> None:
        try:
            await self.instance.close()
        finally:
            close_shell()


def _shell() -> Any:
    """The shell toolset's module. Every loaded module makes each server dearer to fork, so it is loaded on use."""
    return importlib.import_module("envfleet.shell")


def _call_with_extra(method: Callable[..., Any], args: list[Any], extra: dict[str, Any]) -> Any:
    """Call a reward. Trainers pass whole dataset rows as `extra`, so the method gets only what it can take."""
    if extra:
        taken = {"self", *list(inspect.signature(method).parameters)[: len(args)]}
        extra = values.accepted(method, {name: value for name, value in extra.items() if name not in taken}, {})
    return method(*args, **extra)
