"""What a node needs to make image boxes. It is fetched and tried on first use."""

import asyncio
import contextlib
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path

from envfleet.errors import FleetError, LaunchError, RolloutLost
from envfleet.images import jail, programs, seccomp, seccomp_filter
from envfleet.images.image import BuildLimits, Ids, Image, ImageSource
from envfleet.images.store import ImageStore
from envfleet.isolation.machine import Machine
from envfleet.isolation.network.networks import Networks
from envfleet.runtimes.box import Command, caps_of
from envfleet.runtimes.image import kit, mounts, system_files
from envfleet.runtimes.image.box import BoxResources, ImageBox
from envfleet.runtimes.image.container import ContainerEngine
from envfleet.runtimes.image.crun import Crun
from envfleet.runtimes.image.orphans import Orphans
from envfleet.runtimes.image.plan import BoxPlan
from envfleet.runtimes.progress import silent
from envfleet.runtimes.protection import Protection
from envfleet.spec import Spec
from envfleet.system import subordinate_ids, tree
from envfleet.system.home import cache

# Far above the ids that machines give to users and to other containers, and below those that some take for negative.
_IDS = Ids(first=0x7000_0000, count=0x0800_0000)
_ALL_IDS = 2**32 - 1
_TRIAL_TIMEOUT = 60
_NEEDS = (
    "Image boxes need Linux 5.19, root with CAP_SYS_ADMIN, user namespaces, and the node's folder and ENVFLEET_CACHE "
    "on a disk (ext4, XFS or btrfs) and not in a container's own root. See docs/images.md."
)
_NOT_EXPECTED = (
    "its agent is not root, and was started with a spec that needs none",
    "Give the spec an `image` and start the fleet again, or run envfleet as root.",
)
_numbers = itertools.count(1)


