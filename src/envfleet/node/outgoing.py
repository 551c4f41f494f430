"""Reads a workspace's folder for a download, while the model's processes may be changing it."""

import contextlib
import errno
import os
import posixpath
import stat

from blake3 import blake3

from envfleet.errors import WorkspaceError
from envfleet.runtimes.workspace import ListingTimer, Workspace
from envfleet.system.merging import OPEN_FOLDER
from envfleet.wire import packing


class OutgoingFolder:
    """A folder of a workspace, listed when this is made. Pipes, sockets and devices are left out.

    A link that stays in the folder is kept. One to a file elsewhere in the workspace gives that file. No other is sent.
    """

    def __init__(self, workspace: Workspace, path: str, limit: int) -> None:
        self._workspace, self._path, self._limit = workspace, path, limit
        self._timer = ListingTimer(path)
        self._top = workspace.resolve_for_listing(path)
        self._contents = packing.Contents(limit)
        self._followed: dict[bytes, list[str]] = {}
        with workspace.open_folder(path, self._top) as folder:
            self._visit_folder(folder, b"")

    def stream(self) -> packing.Chunks:
        """The folder's stream, and then its digest."""
        digest = blake3(packing.START)
        open_parts: list[str] | None = None
        folder = -1

        def open_file(path: bytes) -> int:
            nonlocal open_parts, folder
            *parts, name = self._followed.get(path) or self._parts(path)
            if parts != open_parts:
                stack.close()
                open_parts, folder = parts, stack.enter_context(self._workspace.open_folder(self._path, parts))
            return os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)

        yield packing.START
        with contextlib.ExitStack() as stack:
            for chunk in packing.pack(self._contents.entries, open_file, self._limit):
                digest.update(chunk)
                yield chunk
        yield digest.digest()

    def _visit_folder(self, folder: int, path: bytes) -> None:
        self._contents.add_folder(path, os.fstat(folder))
        prefix = path + b"/" if path else b""
        for name in packing.sorted_names(folder):
            self._timer.check()
            inner = prefix + os.fsencode(name)
            try:
                self._visit(folder, name, inner)
            except FileNotFoundError:
                continue  # It was removed just now.
            except OSError as error:
                where = "/".join(self._parts(inner))
                raise WorkspaceError(f"{where[:200]!r} in the workspace: {error.strerror}.") from None

    def _visit(self, folder: int, name: str, path: bytes) -> None:
        details = os.lstat(name, dir_fd=folder)
        if stat.S_ISREG(details.st_mode):
            if not details.st_mode & stat.S_IRUSR and os.geteuid():  # Said now, while an error can still be sent.
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
            self._contents.add_file(path, details)
        elif stat.S_ISLNK(details.st_mode):
            self._visit_link(path, os.fsencode(os.readlink(name, dir_fd=folder)))
        elif stat.S_ISDIR(details.st_mode):
            inner = os.open(name, OPEN_FOLDER, dir_fd=folder)
            try:
                self._visit_folder(inner, path)
            finally:
                os.close(inner)

    def _visit_link(self, path: bytes, target: bytes) -> None:
        if packing.stays_inside(path, target):
            return self._contents.add_link(path, target)
        with contextlib.suppress(WorkspaceError):  # It leads out of the workspace, or to no file.
            parts = self._workspace.resolve(self._workspace.path_of(self._parts(path)))
            if parts == self._parts(path):  # It has just been replaced by something that is no link.
                return
            if parts[: len(self._top)] == self._top:
                target = os.fsencode("/" + "/".join(parts[len(self._top) :]))
                return self._contents.add_link(path, posixpath.relpath(target, b"/" + posixpath.dirname(path)))
            with self._workspace.open(self._workspace.path_of(parts)) as file:
                self._contents.add_file(path, os.fstat(file.fileno()), followed=True)
            self._followed[path] = parts

    def _parts(self, path: bytes) -> list[str]:
        return [*self._top, *os.fsdecode(path).split("/")]
