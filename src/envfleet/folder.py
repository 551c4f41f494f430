"""Which files of an environment folder leave the user's machine.

Of a set of Harbor tasks that is each task, exactly as it is. Of any other folder it is what Git would not ignore.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from envfleet import exact_copy, harbor_tasks
from envfleet.errors import SpecError
from envfleet.harbor_tasks.listing import status_of, task_folders

MAX_FILES = 200_000
MAX_DEPTH = 64
_FINGERPRINT_LENGTH = 20
_ALWAYS = GitIgnoreSpec.from_lines([".git", ".env", ".env.*", "__pycache__/", ".DS_Store"])

_Rules = list[tuple[Path, GitIgnoreSpec]]


class Shipped(NamedTuple):
    """A file to ship."""

    digest: bytes
    executable: bool
    empty: bool


def shipped(folder: Path) -> list[Path]:
    """The files to ship, sorted and relative, under Git's ignore rules and never `.git`, `.env` or a virtualenv."""
    if not folder.is_dir():
        raise SpecError(f"The environment folder {folder} does not exist.", hint="`env` is relative to the spec file.")
    repository = next((above for above in (folder, *folder.parents) if (above / ".git").exists()), folder)
    rules = [rule for above in reversed(folder.parents) if above.is_relative_to(repository) for rule in _rules(above)]
    if any(_ignored(above, True, rules) for above in (folder, *folder.parents)):
        rules = []  # The user named this folder, so a rule that hides all of it is not meant for us.
    files = []
    for path in _walk(folder, rules, ()):
        files.append(path.relative_to(folder))
        if len(files) > MAX_FILES:
            raise SpecError(f"{folder} holds over {MAX_FILES:,} files.", hint="List data folders in its .gitignore.")
    return files


def task_entries(folder: Path) -> list[exact_copy.Entry]:
    """What is shipped of a set of Harbor tasks: the tasks, and the folders above them."""
    return exact_copy.listed(folder, _task_entries(folder))


def describe(folder: Path) -> dict[str, Shipped]:
    """The files to ship, by their relative names."""
    files = {}
    for name in shipped(folder):
        with open(folder / name, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
            files[str(name)] = Shipped(digest, _executable(folder / name), empty=file.tell() == 0)
    return files


def fingerprint(folder: Path) -> str:
    """A short digest of the folder, which changes when a shipped file's name, content or executable bit does."""
    if harbor_tasks.is_task_set(folder):
        return exact_copy.digest(task_entries(folder))[:_FINGERPRINT_LENGTH]
    return fingerprint_of(describe(folder))


def fingerprint_of(files: dict[str, Shipped]) -> str:
    """The `fingerprint` of a folder that has been described."""
    digest = hashlib.sha256()
    for name, file in files.items():
        digest.update(os.fsencode(name) + bytes([0, file.executable]) + file.digest)
    return digest.hexdigest()[:_FINGERPRINT_LENGTH]


def copy_shipped(folder: Path, target: Path) -> None:
    """Copy the shipped files. Outside tasks, links are followed, since what they point at does not exist on a node."""
    if harbor_tasks.is_task_set(folder):
        exact_copy.copy(task_entries(folder), target)
        return
    target.mkdir(parents=True, exist_ok=True)
    for name in shipped(folder):
        copy_file(folder / name, target / name)


def copy_file(file: Path, target: Path) -> None:
    """Copy one shipped file."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, target)
    target.chmod(0o755 if _executable(file) else 0o644)


def _task_entries(top: Path) -> Iterator[exact_copy.Entry]:
    """A link is followed if it stands for a task, or for a part such as `tests` that lies in the set. Others stay."""
    listed: set[Path] = set()
    for task in task_folders(top).values():
        inside = task.relative_to(top)
        for above in [*reversed(inside.parents), inside]:
            if above not in listed:
                listed.add(above)
                yield exact_copy.Entry(str(above), str(top / above), (top / above).stat())
        for part in sorted(task.iterdir()):
            if task != top or not _stays_home(part):
                yield from exact_copy.walk(str(part), str(inside / part.name), status_of(part, top))


def _stays_home(path: Path) -> bool:
    if path.is_dir():
        return _ALWAYS.match_file(f"{path.name}/") or (path / "pyvenv.cfg").exists()
    return _ALWAYS.match_file(path.name)


def _executable(path: Path) -> bool:
    return bool(path.stat().st_mode & 0o100)


def _rules(folder: Path) -> _Rules:
    file = folder / ".gitignore"
    if not file.is_file():
        return []
    return [(folder, GitIgnoreSpec.from_lines(file.read_text("utf-8-sig", errors="replace").splitlines()))]


def _as_git_writes(name: str, is_folder: bool) -> str:
    return f"{name}/" if is_folder else name


def _ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    for base, spec in reversed(rules):
        if base in path.parents:
            matched = spec.check_file(_as_git_writes(path.relative_to(base).as_posix(), is_folder)).include
            if matched is not None:
                return matched
    return False


def _walk(folder: Path, rules: _Rules, trail: tuple[Path, ...]) -> Iterator[Path]:
    real = folder.resolve()
    if real in trail:
        return
    if len(trail) > MAX_DEPTH:
        raise SpecError(f"{folder} is over {MAX_DEPTH} folders deep.", hint="List it in .gitignore.")
    rules = rules + _rules(folder)
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir()
        if _ignored(path, is_folder, rules) or _stays_home(path):
            continue
        if is_folder:
            yield from _walk(path, rules, (*trail, real))
        elif path.is_file():
            yield path
