"""The OCI configurations that crun is given. Pure."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from envfleet.images.image import Ids
from envfleet.images.seccomp import CAPABILITIES
from envfleet.runtimes.image import kit, mounts
from envfleet.runtimes.image.system_files import HOSTNAME
from envfleet.runtimes.image.users import ROOT, User

Config = dict[str, Any]
# The kernel lets no process inspect one that holds a capability which it lacks. This one allows nothing in a box.
GRADERS_CAPABILITY = "CAP_WAKE_ALARM"
# It reaps orphans, and exits when the agent's end of its input closes, which ends the box even if the agent is killed.
_INIT = [*kit.command("bash"), "-c", "while read -r -n 1 _; do :; done", "init"]
_NO_LIMIT = 2**64 - 1
_MASKED = ("acpi", "kcore", "keys", "latency_stats", "sched_debug", "scsi", "timer_list", "timer_stats")
_READ_ONLY = ("bus", "fs", "irq", "sys", "sysrq-trigger")
_JOINED = {"user": "user", "pid": "pid", "ipc": "ipc", "uts": "uts", "cgroup": "cgroup"}


def process(
    argv: Sequence[str], user: User, cwd: str, env: Mapping[str, str], mark: int | None = None, grades: bool = False
) -> Config:
    """One process. `envfleet.marks` explains its `mark`. One that `grades` is out of the reach of those that do not."""
    extra = [GRADERS_CAPABILITY] if grades else []
    held = [*(CAPABILITIES if user.uid == 0 else ()), *extra]
    return {
        "args": list(argv),
        "cwd": cwd,
        "env": [f"{name}={value}" for name, value in env.items()],
        "user": {"uid": user.uid, "gid": user.gid, "additionalGids": list(user.groups), "umask": 0o022},
        "capabilities": {
            "bounding": [*CAPABILITIES, *extra],
            "effective": held,
            "permitted": held,
            "inheritable": extra,
            "ambient": extra,
        },
        "rlimits": [] if mark is None else [{"type": "RLIMIT_LOCKS", "soft": mark, "hard": _NO_LIMIT}],
    }


def box(ids: Ids, network: str | None, memory: int, seccomp: bytes) -> Config:
    """A box whose root has been staged. `network` is the path of its network namespace, or None for the node's."""
    mapping = [{"containerID": inside, "hostID": outside, "size": size} for inside, outside, size in ids.ranges]
    namespaces = [{"type": kind} for kind in (*_JOINED, "mount")]
    return {
        "ociVersion": "1.2.1",
        "hostname": HOSTNAME,
        "root": {"path": mounts.ROOT},
        "process": process(_INIT, ROOT, "/", {"HOME": "/"}),
        "mounts": [
            _mount("proc", "/proc", "nosuid", "noexec", "nodev"),
            _mount("tmpfs", "/dev", "nosuid", "mode=755", "size=1m"),
            _mount("devpts", "/dev/pts", "nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"),
            # Its pages count as the box's memory. A size of its own would fail a write with no fault.
            _mount("tmpfs", "/dev/shm", "nosuid", "nodev", "mode=1777", f"size={2 * memory}"),
            _mount("mqueue", "/dev/mqueue", "nosuid", "noexec", "nodev"),
            _bind(mounts.KIT, kit.PLACE, "ro", "nosuid", "nodev"),
        ],
        "linux": {
            "namespaces": [*namespaces, *_network(network)],
            "uidMappings": mapping,
            "gidMappings": mapping,
            "maskedPaths": [f"/proc/{name}" for name in _MASKED],
            "readonlyPaths": [f"/proc/{name}" for name in _READ_ONLY],
        },
        "annotations": _filtered_by(seccomp),
    }


def grader(running: Config, init: int, network: str | None, shown: Mapping[str, str], seccomp: bytes) -> Config:
    """A process that shares all with the box of this `init`, but also has each source in `shown` at its place."""
    joined = [{"type": kind, "path": f"/proc/{init}/ns/{name}"} for kind, name in _JOINED.items()]
    return {
        "ociVersion": "1.2.1",
        "root": {"path": mounts.ROOT},
        "process": running,
        # With a /dev that is bound, crun makes no devices of its own.
        "mounts": [
            _bind(f"{mounts.ROOT}/dev", "/dev"),
            *(_bind(f"{mounts.SHOWN}/{source}", place, "nodev") for place, source in shown.items()),
        ],
        "linux": {"namespaces": [*joined, {"type": "mount"}, *_network(network)]},
        "annotations": _filtered_by(seccomp),
    }


def _filtered_by(seccomp: bytes) -> Config:
    """crun takes a compiled filter in place of `linux.seccomp`, and gives it to each later command too."""
    return {"run.oci.seccomp_bpf_data": base64.b64encode(seccomp).decode()}


def _network(path: str | None) -> list[Config]:
    return [] if path is None else [{"type": "network", "path": path}]


def _mount(kind: str, place: str, *options: str) -> Config:
    return {"type": kind, "source": kind, "destination": place, "options": list(options)}


def _bind(source: str, place: str, *options: str) -> Config:
    return {"type": "bind", "source": source, "destination": place, "options": ["rbind", *options]}
