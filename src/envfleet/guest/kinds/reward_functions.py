"""The reward functions of a folder of MCP servers. They run apart from the tools, and reach them through the agent."""

import asyncio
import contextlib
import importlib
import inspect
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from envfleet.environment import log_env
from envfleet.errors import RewardError, SpecError
from envfleet.guest import values
from envfleet.guest.interface import Episode, Kind
from envfleet.guest.kinds.mcp_client import McpClient

_Functions = dict[str, Callable[..., Any]]


def load(folder: Path) -> Kind:
    """The reward functions in the folder's reward_fn.py."""
    return _RewardFunctions(folder)


class _RewardFunctions(Kind):
    """The tables of functions that reward_fn.py defines."""

    closes = False

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        module = importlib.import_module("reward_fn")
        self.single, self.group = _table(module, "reward_functions", None), _table(module, "group_reward_functions", {})
        self._prompt = getattr(module, "system_prompt", "")
        for function in (*self.single.values(), *self.group.values()):
            getattr(inspect.unwrap(function), "__globals__", {}).setdefault("log_env", log_env)

    def describe(self) -> dict[str, Any]:
        if any(b"mcp_client" in file.read_bytes() for file in self._folder.glob("*.py")):
            for name in ("mcp.types", "fastmcp.client.client"):  # Seen here, they are preloaded for every rollout.
                with contextlib.suppress(Exception):  # The reward may never import it.
                    importlib.import_module(name)
        return {"tools": [], "system_prompt": self._prompt}

    def episode(self, rollout: str, workspace: Path) -> Episode:
        return _Scoring(self, rollout, workspace)

    def blocks(self, method: str, tool: str = "") -> bool:
        functions = {"reward": self.single, "group_reward": self.group}.get(method)
        return functions is not None and not any(map(inspect.iscoroutinefunction, functions.values()))


class _Scoring(Episode):
    """One rollout, as its reward functions are told of it."""

    def __init__(self, kind: _RewardFunctions, rollout: str, workspace: Path) -> None:
        self._kind, self._rollout, self._workspace = kind, rollout, workspace
        self._task: Any = None

    def setup(self, task: Any) -> None:
        self._task = task

    def call(self, tool: str, args: dict[str, Any]) -> Any:
        raise NotImplementedError("The folder's tools are in its MCP servers.")

    def reward(self, completion: Any, ground_truth: Any, extra: dict[str, Any]) -> Any:
        given = {"completion": "" if completion is None else completion, "ground_truth": ground_truth}
        given |= {"workspace": self._workspace, "mcp_client": McpClient(self._rollout), "rollout_id": self._rollout}
        return self._run(self._kind.single, extra | given, values.scores)

    def group_reward(
        self, rollouts: list[str], completions: list[Any], ground_truths: list[Any], extra: dict[str, Any]
    ) -> Any:
        def by_rollout(columns: dict[str, Any]) -> list[dict[str, Any]]:
            for name, column in columns.items():
                if not hasattr(column, "__len__") or len(column) != len(rollouts):
                    raise RewardError(f"{name} gave {column!r:.60}.", hint="It must give a score for each rollout.")
            return [{name: column[row] for name, column in columns.items()} for row in range(len(rollouts))]

        given = {"rollout_ids": rollouts, "completions": completions, "ground_truths": ground_truths}
        return self._run(self._kind.group, extra | given, by_rollout)

    def _run(self, functions: _Functions, given: dict[str, Any], finish: Callable[[dict[str, Any]], Any]) -> Any:
        results: dict[str, Any] = {}
        for name, function in functions.items():
            try:
                results[name] = function(**values.accepted(function, given, {"task": self._task}))
            except Exception as error:
                results[name] = error
        waiting = {name: result for name, result in results.items() if values.is_awaitable(result)}

        async def later() -> Any:
            done = await asyncio.gather(*waiting.values(), return_exceptions=True)
            return finish(_unless_failed(results | dict(zip(waiting, done, strict=True))))

        return later() if waiting else finish(_unless_failed(results))


def _unless_failed(results: dict[str, Any]) -> dict[str, Any]:
    failed = {name: result for name, result in results.items() if isinstance(result, BaseException)}
    if not failed:
        return results
    try:
        scores = values.scores({name: result for name, result in results.items() if name not in failed})
    except RewardError as error:
        scores = error.scores
    raise RewardError(
        "; ".join(f"Reward {name!r} raised {error!r:.500}" for name, error in failed.items()) + ".",
        traceback="\n".join("".join(traceback.format_exception(error)) for error in failed.values()),
        scores=scores,
    )


def _table(module: Any, name: str, default: _Functions | None) -> _Functions:
    table = getattr(module, name, default)
    if not isinstance(table, dict) or not all(map(callable, table.values())):
        raise SpecError(f"reward_fn.py must define `{name}`, a dict from names to functions.")
    return table
