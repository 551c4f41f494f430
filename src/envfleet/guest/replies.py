"""Turns what a request gave or raised into the line that answers it."""

import sys
import traceback
from typing import Any

from envfleet.calls import CallInterrupted
from envfleet.environment import logged, noted_faults, shortage_behind
from envfleet.errors import CallTimeout, FleetError, RewardError, RolloutLost, to_wire
from envfleet.guest import contract, values

_MAX_TRACEBACK = 20_000


class Raised:
    """Stands for the value of a request that raised."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def reply_line(message: contract.Numbered, value: Any) -> str:
    """The reply, with the lines that were logged for the request's rollouts."""
    request = message["request"]
    reply: contract.ServerReply = {"id": message["id"]}
    if logged and request["method"] not in ("save", "resume"):  # Their lines wait for a reply that the trainer sees.
        reply["logs"] = {rollout: logged.pop(rollout) for rollout in _rollouts_of(request) if rollout in logged}
    if noted_faults and (noted := _noted_fault(request)) is not None:
        value = Raised(noted)
    try:
        if isinstance(value, Raised):
            raise value.error
        return values.encode({**reply, "result": _result(request, value)}) + "\n"
    except BaseException as error:
        if (fault := _fault(request, error)) is None:
            reply["result"] = contract.tool_error(_tool_error_text(error))
        else:
            reply["error"] = to_wire(fault)
        return values.encode(reply) + "\n"


def _rollouts_of(request: contract.ServerRequest) -> list[str]:
    if request["method"] == "hello" or request["method"] == "describe":
        return []
    return request["rollouts"] if request["method"] == "group_reward" else [request["rollout"]]


def _noted_fault(request: contract.ServerRequest) -> Exception | None:
    """The fault that was noted for a request's rollout. It is kept until the close, since a late reply is not read."""
    if request["method"] == "hello" or request["method"] == "describe" or request["method"] == "save":
        return None
    if request["method"] == "close":
        noted_faults.pop(request["rollout"], None)
    return noted_faults.get(request["rollout"])


def _result(request: contract.ServerRequest, value: Any) -> Any:
    if request["method"] == "reward":
        return values.scores(value)
    if request["method"] == "group_reward":
        if len(rows := list(value)) != len(request["rollouts"]):
            raise RewardError(f"The group reward gave {len(rows)} results for {len(request['rollouts'])} rollouts.")
        return [values.scores(row) for row in rows]
    return None if request["method"] == "close" else value


def _fault(request: contract.ServerRequest, error: BaseException) -> FleetError | None:
    """What an exception means for the trainer. None for a tool's ordinary failure, which is the model's to read."""
    method = request["method"]
    if isinstance(error, CallInterrupted):
        return CallTimeout(f"The {method} was interrupted.")
    trace = "".join(traceback.format_exception(error))[-_MAX_TRACEBACK:]
    if _reported(error) is None and (shortage := shortage_behind(error)) is not None:
        print(trace, end="", file=sys.stderr)
        message = f"The environment's {method} failed because the node ran short: {shortage}."
        return RolloutLost(message, reason="overloaded")
    if method in ("reward", "group_reward"):
        return _reported(error) or RewardError(f"The reward raised {error!r:.500}.", traceback=trace)
    print(trace, end="", file=sys.stderr)
    if method == "call":
        return _reported(error)
    lost = RolloutLost(f"The environment's {method} raised {error!r:.500}.\n{trace}", reason="setup")
    return _reported(error) or lost


def _reported(error: BaseException) -> FleetError | None:
    """The fault that the environment raised, also from inside a task group."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(_reported, error.exceptions)), None)
    return error if isinstance(error, FleetError) else None


def _tool_error_text(error: BaseException) -> str:
    if isinstance(error, KeyError | SystemExit):  # Their own text is only a key or a code.
        return f"{type(error).__name__}: {error}"
    return str(error) or type(error).__name__
