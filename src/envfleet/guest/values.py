"""What an environment's code returns, as JSON."""

import dataclasses
import enum
import inspect
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from envfleet.errors import RewardError


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, enum.Enum):
        return value.value
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if hasattr(value, "tolist"):
        return value.tolist()
    return sorted(value, key=repr) if isinstance(value, (set, frozenset)) else str(value)


encode = json.JSONEncoder(default=_plain, separators=(",", ":")).encode
_as_text = json.JSONEncoder(default=_plain, ensure_ascii=False).encode


def then(value: Any, finish: Callable[[Any], Any]) -> Any:
    """`finish(value)`, now or once the value has been awaited."""
    if not is_awaitable(value):
        return finish(value)

    async def later() -> Any:
        return finish(await value)

    return later()


def is_awaitable(value: Any) -> bool:
    """Whether a method gave a coroutine or a future, and not yet its value."""
    return hasattr(type(value), "__await__")


def tool_result(value: Any) -> dict[str, Any]:
    """What a tool returned, as a `contract.ToolResult`."""
    if value is None or isinstance(value, str):
        return {"content": [{"type": "text", "text": value or ""}]}
    if type(value) is int:
        return {"content": [{"type": "text", "text": str(value)}], "structured": value}
    blocks = value if isinstance(value, list) else [value]
    if any(_is_media(block) for block in blocks):
        return {"content": [block if _is_media(block) else tool_result(block)["content"][0] for block in blocks]}
    return {"content": [{"type": "text", "text": _as_text(value)}], "structured": value}


def result_with(value: Any, **fields: Any) -> dict[str, Any]:
    """A `tool_result` with some of its fields set."""
    return tool_result(value) | fields


def scores(value: Any) -> dict[str, float]:
    """What a reward returned, as scores by name. Raises `RewardError` unless all are finite numbers."""
    named = value if isinstance(value, Mapping) else {"reward": value}
    good = {str(name): float(score) for name, score in named.items() if _is_finite(score)}
    if len(good) < len(named):
        bad = ", ".join(f"{name} = {score!r:.60}" for name, score in named.items() if str(name) not in good)
        raise RewardError(f"The reward gave {bad}.", hint="A score must be a finite number.", scores=good)
    return good


def accepted(function: Callable[..., Any], offered: dict[str, Any], if_named: dict[str, Any]) -> dict[str, Any]:
    """The keywords that a function takes. Those in `if_named` are not pressed on its `**kwargs`."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    named = {name: value for name, value in if_named.items() if name in parameters}
    return named | {name: value for name, value in offered.items() if takes_all or name in parameters}


def _is_media(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") in ("image", "audio") and {"data", "mimeType"} <= block.keys()


def _is_finite(score: Any) -> bool:
    try:
        return math.isfinite(score)
    except (TypeError, ValueError, OverflowError):
        return False
