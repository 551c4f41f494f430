"""What the controller sends to a node, and the tasks that unpack it there."""

import os
import shutil
from pathlib import Path
from typing import Any

from envfleet.controller.providers import shipping
from envfleet.controller.providers.base import Machine
from envfleet.controller.providers.skypilot import task
from envfleet.controller.providers.skypilot.sealing import SEALED_VARIABLE
from envfleet.skynode import unpack
from envfleet.skynode.serve import KEY_FILE
from envfleet.spec import Spec
from envfleet.system.home import write_atomically

# Sent with each upload, so that it also works on a node that an earlier release launched.
_UNPACK = f"{task.PYTHON} unpack.py"


def fleet_files(spec: Spec) -> shipping.Files:
    """The spec and its folders. They travel as an archive, which SkyPilot's ignore rules cannot reach."""
    env = shipping.env_on_node(spec)
    settings = {"fleet.yaml": task.node_spec(spec, env).encode(), "ports": task.extra_ports(spec).encode()}
    return {**shipping.fleet_files(spec, env), **settings}


def add_fleet(archive: Path, outbox: Path) -> None:
    """Put an archive of the `fleet_files` in the outbox, with the script that unpacks it."""
    try:
        os.link(archive, outbox / "fleet.tar")
    except OSError:  # A disk that has no hard links.
        shutil.copyfile(archive, outbox / "fleet.tar")
    shutil.copyfile(unpack.__file__, outbox / "unpack.py")


def pack_agent(secret: str, outbox: Path) -> None:
    """Put envfleet, the list of its dependencies and the fleet's secret in the outbox."""
    listing = "\n".join(shipping.requirements()).encode()
    with open(outbox / "package.tar", "wb") as archive:
        shipping.pack({**shipping.package_files("package"), "requirements.txt": listing}, archive)
    write_atomically(outbox / KEY_FILE, secret.encode())


def launch_task(machine: Machine, outbox: Path, sealed: str, deadline: float | None) -> dict[str, Any]:
    """The SkyPilot task that uploads the outbox, installs envfleet and runs the agent."""
    variables = {"ENVFLEET_NODE": machine.id, "ENVFLEET_SPOT": str(int(machine.offer.spot))}
    if deadline is not None:
        variables["ENVFLEET_DEADLINE"] = str(int(deadline))
    return {
        "name": "agent",
        "workdir": str(outbox),
        "envs": variables,
        "secrets": {SEALED_VARIABLE: sealed},
        "setup": f"{_UNPACK} && {task.STEP} setup --requirement ~/envfleet/requirements.txt",
        "run": f"{task.STEP} serve",
    }


def update_task(outbox: Path) -> dict[str, Any]:
    """The SkyPilot task that replaces a node's spec and environment with those in the outbox."""
    return {"name": "update", "workdir": str(outbox), "run": _UNPACK}


def discard(outbox: Path) -> None:
    """Delete an outbox, if it is there. This never raises."""
    shutil.rmtree(outbox, ignore_errors=True)
