"""A node's images: each is fetched once for all who ask, and kept while there is room."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from envfleet import errors, image_keys, image_mirrors, spec
from envfleet.errors import FleetError, SpecError
from envfleet.images import catalog, transfer
from envfleet.images.fetcher import Fetcher, StoreAccess, evicted_at_once
from envfleet.images.image import BaseLacking, BuildLimits, Image, ImageSource
from envfleet.images.jobs import failure, node_failure
from envfleet.images.programs import programs
from envfleet.images.ready import ReadyImage
from envfleet.images.sent_folders import SentFolders
from envfleet.images.storage import FORMAT, Storage
from envfleet.isolation.network.networks import Networks
from envfleet.system import home
from envfleet.system.subordinate_ids import is_real_root
from envfleet.system.tasks import background

MAX_PULLS = 4
MAX_TAG_CHECKS = 4
MAX_FETCHES = 4096  # Under way or waiting.
FAILURE_MEMORY = 30.0
TIDY_SECONDS = 5.0
_log = logging.getLogger(__name__)


@dataclass
class _Fetch:
    """A fetch, and how many wait for it. Its image is held until the last of them has a hold of its own.

    `networks` are those of all who have asked for it. It builds in the first's, and may begin again in another's.
    """

    task: asyncio.Task[Image]
    networks: set[Networks | None] = field(default_factory=set)
    waiters: int = 0

    def let_go(self) -> None:
        """Release the image, if it has come and nobody waits."""
        if self.task.done() and not self.task.cancelled() and not self.task.exception() and not self.waiters:
            self.task.result().release()


class ImageStore:
    """One agent's images. `directory` is its own, and `cache` is the folder of images that the machine's agents share.

    `held` are the keys that are ready, `builds` has the ids of those that no registry has, and `fetching` has a line of
    progress for each that is under way. `changed` is called when any of these changes.
    """

    def __init__(self, directory: Path, changed: Callable[[], None], cache: Path | None = None) -> None:
        self.held: set[str] = set()
        self.builds: dict[str, str] = {}
        self.fetching: dict[str, str] = {}
        self._directory, self._changed, self._cache = directory, changed, cache
        self._images = spec.Images()
        self._stand_ins: dict[str, str] = {}
        self._sent = SentFolders(directory / "folders")
        self._ready: dict[str, ReadyImage] = {}
        self._fetches: dict[str, _Fetch] = {}
        self._failures: dict[str, tuple[float, FleetError]] = {}
        self._check_turns = asyncio.Semaphore(MAX_TAG_CHECKS)
        self._pull_turns = asyncio.Semaphore(MAX_PULLS)
        self._build_turns = asyncio.Semaphore(max(2, len(os.sched_getaffinity(0)) // 2))
        self._storage: Storage | None = None
        self._opening = asyncio.Lock()
        self._tidying: asyncio.Task[None] | None = None
        self._closing_networks: set[asyncio.Task[None]] = set()
        self._closed = False

    def configure(self, images: spec.Images) -> None:
        """Use these settings from now on."""
        names = {key: self._name_of(key) for key in self._ready}
        self._images, self._stand_ins = images, image_mirrors.stand_ins(images.mirrors)
        self._failures.clear()
        self._forget([key for key, name in names.items() if name != self._name_of(key)])

    def has_folder(self, key: str) -> bool:
        """Whether a client has sent the folder of this key."""
        return key in self._sent

    async def get(self, source: ImageSource, limits: BuildLimits) -> Image:
        """The image, which is pulled or built if need be. A fetch goes on when its callers are cancelled.

        Raises RolloutLost, BaseLacking, or FleetError with the reason "unsent" for a build with no folder.
        """
        while (image := self._hold(source.key)) is None:
            fetch = self._fetches.get(source.key) or self._start(source, limits)
            fetch.waiters += 1
            fetch.networks.add(limits.networks)
            try:
                await asyncio.wait([fetch.task])
                if fetch.task.cancelled():
                    raise _stopping()
                if isinstance(error := fetch.task.exception(), FleetError):
                    raise errors.copy_of(error)
                if isinstance(error, BaseLacking) and source.may_pull(error.key):
                    continue  # The fetch was begun for another caller.
                fetch.task.result()
                if image := self._hold(source.key):
                    break
            finally:
                fetch.waiters -= 1
                fetch.let_go()
        return image

    async def close_when_unused(self, networks: Networks) -> None:
        """Close networks that `get` was given: now, or else when the last fetch that may need them has ended."""

        def users() -> list[asyncio.Task[Image]]:
            return [fetch.task for fetch in self._fetches.values() if networks in fetch.networks]

        async def close() -> None:
            while fetches := users():
                await asyncio.wait(fetches)
            await networks.close()

        if users():
            closing = background(close())
            self._closing_networks.add(closing)
            closing.add_done_callback(self._closing_networks.discard)
        else:
            await networks.close()

    async def add_folder(self, key: str, tar: Path) -> None:
        """Keep a client's build folder. Raises SpecError unless it is that of this key."""
        image_keys.check(key)
        with _as_failure(key):
            await self._sent.add(key, tar)

    async def layers(self, key: str) -> list[str]:
        """The digests of a held image's layers, lowest first."""
        async with self._holding(key) as (_, ready):
            return list(ready.digests)

    async def sizes(self, key: str) -> list[int]:
        """The bytes of each of its `layers`."""
        async with self._holding(key) as (_, ready):
            return list(ready.sizes)

    async def lacking(self, layers: list[str]) -> list[str]:
        """Those of these layers that this node does not have."""
        with _as_failure("that was offered"):
            stored = await (await self._open()).catalog()
        here = {stored.layers[each].digest for each in stored.under(image.layer for image in stored.images.values())}
        return [digest for digest in dict.fromkeys(layers) if digest not in here]

    async def export(self, key: str, layers: list[str], target: Path, image_id: str = "") -> None:
        """Write a held image to a file for `receive`, with only these of its layers. Any id given must be its own."""
        async with self._holding(key) as (storage, ready), storage.job() as job:
            if image_id and image_id != ready.id:
                raise failure(f"This node now holds another build of the image {key}.")
            await transfer.export(storage, job, ready.id, layers, target)

    async def receive(self, key: str, file: Path, replace: bool = False) -> None:
        """Store what another node's `export` wrote. It may remove the file.

        An image that this node holds under the key stays, unless it is to be replaced. Boxes keep the one they have.
        """
        image_keys.check(key)
        async with self._alone_with(key) as (storage, name):
            if replace or (image := self._hold(key)) is None:
                self._note(key, "receiving it from another node")
                async with storage.job() as job:
                    await transfer.receive(storage, job, key, name, file)
                    if (image := await self._try_adopt(key, name)) is None:
                        raise evicted_at_once(key)
        await self._make_room_for(image)
        image.release()

    @contextlib.contextmanager
    def showing(self, key: str) -> Iterator[Callable[[str], None]]:
        """A function that sets the key's line in `fetching`, for the length of the block."""
        try:
            yield partial(self._note, key)
        finally:
            if key not in self._fetches:
                self._note(key, None)

    async def close(self) -> None:
        """Stop every fetch. The images stay in the cache. Safe to repeat."""
        self._closed = True
        tasks = [fetch.task for fetch in self._fetches.values()] + ([self._tidying] if self._tidying else [])
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, *self._closing_networks, return_exceptions=True)
        if self._storage is not None:
            with contextlib.suppress(OSError, ValueError):
                await self._storage.sweep()

    def _hold(self, key: str) -> Image | None:
        with _as_failure(key):
            return self._ready[key].hold() if key in self._ready else None

    @contextlib.asynccontextmanager
    async def _holding(self, key: str) -> AsyncIterator[tuple[Storage, ReadyImage]]:
        """In this block a held image stays."""
        with _as_failure(key):
            ready, storage = self._ready.get(key), self._storage
            if ready is None or storage is None or (pin := await storage.wait_for_pin(ready.id)) is None:
                raise failure(f"This node does not hold the image {key}.")
            try:
                yield storage, ready
            finally:
                storage.unpin(pin)

    def _start(self, source: ImageSource, limits: BuildLimits) -> _Fetch:
        key, now = source.key, time.monotonic()
        self._failures = {key: failed for key, failed in self._failures.items() if now - failed[0] < FAILURE_MEMORY}
        if key in self._failures:
            raise errors.copy_of(self._failures[key][1])
        if len(self._fetches) >= MAX_FETCHES:
            raise node_failure(f"This node has {MAX_FETCHES:,} images to fetch already.", "Ask for fewer at once.")
        if self._closed:
            raise _stopping()
        try:
            image_keys.check(key)
        except SpecError as error:
            raise failure(error.message, error.hint) from None

        def ended(task: asyncio.Task[Image]) -> None:
            del self._fetches[key]
            self._note(key, None)
            if not task.cancelled() and isinstance(error := task.exception(), errors.RolloutLost):
                _log.warning("%s", error.message)
                self._failures[key] = time.monotonic(), errors.copy_of(error)
            fetch.let_go()

        fetch = self._fetches[key] = _Fetch(background(self._fetch(source, limits)))
        fetch.task.add_done_callback(ended)
        self._note(key, "waiting for its turn")
        return fetch

    async def _fetch(self, source: ImageSource, limits: BuildLimits) -> Image:
        key, images = source.key, self._images
        with self._sent.use(key) as sent:
            async with self._alone_with(key) as (storage, name):
                if (image := self._hold(key)) is None:
                    fetcher = Fetcher(key, name, images, limits, storage, self._access_for(source, name, limits))
                    image = await fetcher.get(source.folder or sent, source.build_timeout)
        await self._make_room_for(image)
        return image

    def _access_for(self, source: ImageSource, name: str, limits: BuildLimits) -> StoreAccess:
        async def get_base(key: str) -> Image:
            if key not in self.held and not source.may_pull(key):
                raise BaseLacking(key)
            return await self.get(ImageSource(key), limits)

        return StoreAccess(
            adopt=partial(self._try_adopt, source.key, name),
            get_base=get_base,
            progress=partial(self._note, source.key),
            check_turns=self._check_turns,
            pull_turns=self._pull_turns,
            build_turns=self._build_turns,
        )

    @contextlib.asynccontextmanager
    async def _alone_with(self, key: str) -> AsyncIterator[tuple[Storage, str]]:
        """In this block nobody else on the machine fetches the image. It gets the image's name in storage."""
        name = self._name_of(key)
        with self.showing(key) as progress, _as_failure(key):
            storage = await self._open(progress)
            async with storage.fetching(name):
                yield storage, name

    def _name_of(self, key: str) -> str:
        return catalog.name_of(key, self._stand_ins)

    async def _try_adopt(self, key: str, name: str) -> Image | None:
        """Make ready, and hold, the image that is stored under this name, if there is one."""
        storage = await self._open()
        stored = await storage.catalog()
        if (found := stored.find(name)) is None or (pin := await storage.wait_for_pin(found.id)) is None:
            return None
        try:
            ready = await asyncio.to_thread(ReadyImage.read, key, found, stored, storage)
            if name == self._name_of(key):  # Its stand-in may have changed meanwhile.
                self._ready[key] = ready
                self.held.add(key)
                if image_keys.is_build(key) or image_mirrors.is_apt_source(self._stand_ins.get(key, key)):
                    self.builds[key] = ready.id
                self._failures.pop(key, None)
                self._changed()
            return ready.hold()
        finally:
            storage.unpin(pin)

    async def _open(self, progress: Callable[[str], object] = lambda line: None) -> Storage:
        async with self._opening:
            if self._closed:
                raise _stopping()
            if self._storage is None:
                try:
                    found = await programs(progress)
                except FleetError as error:
                    raise node_failure(error.message, error.hint) from None
                name = f"images-v{FORMAT}" if is_real_root() else f"images-v{FORMAT}-rootless"
                self._storage = Storage(found, self._cache or home.cache() / name, self._directory)
                self._tidying = background(self._keep_tidy(self._storage))
            return self._storage

    async def _keep_tidy(self, storage: Storage) -> None:
        while True:
            await self._tidy(storage)
            await asyncio.sleep(TIDY_SECONDS)

    async def _make_room_for(self, image: Image) -> None:
        try:
            await self._tidy(await self._open())
        except BaseException:
            image.release()
            raise

    async def _tidy(self, storage: Storage) -> None:
        """Clear up, evict what there is no room for, and forget what any agent has evicted."""
        try:
            await storage.sweep()
            await storage.make_room(self._images.disk)
        except (OSError, ValueError) as error:
            _log.warning("The store of images could not be tidied: %s", error)
        self._forget([key for key, ready in self._ready.items() if not storage.has(ready.id)])

    def _forget(self, keys: list[str]) -> None:
        for key in keys:
            del self._ready[key]
            self.held.remove(key)
            self.builds.pop(key, None)
        if keys:
            self._changed()

    def _note(self, key: str, progress: str | None) -> None:
        if self.fetching.get(key) != progress:
            if progress is None:
                del self.fetching[key]
            else:
                self.fetching[key] = progress
            self._changed()


@contextlib.contextmanager
def _as_failure(key: str) -> Iterator[None]:
    """Turn the node's own trouble into the fault of those who wait for the image."""
    try:
        yield
    except OSError as error:
        raise node_failure(f"The node failed to handle the image {key}: {error}.") from None


def _stopping() -> FleetError:
    return errors.RolloutLost("The node is stopping.", reason="node_lost")
