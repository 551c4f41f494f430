"""What a node's boxes draw on together, and how much of each is left."""

import contextlib
import ctypes
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from envfleet.isolation import hierarchy
from envfleet.isolation.cgroups import Cgroups
from envfleet.isolation.hierarchy import MAX_THREADS, field, number, read
from envfleet.wire.status import Capacity

# `threads` are process ids, and `files` the disk's inodes.
Resource = Literal["memory", "threads", "disk", "files"]
# A disk counts as full somewhat early, since a program that meets a full one often removes what it had written.
_FULL_BYTES, _FULL_FILES, _FULL_PART_AT_MOST = 64 * 2**20, 1000, 0.02
_AGENT_THREADS = 48
_OOM_SCORE, _HIGHEST_OOM_SCORE = Path("/proc/self/oom_score_adj"), 1000
_FOR_OTHERS = 0b11101011  # The capabilities CHOWN, DAC_OVERRIDE, FOWNER, KILL, SETGID and SETUID.
Cluster = Literal["SkyPilot", "Ray"]


@dataclass(frozen=True)
class Supply:
    """How much of a resource is free, and how much there is, under the limit that is nearest to being reached."""

    free: int
    total: int


class Machine:
    """The part of a machine that one agent has. It has `cgroups`, or else says `why_no_cgroups`."""

    def __init__(self, directory: Path, cluster: Cluster | None = None, services_since: float | None = None) -> None:
        """`directory` is the node's own, and holds `boxes`. `services_since` is as the network's `Rules` have it.

        `cluster` is what runs the agent, if either does.
        """
        self.directory, self.services_since, self.cluster = directory, services_since, cluster
        self.in_pod = "KUBERNETES_SERVICE_HOST" in os.environ or os.path.isdir("/run/secrets/kubernetes.io")
        # A pod on its host's network has its host's name, and a firewall there would be the host's.
        self.has_own_firewall = not self.in_pod or os.environ.get("SKYPILOT_POD_NAME") == os.uname().nodename
        self.cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self.cgroups: Cgroups | None = None
        self.why_no_cgroups = ""
        self._disk = os.open(directory, os.O_RDONLY)
        position = hierarchy.position()
        self._version = position.version
        self._find_ceilings(position.lineages.get("memory", []), position.lineages.get("pids", []))
        try:
            if sys.platform != "linux":
                raise OSError("they need Linux")
            free = self.supplies()["threads"].free
            self.cgroups = Cgroups(position, max(free - _AGENT_THREADS, free // 2, 1))
        except OSError as error:
            self.why_no_cgroups = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        else:
            tops, lineages = self.cgroups.tops, position.lineages
            self._find_ceilings([tops["memory"], *lineages["memory"]], [tops["pids"], *lineages["pids"]])
        supplies = self.supplies()
        self.capacity = Capacity(memory_bytes=supplies["memory"].total, disk_bytes=supplies["disk"].free)
        self._refusals = {resource: self._count(resource) for resource in self._unattributed}

    def supplies(self) -> dict[Resource, Supply]:
        """Each resource that can be measured here."""
        memory, disk = psutil.virtual_memory(), os.fstatvfs(self._disk)
        memories = [Supply(memory.available, memory.total)]
        for folder, limit in self._memory_ceilings.items():
            memories.append(Supply(limit - hierarchy.held_memory(self._version, folder), limit))
        supplies: dict[Resource, Supply] = {
            "memory": min(memories, key=lambda supply: supply.free),
            "disk": Supply(disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize),
        }
        if disk.f_files:
            supplies["files"] = Supply(disk.f_favail, disk.f_files)
        if sys.platform == "linux":
            threads = [
                Supply(self._max_threads - int(read("/proc/loadavg").split()[3].split("/")[1]), self._max_threads)
            ]
            for folder, limit in self._thread_ceilings.items():
                threads.append(Supply(limit - (number(folder / "pids.current") or 0), limit))
            supplies["threads"] = min(threads, key=lambda supply: supply.free)
        return supplies

    def exhausted(self) -> Resource | None:
        """A resource that has run out since the last time of asking, with no record of who met that. This is quick."""
        disk = os.fstatvfs(self._disk)
        if disk.f_blocks and disk.f_bavail < min(_FULL_BYTES / disk.f_frsize, disk.f_blocks * _FULL_PART_AT_MOST):
            return "disk"
        if disk.f_favail < min(_FULL_FILES, disk.f_files * _FULL_PART_AT_MOST):
            return "files"
        for resource, before in self._refusals.items():
            if (count := self._count(resource)) != before:
                self._refusals[resource] = count
                return resource
        return None

    def close(self) -> None:
        """End all that is left in the node's cgroups, and remove them."""
        if self.cgroups is not None:
            self.cgroups.close()

    def _find_ceilings(self, memory_folders: list[Path], pids_folders: list[Path]) -> None:
        name = "memory.limit_in_bytes" if self._version == "v1" else "memory.max"
        self._memory_ceilings = {folder: limit for folder in memory_folders if (limit := number(folder / name))}
        self._thread_ceilings = {folder: limit for folder in pids_folders if (limit := number(folder / "pids.max"))}
        kernel_limits = [number(f"/proc/sys/kernel/{name}") for name in ("pid_max", "threads-max")]
        self._max_threads = min(limit or MAX_THREADS for limit in kernel_limits)
        # Where refusals are counted that no box's own cgroup shows. From Linux 6.11 version 2 counts a refused
        # process only at the cgroup whose limit it met.
        counters = [file for folder in self._thread_ceilings if (file := folder / "pids.events.local").exists()]
        self._unattributed: dict[Resource, list[tuple[Path, str]]] = {}
        if counters:
            self._unattributed["threads"] = [(file, "max") for file in counters]
        if self.cgroups is None and sys.platform == "linux":
            # The whole machine's count also has the kills in other containers.
            events = "memory.oom_control" if self._version == "v1" else "memory.events"
            own = [folder / events for folder in memory_folders[:1]]
            self._unattributed["memory"] = [(next(filter(Path.exists, own), Path("/proc/vmstat")), "oom_kill")]

    def _count(self, resource: Resource) -> int:
        return sum(field(read(file), name) for file, name in self._unattributed[resource])


def spare_the_agent() -> None:
    """Undo what Ray does to its workers and their children: it makes them first to be killed, and last to run."""
    if not (inherited := number(_OOM_SCORE)):
        return
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, min(os.getpriority(os.PRIO_PROCESS, 0), 0))
    for score in range(inherited):  # The kernel refuses a score below the one that a container was given.
        with contextlib.suppress(OSError):
            _OOM_SCORE.write_text(str(score))
            return


def is_killed_first() -> bool:
    """Whether this process has the highest out-of-memory score, which is the one that boxes are given."""
    return number(_OOM_SCORE) == _HIGHEST_OOM_SCORE


def landlock_version() -> int:
    """The version of this kernel's Landlock, or 0 if it has none that this process may use."""
    if sys.platform != "linux":
        return 0
    create_ruleset, ask_version = ctypes.c_long(444), ctypes.c_long(1)
    return max(int(ctypes.CDLL(None).syscall(create_ruleset, None, ctypes.c_long(0), ask_version)), 0)


def may_act_for_others() -> bool:
    """Whether this process can become another user, and look after that user's files and processes."""
    held = re.search(r"CapEff:\s+(\w+)", read("/proc/self/status"))
    return held is not None and int(held[1], 16) & _FOR_OTHERS == _FOR_OTHERS
