"""The machine's folder of images, which all its agents share, and the locks by which they do.

| In the folder | What |
|---|---|
| storage/ | containers-storage, with the overlay driver |
| pins/ID | Locked, shared, by each agent that uses the image. Its time is that of the last use |
| keys/ | Locked by the agent that fetches an image |
| jobs/, jobs.lock | A folder for each job under way, and a lock that they share |
"""

import asyncio
import contextlib
import hashlib
import json
import logging
import math
import os
import re
import shutil
import time
from collections.abc import AsyncIterator
from pathlib import Path

from envfleet.errors import FleetError
from envfleet.images import catalog, eviction, locks
from envfleet.images.catalog import Catalog
from envfleet.images.jobs import Job, node_failure
from envfleet.images.programs import Programs
from envfleet.system import home, tree
from envfleet.system.threads import finish_in_thread

FORMAT = 1  # It is in the folder's name. Raise it with any change that an older or newer release could not read.
REMOVAL_TIMEOUT = 600
# Images are evicted when less than the first share of the disk is free, and fetches stop at the second.
_LOW_SHARE, _MOST_LOW = 0.10, 20 * 2**30
_FULL_SHARE, _MOST_FULL = 0.02, 2 * 2**30
_NO_OVERLAYS = re.compile(r"overlay|ecryptfs|nfs.*|cifs|smb.*|9p|virtiofs|fuse.*|vfat|exfat|ntfs.*|lustre|ceph")
_log = logging.getLogger(__name__)


