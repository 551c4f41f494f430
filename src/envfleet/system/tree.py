"""Measures and removes folders whose contents a model chose, however deep or locked it left them."""

import contextlib
import os
import shutil
import stat
import subprocess
from typing import NamedTuple

from envfleet.system import subordinate_ids


def exists(path: str) -> bool:
    """Whether there is anything at a path, a broken link included."""
    return os.access(path, os.F_OK, follow_symlinks=False)


def is_folder(name: str, parent: int) -> bool:
    """Whether the open folder `parent` has a folder of this name. A link to one does not count."""
    try:
        return stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode)
    except FileNotFoundError:
        return False


def remove_if_empty(*paths: str) -> bool:
    """Remove these folders in order, and say whether all were empty. It is quick enough for an event loop."""
    try:
        for path in paths:
            os.rmdir(path)
    except OSError:
        return False
    return True


def remove(path: str) -> None:
    """Remove a folder and all that it holds."""
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):  # Folders without permissions, or too deep for Python.
        if not exists(path):
            return
        if os.geteuid() and not os.path.islink(path):
            subprocess.run(["chmod", "-R", "u+rwX", path], capture_output=True)
        subprocess.run(["rm", "-rf", path], capture_output=True)
        if os.geteuid() and exists(path):  # A node with images leaves files of the user's subordinate ids.
            subordinate_ids.run(["rm", "-rf", os.path.abspath(path)])


def empty(*folders: str) -> None:
    """Remove what these folders hold, and keep the folders."""
    for folder in folders:
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(folder)):
                if entry.is_dir(follow_symlinks=False):
                    remove(entry.path)
                else:
                    os.unlink(entry.path)


class DiskUse(NamedTuple):
    """The bytes that a folder takes, and how many entries it holds."""

    size: int
    files: int


def disk_use(*paths: str) -> DiskUse:
    """What these folders take. An entry with no blocks counts as one, and a file with several names counts once."""
    size, files, queue = 0, 0, list(paths)
    linked: set[int] = set()
    while queue:
        try:
            with os.scandir(queue.pop()) as entries:
                for entry in entries:
                    with contextlib.suppress(FileNotFoundError):
                        details = entry.stat(follow_symlinks=False)
                        size += 512 if details.st_ino in linked else max(details.st_blocks * 512, 512)
                        files += 1
                        if stat.S_ISDIR(details.st_mode):
                            queue.append(entry.path)
                        elif details.st_nlink > 1:
                            linked.add(details.st_ino)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:  # A folder without permissions, or a path too long for the kernel.
            size = max(size, sum(map(_size_by_du, paths)))
            break
    return DiskUse(size, files)


def _size_by_du(path: str) -> int:
    """In a user namespace of its own, the owner of a folder may read it whatever its mode."""
    as_owner = ["unshare", "--user", "--map-root-user"] if os.geteuid() and shutil.which("unshare") else []
    for prefix in (as_owner, []):
        with contextlib.suppress(OSError, ValueError, IndexError):
            return int(subprocess.run([*prefix, "du", "-sk", path], capture_output=True).stdout.split()[0]) * 1024
    return 0
