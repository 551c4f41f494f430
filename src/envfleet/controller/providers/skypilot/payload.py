"""What the controller sends to a node, and the tasks that unpack it there."""

import shutil
import tarfile
from pathlib import Path
from typing import Any

from envfleet import folder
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
secrets=$(venv/bin/python -W ignore -m envfleet.controller.providers.skypilot.sealing)
flags+=("$PWD/fleet/fleet.yaml" ${ENVFLEET_DEADLINE:+--deadline $ENVFLEET_DEADLINE})
eval "$secrets\""""


def pack_environment(spec: Spec, target: Path) -> None:
    """As an archive, which SkyPilot's own ignore rules cannot reach into."""
    (target / "fleet.yaml").write_text(task.node_spec(spec, "env"))
    files = {f"env/{name}": spec.env / name for name in folder.shipped(spec.env)}
    _archive(target / "fleet.tar", files | {"fleet.yaml": target / "fleet.yaml"})


def pack_agent(secret: str, target: Path) -> None:
    """The installed package itself, since envfleet may have come from anywhere."""
    (target / "requirements.txt").write_text("\n".join(task.requirements()))
    paths = [path for path in task.PACKAGE.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    files = {f"package/{path.relative_to(task.PACKAGE)}": path for path in paths}
    _archive(target / "package.tar", files | {"requirements.txt": target / "requirements.txt"})
    write_atomically(target / KEY_FILE, secret.encode())


def launch_task(machine: Machine, packed: Path, sealed: str, deadline: float | None) -> dict[str, Any]:
    variables = {
        "ENVFLEET_NODE": machine.id,
        "ENVFLEET_SPOT": str(int(machine.offer.spot)),
        "ENVFLEET_POWER_OFF_AFTER": str(task.POWER_OFF_AFTER),
    }
    return {
        "name": "agent",
        "workdir": str(packed),
        "envs": variables | ({} if deadline is None else {"ENVFLEET_DEADLINE": str(int(deadline))}),
        "secrets": {SEALED_VARIABLE: sealed},
        "setup": _UNPACK + _FIRST + task.install_script("requirements.txt"),
        "run": task.serve_script(_FLAGS),
    }


def update_task(packed: Path) -> dict[str, Any]:
    return {"name": "update", "workdir": str(packed), "run": _UNPACK}


def discard(packed: Path) -> None:
    shutil.rmtree(packed, ignore_errors=True)


def _archive(path: Path, files: dict[str, Path]) -> None:
    with tarfile.open(path, "w") as archive:
        for name, source in files.items():
            entry, facts = tarfile.TarInfo(name), source.stat()
            entry.size, entry.mtime = facts.st_size, int(facts.st_mtime)
            entry.mode = 0o755 if facts.st_mode & 0o100 else 0o644
            with open(source, "rb") as file:
                archive.addfile(entry, file)
