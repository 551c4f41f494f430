"""Reading a workspace's files."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_CHUNK = 2**16
_UNSEARCHED = {".git", ".venv", "__pycache__", "node_modules"}


def lines(file: IO[bytes], longest: int) -> Iterator[bytes]:
    """A file's lines, each cut at `longest` bytes."""
    while line := file.readline(longest):
        yield line
        while line and not line.endswith(b"\n"):
            line = file.readline(_CHUNK)


def to_search(start: Path) -> Iterator[Path]:
    """The regular files under a path. They are sorted, so that a replay on another machine gives the same text."""
    if start.is_file():
        yield start
    for folder, folders, names in os.walk(start):
        folders[:] = sorted(set(folders) - _UNSEARCHED)
        files = (Path(folder, name) for name in sorted(names))
        yield from (file for file in files if file.is_file() and not file.is_symlink())


@contextlib.contextmanager
def as_named(path: str) -> Iterator[None]:
    """Errors name a file as the model did: the workspace's own path differs from rollout to rollout."""
    try:
        yield
    except OSError as error:
        if error.strerror:
            raise type(error)(f"{path}: {error.strerror}") from error
        raise
