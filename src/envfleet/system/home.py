"""Where envfleet keeps things on a machine, and how it writes them."""

import os
import tempfile
from pathlib import Path
from typing import IO


def home_path() -> Path:
    """Where `home` is, whether or not it has been made."""
    return Path(os.path.expanduser(os.environ.get("ENVFLEET_HOME") or "~/.envfleet")).resolve()


def home() -> Path:
    """The folder of all that envfleet keeps for this user."""
    (path := home_path()).mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def cache() -> Path:
    """The folder of built environments. It is safe to delete while no fleet runs."""
    path = Path(os.environ.get("ENVFLEET_CACHE") or home() / "cache").expanduser().resolve()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file that only its owner can read. It is whole or not there at all, even across a power cut."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise


def open_private(file: Path) -> IO[bytes]:
    """Open a file for appending. If it is new, only its owner can read it."""
    return open(file, "ab", opener=lambda path, flags: os.open(path, flags, 0o600))
