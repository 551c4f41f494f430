"""`envfleet init`."""

import json
import os
import re
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from envfleet.errors import SpecError

_HERE = Path(__file__).parent


def arguments(parser: ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("folder", type=Path, metavar="DIR", help="made if it does not exist; nothing is overwritten")


def main(args: Namespace) -> None:
    """Write the starter files, unless one of them exists."""
    folder: Path = args.folder
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", folder.resolve().name).strip("-_")[:40] or "fleet"
    files = {
        "fleet.yaml": _read("starter/fleet.yaml.tmpl").replace("NAME", json.dumps(name) if name == "null" else name),
        "fleet.schema.json": _read("../fleet.schema.json"),
        "tasks.jsonl": _read("starter/tasks.jsonl"),
        "env/environment.py": _read("starter/environment.py.tmpl"),
        "env/requirements.txt": "# Packages for the environment's own virtualenv, one a line.\n",
    }
    if taken := [path for path in files if os.path.lexists(folder / path)]:
        raise SpecError(f"{folder} already holds {', '.join(taken)}.", hint="Name a new folder.")
    (folder / "env").mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        (folder / path).write_text(text, encoding="utf-8")
    spec, tasks, out = (shlex.quote(str(folder / path)) for path in ("fleet.yaml", "tasks.jsonl", "results.jsonl"))
    print(f"Wrote {', '.join(files)} in {folder}. Next:\n\n  envfleet run {spec} --tasks {tasks} --out {out}")


def _read(path: str) -> str:
    return (_HERE / path).read_text(encoding="utf-8")
