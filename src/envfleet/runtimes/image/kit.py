"""The kit: a few of the node's own programs with their libraries, which every image box sees at `PLACE`.

They are started through the node's loader, so they work in an image that has another C library, or no files at all.
"""

import re
import shutil
import subprocess
from pathlib import Path

from envfleet.shell.programs import full_path

PLACE = "/.envfleet"
PROGRAMS = ("base64", "bash", "cat", "cut", "dd", "find", "grep", "head", "mkdir", "sleep", "tail", "taskset", "xargs")
LOADER = f"{PLACE}/loader"


def command(program: str) -> list[str]:
    """How a box starts one of `PROGRAMS`."""
    return [LOADER, "--library-path", f"{PLACE}/lib", f"{PLACE}/bin/{program}"]


def make(folder: Path) -> None:
    """Fill a new folder with the kit. Raises OSError if the node lacks a part of it."""
    for name in ("bin", "lib"):
        (folder / name).mkdir(parents=True)
    for program in PROGRAMS:
        if (path := shutil.which(program, path=full_path())) is None:
            raise OSError(f"the node has no {program}")
        shutil.copy(path, folder / "bin" / program)
    listing = subprocess.run(["ldd", *(folder / "bin").iterdir()], capture_output=True, text=True).stdout
    for name, library in set(re.findall(r"(?m)^\t(\S+) => (/.+) \(0x", listing)):
        shutil.copy(library, folder / "lib" / Path(name).name)
    if (loader := re.search(r"(?m)^\t(/\S+) ", listing)) is None:
        raise OSError("ldd names no loader for the node's bash")
    shutil.copy(loader[1], folder / "loader")
