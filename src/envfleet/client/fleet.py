"""A fleet as a trainer sees it."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from envfleet.client.connection import Session
from envfleet.client.renewer import Keeper
from envfleet.client.results import Tool
from envfleet.client.rollout import Opening, Rollout
from envfleet.errors import SpecError

_CLOSE_TIMEOUT = 10


class Fleet:
    def __init__(self, session: Session) -> None:
        self.url = session.url
        self._session = session
        self._rollouts: dict[str, Rollout] = {}
        self._keeper = Keeper(session.endpoint, self._rollouts)

    def __repr__(self) -> str:
        return f"<Fleet at {self.url}, {len(self._rollouts)} open>"

    async def tools(self) -> list[Tool]:
        tools = (await self._session.request("describe"))["tools"]
        return [Tool(tool["name"], tool["description"], tool["input_schema"]) for tool in tools]

    async def system_prompt(self) -> str:
        return str((await self._session.request("describe"))["system_prompt"])

    async def status(self) -> dict[str, Any]:
        return await self._session.request("status") | {"url": self.url}

    def rollout(self, task: Any = None, *, wait: float = 600) -> Opening:
        """`task` goes to the environment's setup, as `{}` if it is None. `wait` is the longest wait for a slot."""
        rollout = Rollout(self, wait)
        return Opening(rollout, lambda: rollout._open(task))

    async def group_reward(
        self,
        rollouts: Sequence[Rollout],
        completions: Sequence[Any],
        ground_truths: Sequence[Any],
        extra: dict[str, Any] | None = None,
    ) -> list[dict[str, float]]:
        """The environment's joint scores, one dict for each rollout. They are computed on the first one's server."""
        if not len(rollouts) == len(completions) == len(ground_truths):
            raise SpecError(
                f"There are {len(rollouts)} rollouts, {len(completions)} completions and {len(ground_truths)} truths.",
                hint="Give one of each for every rollout.",
            )
        if not rollouts:
            return []

        async def alive(rollout: Rollout) -> str:
            await rollout._surviving(lambda life: self._session.request("touch", life))
            return rollout._life

        # A lost rollout must not be ranked against the others.
        lives = await asyncio.gather(*map(alive, rollouts))
        body = {"completions": list(completions), "ground_truths": list(ground_truths), "extra": extra}
        reply = await rollouts[0]._surviving(
            lambda life: self._session.request("group_reward", life, body | {"rollouts": lives})
        )
        for rollout, life in zip(rollouts, lives, strict=True):
            rollout._log(reply["logs"].get(life, []))
        scores: list[dict[str, float]] = reply["scores"]
        return scores

    async def close(self) -> None:
        """Close the rollouts opened here, and the connection. The fleet stays up."""
        self._keeper.stop()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_TIMEOUT):
                    await asyncio.gather(*(rollout.close() for rollout in list(self._rollouts.values())))
        finally:
            await self._session.close()
