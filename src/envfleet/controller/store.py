"""What is kept about each fleet under `$ENVFLEET_HOME`: owner-only, versioned, and written atomically.

fleets/NAME/fleet.json    the record, written only by whoever holds locks/NAME
fleets/NAME/wish.json     what `up` and `scale` last asked of the controller
fleets/NAME/secret
ended/NAME.json, .log     the last record and controller log of a fleet that is gone
"""

import fcntl
import json
import re
import shutil
from pathlib import Path
from typing import IO, Any

from envfleet.errors import LaunchError, SpecError
from envfleet.spec import NAME
from envfleet.system.home import home, open_private, write_atomically

VERSION = 1
MAX_ENDED = 500


def folder(name: str) -> Path:
    return _place("fleets", name)


def record_file(name: str) -> Path:
    return folder(name) / "fleet.json"


def ended_file(name: str) -> Path:
    return _place("ended", name).with_suffix(".json")


def exists(name: str) -> bool:
    return bool(re.fullmatch(NAME, name)) and record_file(name).exists()


def names() -> list[str]:
    return sorted(file.parent.name for file in home().glob("fleets/*/fleet.json"))


def read(file: Path) -> dict[str, Any] | None:
    try:
        data = json.loads(file.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        data = None
    if not isinstance(data, dict) or not isinstance(data.get("version"), int):
        raise damaged(file)
    if data.pop("version") > VERSION:
        raise LaunchError(f"{file} was written by a newer envfleet.", hint="Upgrade this one.")
    return data


def write(file: Path, data: dict[str, Any]) -> None:
    write_atomically(file, json.dumps({"version": VERSION, **data}).encode())


def damaged(file: Path) -> LaunchError:
    hint = "Move it away; `envfleet status` then lists any cloud machines that it left behind."
    return LaunchError(f"{file} is damaged.", hint=hint)


def secret(name: str) -> str:
    return (folder(name) / "secret").read_text()


def create(name: str, fleet_secret: str) -> Path:
    """A folder with no record in it was left by a launch that never got as far as making a machine."""
    discard(name)
    folder(name).mkdir(mode=0o700, exist_ok=True)
    write_atomically(folder(name) / "secret", fleet_secret.encode())
    return folder(name)


def discard(name: str) -> None:
    record_file(name).unlink(missing_ok=True)
    shutil.rmtree(folder(name), ignore_errors=True)


def forget_old() -> None:
    """Every `check` ends a fleet of a new name, so the records of ended fleets would otherwise grow for ever."""
    files = sorted(home().glob("ended/*.json"), key=lambda file: file.stat().st_mtime)
    for file in files[:-MAX_ENDED]:
        file.unlink()
        file.with_suffix(".log").unlink(missing_ok=True)


def lock(name: str) -> IO[bytes] | None:
    """The right to change this fleet, or None if another has it. It lasts while any process has the file open."""
    file = open_private(_place("locks", name))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def _place(kind: str, name: str) -> Path:
    if not re.fullmatch(NAME, name):
        raise SpecError(f"{name!r} is not a fleet's name.", hint="`envfleet status` lists them.")
    (home() / kind).mkdir(mode=0o700, exist_ok=True)
    return home() / kind / name
