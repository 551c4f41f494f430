"""Which folders are Harbor tasks, and what they are called."""

import os
from collections.abc import Iterator
from pathlib import Path

from envfleet import bundling, hosted_layout
from envfleet.errors import SpecError

SETTINGS_FILE = "task.toml"
OLD_SETTINGS_FILE = "task.yaml"  # Terminal-Bench 1's.
INSTRUCTION_FILE = "instruction.md"
PARTS = (SETTINGS_FILE, INSTRUCTION_FILE, "environment", "tests", "solution")
MAX_TASK_DEPTH = 6
MAX_FOLDERS = 200_000  # That are looked into, tasks included.


def is_task_set(folder: Path) -> bool:
    """Whether a folder is one Harbor task or holds some, and is no other kind of environment. Stops at the first."""
    if not folder.is_dir() or _is_other_kind(folder):
        return False
    try:
        return any((task / SETTINGS_FILE).is_file() for task in _task_folders(folder))
    except SpecError:
        return False


def task_folders(folder: Path) -> dict[str, Path]:
    """The tasks' folders in order, by name: the path from `folder`, or its own name if it is itself the task."""
    return {
        folder.name if task == folder else task.relative_to(folder).as_posix(): task for task in _task_folders(folder)
    }


def leads_out(part: Path, top: Path) -> bool:
    """Whether an entry of a task's folder is a link to something outside both that task and the set in `top`."""
    target = Path(os.path.realpath(part))
    return not any(target.is_relative_to(os.path.realpath(folder)) for folder in (part.parent, top))


def status_of(part: Path, top: Path) -> os.stat_result:
    """The status of an entry of a task's folder. A link is followed, unless it is broken or `leads_out`."""
    return part.stat(follow_symlinks=part.is_symlink() and part.exists() and not leads_out(part, top))


def _is_other_kind(folder: Path) -> bool:
    names = set(os.listdir(folder))
    if names & {hosted_layout.CLASS_FILE, hosted_layout.OPENENV_MANIFEST, bundling.MANIFEST}:
        return True
    if any(name.lower() in hosted_layout.MCP_CONFIGS for name in names):
        return True
    finders = (hosted_layout.openreward_script, hosted_layout.benchmax_bundle, hosted_layout.benchmax_script)
    try:
        return any(find(folder) for find in finders)
    except SpecError:
        return True  # It is one, with a mistake that its own loader will report.


def _task_folders(top: Path) -> Iterator[Path]:
    # With each folder go the real paths of those above it, so that a link back to one of them is not followed.
    waiting: list[tuple[Path, tuple[str, ...]]] = [(top, ())]
    for _ in range(MAX_FOLDERS):
        if not waiting:
            return
        folder, above = waiting.pop()
        try:
            entries = {entry.name: entry for entry in os.scandir(folder)}
        except OSError as error:
            raise SpecError(f"{folder} cannot be read: {error.strerror}.") from None
        if _is_task(set(entries)):
            yield folder
        elif (
            len(above) < MAX_TASK_DEPTH
            and "pyvenv.cfg" not in entries
            and (real := os.path.realpath(folder)) not in above
        ):
            inner = [name for name in entries if not name.startswith((".", "__")) and os.path.isdir(entries[name])]
            waiting += [(folder / name, (*above, real)) for name in sorted(inner, reverse=True)]
    if waiting:
        raise SpecError(f"{top} holds over {MAX_FOLDERS:,} folders.", hint="Give `env` a part of it.")


def _is_task(names: set[str]) -> bool:
    """A task that has lost its task.toml counts too, so that it is refused by name and not passed over."""
    return (
        SETTINGS_FILE in names or {INSTRUCTION_FILE, "tests"} <= names or {OLD_SETTINGS_FILE, "run-tests.sh"} <= names
    )