class ImageBoxMaker:
    """Makes one runtime's image boxes, and has its images fetched."""

    def __init__(self, spec: Spec, machine: Machine, store: ImageStore, protection: Protection) -> None:
        self._spec, self._machine, self._store, self._protection = spec, machine, store, protection
        self._folder = machine.directory / f"box-maker-{next(_numbers)}"
        self._engine: ContainerEngine | None = None
        self._descriptors = contextlib.ExitStack()  # The engine's.
        self._preparing = asyncio.Lock()
        self._starts = asyncio.Semaphore(max(4, 2 * (os.cpu_count() or 1)))
        self._networks: dict[bool, Networks | None] = {}  # By whether they have a way out.
        self._system_layers: dict[tuple[float | None, int], Path] = {}
        self._closed = False

    async def prepare(self, progress: Callable[[str], None] = silent) -> ContainerEngine:
        """Fetch the programs and try a box, unless that has been done. Raises `LaunchError` if it does not work."""
        async with self._preparing:
            if self._engine is None:
                try:
                    await self._require_open()
                    self._engine = await self._try_out(progress)
                    await self._require_open()
                except (OSError, RolloutLost) as error:
                    why = (error.message if isinstance(error, FleetError) else str(error)).rstrip(".")
                    raise LaunchError(
                        f"This machine cannot run images: {why}.", hint=_NEEDS, reason="sandbox"
                    ) from None
            return self._engine

    async def image(self, source: ImageSource) -> Image:
        """An image, which is fetched if need be. Raises a fault that concerns only the rollouts that need it."""
        try:
            engine = self._engine or await self.prepare()
        except FleetError as error:
            raise RolloutLost(error.message, hint=error.hint, reason="node_unfit") from None
        limits, networks = self._spec.limits, await self._networks_with(way_out=True)
        for_build = BuildLimits(engine.ids, networks, self._machine.cgroups, caps_of(limits), limits.workspace)
        return await self._store.get(source, for_build)

    async def box(self, plan: BoxPlan) -> ImageBox:
        """A box that has not been started. It holds its image until it is killed."""
        image = await self.image(plan.image)
        try:
            assert self._engine is not None
            return await self._box(self._engine, plan, image)
        except OSError as error:
            image.release()
            raise _unmade(error) from None
        except BaseException:
            image.release()
            raise

    async def start(self, box: ImageBox) -> None:
        """Start a box in its turn. Raises `RolloutLost` if that fails."""
        try:
            async with self._starts:
                await box.start()
        except OSError as error:
            raise _unmade(error) from None

    async def close(self) -> None:
        """Let go of all that it has made. Safe to repeat."""
        networks, self._networks, self._engine, self._closed = self._networks, {}, None, True
        self._descriptors.close()
        await asyncio.gather(*(self._store.close_when_unused(each) for each in networks.values() if each is not None))
        await asyncio.to_thread(self._remove_folder)

    async def _require_open(self) -> None:
        """If it was closed while the caller waited, let go of what the caller has made since, and raise OSError."""
        if self._closed:
            await self.close()
            raise OSError("this version of the environment has been stopped")

    async def _try_out(self, progress: Callable[[str], None]) -> ContainerEngine:
        if sys.platform != "linux":
            raise OSError("it is not Linux")
        if os.geteuid():
            obstacle = await asyncio.to_thread(subordinate_ids.obstacle)
            why, step = obstacle or _NOT_EXPECTED
            raise LaunchError(f"This machine cannot run images: {why}.", hint=step, reason="sandbox")
        jail.require_capabilities()
        ids = _ids_here()
        with contextlib.ExitStack() as descriptors:
            if (mapping := await asyncio.to_thread(mounts.id_mapping, ids)) is not None:
                descriptors.callback(os.close, mapping)
            found = await programs.programs(progress)
            await asyncio.to_thread(self._make_folder)
            crun = Crun(mounts.read_only_view(found.crun.parents[1]), self._folder / "crun")
            descriptors.callback(os.close, crun.prefix)
            rules = seccomp.rules(found.seccomp_profile)
            compiled = await asyncio.to_thread(seccomp_filter.compiled, rules, found.seccomp_library)
            engine = ContainerEngine(crun, self._folder / "kit", compiled, ids, mapping, Orphans())
            await self._networks_with(way_out=True)  # Builds have one, whatever the spec says.
            await self._try_a_box(engine)
            self._descriptors = descriptors.pop_all()
        return engine

    def _remove_folder(self) -> None:
        self._system_layers.clear()
        if self._folder.exists():
            tree.remove(str(self._folder))

    def _make_folder(self) -> None:
        self._remove_folder()  # That of a trial which failed.
        kit.make(self._folder / "kit")

    async def _try_a_box(self, engine: ContainerEngine) -> None:
        """Its image is empty, and lies where real ones do."""
        (top := cache() / "empty-image").joinpath("layer").mkdir(parents=True, exist_ok=True)
        image = Image("", top, ("layer",), "", "", {}, (), release=lambda: None)
        box = await self._box(engine, BoxPlan(ImageSource("")), image)
        try:
            await box.start()
            if (ran := await box.execute(Command("echo >/file", timeout=_TRIAL_TIMEOUT))).exit_code:
                raise OSError(f"a first command failed: {ran.stderr}")
        finally:
            await box.kill()

    async def _box(self, engine: ContainerEngine, plan: BoxPlan, image: Image) -> ImageBox:
        networks = await self._networks_with(way_out=plan.network and self._spec.network is not False)
        caps = caps_of(self._spec.limits, cpus=plan.cpus)._replace(memory=plan.memory or self._spec.limits.memory)
        folder = f"{self._machine.directory}/boxes/image-{next(_numbers)}"
        layer = self._system_layer_for(engine.ids.first, plan.cpus, caps.memory)
        return ImageBox(plan, image, BoxResources(engine, folder, layer, caps, self._machine.cgroups, networks))

    async def _networks_with(self, way_out: bool) -> Networks | None:
        if way_out not in self._networks:
            made = await self._protection.networks_for_images(way_out)
            if self._networks.setdefault(way_out, made) is not made and made is not None:
                await made.close()  # Another box was quicker.
            await self._require_open()
        return self._networks[way_out]

    def _system_layer_for(self, owner: int, cpus: float | None, memory: int) -> Path:
        if (cpus, memory) not in self._system_layers:
            system_files.make(layer := self._folder / f"system-{next(_numbers)}", owner, cpus, memory)
            self._system_layers[cpus, memory] = layer
        return self._system_layers[cpus, memory]


def _unmade(error: OSError) -> RolloutLost:
    return RolloutLost(f"The rollout's box could not be made: {error}.", reason="no_workspace")


def _ids_here() -> Ids:
    """In a user namespace no mount can map ids, so boxes have those of the namespace, whose root is unprivileged."""
    count = sum(int(line.split()[2]) for line in Path("/proc/self/uid_map").read_text().splitlines())
    return _IDS if count == _ALL_IDS else Ids(first=0, count=count)
