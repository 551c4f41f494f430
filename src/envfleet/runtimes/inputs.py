"""Decides which of an environment's files a build depends on, given those that it was seen to open.

A build can also read its folder later: through a path that it kept, as an editable install does, or in a service.
"""

import mmap
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

# Servers load these from their own version's folder, so a build reaches them only by naming them.
LOADED_BY_SERVERS = ("environment.py", "reward_fn.py")
MAX_SCRIPT = 2**20
MAX_SEARCHED = 2**31
_LEARNS_PATH = re.compile(rb"\b(?:PWD|pwd|CURDIR|realpath|readlink|abspath|absolute|resolve|getcwd|cwd|__file__)\b")
_COMMENT = re.compile(rb"(?m)(?:^|\s)#.*")
_PROSE = (".md", ".rst", ".jsonl", ".csv")


def of_build(source: Path, names: Collection[str], opened: set[str], folder: Path, venv: Path, stays: bool) -> set[str]:
    """The inputs among `names`. The build ran in `folder`, a copy of `source`, and `stays` if it left services."""
    # A script that asks where it is may write that anywhere on the machine, where it cannot be searched for.
    if stays or any(_LEARNS_PATH.search(_code(source / name)) for name in opened) or _keeps_path(folder, venv):
        spared = {name for name in LOADED_BY_SERVERS if name in names and not _is_named(name, source, names)}
        return (set(names) - spared) | opened
    return opened


def _is_named(module_file: str, source: Path, names: Collection[str]) -> bool:
    """Whether any of these files seems to import or run a module."""
    module = module_file.removesuffix(".py").encode()
    mention = re.compile(rb"""(?:import|from|-m)[ \t][\w., ]*\b%b\b|\b%b(?:\.py|:\w)|["']%b["']""" % ((module,) * 3))
    return any(mention.search(_code(source / name)) for name in names)


def _code(file: Path) -> bytes:
    """A file's text without its comments, or nothing for a file that is not code."""
    if file.suffix in _PROSE or file.stat().st_size > MAX_SCRIPT:
        return b""
    return _COMMENT.sub(b"", file.read_bytes())


def _keeps_path(folder: Path, venv: Path) -> bool:
    """Whether a file or a link, in the folder or the virtualenv, leads to the folder. True if that cannot be told."""
    room = MAX_SEARCHED
    try:
        for entry in (*_entries(folder), *_entries(venv)):
            if entry.is_symlink():
                if _link_keeps_path(Path(entry.path), folder):
                    return True
            # These two say where something came from, and nothing is loaded by them.
            elif entry.is_file() and not entry.name.endswith((".pyc", "direct_url.json")):
                room -= entry.stat().st_size
                if room < 0 or (entry.stat().st_size and _holds(entry.path, bytes(folder))):
                    return True
    except (OSError, RecursionError):
        return True
    return False


def _link_keeps_path(link: Path, folder: Path) -> bool:
    if link.is_relative_to(folder) and not link.readlink().is_absolute():
        return False  # In a copy of the folder it leads into that copy.
    return Path(os.path.realpath(link)).is_relative_to(folder)


def _holds(file: str, text: bytes) -> bool:
    with open(file, "rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(text) >= 0


def _entries(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    for entry in list(os.scandir(os.fspath(folder))):
        if entry.is_dir(follow_symlinks=False):
            yield from _entries(entry.path)
        else:
            yield entry
