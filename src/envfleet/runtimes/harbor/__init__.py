"""Harbor's tasks, as a node plays them."""

from pathlib import Path
from typing import Any

from envfleet.runtimes.image.plan import BoxPlan
from envfleet.runtimes.image.server import BoxEpisode, ImageServer
from envfleet.spec import Spec


class HarborTasks:
    """A folder of tasks."""

    system_prompt = ""

    def __init__(self, folder: Path, spec: Spec) -> None:
        self._folder = folder

    async def plan(self, task: Any) -> BoxPlan:
        """The box of a task."""
        raise NotImplementedError

    def episode(self, server: ImageServer) -> BoxEpisode:
        """A new episode."""
        raise NotImplementedError