class Storage:
    """One agent's view of the folder. `scratch` is a folder of that agent's own."""

    def __init__(self, programs: Programs, folder: Path, scratch: Path) -> None:
        self.root = folder / "storage"
        self._programs, self._folder, self._features = programs, folder, scratch / "features"
        self._swept: object = None  # What the folder of jobs was like after the last sweep.
        self._catalog: tuple[object, Catalog] | None = None
        for name in ("storage/overlay-containers", "pins", "keys", "jobs"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        self._features.mkdir(parents=True, exist_ok=True)
        if _NO_OVERLAYS.fullmatch(kind := _file_system(folder)):
            raise node_failure(
                f"Images cannot be kept in {folder}: its file system, {kind}, cannot hold overlays.",
                "Set ENVFLEET_CACHE to a folder on ext4, XFS or btrfs. In a container, mount a volume there.",
            )

    async def catalog(self) -> Catalog:
        """What it holds now. It is read again only if it has changed."""
        stamp = [_stamp(self.root / name) for name in (catalog.IMAGES, *catalog.LAYERS)]
        if self._catalog is None or self._catalog[0] != stamp:
            self._catalog = stamp, await asyncio.to_thread(Catalog.read, self.root)
        return self._catalog[1]

    def has(self, image_id: str) -> bool:
        """Whether an image is still there. This is quick."""
        return os.path.exists(f"{self.root}/overlay-images/{image_id}")

    def pin(self, image_id: str) -> int | None:
        """A descriptor that keeps an image until `unpin`, or None if the image is gone or going."""
        return self._if_there(image_id, locks.try_lock(self._folder / "pins" / image_id, shared=True))

    async def wait_for_pin(self, image_id: str) -> int | None:
        """As `pin`, but if an agent is deciding whether to evict the image, wait for that."""
        return self._if_there(image_id, await locks.lock(self._folder / "pins" / image_id, shared=True))

    def unpin(self, pin: int) -> None:
        """Let the image go, and note that it was used until now."""
        with contextlib.suppress(OSError):
            os.utime(pin, ns=(time.time_ns(),) * 2)  # The kernel's own time for files moves in steps.
        os.close(pin)

    def fetching(self, name: str) -> contextlib.AbstractAsyncContextManager[object]:
        """In this block, nobody else on the machine fetches the image of this name."""
        return locks.locked(self._folder / "keys" / hashlib.sha256(name.encode()).hexdigest()[:32])

    @contextlib.asynccontextmanager
    async def job(self) -> AsyncIterator[Job]:
        """A job, during which nothing is swept."""
        async with locks.locked(self._folder / "jobs.lock", shared=True):
            folder = self._folder / "jobs" / os.urandom(8).hex()
            try:
                yield Job(self._programs, self.root, self._features, folder)
            finally:
                await finish_in_thread(tree.remove, str(folder))

    def is_full(self) -> bool:
        """Whether the disk has so little room that a fetch must stop."""
        return spare_bytes(self._folder) < 0

    async def make_room(self, cap: int | None) -> None:
        """Evict images until they take at most `cap`, by default half of the disk, and the disk is not low."""
        if self._excess(await self.catalog(), cap) <= 0:
            return
        async with locks.locked(self._folder / "eviction.lock"):
            await self.sweep()
            stored = await self.catalog()
            for image_id in await asyncio.to_thread(self._choose, stored, self._excess(stored, cap)):
                await self.evict(image_id)

    async def evict(self, image_id: str) -> None:
        """Remove one image, unless it is pinned."""
        pin = self._folder / "pins" / image_id
        if (lock := locks.try_lock(pin)) is None:
            return
        try:
            async with self.job() as job:
                # `buildah rmi` would also remove nameless parents, which another agent may have pinned.
                await job.run(["skopeo", "delete", f"containers-storage:@{image_id}"], "evict", REMOVAL_TIMEOUT)
            pin.unlink()
        except FleetError as error:
            _log.warning("Image %s: %s", image_id[:12], error)
        finally:
            os.close(lock)

    async def sweep(self) -> None:
        """Remove what failed or killed jobs have left, unless a job is under way on the machine."""
        jobs = self._folder / "jobs"
        if _stamp(jobs) != self._swept and (lock := locks.try_lock(self._folder / "jobs.lock")) is not None:
            try:
                await finish_in_thread(self._sweep)
                self._swept = _stamp(jobs)
            finally:
                os.close(lock)

    def _if_there(self, image_id: str, pin: int | None) -> int | None:
        if pin is not None and not self.has(image_id):
            os.close(pin)
            return None
        return pin

    def _excess(self, stored: Catalog, cap: int | None) -> int:
        disk = shutil.disk_usage(self._folder)
        over_cap = stored.size(stored.layers) - (cap or disk.total // 2)
        return max(over_cap, int(min(disk.total * _LOW_SHARE, _MOST_LOW)) - disk.free)

    def _choose(self, stored: Catalog, excess: int) -> list[str]:
        jobs = list((self._folder / "jobs").iterdir())
        in_use = [each.layer for job in jobs for each in catalog.containers_in(job / "containers")]
        # What a job has just stored is not pinned yet.
        jobs_since = min((_changed(job) or math.inf for job in jobs), default=math.inf)
        last_used = {}
        for image in stored.images:
            pin = self._folder / "pins" / image
            stored_at = _changed(self.root / "overlay-images" / image)
            if not pin.exists():
                last_used[image] = math.inf if stored_at >= jobs_since else stored_at
            elif (lock := locks.try_lock(pin)) is None:
                last_used[image] = math.inf
            else:
                last_used[image] = _changed(pin)
                os.close(lock)
        return eviction.choose(stored, last_used, in_use, excess)

    def _sweep(self) -> None:
        """No program removes a layer that no image has, so this edits the lists, while no program is running."""
        stored = Catalog.read(self.root)
        kept = stored.under(image.layer for image in stored.images.values())
        for name in catalog.LAYERS if kept != stored.layers.keys() else ():
            with contextlib.suppress(FileNotFoundError):
                records = json.loads((self.root / name).read_bytes()) or []
                home.write_atomically(self.root / name, json.dumps([r for r in records if r["id"] in kept]).encode())
        for folder in self.root.glob("overlay/*/"):
            if folder.name not in kept and folder.name != "l":
                tree.remove(str(folder))
        for link in self.root.glob("overlay/l/*"):
            if not link.exists():
                link.unlink()
        for file in self.root.glob("overlay-layers/*.tar-split.gz"):
            if file.name.partition(".")[0] not in kept:
                file.unlink()
        for file in [*self._folder.glob("keys/*"), *self._folder.glob("pins/*")]:
            if file.name not in stored.images and (lock := locks.try_lock(file)) is not None:
                file.unlink()
                os.close(lock)
        tree.empty(str(self._folder / "jobs"))


def spare_bytes(folder: Path) -> int:
    """How much may be written to a folder's disk before that counts as full."""
    disk = shutil.disk_usage(folder)
    return disk.free - int(min(disk.total * _FULL_SHARE, _MOST_FULL))


def _stamp(file: Path) -> tuple[int, int, int] | None:
    with contextlib.suppress(FileNotFoundError):
        details = file.stat()
        return details.st_ino, details.st_mtime_ns, details.st_size
    return None


def _changed(file: Path) -> float:
    with contextlib.suppress(FileNotFoundError):
        return file.stat().st_mtime
    return 0


def _file_system(folder: Path) -> str:
    """The kind of file system that a folder is on."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        mount = Path(f"/proc/self/fdinfo/{descriptor}").read_text().partition("mnt_id:")[2].split()[0]
    finally:
        os.close(descriptor)
    mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    return next((line.partition(" - ")[2].split()[0] for line in mounts if line.startswith(f"{mount} ")), "")
