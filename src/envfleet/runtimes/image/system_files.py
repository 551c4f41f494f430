"""The files by which a box learns of its surroundings. They are a layer over its image, which boxes share."""

import math
import os
from pathlib import Path

from envfleet.isolation.hierarchy import read

HOSTNAME = "box"
_HOSTS = f"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.1.1\t{HOSTNAME}\n"
_MOUNT_POINTS = ("dev", "proc", ".envfleet")
_CPUS = "sys/devices/system/cpu"
_PERIOD = 100_000


def make(folder: Path, owner: int, cpus: float | None, memory: int) -> None:
    """Fill a new folder with the layer of a box that has these limits. Its /sys holds only what tells of those."""
    available = len(os.sched_getaffinity(0))
    cores = f"0-{min(math.ceil(cpus or available), available) - 1}\n"
    files = {
        "etc/hostname": f"{HOSTNAME}\n",
        "etc/hosts": _HOSTS,
        "etc/resolv.conf": read("/etc/resolv.conf"),
        f"{_CPUS}/online": cores,
        # Allocators size their tables by these, and look up the core that they run on, which may be any of the node's.
        **{f"{_CPUS}/{name}": read(f"/{_CPUS}/{name}") for name in ("possible", "present")},
        "sys/fs/cgroup/cpu.max": f"{round(cpus * _PERIOD) if cpus else 'max'} {_PERIOD}\n",
        "sys/fs/cgroup/memory.max": f"{memory}\n",
    }
    for name in _MOUNT_POINTS:
        (folder / name).mkdir(parents=True)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    for path in (folder, *folder.rglob("*")):
        os.chown(path, owner, owner)
