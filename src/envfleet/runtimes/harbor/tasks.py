"""The tasks of one environment folder on a node."""

import functools
from pathlib import Path
from typing import Any

from envfleet.harbor_tasks.task_set import Choice, TaskFolders
from envfleet.harbor_tasks.variables import variables_of
from envfleet.runtimes.harbor.episode import HarborEpisode
from envfleet.runtimes.harbor.plans import PlannedTask, planned
from envfleet.runtimes.image.plan import BoxPlan
from envfleet.runtimes.image.server import BoxEpisode, ImageServer
from envfleet.spec import Spec
from envfleet.system.threads import share_in_thread

MAX_KEPT = 10_000  # Tasks. Past that, the one that was read first is forgotten.


class HarborTasks:
    """A `TaskSet` of Harbor's task folders. Each is read, in a thread, when a rollout first names it."""

    system_prompt = ""

    def __init__(self, folder: Path, spec: Spec) -> None:
        self._folder, self._spec = folder, spec
        self._kept: dict[str, PlannedTask] = {}

    async def plan(self, task: Any) -> BoxPlan:
        """The box of a rollout's task. Raises SpecError if there is no such task, or it cannot be played."""
        return (await self._find(Choice.of(task).name)).box

    def episode(self, server: ImageServer) -> BoxEpisode:
        """A new rollout's episode."""
        return HarborEpisode(server, self._find, self._available)

    @functools.cached_property
    def _available(self) -> dict[str, str]:
        return variables_of(self._spec)

    @functools.cached_property
    def _folders(self) -> TaskFolders:
        return TaskFolders(self._folder, self._available)

    async def _find(self, name: str) -> PlannedTask:
        if (found := self._kept.get(name)) is None:
            found = await share_in_thread((self, name), lambda: self._kept.get(name) or self._read(name))
            self._kept[name] = found
            if len(self._kept) > MAX_KEPT:
                del self._kept[next(iter(self._kept))]
        return found

    def _read(self, name: str) -> PlannedTask:
        return planned(self._folders.read(name))
