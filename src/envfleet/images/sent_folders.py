"""The build folders that clients have sent to a node."""

import contextlib
import errno
import os
import shutil
import tarfile
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from envfleet import image_keys
from envfleet.errors import SpecError
from envfleet.system import tree
from envfleet.system.threads import finish_in_thread

MAX_FOLDERS = 4096
MAX_SIZE = 2 * image_keys.MAX_FOLDER_SIZE
_BAD_NAME = (errno.EEXIST, errno.ENAMETOOLONG, errno.ENOENT)


class SentFolders:
    """Keeps the latest of them, within MAX_FOLDERS and MAX_SIZE. A client is asked again for one that has gone."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._folders: dict[str, tuple[Path, int]] = {}  # With their sizes, oldest first.
        self._users: Counter[str] = Counter()

    def __contains__(self, key: str) -> bool:
        return key in self._folders

    @contextlib.contextmanager
    def use(self, key: str) -> Iterator[Path | None]:
        """The folder of this key, if it was sent. It stays until the block ends."""
        self._users[key] += 1
        try:
            yield self._folders[key][0] if key in self._folders else None
        finally:
            self._users -= Counter([key])

    async def add(self, key: str, tar: Path) -> None:
        """Unpack what `image_keys.pack_folder` wrote. Raises SpecError unless it is the folder of this key."""
        if key in self._folders:
            return
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=self._directory))
        unwanted = [folder]
        try:
            size = await finish_in_thread(_unpack, tar, folder, key)
            if key not in self._folders:
                self._folders[key] = folder, size
                unwanted = self._drop_oldest(keep=key)
        finally:
            for each in unwanted:
                await finish_in_thread(tree.remove, str(each))

    def _drop_oldest(self, keep: str) -> list[Path]:
        dropped, total = [], sum(size for _, size in self._folders.values())
        for key, (folder, size) in list(self._folders.items()):
            if (len(self._folders) > MAX_FOLDERS or total > MAX_SIZE) and key != keep and not self._users[key]:
                del self._folders[key]
                dropped.append(folder)
                total -= size
        return dropped


def _unpack(file: Path, folder: Path, key: str) -> int:
    """Returns its size. An entry is made only in a folder that the tar itself has made, so none leads out."""
    folders, size = {""}, 0
    folder.chmod(0o755)
    try:
        with tarfile.open(file, "r:") as tar:
            for count, member in enumerate(tar, 1):
                size += member.size
                if count > image_keys.MAX_FOLDER_FILES or size > image_keys.MAX_FOLDER_SIZE:
                    raise ValueError("it is too large")
                parent, name = os.path.split(member.name)
                if parent not in folders or name in ("", ".", ".."):
                    raise ValueError(f"{member.name[:200]!r} is not inside it")
                _make(tar, member, folder / member.name)
                if member.isdir():
                    folders.add(member.name)
    except (tarfile.TarError, ValueError, RecursionError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _BAD_NAME:
            raise
        cause = error.strerror if isinstance(error, OSError) else error
        raise SpecError(f"The build folder that was sent for {key} cannot be unpacked: {cause}.") from None
    if image_keys.of_folder(folder) != key:
        raise SpecError(f"The build folder that was sent is not that of {key}.", hint="It may have changed meanwhile.")
    return size


def _make(tar: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    if member.issym():
        path.symlink_to(member.linkname)
        return
    if member.isdir():
        path.mkdir()
    elif member.isreg() and (source := tar.extractfile(member)) is not None:
        with open(path, "xb") as target:
            shutil.copyfileobj(source, target)
    else:
        raise ValueError(f"{member.name[:200]!r} is no file, folder or link")
    path.chmod(member.mode & 0o777)
