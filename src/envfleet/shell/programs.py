"""Starts a program in a workspace, with the variables that it is to have."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from envfleet.shell import shortages

SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def path_with(virtualenv: str, path: str) -> str:
    """A `PATH` with the virtualenv's programs before the system's. Folders that it has before those stay first."""
    folders = path.split(os.pathsep) if path else []
    system = [place for place, folder in enumerate(folders) if os.path.normpath(folder) in SYSTEM_FOLDERS]
    place = min(system, default=len(folders))
    if virtualenv not in folders[:place]:
        folders.insert(place, virtualenv)
    return os.pathsep.join(folders)


def variables(folder: Path) -> dict[str, str]:
    """The variables of a command that starts in this folder."""
    path = path_with(os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath))
    return {**os.environ, "PATH": path, "PWD": str(folder)}


def full_path() -> str:
    """Where the toolset's own programs are looked for. The spec's `PATH` need not hold them."""
    return os.pathsep.join([os.environ.get("PATH") or os.defpath, *SYSTEM_FOLDERS])


def start(command: list[str], env: Mapping[str, str], **options: Any) -> "subprocess.Popen[bytes]":
    """`subprocess.Popen`, for one of the toolset's own programs."""
    try:
        return subprocess.Popen(command, executable=shutil.which(command[0], path=full_path()), env=env, **options)
    except BlockingIOError as error:
        raise shortages.overloaded("A command could not be started, for lack of process ids.") from error
