"""Measures and removes folders whose contents a model chose, however deep or locked it left them."""

import contextlib
import os
import shutil
import stat
import subprocess


def exists(path: str) -> bool:
    """Whether there is anything at a path, a broken link included."""
    return os.access(path, os.F_OK, follow_symlinks=False)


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
        if os.geteuid() and not os.path.islink(path):
            subprocess.run(["chmod", "-R", "u+rwX", path], capture_output=True)
        subprocess.run(["rm", "-rf", path], capture_output=True)


def empty(*folders: str) -> None:
    """Remove what these folders hold, and keep the folders."""
    for folder in folders:
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(folder)):
                if entry.is_dir(follow_symlinks=False):
                    remove(entry.path)
                else:
                    os.unlink(entry.path)


def size_on_disk(path: str) -> int:
    """The bytes that a folder takes. An entry with no blocks counts as one."""
    total, queue = 0, [path]
    while queue:
        with contextlib.suppress(OSError), os.scandir(queue.pop()) as entries:
            for entry in entries:
                details = entry.stat(follow_symlinks=False)
                total += max(details.st_blocks * 512, 512)
                if stat.S_ISDIR(details.st_mode):
                    queue.append(entry.path)
    return total
