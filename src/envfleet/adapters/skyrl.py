"""A fleet as a SkyRL text environment."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from skyrl_gym.envs import registration
from skyrl_gym.envs.base_text_env import BaseTextEnv

from envfleet import faults
from envfleet.adapters.hermes import ParsedCall, parse_calls, with_tool_prompt
from envfleet.adapters.lazy_fleet import LazyFleet, shared_fleet
from envfleet.adapters.trainer_rollout import DatasetRow, TrainerRollout, completion_form
from envfleet.chat import ChatMessage, opening_messages, text_for_model
from envfleet.defaults import SLOT_WAIT
from envfleet.errors import FleetBusy, SpecError

__all__ = ["FleetTextEnv", "register"]

MAX_TURNS = 8
MAX_CALLS = 64  # In one turn.


def register(fleet: str | Path, id: str = "envfleet", **options: Any) -> None:
    """Make a fleet known to SkyRL under `id`, in the process that generates rollouts.

    `options` go to `FleetTextEnv`. A repeat replaces the first.
    """
    source = str(LazyFleet(fleet).source)
    FleetTextEnv(fleet=source, **options)  # A wrong option fails now, and not once the GPUs are up.
    entry_point = f"{__name__}:{FleetTextEnv.__name__}"
    if getattr(registration.registry.get(id), "entry_point", None) == entry_point:
        del registration.registry[id]
    registration.register(id=id, entry_point=entry_point, kwargs={"fleet": source, **options})


class FleetTextEnv(BaseTextEnv):
    """One rollout as a SkyRL text environment. SkyRL cannot mask an episode, so a fault frees the slot and raises."""

    def __init__(
        self,
        env_config: Any = None,
        extras: Mapping[str, Any] | None = None,
        *,
        fleet: str | Path,
        token: str | None = None,
        wait: float = SLOT_WAIT,
        completion: str = "text",
        max_output: int = 10_000,
    ) -> None:
        # SkyRL calls this on its event loop, so the fleet is first reached in `init`.
        super().__init__()
        extras = extras or {}
        self.turns = 0
        self.max_turns = MAX_TURNS if extras.get("max_turns") is None else int(extras["max_turns"])
        if self.max_turns < 1 or max_output < 1:
            raise SpecError("max_turns and max_output must be 1 or more.")
        self._fleet = shared_fleet(fleet, token)
        self._rollout = TrainerRollout(self._fleet, DatasetRow.of(extras))
        self._wait, self._form, self._max_output = wait, completion_form(completion), max_output
        self._said: list[ChatMessage] = []
        self._metrics: dict[str, float] = {"tool_calls": 0, "tool_errors": 0}
        self._over = False

    def init(self, prompt: list[ChatMessage]) -> tuple[list[ChatMessage], dict[str, Any]]:
        """Open the rollout. Returns the prompt with the system prompt, tools and observation added, and metadata."""
        with self._released_on_failure():
            try:
                observation = self._fleet.block(self._rollout.open(self._wait))
            except FleetBusy as error:
                if faults.of(error) is faults.BUSY:
                    error.hint += " Raise `max_env_workers` too: waiting episodes hold the threads that open ones need."
                raise
            tools = self._fleet.block(self._rollout.tools())
            system = self._fleet.block(self._fleet.system_prompt())
        messages = with_tool_prompt(opening_messages(prompt, system, observation), tools)
        return messages, {"rollout": self._rollout.opened.id}

    def step(self, action: str) -> dict[str, Any]:
        """Run the tool calls in one reply of the model, in order. The last step scores the rollout and releases it."""
        if self._over:
            raise RuntimeError("This episode is over.")
        with self._released_on_failure():
            self.turns += 1
            self._said.append({"role": "assistant", "content": action})
            calls = parse_calls(action)
            if len(calls) > MAX_CALLS:
                calls[MAX_CALLS:] = [f"Only the first {MAX_CALLS} tool calls of a turn are run."]
            # One user message in the form that the chat template gives tool messages, which SkyRL does not take.
            text = "\n".join(f"<tool_response>\n{self._answer(call)}\n</tool_response>" for call in calls)
            observations = [{"role": "user", "content": text}] if calls else []
            self._said += observations
            if calls and not self._rollout.done and self.turns < self.max_turns:
                return {"observations": observations, "reward": 0.0, "done": False, "metadata": {}}
            scores = self._fleet.block(self._rollout.score(self._said, self._form))
        self._over = True
        rollout = self._rollout.opened
        self._metrics.update({f"reward/{name}": score for name, score in scores.items()})
        self._metrics["recovered"] = float(rollout.recoveries > 0)
        metadata = {"rewards": scores, "rollout": rollout.id, "logs": self._rollout.logs}
        return {"observations": [], "reward": float(sum(scores.values())), "done": True, "metadata": metadata}

    def get_metrics(self) -> dict[str, float]:
        """The counts of turns, calls and failed calls, and each score once there is one."""
        return {"turns": self.turns, **self._metrics}

    def close(self) -> None:
        """Release the slot. Safe to repeat."""
        self._fleet.block(self._rollout.close())

    def _answer(self, call: ParsedCall | str) -> str:
        self._metrics["tool_calls"] += 1
        if isinstance(call, str):
            self._metrics["tool_errors"] += 1
            return call
        result = self._fleet.block(self._rollout.call(*call))
        if result.is_error:
            self._metrics["tool_errors"] += 1
        text = text_for_model(result)
        if (over := len(text) - self._max_output) > 0:
            return f"{text[: self._max_output]}\n[{over:,} more characters not shown]"
        return text

    @contextmanager
    def _released_on_failure(self) -> Iterator[None]:
        """SkyRL skips `close` after an exception."""
        try:
            yield
        except BaseException:
            self.close()
            raise
