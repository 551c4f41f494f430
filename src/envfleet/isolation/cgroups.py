"""A cgroup for each box, which caps its memory and processes and gives it its share of the CPU."""

import asyncio
import contextlib
import errno
import fcntl
import itertools
import os
import re
import signal
import subprocess
import time
from pathlib import Path
from typing import Literal, NamedTuple

from envfleet.guest.contract import INITS_CGROUP
from envfleet.isolation import hierarchy
from envfleet.isolation.hierarchy import MAX_THREADS, Position, field, number, read

EMPTYING_TIMEOUT = 10
_PREFIX = "envfleet-"
_DEFAULT_WEIGHT = {"v1": ("cpu.shares", 1024), "v2": ("cpu.weight", 100)}
_MIN_WEIGHT, _MAX_WEIGHTS = 2, 100
_NEARLY = 0.95  # A box that was refused something with this much of its limit in use had met that limit.
# Once its input ends, this empties and removes the groups that it is given. So that is done even for a killed agent.
_REMOVE = """read _
for try in $(seq 100); do
  left=
  for top; do
    [ -d "$top" ] || continue
    kill -9 $(cat "$top"/*/cgroup.procs); rmdir "$top"/*/; rmdir "$top" || left=1
  done
  [ "$left" ] || break; sleep 0.1
done"""


class Caps(NamedTuple):
    """The most that a box may hold: bytes of memory, processes, and threads of all of those together.

    `cpus` is its weight against other boxes when the CPU is short.
    """

    memory: int
    processes: int
    threads: int
    cpus: float = 1


class Strike(NamedTuple):
    """What a box was refused or has too much of, and whether its own limit is the cause. If not, its node had run out.

    `threads` stands for process ids, which processes and threads both take.
    """

    resource: Literal["memory", "threads", "connections"]
    own_limit: bool


