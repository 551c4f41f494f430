"""Works out a rollout's image box from its request, its task and the spec, in that order of precedence."""

import asyncio
import dataclasses
from pathlib import Path
from typing import Any

from envfleet import image_keys
from envfleet.images.image import ImageSource
from envfleet.runtimes.image.plan import BoxPlan
from envfleet.runtimes.image.server import TaskSet
from envfleet.wire.messages import BoxRequest, Needs

_NO_REQUEST = BoxRequest()


class Planner:
    """Plans one environment's image boxes, which all get `variables`. `default` is the spec's image, if it has one."""

    def __init__(self, default: ImageSource | None, tasks: TaskSet | None, variables: dict[str, str]) -> None:
        self.default, self.tasks, self._variables = default, tasks, variables

    @property
    def always(self) -> bool:
        """Whether every rollout has an image."""
        return self.default is not None or self.tasks is not None

    async def plan(self, task: Any, asked: BoxRequest | None) -> BoxPlan | None:
        """The image box of a rollout, or None if it has none. Raises SpecError if its task cannot be played."""
        asked = asked or _NO_REQUEST
        image = self.source(asked.image) if asked.image else None
        if self.tasks is not None:
            plan = await self.tasks.plan(task)
        elif image := image or self.default:
            plan = BoxPlan(image)
        else:
            return None
        verifier = plan.verifier
        if verifier is not None:
            verifier = self._as_asked(verifier, asked, image if verifier.image.key == plan.image.key else None)
        return dataclasses.replace(self._as_asked(plan, asked, image), verifier=verifier)

    async def needs(self, task: Any, asked: BoxRequest | None) -> Needs:
        """What a node must have for a rollout."""
        if (plan := await self.plan(task, asked)) is None:
            return Needs((), asked.cpus or 0, asked.memory or 0) if asked else Needs()
        boxes = plan.with_verifier()
        keys = tuple(dict.fromkeys(box.image.key for box in boxes))
        return Needs(keys, max(box.cpus or 0 for box in boxes), max(box.memory or 0 for box in boxes))

    async def source_for(self, key: str, task: Any) -> ImageSource:
        """Where an image comes from that a rollout of this task needs."""
        if self.tasks is not None and image_keys.is_build(key):
            for box in (await self.tasks.plan(task)).with_verifier():
                if box.image.key == key:
                    return box.image
        return self.source(key)

    def source(self, key: str) -> ImageSource:
        """Where the image with a key that a client gave comes from. Raises SpecError if that is no key."""
        if self.default is not None and key == self.default.key:
            return self.default
        return ImageSource(key if image_keys.is_build(key) else image_keys.of_reference(key))

    def _as_asked(self, plan: BoxPlan, asked: BoxRequest, image: ImageSource | None) -> BoxPlan:
        return dataclasses.replace(
            plan,
            image=image or plan.image,
            cpus=asked.cpus or plan.cpus,
            memory=asked.memory or plan.memory,
            disk=asked.disk or plan.disk,
            network=asked.network and plan.network,
            variables=self._variables | plan.variables | asked.variables,
        )


async def source_in_spec(image: str) -> ImageSource | None:
    """Where a spec's `image` comes from."""
    if not image:
        return None
    key = await asyncio.to_thread(image_keys.of_spec, image)
    return ImageSource(key, Path(image) if image_keys.is_build(key) else None)
