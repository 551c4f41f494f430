"""The places in a box at which a reward's files are mounted. The model's processes see only that these exist."""

import contextlib
import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from envfleet.errors import RewardError, RolloutLost, WorkspaceError
from envfleet.runtimes.image import renames
from envfleet.runtimes.image.files import BoxFiles

MAX_PLACES = 256


class _Made(NamedTuple):
    """An entry that the box lacked, in its folder with these `parts`."""

    parts: list[str]
    name: str
    is_folder: bool


class _Guarded(NamedTuple):
    """An entry that must stay where it is, and its `renames.stamp`."""

    descriptor: int
    stamp: int


class Places:
    """Where the entries of the folder `files`, which mirrors a box's root, are to be mounted. Every method blocks.

    A folder that the box also has is merged with it, by a mount for each entry, unless it is one of `whole`.
    """

    def __init__(self, box: BoxFiles, files: Path, whole: Sequence[str]) -> None:
        self.sources: dict[str, Path] = {}  # By place.
        self._box, self._files, self._whole = box, files, whole
        self._guarded: dict[str, _Guarded] = {}  # By path: each place and link, and what leads to those.
        self._made: list[_Made] = []
        self._links = 0
        self._descriptors = contextlib.ExitStack()

    def make(self) -> None:
        """Find the places, and make those that the box lacks. Raises `RewardError` if it cannot."""
        try:
            self._visit("", [], [])
        except WorkspaceError as error:
            raise RewardError(f"The reward's files could not be put in the box. {error.message}") from None
        except OSError as error:
            raise RolloutLost(f"The node could not read the reward's files: {error}.", reason="overloaded") from None

    def check(self) -> None:
        """Raise `RewardError` if a place has been removed or replaced, or was for a time, as by renaming its folder."""
        for path, (descriptor, stamp) in self._guarded.items():
            *parts, name = path.split("/")[1:]
            with contextlib.suppress(WorkspaceError), self._box.open_folder(path, parts) as folder:
                is_there = os.path.samestat(os.fstat(descriptor), os.lstat(name, dir_fd=folder))
                if is_there and renames.stamp(descriptor) == stamp:
                    continue
            raise RewardError(f"{path} was removed or replaced while the reward ran, so its result is not believed.")

    def remove(self) -> None:
        """Remove the places that were made."""
        self._descriptors.close()
        while self._made:
            parts, name, is_folder = self._made.pop()
            with contextlib.suppress(WorkspaceError), self._box.open_folder(name, parts) as folder:
                (os.rmdir if is_folder else os.unlink)(name, dir_fd=folder)

    def _visit(self, path: str, parts: list[str], way: list[list[str]]) -> None:
        """`path` is a folder as `files` has it, and `parts` is where that leads in the box, by the entries in `way`."""
        for entry in os.scandir(f"{self._files}{path}"):
            inner, is_folder = f"{path}/{entry.name}", entry.is_dir(follow_symlinks=False)
            leads_to_whole = any(each.startswith(f"{inner}/") for each in self._whole)
            if is_folder and inner not in self._whole and (leads_to_whole or self._has_folder(inner)):
                self._visit(inner, self._box.resolve(inner), [*way, [*parts, entry.name]])
                continue
            if len(self.sources) + self._links >= MAX_PLACES:
                message = f"The reward's files would take over {MAX_PLACES} mounts, since the box has their folders."
                raise RewardError(message, hint="Put them in a folder of their own.")
            if entry.is_symlink():  # It cannot be mounted, and holds nothing but a name.
                self._add_link(parts, entry.name, os.readlink(entry.path))
            else:
                self._add(parts, entry.name, Path(entry.path), is_folder)
            for each in (*way, [*parts, entry.name]):
                self._guard(each)

    def _has_folder(self, path: str) -> bool:
        with contextlib.suppress(WorkspaceError):
            return self._box.is_folder(path)
        return False

    def _add(self, parts: list[str], name: str, source: Path, is_folder: bool) -> None:
        place = self._box.path_of([*parts, name])
        with self._box.open_folder(place, parts, create=True) as folder:
            with contextlib.suppress(FileNotFoundError):
                mode = os.lstat(name, dir_fd=folder).st_mode
                if not (stat.S_ISDIR(mode) if is_folder else stat.S_ISREG(mode)):
                    _free_name(name, folder)
            with contextlib.suppress(FileExistsError):
                if is_folder:
                    os.mkdir(name, dir_fd=folder)
                else:
                    os.close(os.open(name, os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder))
                self._made.append(_Made(parts, name, is_folder))
                os.chown(name, *self._box.ids, dir_fd=folder, follow_symlinks=False)
        self.sources[place] = source

    def _add_link(self, parts: list[str], name: str, target: str) -> None:
        self._links += 1
        with self._box.open_folder(self._box.path_of([*parts, name]), parts, create=True) as folder:
            with contextlib.suppress(FileNotFoundError):
                if _is_link_to(target, name, folder):
                    return
                _free_name(name, folder)
            os.symlink(target, name, dir_fd=folder)
            self._made.append(_Made(parts, name, is_folder=False))

    def _guard(self, parts: list[str]) -> None:
        """Have `check` look at this entry, and at the folders above it."""
        for depth, name in enumerate(parts):
            if (path := self._box.path_of(parts[: depth + 1])) not in self._guarded:
                with self._box.open_folder(path, parts[:depth]) as folder:
                    descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
                self._descriptors.callback(os.close, descriptor)
                self._guarded[path] = _Guarded(descriptor, renames.stamp(descriptor))


def _is_link_to(target: str, name: str, folder: int) -> bool:
    return stat.S_ISLNK(os.lstat(name, dir_fd=folder).st_mode) and os.readlink(name, dir_fd=folder) == target


def _free_name(name: str, folder: int) -> None:
    """A model must not escape its score by what it puts in the way. A folder may be large, so it is only renamed."""
    if stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
        os.rename(name, f"{name[:200]}.{os.urandom(4).hex()}", src_dir_fd=folder, dst_dir_fd=folder)
    else:
        os.unlink(name, dir_fd=folder)
