"""The folders of a layer that hide those of the same name below it.

overlayfs marks them with one attribute for real root, who pulls images and mounts boxes, and with another for the root
of a user namespace, who builds. So where there is a real root, each needs both.
"""

import contextlib
import os
from pathlib import Path

from envfleet.system.subordinate_ids import is_real_root

_ATTRIBUTES = ("trusted.overlay.opaque", "user.overlay.opaque")
_DONE = "opaque-folders-marked"


def mark_for_all(layer: Path) -> None:
    """Give both attributes to each folder of this stored layer that has one. This blocks, once for a layer."""
    if (layer / _DONE).exists() or not is_real_root():
        return
    folders = [str(layer / "diff")]
    while folders:
        folder = folders.pop()
        if any(_is_set(folder, name) for name in _ATTRIBUTES):
            for name in _ATTRIBUTES:
                os.setxattr(folder, name, b"y")
        with os.scandir(folder) as entries:
            folders += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    (layer / _DONE).touch()


def _is_set(folder: str, attribute: str) -> bool:
    with contextlib.suppress(OSError):
        return os.getxattr(folder, attribute) == b"y"
    return False
