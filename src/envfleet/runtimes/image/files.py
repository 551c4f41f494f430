"""An image box's files, as the agent reads and writes them. Paths and links mean what they do inside the box."""

import contextlib
import errno
import os
import posixpath
import shutil
import stat
import threading

from envfleet.errors import FleetError, RolloutLost, WorkspaceError
from envfleet.runtimes.image import kit
from envfleet.runtimes.workspace import Workspace
from envfleet.wire.packing import MAX_DEPTH

# The agent is root, and what the kernel shows in these depends on who asks.
_NOT_FILES = ("proc", "dev", kit.PLACE.removeprefix("/"))
_SHARED_MEMORY = ["dev", "shm"]
_NODE_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EIO, errno.ESTALE)
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW


class BoxFiles(Workspace):
    """All that lies under a box's `/`, which is the open folder `top`. Relative paths begin at `inside`."""

    __slots__ = ("_closing", "_top")
    called = "the box"

    def __init__(self, top: int, inside: str, owner: int) -> None:
        super().__init__("", inside, owner)
        self._top, self._closing = top, threading.Lock()

    def close(self) -> None:
        """Let go of the box's root. This may take long, since the kernel then unmounts it."""
        with self._closing:
            top, self._top = self._top, -1
        if top >= 0:
            os.close(top)

    def check(self, path: str) -> list[str]:
        parts = [part for part in posixpath.join(self.inside, path).split("/") if part not in ("", ".")]
        if "\0" in path or len(parts) > MAX_DEPTH:
            raise WorkspaceError(f"{path[:200]!r} has a NUL, or is over {MAX_DEPTH} deep.", reason="path")
        return parts

    def path_of(self, parts: list[str]) -> str:
        return "/" + "/".join(parts)

    def resolve(self, path: str) -> list[str]:
        parts = super().resolve(path)
        if parts and parts[0] in _NOT_FILES and parts[:2] != _SHARED_MEMORY:
            message = f"{path[:200]!r} leads into /{parts[0]}, which holds none of the box's own files."
            raise WorkspaceError(message, hint="Read it with `exec`.", reason="path")
        return parts

    def resolve_for_listing(self, path: str) -> list[str]:
        if not (parts := self.resolve(path)):
            raise WorkspaceError(f"{path[:200]!r} is the box's whole root.", hint="Name a folder in it.", reason="path")
        return parts

    def put(self, path: str, draft: str, executable: bool) -> None:
        parts = self.resolve(path)
        with self.open_folder(path, parts[:-1], create=True) as folder:
            if not parts:
                raise IsADirectoryError(errno.EISDIR, "Is a directory")
            self._copy_file(draft, folder, parts[-1], 0o755 if executable else 0o644)

    def put_folder(self, path: str, draft: str) -> None:
        self._copy_folder(draft, path, {})

    def _fault(self, path: str, error: OSError | UnicodeError) -> FleetError:
        """Callers take a `WorkspaceError` to mean that a path leads nowhere, so the node's own trouble is not one."""
        if isinstance(error, OSError) and error.errno in _NODE_ERRORS:
            message = f"The node could not reach {path[:200]!r} in the box: {error.strerror}."
            return RolloutLost(message, reason="overloaded")
        return super()._fault(path, error)

    def _open_top(self) -> int:
        with self._closing:
            return os.dup(self._top)

    def _follow(self, path: str, done: list[str], target: str) -> tuple[list[str], str]:
        return ([] if target.startswith("/") else done), target

    def _link_at(self, path: str, parts: list[str], name: str) -> str | None:
        with contextlib.suppress(WorkspaceError), self.open_folder(path, parts) as folder:
            return os.readlink(name, dir_fd=folder)
        return None  # It is no link, or is not there, which opening it will tell.

    def _copy_folder(self, source: str, path: str, copied: dict[int, tuple[list[str], str]]) -> None:
        """A draft is on another file system, so it cannot be moved. `copied` has the files that have several names."""
        parts, entries = self.resolve(path), list(os.scandir(source))
        is_new = True
        with contextlib.suppress(WorkspaceError):
            is_new = not self.is_folder(path)
        with self.open_folder(path, parts, create=True) as folder:
            if is_new:
                os.fchmod(folder, stat.S_IMODE(os.stat(source).st_mode))
        for entry in entries:
            inner, details = self.path_of([*parts, entry.name]), entry.stat(follow_symlinks=False)
            if entry.is_dir(follow_symlinks=False):
                self._copy_folder(entry.path, inner, copied)
                continue
            with self.open_folder(inner, parts) as folder:
                if entry.is_symlink():
                    self._copy_link(entry.path, folder, entry.name)
                elif details.st_ino in copied:
                    self._link_again(inner, *copied[details.st_ino], folder, entry.name)
                else:
                    self._copy_file(entry.path, folder, entry.name, stat.S_IMODE(details.st_mode))
                    if details.st_nlink > 1:
                        copied[details.st_ino] = parts, entry.name

    def _copy_file(self, source: str, folder: int, name: str, mode: int) -> None:
        draft = f".envfleet-{os.urandom(8).hex()}"
        try:
            with open(os.open(draft, _NEW_FILE, 0o600, dir_fd=folder), "wb") as target, open(source, "rb") as file:
                shutil.copyfileobj(file, target)
                os.fchown(target.fileno(), *self.ids)
                os.fchmod(target.fileno(), mode)
            os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            _remove(draft, folder)
            raise

    def _copy_link(self, source: str, folder: int, name: str) -> None:
        _remove(name, folder)
        os.symlink(os.readlink(source), name, dir_fd=folder)
        os.chown(name, *self.ids, dir_fd=folder, follow_symlinks=False)

    def _link_again(self, path: str, first_parts: list[str], first_name: str, folder: int, name: str) -> None:
        _remove(name, folder)
        with self.open_folder(path, first_parts) as first:
            os.link(first_name, name, src_dir_fd=first, dst_dir_fd=folder, follow_symlinks=False)


def _remove(name: str, folder: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)
