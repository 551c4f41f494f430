"""Puts a box's root together where only the crun that starts it can see it.

A thread may have a mount namespace of its own, which its children inherit. So the node's mounts never change, and a
box's last as long as its processes do.
"""

import asyncio
import concurrent.futures
import os
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from envfleet.images import syscalls
from envfleet.images.image import Ids, Image

# crun looks at these paths as the box's root, who cannot enter the node's folder. Every Linux has this folder, and
# nothing that crun needs is in it.
STAGE = "/dev/shm"
ROOT, KIT, OWN, SHOWN = (f"{STAGE}/{name}" for name in ("root", "kit", "own", "shown"))
_LAYERS, _SYSTEM_LAYER, _PROC = (f"{STAGE}/{name}" for name in ("layers", "system", "proc"))
# crun refuses a machine that has both versions of cgroups, even when it is told to use neither.
_SECOND_CGROUPS = "/sys/fs/cgroup/unified"
_MAX_OPTIONS = 4095
_T = TypeVar("_T")


async def in_own_thread(work: Callable[[], _T]) -> _T:
    """Run `work` on a thread that ends with it, as one must that has changed its namespaces."""
    result: concurrent.futures.Future[_T] = concurrent.futures.Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    result.set_running_or_notify_cancel()
    try:
        threading.Thread(target=run).start()
    except RuntimeError as error:
        raise OSError(str(error)) from None
    return await asyncio.wrap_future(result)


def id_mapping(ids: Ids) -> int | None:
    """A user namespace by which an image's files are given a box's ids, or None if they already have those."""
    if ids.first == 0:
        return None
    command, pipe = ["unshare", "--user", "sh", "-c", "echo; read _"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as holder:
        assert holder.stdout and holder.stderr
        if not holder.stdout.readline():
            raise OSError(holder.stderr.read().decode(errors="replace").strip())
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{holder.pid}/{name}").write_text(f"0 {ids.first} {ids.count}")
        return os.open(f"/proc/{holder.pid}/ns/user", os.O_RDONLY)


def read_only_view(folder: Path) -> int:
    """The descriptor of a read-only mount of this folder, which is attached nowhere."""
    view = syscalls.copy_mount(str(folder))
    try:
        syscalls.make_read_only(view)
    except OSError:
        os.close(view)
        raise
    return view


def stage_image(image: Image, mapping: int | None, system_layer: Path, kit: Path, folder: str) -> None:
    """In a thread of its own: mount at `ROOT` an image under `system_layer`, with its changes going to `folder`."""
    layers = syscalls.copy_mount(str(image.top))
    try:
        if mapping is not None:
            syscalls.map_ids("mapping the image's ids", layers, mapping)
        syscalls.call("unshare", "unshare", syscalls.OWN_FOLDERS)
        _begin({KIT: str(kit), _SYSTEM_LAYER: str(system_layer), OWN: folder})
        _attach(layers, _LAYERS)
    finally:
        os.close(layers)
    if mapping is not None:  # A box may mount its /proc only beside one with no part covered, which a pod lacks.
        os.mkdir(_PROC)
        syscalls.mount("mounting a /proc", "proc", _PROC, "proc", 0)
    os.chdir(_LAYERS)  # For short paths, since all options must fit in one page.
    # Without `redirect_dir` an image's folders cannot be renamed. A user namespace may not have it.
    options = "userxattr" if mapping is None else "redirect_dir=on"
    options += f",volatile,upperdir={OWN}/upper,workdir={OWN}/work,lowerdir={':'.join([_SYSTEM_LAYER, *image.layers])}"
    if len(options) > _MAX_OPTIONS:
        raise OSError(f"the image has {len(image.layers)} layers, which is more than one mount can name")
    os.mkdir(ROOT)
    syscalls.mount("mounting the overlay", "overlay", ROOT, "overlay", syscalls.NO_DEVICES, options)


def stage_running(box_mounts: int, shown: Path) -> None:
    """In a thread of its own: mount at `ROOT` all that a running box has, and the folder `shown` at `SHOWN`."""
    syscalls.call("unshare", "unshare", syscalls.OWN_FOLDERS)
    ours, our_root = os.open("/proc/thread-self/ns/mnt", os.O_RDONLY), os.open("/", os.O_RDONLY)
    try:
        syscalls.call("entering the box", "setns", box_mounts, syscalls.NEW_MOUNTS)
        theirs = syscalls.copy_mount("/", recursive=True)
        try:
            syscalls.call("leaving the box", "setns", ours, syscalls.NEW_MOUNTS)
            os.fchdir(our_root)  # The agent's root need not be that of its namespace.
            os.chroot(".")
            _begin({SHOWN: str(shown)})
            _attach(theirs, ROOT)
        finally:
            os.close(theirs)
    finally:
        os.close(ours)
        os.close(our_root)


def _begin(folders: dict[str, str]) -> None:
    """Give this thread mounts of its own, with an empty `STAGE` that shows these folders at these places."""
    syscalls.call("making a mount namespace", "unshare", syscalls.NEW_MOUNTS)
    syscalls.mount("keeping mounts from the node", "none", "/", None, syscalls.RECURSIVE | syscalls.FOLLOWER)
    syscalls.mount(f"mounting {STAGE}", "tmpfs", STAGE, "tmpfs", 0, "mode=0755")
    if os.path.isdir(_SECOND_CGROUPS):
        syscalls.mount(f"covering {_SECOND_CGROUPS}", "tmpfs", _SECOND_CGROUPS, "tmpfs", 0)
    for place, folder in folders.items():
        os.mkdir(place)
        syscalls.mount(f"mounting {folder}", folder, place, None, syscalls.BIND)


def _attach(copy: int, place: str) -> None:
    os.mkdir(place)
    syscalls.attach(copy, place)
