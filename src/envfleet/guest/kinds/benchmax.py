"""A subclass of benchmax's `BaseEnv`, from a source file or from one of benchmax's own bundles."""

import importlib
import inspect
import pickle
from pathlib import Path
from typing import Any

from envfleet import hosted_layout
from envfleet.environment import log_env
from envfleet.errors import SpecError
from envfleet.guest import values
from envfleet.guest.contract import unknown_tool
from envfleet.guest.interface import Episode, Kind
from envfleet.guest.kinds import scripts


def load(folder: Path) -> Kind:
    """The environment in a folder."""
    with scripts.naming_missing_modules():
        capture_logs()
        if found := hosted_layout.benchmax_bundle(folder):
            return _unpickled(found[0], found[2])
        script = hosted_layout.benchmax_script(folder)
        assert script
        return BenchmaxKind(_only_class(script), {})


def capture_logs() -> None:
    """Make benchmax's `log_env` reach the rollout's result too. This must come before the user's code imports it."""
    tracking: Any = importlib.import_module("benchmax.envs.tracking")
    base_env: Any = importlib.import_module("benchmax.envs.base_env")
    theirs = tracking.log_env

    def log_to_both(rollout_id: str, message: str, *args: Any, **kwargs: Any) -> None:
        log_env(rollout_id, str(message))
        theirs(rollout_id, message, *args, **kwargs)

    tracking.log_env = base_env.log_env = log_to_both


def _unpickled(file: Path, metadata: dict[str, Any]) -> Kind:
    scripts.require_python(metadata.get("python_version", "unknown"))
    scripts.search_first(file.parent)
    args = metadata.get("constructor_args") or {}
    if metadata.get("constructor_args_pickled"):
        arguments = file.with_suffix(".args.pkl")
        if not arguments.is_file():
            raise SpecError(f"The bundle's arguments are in {arguments.name}, which is not in the folder.")
        args = pickle.loads(arguments.read_bytes())
    return BenchmaxKind(pickle.loads(file.read_bytes()), args)


def _only_class(script: Path) -> type:
    from benchmax.envs.base_env import BaseEnv

    module = scripts.run(script)
    seen = {value for value in vars(module).values() if inspect.isclass(value) and issubclass(value, BaseEnv)}
    usable = {cls for cls in seen if not inspect.isabstract(cls)}
    usable = {cls for cls in usable if cls.__module__ == module.__name__} or usable
    leaves = [cls for cls in usable if not any(cls in other.__mro__[1:] for other in usable)]
    if len(leaves) != 1:
        names = ", ".join(sorted(cls.__name__ for cls in leaves)) or "none"
        raise SpecError(
            f"{script.name} must hold one BaseEnv with list_tools, run_tool and compute_reward, and holds: {names}.",
            hint=f"Add an {hosted_layout.CLASS_FILE} that imports benchmax and the one class to serve.",
        )
    return leaves[0]


class BenchmaxKind(Kind):
    """A benchmax environment. One instance serves all of a process's rollouts, and is shut down after the last."""

    def __init__(self, cls: type, args: dict[str, Any]) -> None:
        if any(base.__name__ == "ParallelMcpEnv" for base in cls.__mro__):
            raise SpecError(
                f"{cls.__name__} is a ParallelMcpEnv, which would provision servers of its own.",
                hint="Point `env` at its workdir: the folder with mcp_config.yaml.",
            )
        try:
            inspect.signature(cls).bind(**args)
        except TypeError as error:
            raise SpecError(f"{cls.__name__}(): {error}.", hint="Give arguments with envfleet.bundle.") from None
        self._cls, self._args = cls, args
        self._env: Any = None
        self._users = 0

    def borrow(self) -> Any:
        """The shared instance, made if there is none, for a rollout that must `give_back` when it ends."""
        if self._env is None:
            self._env = self._cls(**self._args)
        self._users += 1
        return self._env

    async def give_back(self) -> None:
        """End one use of the shared instance, and shut it down if that was the last."""
        self._users -= 1
        if not self._users:
            env, self._env = self._env, None
            await env.shutdown()

    async def describe(self) -> dict[str, Any]:
        env = self.borrow()
        try:
            tools = [
                {
                    "name": tool.name,
                    "description": tool.description or "",
                    "input_schema": tool.input_schema or {"type": "object", "properties": {}},
                    "order": "plain",
                }
                for tool in await env.list_tools()
            ]
            return {"tools": tools, "system_prompt": await env.get_system_prompt() or ""}
        finally:
            await self.give_back()

    def episode(self, rollout: str, workspace: Path) -> Episode:
        return _Episode(self, rollout)


def _others(extra: dict[str, Any]) -> dict[str, Any]:
    """Trainers pass whole dataset rows as `extra`, and a column may be named like a positional argument."""
    taken = ("rollout_id", "completion", "ground_truth")
    return {name: value for name, value in extra.items() if name != "self" and name.removesuffix("s") not in taken}


class _Episode(Episode):
    """One rollout's session with the environment."""

    def __init__(self, kind: BenchmaxKind, rollout: str) -> None:
        self._kind, self._rollout = kind, rollout
        self._env: Any = None
        self._tools: list[str] = []

    async def setup(self, task: Any) -> None:
        if not isinstance(task, dict | None):
            raise TypeError("The task holds the keyword arguments of init_rollout, so it must be an object.")
        self._env = self._kind.borrow()
        self._tools = [tool.name for tool in await self._env.list_tools()]
        await self._env.init_rollout(self._rollout, **(task or {}))

    async def call(self, tool: str, args: dict[str, Any]) -> dict[str, Any]:
        if tool not in self._tools:
            return dict(unknown_tool(tool, self._tools))
        return values.result_with(await self._env.run_tool(self._rollout, tool, **args))

    async def reward(self, completion: Any, ground_truth: Any, extra: dict[str, Any]) -> Any:
        return await self._env.compute_reward(self._rollout, completion, ground_truth, **_others(extra))

    async def group_reward(
        self, rollouts: list[str], completions: list[Any], ground_truths: list[Any], extra: dict[str, Any]
    ) -> Any:
        return await self._env.compute_group_reward(rollouts, completions, ground_truths, **_others(extra))

    async def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            try:
                await env.release_rollout(self._rollout)
            finally:
                await self._kind.give_back()
