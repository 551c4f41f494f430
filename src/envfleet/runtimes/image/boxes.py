"""All the boxes of a rollout that has an image, as one."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from envfleet.errors import RolloutLost
from envfleet.isolation.cgroups import Strike
from envfleet.runtimes.box import Box, Command, Program, SavedFolder, Usage
from envfleet.runtimes.image import container
from envfleet.runtimes.image.box import ImageBox
from envfleet.runtimes.image.box_maker import ImageBoxMaker
from envfleet.runtimes.image.plan import BoxPlan
from envfleet.runtimes.jobs import Job
from envfleet.runtimes.rpc import RpcProcess
from envfleet.runtimes.stdio import Tail
from envfleet.wire.messages import Executed
from envfleet.wire.status import ResourceUse


class ImageBoxes(Box):
    """The image box that is in use, those that it has replaced, and the box `beside` it for the environment's code.

    Programs run in the latter. Commands and files go to the first.
    """

    def __init__(self, maker: ImageBoxMaker, beside: Box | None, on_death: Callable[[RolloutLost], None]) -> None:
        self.workspace = beside.workspace if beside else "/"
        self._maker, self._beside, self._on_death = maker, beside, on_death
        self._images: list[ImageBox] = []
        self._killed = False

    @property
    def in_use(self) -> ImageBox:
        """The latest image box. Raises `RolloutLost` before there is one."""
        if not self._images:
            raise container.ended()
        return self._images[-1]

    @property
    def image_boxes(self) -> list[ImageBox]:
        """The one in use, if there is one yet."""
        return self._images[-1:]

    @property
    def folders(self) -> list[str]:
        return [folder for box in self._live for folder in box.folders]

    @property
    def saved_folders(self) -> dict[str, SavedFolder]:
        return {name: folder for box in self._live for name, folder in box.saved_folders.items()}

    async def replace(self, plan: BoxPlan) -> ImageBox:
        """Start an image box and its ENTRYPOINT, in place of the one in use if there is one."""
        box = await self.make(plan)
        await self.start_in_use()
        await box.start_entrypoint()
        return box

    async def make(self, plan: BoxPlan) -> ImageBox:
        """Put an image box in use, and do not start it yet."""
        box = await self._maker.box(plan)
        old, box.on_death = self._images[-1:], self._on_death
        self._images.append(box)
        await asyncio.gather(*(each.kill() for each in old))
        if self._killed:
            await box.kill()
            raise container.ended()
        return box

    async def start_in_use(self) -> None:
        """Start the box that `make` gave, without its ENTRYPOINT."""
        await self._maker.start(self.in_use)

    async def start(self) -> None:
        if self._beside is not None:
            await self._beside.start()

    async def run(self, program: Program, tail: Tail) -> RpcProcess:
        assert self._beside is not None
        return await self._beside.run(program, tail)

    async def execute(self, command: Command) -> Executed:
        return await self.in_use.execute(command)

    def mark_setup_done(self) -> None:
        for box in self._live:
            box.mark_setup_done()

    async def jobs(self, shell: Collection[int]) -> list[Job]:
        return [job for box in self._live for job in await box.jobs(shell)]

    async def mapped_files(self, with_programs: bool) -> list[str]:
        return [name for box in self._live for name in await box.mapped_files(with_programs)]

    def private_folder(self) -> Path:
        return self.in_use.private_folder()

    def grading(self, files: Path) -> AbstractAsyncContextManager[None]:
        return self.in_use.grading(files)

    async def usage(self) -> Usage:
        parts = [await box.usage() for box in self._live]
        return Usage(
            memory=sum(part.memory for part in parts),
            processes=sum(part.processes for part in parts),
            threads=sum(part.threads for part in parts),
            unnamed=sum(part.unnamed for part in parts),
            jobs=sum(part.jobs for part in parts),
        )

    def totals(self) -> ResourceUse:
        images = [box.totals() for box in self._images]
        beside = [self._beside.totals()] if self._beside else []
        return ResourceUse(
            cpu_seconds=round(sum(part.cpu_seconds for part in images + beside), 4),
            cpu_wait_seconds=round(sum(part.cpu_wait_seconds for part in images + beside), 4),
            peak_memory_bytes=max((part.peak_memory_bytes for part in images), default=0)
            + sum(part.peak_memory_bytes for part in beside),
        )

    def strike(self) -> Strike | None:
        boxes = [*self._images, self._beside] if self._beside else self._images
        return next(filter(None, (box.strike() for box in boxes)), None)

    def has_jobs(self) -> bool:
        return any(box.has_jobs() for box in self._live)

    def pause(self) -> None:
        for box in self._live:
            box.pause()

    async def kill(self) -> None:
        self._killed = True
        await asyncio.gather(*(box.kill() for box in [*self._images[:-1], *self._live]))

    @property
    def _live(self) -> list[Box]:
        return [*self._images[-1:], *([self._beside] if self._beside else [])]
