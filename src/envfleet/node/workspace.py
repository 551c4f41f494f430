"""A rollout's folder, as the agent reads and writes it. Its contents are the model's, so no link leads outside."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import IO

from envfleet.errors import LimitExceeded, WorkspaceError
from envfleet.wire.messages import ListedEntry, Listing
from envfleet.wire.protocol import MAX_ENTRIES

MAX_DEPTH = 128
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Workspace:
    """One rollout's folder: `root` on the node, and `inside` to its server.

    `owner` is the user that its files are given to, if that is not the agent's own.
    """

    __slots__ = ("_made", "inside", "owner", "root")

    def __init__(self, root: str, inside: str, owner: int | None, made: bool = True) -> None:
        self.root, self.inside, self.owner, self._made = root, inside, owner, made

    def make_once(self) -> None:
        """Make the folder before its first use from here, unless its server has."""
        if not self._made:
            with contextlib.suppress(FileExistsError):
                make_folder(self.root, self.owner)
            self._made = True

    def check(self, path: str) -> list[str]:
        """The parts of a path, if it is one that stays inside."""
        parts = [part for part in path.split("/") if part not in ("", ".")]
        if path.startswith("/") or ".." in parts or "\0" in path or len(parts) > MAX_DEPTH:
            raise WorkspaceError(
                f"{path[:200]!r} is not a path inside the workspace.",
                hint=f"Give a relative path with no `..`, at most {MAX_DEPTH} deep.",
                reason="path",
            )
        return parts

    def make_folder(self, path: str) -> None:
        """Make a folder, and those above it."""
        with self._folder(path, self._resolve(path), create=True):
            pass

    def put(self, path: str, draft: str, executable: bool) -> None:
        """Move a finished file into place."""
        parts = self._resolve(path)
        with self._folder(path, parts[:-1], create=True) as folder:
            if not parts:
                raise IsADirectoryError(errno.EISDIR, "Is a directory")
            if executable:
                os.chmod(draft, 0o755)
            if self.owner is not None:
                os.chown(draft, self.owner, self.owner)
            os.rename(draft, parts[-1], dst_dir_fd=folder)

    def open(self, path: str) -> IO[bytes]:
        """Open a regular file for reading."""
        parts = self._resolve(path) or ["."]
        with self._folder(path, parts[:-1]) as folder:
            descriptor = os.open(parts[-1], os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise WorkspaceError(f"{path!r} is not a file.", hint="`download` copies a folder.")
        return open(descriptor, "rb", buffering=0)

    def listing(self, path: str) -> Listing:
        """Files, links to files in the workspace, and folders, all the way down."""
        parts = self._resolve(path) or ["."]
        entries: list[ListedEntry] = []

        def visit(folder: int, name: str, prefix: str) -> None:
            if prefix.count("/") > MAX_DEPTH or len(entries) > MAX_ENTRIES:
                message = f"{path!r} is over {MAX_DEPTH} folders deep, or has over {MAX_ENTRIES:,} entries."
                raise LimitExceeded(message, hint="Have a tool pack it into an archive.", reason="size")
            inner = os.open(name, _FOLDER, dir_fd=folder)
            try:
                for entry in sorted(os.scandir(inner), key=lambda entry: entry.name):
                    if entry.is_dir(follow_symlinks=False):
                        entries.append(ListedEntry(prefix + entry.name, folder=True, size=0))
                        visit(inner, entry.name, f"{prefix}{entry.name}/")
                    elif (size := self._size_of("/".join([*parts, prefix + entry.name]), entry)) is not None:
                        entries.append(ListedEntry(prefix + entry.name, folder=False, size=size))
            finally:
                os.close(inner)

        with self._folder(path, parts[:-1]) as parent:
            if is_folder := stat.S_ISDIR(os.stat(parts[-1], dir_fd=parent, follow_symlinks=False).st_mode):
                visit(parent, parts[-1], "")
        return Listing(is_folder, entries)

    def _size_of(self, path: str, entry: os.DirEntry[str]) -> int | None:
        if entry.is_file(follow_symlinks=False):
            return entry.stat(follow_symlinks=False).st_size
        with contextlib.suppress(WorkspaceError), self.open(path) as file:
            return os.fstat(file.fileno()).st_size
        return None

    def _resolve(self, path: str) -> list[str]:
        """Follows links that stay inside. The walk afterwards follows none, so a swap in between gains nothing."""
        done: list[str] = []
        left, links = self.check(path)[::-1], 0
        while left:
            if (part := left.pop()) == ".." and done:
                done.pop()
                continue
            try:
                target = "/" if part == ".." else os.readlink("/".join([self.root, *done, part]))
            except (OSError, ValueError):
                done.append(part)
                continue
            if f"{target}/".startswith(f"{self.inside}/"):
                done, target = [], target[len(self.inside) + 1 :]
            if target.startswith("/") or (links := links + 1) > 40:
                raise WorkspaceError(f"{path!r} is a link that leads outside the workspace.", reason="path")
            left += [part for part in target.split("/")[::-1] if part not in ("", ".")]
        return done

    @contextlib.contextmanager
    def _folder(self, path: str, parts: list[str], create: bool = False) -> Iterator[int]:
        folder = -1
        try:
            folder = os.open(self.root, _FOLDER)
            for part in parts:
                if create:
                    with contextlib.suppress(FileExistsError):
                        make_folder(part, self.owner, folder)
                outer, folder = folder, os.open(part, _FOLDER, dir_fd=folder)
                os.close(outer)
            yield folder
        except (OSError, UnicodeError) as error:
            reason = "missing" if isinstance(error, FileNotFoundError) else ""
            cause = getattr(error, "strerror", error)
            raise WorkspaceError(f"{path[:200]!r} in the workspace: {cause}.", reason=reason) from None
        finally:
            if folder >= 0:
                os.close(folder)


def make_folder(path: str, owner: int | None, parent: int | None = None) -> None:
    """Make a folder that belongs to `owner`."""
    os.mkdir(path, dir_fd=parent)
    if owner is not None:
        os.chown(path, owner, owner, dir_fd=parent, follow_symlinks=False)
