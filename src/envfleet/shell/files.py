"""What the file tools check and say, and reading a workspace's files."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from envfleet.shell.output import encode, joined

MAX_EDITED = 64 * 2**20
TEXT_SAMPLE = 8192  # A file with a NUL among this many first bytes is not text.
UNSEARCHED = {".git", ".venv", "__pycache__", "node_modules"}
_CHUNK = 2**16


def not_a_file(path: str, is_folder: bool) -> ValueError:
    """The error of a tool that was given something else than a regular file."""
    return ValueError(f"{path} is {'a folder' if is_folder else 'not a regular file'}.")


def check_range(offset: int, limit: int) -> None:
    """Raise `ValueError` unless `read` can show these lines."""
    if offset < 1 or limit < 1:
        raise ValueError("offset and limit must be at least 1.")


def not_text(path: str) -> ValueError:
    """The error of `read` for a file that is not text."""
    return ValueError(f"{path} is not a text file. Inspect it with bash.")


def numbered(lines: Iterable[bytes], offset: int, limit: int, room: int) -> str:
    """What `read` shows of a file's lines from `offset` on: at most `limit` of them, in about `room` bytes."""
    shown: list[str] = []
    for number, line in enumerate(lines, offset):
        if len(shown) == limit or (shown and len(line) + 8 > room):
            return joined(*shown, f"[output limit reached: go on with offset={number}]")
        shown.append(f"{number:6}\t" + line[:room].decode(errors="replace").rstrip("\r\n"))
        if len(line) > room:
            shown[-1] += f"\n[output limit reached: line {number} is cut at {room} bytes]"
        room -= len(line) + 8
    return joined(*shown) or ("[empty file]" if offset == 1 else f"[the file has fewer than {offset} lines]")


def wrote(path: str, size: int) -> str:
    """What `write` says."""
    return f"Wrote {size} bytes to {path}."


def check_old(old: str) -> None:
    """Raise `ValueError` unless `edit` can look for this text."""
    if not old:
        raise ValueError("old must not be empty. Use write to create a file.")


def check_edited_size(path: str, size: int) -> None:
    """Raise `ValueError` if a file is too large for `edit`."""
    if size > MAX_EDITED:
        raise ValueError(f"{path} is over {MAX_EDITED // 2**20} MiB. Change it with bash.")


def edited(path: str, data: bytes, old: str, new: str, replace_all: bool) -> tuple[bytes, str]:
    """A file's new contents, and what `edit` says. Raises `ValueError` if the edit cannot be made."""
    before, after = encode(old), encode(new)
    if data.count(b"\r\n") == data.count(b"\n") > 0 and b"\r" not in before + after:
        before, after = before.replace(b"\n", b"\r\n"), after.replace(b"\n", b"\r\n")  # `read` hides the CRs.
    count = data.count(before)
    if not count:
        raise ValueError(f"The text was not found in {path}. It must match exactly, whitespace included.")
    if count > 1 and not replace_all:
        raise ValueError(f"The text occurs {count} times in {path}. Give more of it, or set replace_all.")
    if len(data) + count * (len(after) - len(before)) > MAX_EDITED:
        raise ValueError(f"{path} would grow to over {MAX_EDITED // 2**20} MiB. Change it with bash.")
    noun = "occurrence" if count == 1 else "occurrences"
    return data.replace(before, after), f"Replaced {count} {noun} in {path}."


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
        folders[:] = sorted(set(folders) - UNSEARCHED)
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
