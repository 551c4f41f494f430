"""What the controller sends to a node, and the tasks that unpack it there."""

import shutil
from pathlib import Path
from typing import Any

from envfleet.controller.providers import shipping
from envfleet.controller.providers.base import Machine
from envfleet.controller.providers.skypilot import task
from envfleet.controller.providers.skypilot.sealing import KEY_FILE, SEALED_VARIABLE
from envfleet.spec import Spec
from envfleet.system.home import write_atomically

_UNPACK = """\
set -euo pipefail
rm -rf ~/envfleet/next; mkdir -p ~/envfleet/next/env; tar -xf fleet.tar -C ~/envfleet/next
rm -rf ~/envfleet/fleet fleet.tar; mv ~/envfleet/next ~/envfleet/fleet
"""
_FIRST = f"""\
install -m 600 {KEY_FILE} ~/envfleet/; rm {KEY_FILE}; tar -xf package.tar -C ~/envfleet
"""
_FLAGS = """\
secrets=$(venv/bin/python -m envfleet.controller.providers.skypilot.sealing)
flags+=("$PWD/fleet/fleet.yaml" ${ENVFLEET_DEADLINE:+--deadline $ENVFLEET_DEADLINE})
eval "$secrets\""""


def pack_environment(spec: Spec, outbox: Path) -> None:
    """Put the spec and the environment in the outbox, as an archive, which SkyPilot's ignore rules cannot reach."""
    files = shipping.environment_files(spec.env, "env")
    with open(outbox / "fleet.tar", "wb") as archive:
        shipping.pack({**files, "fleet.yaml": task.node_spec(spec, "env").encode()}, archive)


def pack_agent(secret: str, outbox: Path) -> None:
    """Put envfleet, the list of its dependencies and the fleet's secret in the outbox."""
    listing = "\n".join(shipping.requirements()).encode()
    with open(outbox / "package.tar", "wb") as archive:
        shipping.pack({**shipping.package_files("package"), "requirements.txt": listing}, archive)
    write_atomically(outbox / KEY_FILE, secret.encode())


def launch_task(machine: Machine, outbox: Path, sealed: str, deadline: float | None) -> dict[str, Any]:
    """The SkyPilot task that uploads the outbox, installs envfleet and runs the agent."""
    variables = {
        "ENVFLEET_NODE": machine.id,
        "ENVFLEET_SPOT": str(int(machine.offer.spot)),
        "ENVFLEET_POWER_OFF_AFTER": str(task.POWER_OFF_AFTER),
    }
    if deadline is not None:
        variables["ENVFLEET_DEADLINE"] = str(int(deadline))
    return {
        "name": "agent",
        "workdir": str(outbox),
        "envs": variables,
        "secrets": {SEALED_VARIABLE: sealed},
        "setup": _UNPACK + _FIRST + task.install_script("requirements.txt"),
        "run": task.serve_script(_FLAGS),
    }


def update_task(outbox: Path) -> dict[str, Any]:
    """The SkyPilot task that replaces a node's spec and environment with those in the outbox."""
    return {"name": "update", "workdir": str(outbox), "run": _UNPACK}


def discard(outbox: Path) -> None:
    """Delete an outbox, if it is there. This never raises."""
    shutil.rmtree(outbox, ignore_errors=True)