class Cgroup:
    """One box's cgroup. In version 1 it is a folder of this `name` for each controller."""

    def __init__(self, owner: "Cgroups", name: str, caps: Caps) -> None:
        self.name, self.caps = name, caps
        self._memory_limit, self._over_memory_limit = caps.memory, False
        self.reusable = owner.version == "v1"  # In version 2 the peak cannot be reset on most kernels in use.
        self._version = owner.version
        self._folders = {controller: f"{top}/{name}" for controller, top in owner.tops.items()}
        self._memory, self._pids = self._folders["memory"], self._folders["pids"]
        self.members_files = [f"{folder}/{owner.members_file}" for folder in set(self._folders.values())]
        self._open_files: dict[str, int] = {}
        self._left_over = 0  # Cached files of earlier boxes.
        try:
            self._make()
        except OSError:
            self.remove()
            raise

    def strike(self) -> Strike | None:
        """Whether it was ever refused memory or a process id, or has too many processes now. This is quick."""
        if self._over_memory_limit:
            return Strike("memory", own_limit=True)
        memory_events = self._read(self._memory_events)
        if b"oom_kill 0\n" not in memory_events:
            if self._version == "v2":
                return Strike("memory", field(memory_events.decode(), "oom") > 0)
            return Strike("memory", self.peak_memory() + self._left_over >= self._memory_limit * _NEARLY)
        if not self._read(f"{self._pids}/pids.events").startswith(b"max 0\n"):
            return Strike("threads", self.neared_thread_limit() or self.has_more_than(self.caps.processes))
        if self.has_more_than(self.caps.processes):
            return Strike("threads", own_limit=True)
        return None

    def neared_thread_limit(self) -> bool:
        """Whether it has ever held nearly all of its process ids. `reset` cannot undo this."""
        return max(number(f"{self._pids}/pids.peak") or 0, self.threads()) >= self.caps.threads * _NEARLY

    def has_more_than(self, processes: int) -> bool:
        """Whether it holds more than this many processes now. This is quick."""
        return self.threads() > processes and len(read(f"{self._pids}/cgroup.procs").split()) > processes

    def add_to_memory_limit(self, size: int) -> None:
        """Raise its limit by this many bytes, or lower it. It is never used for another box after that."""
        self.reusable = False
        self._memory_limit += size
        # In version 1 the limit with swap must never be the lower of the two.
        names = ["limit_in_bytes", "memsw.limit_in_bytes"] if self._version == "v1" else ["max"]
        for name in reversed(names) if size > 0 else names:
            try:
                _write(f"{self._memory}/memory.{name}", self._memory_limit)
            except OSError as error:  # Version 1 refuses a limit below what is held, where version 2 kills.
                self._over_memory_limit |= error.errno == errno.EBUSY

    def set_cpus(self, cpus: float) -> None:
        """Set its weight. Unless that is the one in its `caps`, it is never used for another box after that."""
        self.reusable &= cpus == self.caps.cpus
        if "cpu" in self._folders:
            name, weight = _DEFAULT_WEIGHT[self._version]
            _write(f"{self._folders['cpu']}/{name}", max(round(weight * min(cpus, _MAX_WEIGHTS)), _MIN_WEIGHT))

    def pids(self) -> list[int]:
        """Its processes."""
        return list(filter(None, map(int, read(f"{self._pids}/cgroup.procs").split())))

    def memory(self) -> int:
        """The bytes that it holds now, without cached files."""
        return hierarchy.held_memory(self._version, self._memory)

    def peak_memory(self) -> int:
        """The most bytes that it has held, with cached files. It is 0 where the kernel does not say."""
        if self._version == "v2":
            return number(f"{self._memory}/memory.peak") or 0
        return max(int(self._read(f"{self._memory}/memory.max_usage_in_bytes")) - self._left_over, 0)

    def threads(self) -> int:
        """How many process ids it holds now."""
        return int(self._read(f"{self._pids}/pids.current"))

    def cpu_seconds(self) -> float:
        """The CPU time of all its processes so far."""
        if self._version == "v1":
            return int(self._read(f"{self._folders['cpuacct']}/cpuacct.usage")) / 1e9
        return field(read(f"{self._memory}/cpu.stat"), "usage_usec") / 1e6

    def cpu_wait_seconds(self) -> float | None:
        """The time in which any of its threads waited for a CPU, or None where the kernel does not count that."""
        found = (
            re.match(r"some .* total=(\d+)", read(f"{self._memory}/cpu.pressure")) if self._version == "v2" else None
        )
        return int(found[1]) / 1e6 if found else None

    def pause(self) -> None:
        """Stop its processes where they are."""
        _signal_all(read(f"{self._pids}/cgroup.procs").split(), signal.SIGSTOP)

    async def empty(self) -> bool:
        """Kill whatever is left in it, and wait for that to end. Says whether it did."""
        deadline = time.monotonic() + EMPTYING_TIMEOUT
        while self.threads() and (pids := read(f"{self._pids}/cgroup.procs").split()):
            self.reusable = False
            if time.monotonic() > deadline:
                return False
            _signal_all(pids, signal.SIGKILL)
            await asyncio.sleep(0.01)
        return True

    def reset(self) -> None:
        """Count from nothing again, for another box."""
        for file in self._totals:
            os.write(self._open_files[file], b"0")
        self._left_over = int(self._read(f"{self._memory}/memory.max_usage_in_bytes"))

    def remove(self) -> None:
        """Remove it. One that cannot be removed yet goes with the node's."""
        while self._open_files:
            os.close(self._open_files.popitem()[1])
        for folder in set(self._folders.values()):
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def _make(self) -> None:
        memory = self.caps.memory
        for folder in set(self._folders.values()):
            os.mkdir(folder)
        _write(f"{self._pids}/pids.max", self.caps.threads)
        if self.caps.cpus != 1:
            self.set_cpus(self.caps.cpus)
        if self._version == "v1":
            limit, events = "limit_in_bytes", "oom_control"
            # Inherited from a container, `oom_control` can make a process wait at its limit for ever.
            optional = {"memsw.limit_in_bytes": memory, "swappiness": 0, "oom_control": 0}
        else:
            limit, events, optional = "max", "events", {"swap.max": 0, "oom.group": 1}
        _write(f"{self._memory}/memory.{limit}", memory)
        for name, value in optional.items():
            with contextlib.suppress(FileNotFoundError):
                _write(f"{self._memory}/memory.{name}", value)
        self._memory_events = f"{self._memory}/memory.{events}"
        for file in (self._memory_events, f"{self._pids}/pids.events", f"{self._pids}/pids.current"):
            self._open_files[file] = os.open(file, os.O_RDONLY)
        for file in self._totals:
            self._open_files[file] = os.open(file, os.O_RDWR)

    @property
    def _totals(self) -> list[str]:
        """The files that are set back to 0 for the next box."""
        if self._version == "v2":
            return []
        return [f"{self._folders['cpuacct']}/cpuacct.usage", f"{self._memory}/memory.max_usage_in_bytes"]

    def _read(self, file: str) -> bytes:
        """One of the files that are kept open, because every rollout or reply reads them."""
        return os.pread(self._open_files[file], 256, 0)


