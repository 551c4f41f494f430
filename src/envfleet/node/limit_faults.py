"""The faults of a rollout that took too much, and of one whose node ran out. Pure."""

from envfleet.errors import FleetError, LimitExceeded, RolloutLost
from envfleet.isolation.cgroups import Strike
from envfleet.isolation.machine import Resource
from envfleet.spec import Limits

# The spec's limit that bounds each resource, which is also the fault's reason.
_KEYS: dict[Resource, str] = {"memory": "memory", "threads": "processes", "disk": "workspace", "files": "workspace"}
_NAMES = {
    "memory": "memory",
    "threads": "process ids",
    "disk": "disk space",
    "files": "room for files",
    "connections": "what a connection needs",
}
_ALSO_COUNTED = {
    "processes": " Too many threads also count as that.",
    "workspace": " That counts /tmp, /dev/shm and open files with no name.",
}
_SMALLER = "Lower `servers_per_node` or `limits`, or use larger nodes."


def of_strike(strike: Strike, limits: Limits) -> FleetError:
    """The fault of a rollout whose box was refused something."""
    if not strike.own_limit or strike.resource == "connections":
        return node_ran_out(strike.resource)
    return over_limit(strike.resource, limits)


def over_limit(resource: Resource, limits: Limits) -> LimitExceeded:
    """The fault of a rollout that passed its own limit."""
    key = _KEYS[resource]
    limit = f"{limits.processes:,} processes" if key == "processes" else _amount(resource, getattr(limits, key))
    message = f"The rollout passed its limit of {limit}, and was ended.{_ALSO_COUNTED.get(key, '')}"
    own = ", or the rollout's own `memory`," if key == "memory" else ""
    return LimitExceeded(message, hint=f"Raise `limits.{key}` in the spec{own} if it needs more.", reason=key)


def held_the_most(resource: Resource, held: int) -> LimitExceeded:
    """The fault of the rollout that was ended to relieve its node."""
    message = f"The node ran short of {_NAMES[resource]}. This rollout held the most, {_amount(resource, held)}."
    return LimitExceeded(message, hint=_SMALLER, reason=_KEYS[resource])


def node_ran_out(resource: str) -> RolloutLost:
    """The fault of a rollout that may have been refused something through no fault of its own."""
    message = f"The node ran out of {_NAMES[resource]} while the rollout was at work, so its results cannot be trusted."
    return RolloutLost(message, hint=_SMALLER, reason="overloaded")


def _amount(resource: Resource, count: int) -> str:
    if resource == "threads":
        return f"{count:,} processes and threads"
    return f"{count:,} files" if resource == "files" else f"{max(count >> 20, 1):,} MiB of {_NAMES[resource]}"
