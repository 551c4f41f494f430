"""What a fleet hands back."""

from dataclasses import dataclass, field
from typing import Any

from envfleet.wire.messages import text_of


@dataclass(frozen=True, slots=True)
class Tool:
    """A tool as the model is told of it. `input_schema` is the JSON Schema of its arguments."""

    name: str
    description: str
    input_schema: dict[str, Any]


@dataclass(slots=True)
class Result:
    """What a tool call gave.

    `content` is MCP's list of blocks, and `structured` the value behind them, if any. `is_error` says that the model
    made a mistake, and `done` that the episode is over. `queued` is the seconds spent behind the rollout's other calls.
    """

    content: list[dict[str, Any]]
    is_error: bool
    done: bool
    structured: Any
    queued: float
    running: float
    # For the adapters. It is None where `structured` is a hosted framework's outcome, which holds the reward.
    structured_for_model: Any = field(default=None, repr=False, compare=False)

    @property
    def text(self) -> str:
        """The text blocks of `content`, a line apart."""
        return text_of(self.content)