class Cgroups:
    """A node's own group of cgroups, at `tops`, and its boxes' below that. Raises OSError if it can have none."""

    def __init__(self, position: Position, spare_threads: int) -> None:
        """Its boxes together get at most `spare_threads`, so that the agent can always start one."""
        self.version = position.version
        parents, name = position.parents(), f"{_PREFIX}{os.getpid()}-{os.urandom(3).hex()}"
        self.tops = {controller: parent / name for controller, parent in parents.items()}
        self.handles: list[int] = []  # Of each distinct top. Each is locked, to show that it is in use.
        self._names = map(str, itertools.count(1))
        self._spare: list[Cgroup] = []
        folders = list(dict.fromkeys(self.tops.values()))
        stale = [top for parent in set(parents.values()) for top in parent.glob(f"{_PREFIX}*") if _is_stale(top)]
        if stale:
            _start_remover(stale).communicate()
        self._remover = _start_remover(folders)
        try:
            for top in folders:
                top.mkdir()
                self.handles.append(os.open(top, os.O_RDONLY))
                fcntl.flock(self.handles[-1], fcntl.LOCK_SH)
                (top / INITS_CGROUP).mkdir()
            self._configure(position, spare_threads)
        except OSError:
            self.close()
            raise

    @property
    def members_file(self) -> str:
        """The file of a cgroup to which a process writes 0 to join it. Version 1's `tasks` takes no global lock."""
        return "tasks" if self.version == "v1" else "cgroup.procs"

    def take(self, caps: Caps) -> Cgroup:
        """An empty cgroup with these limits."""
        while self._spare:
            if (spare := self._spare.pop()).caps == caps:
                return spare
            spare.remove()
        return Cgroup(self, next(self._names), caps)

    def give_back(self, cgroup: Cgroup) -> None:
        """Take back a cgroup that has been emptied."""
        with contextlib.suppress(OSError):
            if cgroup.reusable and cgroup.strike() is None and not cgroup.neared_thread_limit():
                cgroup.reset()
                self._spare.append(cgroup)
                return
        cgroup.remove()

    def close(self) -> None:
        """Kill all that is left in them, and remove them."""
        if self._remover.poll() is not None:
            self._remover = _start_remover(list(set(self.tops.values())))
        self._remover.communicate()
        while self.handles:
            os.close(self.handles.pop())

    def _configure(self, position: Position, spare_threads: int) -> None:
        top = self.tops["pids"]
        if self.version == "v2":
            _write(f"{top}/cgroup.subtree_control", " ".join(f"+{controller}" for controller in self.tops))
            _inherit_limits(top, position.lineages["pids"])
        _write(f"{top}/pids.max", min(spare_threads, number(top / "pids.max") or MAX_THREADS))
        if "cpu" in self.tops:  # Against the rest of the machine, the boxes count as one process for each core.
            name, weight = _DEFAULT_WEIGHT[self.version]
            _write(f"{self.tops['cpu']}/{name}", weight * min(len(os.sched_getaffinity(0)), _MAX_WEIGHTS))


def _inherit_limits(top: Path, lineage: list[Path]) -> None:
    """Put on `top` the limits of the cgroups that hold the agent and do not hold `top`."""
    skipped = lineage[: lineage.index(top.parent)]
    for name in ("memory.max", "pids.max"):
        if limits := [limit for folder in skipped if (limit := number(folder / name)) is not None]:
            _write(f"{top}/{name}", min(limits))
    quotas = [words for folder in skipped if (words := read(folder / "cpu.max").split()) and words[0] != "max"]
    if quotas and (top / "cpu.max").exists():
        _write(f"{top}/cpu.max", " ".join(min(quotas, key=lambda words: int(words[0]) / int(words[1]))))
    if (top / "cpuset.cpus").exists():
        _write(f"{top}/cpuset.cpus", ",".join(map(str, os.sched_getaffinity(0))))


def _signal_all(pids: list[str], number: int) -> None:
    for pid in filter(None, map(int, pids)):  # One that this PID namespace cannot see is listed as 0.
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def _is_stale(top: Path) -> bool:
    """Whether this is the group of an agent that was killed together with its remover."""
    try:
        handle = os.open(top, os.O_RDONLY)
    except OSError:
        return False
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # An agent makes INITS_CGROUP only once it holds its lock.
        is_ours = re.fullmatch(rf"{_PREFIX}\d+-[0-9a-f]{{6}}", top.name) is not None and (top / INITS_CGROUP).is_dir()
        return is_ours and os.fstat(handle).st_uid == os.geteuid()
    except OSError:
        return False
    finally:
        os.close(handle)


def _start_remover(tops: list[Path]) -> "subprocess.Popen[bytes]":
    quiet = subprocess.DEVNULL
    command = ["/bin/sh", "-c", _REMOVE, "sh", *map(str, tops)]
    env = {"PATH": os.environ.get("PATH", os.defpath)}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env=env, start_new_session=True)


def _write(file: str, value: object) -> None:
    descriptor = os.open(file, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)
