"""A folder of Harbor tasks, and how a rollout names one of them."""

import difflib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envfleet.errors import SpecError
from envfleet.harbor_tasks.listing import task_folders
from envfleet.harbor_tasks.task import SOLUTION_SCRIPT, HarborTask, read_task

_HOW_TO_NAME = 'Give the name of its folder, as "fix-git" or {"name": "fix-git"}.'


@dataclass(frozen=True)
class Choice:
    """A rollout's `task`, understood. With `instruction` off, the caller has put that in the prompt already."""

    name: str
    instruction: bool = True

    @classmethod
    def of(cls, task: Any) -> "Choice":
        """Read a rollout's `task`. The name is empty if it gives none. Raises SpecError."""
        keys = {"name": task} if task is None or isinstance(task, str) else task
        if isinstance(keys, dict) and keys.keys() <= {"name", "instruction"}:
            # Arrow gives every row the keys of all rows, with nulls.
            given = {"name": "", "instruction": True} | {key: item for key, item in keys.items() if item is not None}
            if isinstance(given["name"], str) and isinstance(given["instruction"], bool):
                return cls(given["name"], given["instruction"])
        raise SpecError(f"{repr(task)[:200]} does not name a Harbor task.", hint=_HOW_TO_NAME)


class TaskFolders:
    """The tasks in a folder, by name. Making one lists the folder, and reads no task. All of this blocks."""

    def __init__(self, top: Path, available: Mapping[str, str]) -> None:
        self.folders = task_folders(top)
        self.available, self.top = available, top
        self._by_last_part: dict[str, list[str]] = defaultdict(list)
        for name in self.folders:
            self._by_last_part[name.rpartition("/")[2]].append(name)

    def read(self, name: str) -> HarborTask:
        """The task of this name. Raises SpecError if there is none, or if it cannot be played."""
        name = self.full_name(name)
        return read_task(name, self.folders[name], self.top, self.available)

    def with_solutions(self) -> list[str]:
        """The names of the tasks that have a solution."""
        return [name for name, folder in self.folders.items() if (folder / "solution" / SOLUTION_SCRIPT).is_file()]

    def full_name(self, name: str) -> str:
        """The path of the task that a name means. That of its own folder will do if no other has it."""
        if name in self.folders:
            return name
        # A folder that is itself the task may have another name on a node, so any name means it.
        if len(self.folders) == 1 and (not name or self.top in self.folders.values()):
            return next(iter(self.folders))
        if not name:
            raise SpecError(f"The rollout names no task, and there are {len(self.folders):,}.", hint=_HOW_TO_NAME)
        if len(found := self._by_last_part.get(name, [])) > 1:
            raise SpecError(f"{len(found)} tasks are called {name}.", hint=f"Give its path, such as {found[0]}.")
        if not found:
            nearest = difflib.get_close_matches(name[:200], self.folders, 1)
            hint = f"Did you mean {nearest[0]}?" if nearest else _HOW_TO_NAME
            raise SpecError(f"There is no task {name[:200]!r}.", hint=hint)
        return found[0]
