"""Everything that can go wrong other than the model's own mistakes, which are results."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict


class FleetError(Exception):
    """A fault: anything that goes wrong and is not the model's doing. It must never be scored, or shown to the model.

    `message` gives the facts, `hint` the next step, and `reason` a short word to count by.
    """

    reason = "error"

    def __init__(self, message: str, *, hint: str = "", reason: str = "") -> None:
        self.message = printable(str(message))
        self.hint = printable(str(hint))
        self.reason = printable(str(reason)) or type(self).reason
        super().__init__(self.message)

    def __str__(self) -> str:
        return f"{self.message} {self.hint}" if self.hint else self.message


class SpecError(FleetError):
    """A file or an argument that the user wrote is wrong."""

    reason = "spec"


class LaunchError(FleetError):
    """The fleet could not be started, reached or removed."""

    reason = "launch"


class Unauthorized(FleetError):
    """The token is missing, expired, for another fleet, or of too narrow a scope."""

    reason = "unauthorized"


class FleetBusy(FleetError):
    """No slot came free in time."""

    reason = "busy"


class RolloutLost(FleetError):
    """The rollout's state is gone. It has no reward, and must not be scored as a failure of the model."""

    reason = "lost"


class CallTimeout(FleetError):
    """A tool or a reward ran past its time."""

    reason = "timeout"


class RewardError(FleetError):
    """Reward code raised, or returned something other than finite numbers."""

    reason = "reward"

    def __init__(
        self,
        message: str,
        *,
        hint: str = "",
        reason: str = "",
        traceback: str = "",
        scores: dict[str, float] | None = None,
    ) -> None:
        super().__init__(message, hint=hint, reason=reason)
        self.traceback = printable(traceback)
        self.scores = scores or {}


class WorkspaceError(FleetError):
    """A file could not be copied to or from a workspace."""

    reason = "workspace"


class LimitExceeded(FleetError):
    """A stated limit was reached: a size, a rollout's share of its node, or the budget."""

    reason = "limit"


KINDS = {kind.__name__: kind for kind in FleetError.__subclasses__()} | {"FleetError": FleetError}


class Unsaveable(Exception):
    """A rollout has state that no snapshot can hold. The message names it, as a clause such as "it has ..."."""


class WireError(TypedDict):
    """An error as it crosses between processes, and as HTTP replies and stored files hold it."""

    type: str
    message: str
    hint: str
    reason: str
    traceback: NotRequired[str]
    scores: NotRequired[dict[str, float]]


def printable(text: str) -> str:
    """The text with lone surrogates escaped, since they have no UTF-8 form."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def kind_of(error: FleetError) -> type[FleetError]:
    """The nearest of this module's classes, since an environment may raise a subclass of its own."""
    return next(kind for kind in type(error).__mro__ if KINDS.get(kind.__name__) is kind)


def copy_of(error: FleetError) -> FleetError:
    """An equal error with no traceback. A kept error is raised as a copy, or its traceback would grow each time."""
    return from_wire(to_wire(error))


def to_wire(error: FleetError) -> WireError:
    """The fields of an error, for `from_wire`."""
    # A subclass of an environment's own need not have called `FleetError.__init__`.
    message, hint = getattr(error, "message", repr(error)), getattr(error, "hint", "")
    fields = WireError(type=kind_of(error).__name__, message=message, hint=hint, reason=error.reason)
    if isinstance(error, RewardError):
        fields["traceback"], fields["scores"] = error.traceback, error.scores
    return fields


def from_wire(fields: Mapping[str, Any]) -> FleetError:
    """The error that `to_wire` described. A class that this version lacks becomes a plain `FleetError`."""
    kind = KINDS.get(fields.get("type", ""), FleetError)
    error = kind(fields.get("message", ""), hint=fields.get("hint", ""), reason=fields.get("reason", ""))
    if isinstance(error, RewardError):
        error.traceback, error.scores = printable(fields.get("traceback", "")), fields.get("scores", {})
    return error
