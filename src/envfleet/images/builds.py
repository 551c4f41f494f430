"""Building an image from a folder. That runs the task's code, so it is confined as a rollout is.

buildah itself is unprivileged, in the build's cgroup and network, and in a jail that has none of the node's files and
no secret. So what it fetches for `ADD`, and `RUN --network=host`, reach no more than any step does.
"""

import asyncio
import contextlib
import json
import resource
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from envfleet import image_keys
from envfleet.errors import FleetError, SpecError
from envfleet.images import catalog, seccomp, settings
from envfleet.images.build_log import BuildLog
from envfleet.images.catalog import Catalog
from envfleet.images.image import BuildLimits, Image
from envfleet.images.jobs import Extras, Job, Process, failure
from envfleet.images.storage import REMOVAL_TIMEOUT, Storage
from envfleet.isolation.cgroups import Cgroup
from envfleet.isolation.network.networks import Network
from envfleet.system import tree

MAX_BASES = 32
_CONTEXT = "/context"
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Bases:
    """How a build gets the images that it starts from: `hold` one that is ready, or else `get` it."""

    hold: Callable[[str], Image | None]
    get: Callable[[str], Awaitable[Image]]


class Build:
    """The build of one key. It runs buildah again each time that it finds a base missing, from the cached steps."""

    def __init__(
        self,
        key: str,
        folder: Path,
        timeout: float,
        limits: BuildLimits,
        storage: Storage,
        bases: Bases,
        progress: Callable[[str], None],
    ) -> None:
        self._key, self._folder, self._timeout, self._limits = key, folder, timeout, limits
        self._storage, self._bases, self._progress = storage, bases, progress
        self._held: dict[str, Image] = {}  # By the name that the Dockerfile gives it.
        self._missing = ""
        self._spent = 0.0

    async def run(self, job: Job, turn: asyncio.Semaphore) -> None:
        """Store the image under its key. buildah runs only with a `turn`. Raises RolloutLost."""
        try:
            while True:
                self._progress("waiting for its turn to build")
                async with turn:
                    await self._attempt(job)
                if not self._missing:
                    return
                self._progress(f"waiting for its base, {self._missing}")
                self._held[self._missing] = await self._get_base(self._missing)
        finally:
            for image in self._held.values():
                image.release()

    async def _get_base(self, name: str) -> Image:
        if len(self._held) >= MAX_BASES:
            raise self._failure(f"it names over {MAX_BASES} images.")
        try:
            return await self._bases.get(image_keys.of_reference(name))
        except FleetError as error:
            raise self._failure(error.message, error.hint) from None

    async def _attempt(self, job: Job) -> None:
        """Run buildah once. That stores the image, sets `_missing`, or raises."""
        self._missing, log = "", BuildLog()

        def read(line: str) -> None:
            for name in log.images_in(line):
                if not self._missing and not self._hold(name):
                    self._missing = name
                    process.kill()
            self._progress(f"building: {log.step[:120]}")

        began = time.monotonic()
        try:
            async with self._network() as network, self._cgroup() as cgroup:
                async with job.start(self._command(), self._extras(job, network, cgroup), read) as process:
                    stopped = await self._watch(job, process, cgroup, began)
                if not stopped and not process.succeeded and network and network.trouble:
                    stopped = f"the node could not carry its connections ({network.trouble})"
        finally:
            self._spent += time.monotonic() - began
            if catalog.containers_in(job.containers):  # A buildah that is killed leaves them.
                await job.run(["buildah", "rm", "--all"], "clear up after a build", REMOVAL_TIMEOUT)
        built = (stored := await self._storage.catalog()).find(self._key)
        if built and not stopped:
            stopped = self._over_disk(self._added(stored, [built.layer]))
        if built and (stopped or self._missing):  # It got that far before we could stop it.
            await job.run(["buildah", "rmi", catalog.name_of(self._key)], "discard a build", REMOVAL_TIMEOUT)
        if stopped:
            raise self._failure(f"{stopped}. Its log ends:\n{process.log}")
        if not process.succeeded and not self._missing:
            raise self._failure(f"its log ends:\n{process.log}")

    def _hold(self, name: str) -> bool:
        """Whether buildah will find the right image under this name, which is then kept until the build ends."""
        if name in self._held or any(name == catalog.name_of(image.key) for image in self._held.values()):
            return True
        with contextlib.suppress(SpecError):
            key = image_keys.of_reference(name)
            if catalog.name_of(key) == key and (image := self._bases.hold(key)):
                self._held[name] = image
        return name in self._held

    async def _watch(self, job: Job, process: Process, cgroup: Cgroup | None, began: float) -> str:
        """Wait until it ends, and return "", or until a limit or a shortage must stop it, and return which."""
        measure_at = began
        while not await process.has_ended(_POLL_SECONDS):
            if cause := _struck(cgroup):
                return cause
            if self._spent + time.monotonic() - began > self._timeout:
                return f"it passed its limit of {self._timeout:g}s"
            if self._storage.is_full():
                return "the node's disk is full"
            if (now := time.monotonic()) >= measure_at:
                used = await asyncio.to_thread(self._disk_use, job, await self._storage.catalog())
                if cause := self._over_disk(used):
                    return cause
                measure_at = now + 10 * (time.monotonic() - now)  # Measuring takes at most a tenth of a core.
        return _struck(cgroup)

    def _disk_use(self, job: Job, stored: Catalog) -> int:
        """The bytes of its finished steps, and of the one under way. buildah's copy of a step's tar is not counted."""
        layers = [container.layer for container in catalog.containers_in(job.containers)]
        folders = [*(self._storage.root / "overlay" / layer / "diff" for layer in layers), *job.files.glob("*cache*")]
        return self._added(stored, layers) + sum(tree.disk_use(str(folder)).size for folder in folders)

    def _added(self, stored: Catalog, tops: list[str]) -> int:
        """The bytes of these layers and of those below them, without the bases."""
        bases = [stored.find(image.key) for image in list(self._held.values())]
        return stored.size(stored.under(tops) - stored.under(base.layer for base in bases if base))

    def _over_disk(self, used: int) -> str:
        return f"it passed its limit of {self._limits.disk / 2**20:,.0f} MB of disk" if used > self._limits.disk else ""

    def _command(self) -> list[str]:
        command = ["buildah", "build", "--layers", "--force-rm", "--pull=never", "--identity-label=false"]
        command += ["--format=docker"]  # OCI's format has no SHELL.
        command += ["--isolation=oci", f"--runtime={settings.PROGRAMS}/bin/crun"]
        command += ["--runtime-flag=cgroup-manager=disabled", "--network=host", "--http-proxy=false"]
        command += [f"--security-opt=seccomp={settings.SECCOMP_FILE}"]
        for name, limit in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC)):
            most = resource.getrlimit(limit)[1]  # buildah's defaults may be more than this node can give.
            command.append(f"--ulimit={name}={most}:{most}")
        for name, image in self._held.items():
            if catalog.name_of(image.key) != image.key:
                command.append(f"--build-context={name}=docker-image://{catalog.name_of(image.key)}")
        return [*command, f"--tag={catalog.name_of(self._key)}", f"--file={_CONTEXT}/Dockerfile", _CONTEXT]

    def _extras(self, job: Job, network: Network | None, cgroup: Cgroup | None) -> Extras:
        ids, joining = self._limits.ids, []
        if cgroup is not None and (cgroups := self._limits.cgroups) is not None:
            joining = [str(top / cgroup.name / cgroups.members_file) for top in set(cgroups.tops.values())]
        return Extras(
            writable={_CONTEXT: str(self._folder)},
            files={settings.SECCOMP_FILE: json.dumps(seccomp.rules(job.programs.seccomp_profile))},
            cgroups=joining,
            network=network.namespace if network else None,
            # buildah's own `--userns-uid-map` would write the node's ids into the layers.
            id_map=f"0 {ids.first} {ids.count}" if ids.first else "",
        )

    @contextlib.asynccontextmanager
    async def _network(self) -> AsyncIterator[Network | None]:
        if (networks := self._limits.networks) is None:
            yield None
            return
        network = await networks.take()
        try:
            yield network
        finally:
            network.reusable = False
            networks.give_back(network)

    @contextlib.asynccontextmanager
    async def _cgroup(self) -> AsyncIterator[Cgroup | None]:
        if (cgroups := self._limits.cgroups) is None:
            yield None
            return
        cgroup = cgroups.take(self._limits.caps)
        try:
            yield cgroup
        finally:
            cgroup.reusable = False
            await cgroup.empty()
            cgroups.give_back(cgroup)

    def _failure(self, cause: str, hint: str = "") -> FleetError:
        return failure(f"The image {self._key} could not be built: {cause}", hint)


def _struck(cgroup: Cgroup | None) -> str:
    """What the build was refused, and whether by its own limit, or ""."""
    if cgroup is None or (strike := cgroup.strike()) is None:
        return ""
    if strike.resource == "memory":
        own, short = f"{cgroup.caps.memory / 2**20:,.0f} MB of memory", "memory"
    else:
        own, short = f"{cgroup.caps.processes:,} processes or {cgroup.caps.threads:,} threads", "process ids"
    return f"it passed its limit of {own}" if strike.own_limit else f"the node ran out of {short}"
