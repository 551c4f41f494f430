"""The boxes of a Harbor task."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from envfleet import image_keys
from envfleet.errors import SpecError
from envfleet.harbor_tasks.settings import MEGABYTE
from envfleet.harbor_tasks.task import HarborTask, WantedBox
from envfleet.images.image import ImageSource
from envfleet.runtimes.image.plan import BoxPlan


@dataclass(frozen=True)
class PlannedTask:
    """A task with the model's box, as the task itself asks for that."""

    task: HarborTask
    box: BoxPlan


def planned(task: HarborTask) -> PlannedTask:
    """Work out a task's boxes. This blocks, since a build's key is a digest of its folder. Raises SpecError."""
    try:
        verifier = None if task.verifier is None else _plan(task.verifier)
        box = dataclasses.replace(_plan(task.agent), user=task.settings.agent.user, verifier=verifier)
    except SpecError as error:
        raise SpecError(f"Task {task.name} cannot be played. {error.message}", hint=error.hint) from None
    return PlannedTask(task, box)


def _plan(wanted: WantedBox) -> BoxPlan:
    image, settings = wanted.image, wanted.settings
    if isinstance(image, Path):
        source = ImageSource(image_keys.of_folder(image), image.resolve(), settings.build_timeout_sec)
    else:
        source = ImageSource(image)
    return BoxPlan(
        source,
        cpus=settings.cpus,
        memory=_bytes(settings.memory_mb),
        disk=_bytes(settings.storage_mb),
        network=wanted.network,
        variables=wanted.variables,
        workdir=settings.workdir,
    )


def _bytes(megabytes: int | None) -> int | None:
    return None if megabytes is None else megabytes * MEGABYTE
