"""The places in a box at which a reward's files are mounted. The model's processes see only that these exist."""

import contextlib
import os
import stat
from collections.abc import Sequence
from pathlib import Path

from envfleet.errors import RewardError, WorkspaceError
from envfleet.runtimes.image.files import BoxFiles

MAX_PLACES = 256


class Places:
    """Where the entries of the folder `files`, which mirrors a box's root, are to be mounted. Every method blocks.

    A folder that the box also has is merged with it, by a mount for each entry, unless it is one of `whole`.
    """

    def __init__(self, box: BoxFiles, files: Path, whole: Sequence[str]) -> None:
        self.sources: dict[str, Path] = {}  # By place.
        self._box, self._files, self._whole = box, files, whole
        self._handles: dict[str, int] = {}
        self._made: list[tuple[list[str], str, bool]] = []

    def make(self) -> None:
        """Find the places, and make those that the box lacks. Raises `RewardError` if it cannot."""
        try:
            self._visit("", [])
        except WorkspaceError as error:
            raise RewardError(f"The reward's files could not be put in the box. {error.message}") from None

    def check(self) -> None:
        """Raise `RewardError` if a place has been removed or replaced, which takes its mount away."""
        for place, handle in self._handles.items():
            *parts, name = place.split("/")[1:]
            with contextlib.suppress(WorkspaceError), self._box.open_folder(place, parts) as folder:
                if os.path.samestat(os.fstat(handle), os.lstat(name, dir_fd=folder)):
                    continue
            raise RewardError(f"{place} was removed or replaced while the reward ran, so its result is not believed.")

    def remove(self) -> None:
        """Remove the places that were made."""
        while self._handles:
            os.close(self._handles.popitem()[1])
        while self._made:
            parts, name, is_folder = self._made.pop()
            with contextlib.suppress(WorkspaceError), self._box.open_folder(name, parts) as folder:
                (os.rmdir if is_folder else os.unlink)(name, dir_fd=folder)

    def _visit(self, path: str, parts: list[str]) -> None:
        """`path` is a folder as `files` has it, and `parts` is where that leads in the box."""
        for entry in os.scandir(f"{self._files}{path}"):
            inner, is_folder = f"{path}/{entry.name}", entry.is_dir(follow_symlinks=False)
            leads_to_whole = any(each.startswith(f"{inner}/") for each in self._whole)
            if is_folder and inner not in self._whole and (leads_to_whole or self._has_folder(inner)):
                self._visit(inner, self._box.resolve(inner))
            elif entry.is_symlink():  # It cannot be mounted, and holds nothing but a name.
                with self._box.open_folder(inner, parts, create=True) as folder, contextlib.suppress(FileExistsError):
                    os.symlink(os.readlink(entry.path), entry.name, dir_fd=folder)
                    self._made.append((parts, entry.name, False))
            else:
                self._add(parts, entry.name, Path(entry.path), is_folder)

    def _has_folder(self, path: str) -> bool:
        with contextlib.suppress(WorkspaceError):
            return self._box.is_folder(path)
        return False

    def _add(self, parts: list[str], name: str, source: Path, is_folder: bool) -> None:
        place = self._box.path_of([*parts, name])
        if len(self.sources) >= MAX_PLACES:
            message = (
                f"The reward's files would take over {MAX_PLACES} mounts, since the box already has their folders."
            )
            raise RewardError(message, hint="Put them in a folder of their own.")
        with self._box.open_folder(place, parts, create=True) as folder:
            with contextlib.suppress(FileNotFoundError):
                mode = os.lstat(name, dir_fd=folder).st_mode
                if stat.S_ISDIR(mode) and not is_folder:  # A model must not escape its score by such a folder.
                    os.rename(name, f"{name[:200]}.{os.urandom(4).hex()}", src_dir_fd=folder, dst_dir_fd=folder)
                elif not (stat.S_ISDIR(mode) if is_folder else stat.S_ISREG(mode)):
                    os.unlink(name, dir_fd=folder)
            with contextlib.suppress(FileExistsError):
                if is_folder:
                    os.mkdir(name, dir_fd=folder)
                else:
                    os.close(os.open(name, os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder))
                self._made.append((parts, name, is_folder))
                os.chown(name, *self._box.ids, dir_fd=folder, follow_symlinks=False)
            self._handles[place] = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        self.sources[place] = source
