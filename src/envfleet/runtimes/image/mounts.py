"""Puts a box's root together where only the crun that starts it can see it.

A thread may have a mount namespace of its own, which its children inherit. So the node's mounts never change, and a
box's last as long as its processes do.
"""

import asyncio
import concurrent.futures
import ctypes
import os
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from envfleet.images.image import Ids, Image

# crun looks at these paths as the box's root, who cannot enter the node's folder. Every Linux has this folder, and
# nothing that crun needs is in it.
STAGE = "/dev/shm"
ROOT, KIT, OWN, SHOWN = (f"{STAGE}/{name}" for name in ("root", "kit", "own", "shown"))
_LAYERS, _SETTINGS, _PROC = (f"{STAGE}/{name}" for name in ("layers", "settings", "proc"))
# crun refuses a machine that has both versions of cgroups, even when it is told to use neither.
_SECOND_CGROUPS = "/sys/fs/cgroup/unified"
_OWN_FOLDERS, _NEW_MOUNTS = 0x200, 0x20000
_NODEV, _BIND, _ALL_FOLLOWERS = 0x4, 0x1000, 0x84000
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_HERE, _COPY, _RECURSIVE, _NO_PATH, _FROM_DESCRIPTOR = -100, 0x1, 0x8000, 0x1000, 0x4
_READ_ONLY, _ID_MAPPED = 0x1, 0x100000
_MAX_OPTIONS = 4095
_T = TypeVar("_T")
_libc = ctypes.CDLL(None, use_errno=True)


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
    view = _copy_of(str(folder))
    try:
        _set_attributes("making a mount read-only", view, _READ_ONLY, 0)
    except OSError:
        os.close(view)
        raise
    return view


def stage_image(image: Image, mapping: int | None, settings: Path, kit: Path, folder: str) -> None:
    """In a thread of its own: mount at `ROOT` an image under `settings`, with its changes going to `folder`."""
    layers = _copy_of(str(image.top))
    try:
        if mapping is not None:
            _set_attributes("mapping the image's ids", layers, _ID_MAPPED, mapping)
        _call("unshare", "unshare", _OWN_FOLDERS)
        _begin({KIT: str(kit), _SETTINGS: str(settings), OWN: folder})
        _attach(layers, _LAYERS)
    finally:
        os.close(layers)
    if mapping is not None:  # A box may mount its /proc only beside one with no part covered, which a pod lacks.
        os.mkdir(_PROC)
        _call("mounting a /proc", "mount", "proc", _PROC, "proc", 0, None)
    os.chdir(_LAYERS)  # For short paths, since all options must fit in one page.
    # Without `redirect_dir` an image's folders cannot be renamed. A user namespace may not have it.
    options = "userxattr" if mapping is None else "redirect_dir=on"
    options += f",volatile,upperdir={OWN}/upper,workdir={OWN}/work,lowerdir={':'.join([_SETTINGS, *image.layers])}"
    if len(options) > _MAX_OPTIONS:
        raise OSError(f"the image has {len(image.layers)} layers, which is more than one mount can name")
    os.mkdir(ROOT)
    _call("mounting the overlay", "mount", "overlay", ROOT, "overlay", _NODEV, options)


def stage_running(box_mounts: int, shown: Path) -> None:
    """In a thread of its own: mount at `ROOT` all that a running box has, and the folder `shown` at `SHOWN`."""
    _call("unshare", "unshare", _OWN_FOLDERS)
    ours, our_root = os.open("/proc/thread-self/ns/mnt", os.O_RDONLY), os.open("/", os.O_RDONLY)
    try:
        _call("entering the box", "setns", box_mounts, _NEW_MOUNTS)
        theirs = _copy_of("/", _RECURSIVE)
        try:
            _call("leaving the box", "setns", ours, _NEW_MOUNTS)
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
    _call("making a mount namespace", "unshare", _NEW_MOUNTS)
    _call("keeping mounts from the node", "mount", "none", "/", None, _ALL_FOLLOWERS, None)
    _call(f"mounting {STAGE}", "mount", "tmpfs", STAGE, "tmpfs", 0, "mode=0755")
    if os.path.isdir(_SECOND_CGROUPS):
        _call(f"covering {_SECOND_CGROUPS}", "mount", "tmpfs", _SECOND_CGROUPS, "tmpfs", 0, None)
    for place, folder in folders.items():
        os.mkdir(place)
        _call(f"mounting {folder}", "mount", folder, place, None, _BIND, None)


def _copy_of(path: str, flags: int = 0) -> int:
    return _call(f"copying the mount of {path}", "syscall", _OPEN_TREE, _HERE, path, _COPY | os.O_CLOEXEC | flags)


def _set_attributes(step: str, mount: int, attributes: int, user_namespace: int) -> None:
    request = (ctypes.c_uint64 * 4)(attributes, 0, 0, user_namespace)
    _call(step, "syscall", _MOUNT_SETATTR, mount, "", _NO_PATH, request, ctypes.sizeof(request))


def _attach(mount: int, place: str) -> None:
    os.mkdir(place)
    _call(f"mounting {place}", "syscall", _MOVE_MOUNT, mount, "", _HERE, place, _FROM_DESCRIPTOR)


def _call(step: str, function: str, *args: object) -> int:
    def c_value(value: object) -> object:
        if isinstance(value, str):
            return os.fsencode(value)
        return ctypes.c_long(value) if isinstance(value, int) else value

    result: int = getattr(_libc, function)(*map(c_value, args))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{step}: {os.strerror(number)}")
    return result
