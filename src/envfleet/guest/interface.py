"""What a kind of Python environment provides. Any method here may return an awaitable instead of its value."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from envfleet.errors import RolloutLost


def make_workspace(path: Path) -> Path:
    """Make a rollout's folder, if the agent has not."""
    try:
        path.mkdir(exist_ok=True)
    except OSError as error:
        raise RolloutLost(f"The workspace could not be made: {error.strerror}.", reason="no_workspace") from None
    return path


class Episode(ABC):
    """One rollout's state."""

    @abstractmethod
    def setup(self, task: Any) -> Any:
        """Begin the episode, and give its first observation as any JSON value."""

    @abstractmethod
    def call(self, tool: str, args: dict[str, Any]) -> Any:
        """Run a tool, and give a `contract.ToolResult`. An exception other than a `FleetError` gives `is_error`."""

    @abstractmethod
    def reward(self, completion: Any, ground_truth: Any, extra: dict[str, Any]) -> Any:
        """Scores by name, or one number."""

    def group_reward(
        self, rollouts: list[str], completions: list[Any], ground_truths: list[Any], extra: dict[str, Any]
    ) -> Any:
        """Scores by name for each rollout."""
        return [{} for _ in rollouts]

    def ask(self, verb: str, body: Any) -> Any:
        """A request in the kind's own protocol. It has the rollout to itself, and gives any JSON value."""
        raise NotImplementedError(f"This kind of environment has no {verb!r} request.")

    def move(self, rollout: str, workspace: Path) -> None:
        """Become another rollout, in a copy of the process. Only a kind that `copies` is asked to."""
        raise NotImplementedError

    def use_box_tools(self, client: Any) -> None:  # noqa: B027
        """Before `setup`: the rollout has an image box, in which this `box_tools.BoxToolClient` acts."""

    def stop_waiting(self) -> None:  # noqa: B027
        """On a shared server, make a call that is under way come back, since `close` waits behind it."""

    def close(self) -> Any:  # noqa: B027
        """Let go of anything outside the workspace."""


class Kind(ABC):
    """An environment, loaded in one server. A shared server has many episodes of it."""

    # Whether its episodes have anything to do in `close`.
    closes = True
    # Whether a rollout can be forked by copying its process.
    copies = False

    makes_workspace = False  # Whether its episodes call `make_workspace` themselves, when they first need it.

    @abstractmethod
    def describe(self) -> Any:
        """`{tools: [{name, description, input_schema, order}], system_prompt}`, and any other JSON for its clients.

        `order` is plain, concurrent, exclusive or terminal.
        """

    @abstractmethod
    def episode(self, rollout: str, workspace: Path) -> Episode:
        """A new rollout's episode. It is not a coroutine: slow work belongs in `setup`."""

    def blocks(self, method: str, tool: str = "") -> bool:
        """Whether this method of an episode may block. If so, and other work may overlap, it gets a thread."""
        return False
