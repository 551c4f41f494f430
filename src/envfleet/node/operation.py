"""One piece of work in a rollout: a request to its server, or what the agent itself does in its turn."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any, Literal, NamedTuple

from envfleet.guest import contract
from envfleet.node import outcomes
from envfleet.node import rollout_state as state
from envfleet.runtimes.server import Work
from envfleet.wire.protocol import Respond


class AgentWork(NamedTuple):
    """What the agent itself does in a rollout's turn. `name` is what an error calls it."""

    name: Literal["fork", "opening", "command", "solution", "snapshot"]
    run: Callable[[], Coroutine[Any, Any, outcomes.Reply]]


class Operation(state.Operation):
    """An operation, with what it takes to run it and to answer it."""

    __slots__ = (
        "arrived",
        "has_timeout",
        "internal_error",
        "packed",
        "reply",
        "request",
        "respond",
        "started",
        "timer",
        "work",
    )

    def __init__(
        self,
        request: contract.EpisodeRequest | AgentWork,
        order: contract.Order,
        timeout: float | None,
        respond: Respond,
    ) -> None:
        """With no `timeout`, it gets one as it starts, by when its task may have set one."""
        self.has_timeout, timeout = timeout is not None, timeout or 0.0
        if isinstance(request, AgentWork):
            super().__init__("fork" if request.name == "fork" else "play", order, timeout)
        else:
            super().__init__("setup" if request["method"] == "setup" else "play", order, timeout)
        self.request, self.respond = request, respond
        self.packed = b""  # A call as it arrived, for the record.
        self.arrived = self.started = time.monotonic()
        self.timer: asyncio.TimerHandle | None = None
        self.work: Work | None = None
        self.internal_error = False
        self.reply: outcomes.Reply | None = None

    @property
    def is_for_snapshot(self) -> bool:
        """Whether it is the balancer's own, and no request of the rollout's owner."""
        return isinstance(self.request, AgentWork) and self.request.name == "snapshot"

    def __str__(self) -> str:
        if isinstance(self.request, AgentWork):
            return f"The {self.request.name}"
        if self.request["method"] == "call":
            return f"The tool {self.request['tool'][:100]!r}"
        return f"The {self.request['method']}"
