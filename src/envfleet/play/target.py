"""Which fleet an argument means."""

import os
from pathlib import Path

from envfleet.controller import store
from envfleet.controller.record import require
from envfleet.spec import Budget, Nodes, Spec
from envfleet.specfile import load_spec


def is_spec(target: str | Path) -> bool:
    """Whether this is a spec to launch, and not a running fleet's name or address. A name has no dot or slash."""
    if isinstance(target, Path):
        return True
    if "://" in target or store.exists(target):
        return False
    return "." in target or "/" in target or os.path.exists(target)


def spec_of(target: str | Path) -> Spec | None:
    """The spec in this file, or that of the running fleet of this name, whose `env` is the copy that it serves."""
    if is_spec(target):
        return load_spec(target, check_folder=True)
    return require(str(target)).spec if "://" not in str(target) and store.exists(str(target)) else None


def on_this_machine(spec: Spec, servers: int = 1, rollouts_per_server: int = 1) -> Spec:
    """The same environment on one local node, under a name that no running fleet has."""
    local = {
        "name": f"trial-{os.urandom(4).hex()}",
        "provider": "local",
        "nodes": Nodes(min=1, max=1),
        "servers_per_node": servers,
        "rollouts_per_server": rollouts_per_server,
        "resources": {},
        "addresses": [],
        "listen": "127.0.0.1",
        "idle_timeout": None,
        "max_lifetime": None,
        "budget": Budget(total=None, hourly=None),
    }
    return spec.model_copy(update=local)
