"""Where this process is among the machine's cgroups, and where it may make its own."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Version = Literal["v1", "v2"]
MAX_THREADS = 2**22  # The most process ids that Linux has, and that `pids.max` takes.
_NO_LIMIT = 2**60  # Version 1 writes a number near 2**63 for none.
_V1_CONTROLLERS = ("memory", "pids", "cpu", "cpuacct")
_V2_CONTROLLERS = ("memory", "pids", "cpu")


@dataclass(frozen=True)
class Position:
    """For each controller, this process's cgroup and those above it that can be seen, nearest first."""

    version: Version
    lineages: dict[str, list[Path]]

    def parents(self) -> dict[str, Path]:
        """For each controller, the cgroup in which to make a child that has it. Raises OSError if there is none.

        In version 2 a cgroup with processes gives its children no controllers. We change no cgroup that is not ours,
        so there the parent is the nearest one above that already gives them.
        """
        if self.version == "v1":
            if missing := [name for name in _V1_CONTROLLERS if name not in self.lineages]:
                raise OSError(f"the {missing[0]} controller is not mounted")
            return {name: lineage[0] for name, lineage in self.lineages.items()}
        ours = [folder for folder in self.lineages["memory"] if os.access(folder / "cgroup.procs", os.W_OK)]
        for wanted in (_V2_CONTROLLERS, ("memory", "pids")):
            for folder in ours:
                if set(wanted) <= set(read(folder / "cgroup.subtree_control").split()):
                    return dict.fromkeys(wanted, folder)
        raise OSError("no cgroup that this user may write to has the memory and pids controllers")


def position() -> Position:
    """This process's position. It has no lineages where no cgroups are mounted."""
    return parse_position(read(Path("/proc/self/cgroup")), read(Path("/proc/self/mountinfo")))


def parse_position(membership: str, mounts: str) -> Position:
    """A position, from the text of /proc/self/cgroup and /proc/self/mountinfo. Pure."""
    paths: dict[str, Path] = {}
    for line in membership.splitlines():
        _, names, path = line.split(":", 2)
        paths |= dict.fromkeys(names.split(","), Path(path))
    lineages: dict[str, list[Path]] = {}
    for root, point, kind, options in re.findall(r"(?m)^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", mounts):
        for name in [""] if kind == "cgroup2" else options.split(","):
            if name in paths and paths[name].is_relative_to(root) and ".." not in paths[name].parts:
                own = paths[name].relative_to(root)
                lineages[name] = [point / folder for folder in (own, *own.parents)]
    if "memory" not in lineages and "" in lineages:
        return Position("v2", dict.fromkeys(_V2_CONTROLLERS, lineages[""]))
    return Position("v1", {name: lineages[name] for name in _V1_CONTROLLERS if name in lineages})


def read(file: Path | str) -> str:
    """The text of a small file of the kernel's, which is empty if this kernel has no such file."""
    try:
        with open(file, "rb", buffering=0) as stream:
            return stream.readall().decode(errors="replace")
    except OSError:
        return ""


def number(file: Path | str) -> int | None:
    """The number that a file holds, or None if it is missing or says that there is no limit."""
    text = read(file).strip()
    return int(text) if text.isdigit() and int(text) < _NO_LIMIT else None


def field(text: str, name: str) -> int:
    """The number after `name` at the start of a line, or 0."""
    found = re.search(rf"(?m)^{name}:? +(\d+)", text)
    return int(found[1]) if found else 0


def held_memory(version: Version, folder: Path | str) -> int:
    """The bytes in a cgroup, and below it, that the kernel cannot take back by dropping cached files."""
    text = read(f"{folder}/memory.stat")
    return sum(field(text, name) for name in (("total_rss", "total_shmem") if version == "v1" else ("anon", "shmem")))
