"""Getting one image: from the machine's cache, or else by a pull or a build."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from envfleet import image_keys, image_mirrors, spec
from envfleet.errors import FleetError, SpecError
from envfleet.images import debian
from envfleet.images.builds import Build, Recipe
from envfleet.images.image import BUILD_TIMEOUT, BuildLimits, Image
from envfleet.images.jobs import failure
from envfleet.images.pulls import Pull
from envfleet.images.storage import Storage
from envfleet.system.threads import finish_in_thread


@dataclass(frozen=True)
class StoreAccess:
    """What the store lends to a fetch. `adopt` holds the image if it is stored, and `get_base` gets another by key."""

    adopt: Callable[[], Awaitable[Image | None]]
    get_base: Callable[[str], Awaitable[Image]]
    progress: Callable[[str], None]
    check_turns: asyncio.Semaphore  # Apart from pulls, which may take hours.
    pull_turns: asyncio.Semaphore
    build_turns: asyncio.Semaphore


@dataclass(frozen=True)
class Fetcher:
    """Gets the image of `key`, which is stored under `name`. Nobody else on the machine may be fetching that."""

    key: str
    name: str
    images: spec.Images
    limits: BuildLimits
    storage: Storage
    store: StoreAccess

    async def get(self, folder: Path | None, build_timeout: float) -> Image:
        """The image, held. Raises as `ImageStore.get` does."""
        if image_keys.is_build(self.key):
            return await self.store.adopt() or await self._build_folder(folder, build_timeout)
        origin = image_mirrors.stand_ins(self.images.mirrors).get(self.key, self.key)
        if not image_mirrors.is_apt_source(origin):
            return await self._pull(origin)
        if debian.can_be_made():
            return await self.store.adopt() or await self._build_debian(origin)
        return await self._pull(self.key)

    async def _pull(self, reference: str) -> Image:
        pull = Pull(reference, self.name, self.images, self.storage, self.store.progress)
        if stored := (await self.storage.catalog()).find(self.name):
            async with self.store.check_turns, self.storage.job() as job:
                if await pull.is_current(job, stored.id) and (image := await self.store.adopt()):
                    return image
        async with self.store.pull_turns, self.storage.job() as job:
            await pull.run(job)
            return await self._adopt()

    async def _build_folder(self, folder: Path | None, timeout: float) -> Image:
        if folder is None:
            raise FleetError(f"This node has neither the image {self.key} nor its folder.", reason="unsent")
        copy = partial(finish_in_thread, _copy_folder, self.key, folder)
        return await self._build(Recipe(self.key, self.name, copy, timeout))

    async def _build_debian(self, source: str) -> Image:
        async def make_folder(folder: Path) -> None:
            self.store.progress("fetching Debian's packages")
            await debian.write_build_folder(source, folder)

        return await self._build(Recipe(self.key, self.name, make_folder, BUILD_TIMEOUT, keep_steps=False))

    async def _build(self, recipe: Recipe) -> Image:
        build = Build(recipe, self.limits, self.storage, self.store.get_base, self.store.progress)
        return await build.run(self.store.build_turns, self._adopt)

    async def _adopt(self) -> Image:
        if (image := await self.store.adopt()) is None:
            raise evicted_at_once(self.key)
        return image


def evicted_at_once(key: str) -> FleetError:
    """The fault for an image that was gone before it could be held."""
    return failure(f"The image {key} was evicted as soon as it was stored.", "Raise `images.disk`.")


def _copy_folder(key: str, folder: Path, copy: Path) -> None:
    """A build gets a copy, so that no edit meanwhile can put other files under this key, which outlives the fleet."""
    try:
        image_keys.copy_folder(folder, copy)
        if image_keys.of_folder(copy) != key:
            raise failure(f"The build folder {folder} has changed since the fleet read it.", "Start the fleet again.")
    except SpecError as error:
        raise failure(error.message, error.hint) from None
