"""Environments written as classes. This runs in the environment's virtualenv, so it imports nothing of ours."""

import errno
import itertools
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, overload

_MAX_LINES = 1000
_MAX_LINE = 10_000
_MAX_ROLLOUTS = 100_000
_MAX_CAUSES = 100
_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM)
_Method = TypeVar("_Method", bound=Callable[..., Any])

# Lines from `log_env` by rollout, until a reply takes them along.
logged: dict[str, list[str]] = {}
# Faults from `note_fault` by rollout, until it closes.
noted_faults: dict[str, Exception] = {}


class Environment:
    """The base of an environment: tools and a reward. Each rollout gets an instance, and any method may be async."""

    system_prompt = ""
    rollout_id: str
    _make_workspace: Callable[[], Path]

    @cached_property
    def workspace(self) -> Path:
        """The rollout's own folder. On a shared server it is made on first use, since many a rollout needs none."""
        return self._make_workspace()

    def setup(self, task: Any) -> Any:
        """Prepare the rollout for its task. What this returns is the rollout's `observation`."""

    def reward(self, completion: Any, ground_truth: Any, **extra: Any) -> Any:
        """Scores by name, or one number."""
        return {}

    def group_reward(
        self, rollout_ids: list[str], completions: list[Any], ground_truths: list[Any], **extra: Any
    ) -> Any:
        """Scores by name for each rollout of a group."""
        return [{} for _ in rollout_ids]

    def close(self) -> Any:
        """Let go of anything outside the workspace."""


@overload
def tool(method: _Method, /) -> _Method: ...
@overload
def tool(
    *, concurrent: bool = False, exclusive: bool = False, terminal: bool = False
) -> Callable[[_Method], _Method]: ...
def tool(method: Any = None, /, *, concurrent: bool = False, exclusive: bool = False, terminal: bool = False) -> Any:
    """Offer a method to the model.

    Plain tools run one at a time, and `concurrent` ones overlap with those and each other. An `exclusive` one runs
    alone. A `terminal` one runs alone and ends the episode.
    """
    if concurrent and (exclusive or terminal):
        raise ValueError("A tool cannot be both concurrent and exclusive or terminal.")
    if terminal:
        order = "terminal"
    elif exclusive:
        order = "exclusive"
    else:
        order = "concurrent" if concurrent else "plain"

    def mark(method: Any) -> Any:
        getattr(method, "__func__", method).envfleet_order = order
        return method

    return mark if method is None else mark(method)


def log_env(rollout_id: str, message: object, commit: bool = False, flush_k: int = 0) -> None:
    """Add a line to a rollout's result. The last two arguments are benchmax's, and do nothing."""
    if len(logged) < _MAX_ROLLOUTS and len(lines := logged.setdefault(str(rollout_id), [])) < _MAX_LINES:
        lines.append(str(message)[:_MAX_LINE])


def note_fault(rollout_id: str, fault: Exception) -> None:
    """Have a fault sent in place of a rollout's results from now on, whatever its code goes on to return."""
    if len(noted_faults) < _MAX_ROLLOUTS:
        noted_faults.setdefault(str(rollout_id), fault)


def shortage_behind(error: BaseException) -> str | None:
    """The system's words for the lack of disk or memory that is this error, or led to it. None if there was none."""
    errors = [error]
    for each in itertools.islice(errors, _MAX_CAUSES):  # The list grows meanwhile.
        if isinstance(each, OSError) and each.errno in _SHORTAGES:
            return os.strerror(each.errno)
        if isinstance(each, BaseExceptionGroup):
            errors += each.exceptions
        if (cause := each.__cause__ or each.__context__) is not None:
            errors.append(cause)
    return None
