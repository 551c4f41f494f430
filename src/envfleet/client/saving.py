"""Saves a downloaded folder. Its contents are the model's, so no write and no link may lead outside its target."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import aiohttp

from envfleet.errors import WorkspaceError
from envfleet.system import merging, tree
from envfleet.system.threads import finish_in_thread
from envfleet.wire import packing, streams
from envfleet.wire.unpacking import Unpacker


async def save_folder(body: aiohttp.StreamReader, local: Path, progress: Callable[[], None]) -> None:
    """Merge the folder in a body into `local`, which is a path with no links in it, once all of it has arrived."""
    local.parent.mkdir(parents=True, exist_ok=True)
    # A target that exists may be another disk, or the only folder here that can be written to.
    private = tempfile.mkdtemp(prefix=".envfleet-", dir=local if local.is_dir() else local.parent)
    try:
        with contextlib.closing(Unpacker(draft := f"{private}/draft")) as unpacker:
            await streams.receive(body, [unpacker], lambda _: progress())
            await finish_in_thread(_put_in_place, unpacker, draft, local)
    finally:
        await finish_in_thread(tree.remove, private)


def _put_in_place(unpacker: Unpacker, draft: str, local: Path) -> None:
    unpacker.finish()
    for link in unpacker.links:
        if not packing.stays_inside(link.path, link.target):
            raise WorkspaceError(f"The node sent the link {os.fsdecode(link.path)!r}, which leads outside the folder.")
    if not local.is_dir():
        return _merge(draft, local.parent, local.name)
    paths = [os.fsdecode(link.path) for link in unpacker.links]
    inodes = {local / path: os.lstat(f"{draft}/{path}").st_ino for path in paths}
    try:
        _merge(draft, local, ".")
    finally:
        # The target may have had links of its own, which lead anywhere, and a new link may go through one.
        arrived = [path for path, inode in inodes.items() if os.path.islink(path) and path.lstat().st_ino == inode]
        for path in [path for path in arrived if _leads_outside(path, local)]:
            path.unlink()


def _merge(draft: str, folder: Path, name: str) -> None:
    parent = os.open(folder, merging.OPEN_FOLDER)
    try:
        merging.merge(draft, parent, name, str(folder / name))
    finally:
        os.close(parent)


def _leads_outside(link: Path, top: Path) -> bool:
    try:
        link.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:  # It leads nowhere, and `realpath` has no limit of its own.
            return False
    return not Path(os.path.realpath(link)).is_relative_to(top)
