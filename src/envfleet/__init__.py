"""Run reinforcement-learning environments on a fleet of machines, behind one address."""

import importlib
from typing import TYPE_CHECKING, Any

from envfleet.errors import (
    CallTimeout,
    FleetBusy,
    FleetError,
    LaunchError,
    LimitExceeded,
    RewardError,
    RolloutLost,
    SpecError,
    Unauthorized,
    WorkspaceError,
)
from envfleet.version import __version__ as __version__

if TYPE_CHECKING:
    from envfleet import sync
    from envfleet.bundling import bundle
    from envfleet.entry import connect, launch
    from envfleet.environment import Environment, log_env, tool
    from envfleet.shell import ShellTools

__all__ = [
    "CallTimeout",
    "Environment",
    "FleetBusy",
    "FleetError",
    "LaunchError",
    "LimitExceeded",
    "RewardError",
    "RolloutLost",
    "ShellTools",
    "SpecError",
    "Unauthorized",
    "WorkspaceError",
    "bundle",
    "connect",
    "launch",
    "log_env",
    "sync",
    "tool",
]

# Loaded on first use: an environment's virtualenv imports this package and has none of its dependencies.
_HOMES = {
    "Environment": "environment",
    "ShellTools": "shell",
    "bundle": "bundling",
    "connect": "entry",
    "launch": "entry",
    "log_env": "environment",
    "tool": "environment",
}


def __getattr__(name: str) -> Any:
    if name == "sync":
        return importlib.import_module("envfleet.sync")
    if name not in _HOMES:
        raise AttributeError(f"module 'envfleet' has no attribute {name!r}")
    return getattr(importlib.import_module(f"envfleet.{_HOMES[name]}"), name)
