"""A rollout's folder, as the agent reads and writes it. Its contents are the model's, so no link leads outside."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Iterator
from typing import IO

from envfleet.errors import FleetError, LimitExceeded, WorkspaceError
from envfleet.system.merging import OPEN_FOLDER, MergeError, merge
from envfleet.wire.messages import ListedEntry, Listing
from envfleet.wire.packing import MAX_DEPTH
from envfleet.wire.protocol import MAX_ENTRIES

MAX_LISTING_SECONDS = 30
_MAX_LINKS = 40
_MAX_STEPS = 8 * MAX_DEPTH  # Parts of one path and of the links on its way.


class ListingTimer:
    """Limits a thread's CPU time for listing a folder, since a model can make links that are slow to resolve."""

    def __init__(self, path: str) -> None:
        self._path, self._deadline = path, time.thread_time() + MAX_LISTING_SECONDS

    def check(self) -> None:
        """Raise if the time is used up."""
        if time.thread_time() >= self._deadline:
            message = f"{self._path[:200]!r} takes over {MAX_LISTING_SECONDS}s of CPU to list."
            raise LimitExceeded(message, hint="Have a tool pack it into an archive.", reason="size")


class Workspace:
    """One rollout's folder: `root` on the node, and `inside` to its server.

    `owner` is the user that its files are given to, if that is not the agent's own. `ids` is that with its group.
    """

    __slots__ = ("_made", "ids", "inside", "owner", "root")
    called = "the workspace"

    def __init__(self, root: str, inside: str, owner: int | None, made: bool = True) -> None:
        self.root, self.inside, self.owner, self._made = root, inside, owner, made
        self.ids = (-1, -1) if owner is None else (owner, owner)

    def make_once(self) -> None:
        """Make the folder before its first use from here, unless its server has."""
        if not self._made:
            with contextlib.suppress(FileExistsError):
                make_folder(self.root, self.ids)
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

    def path_of(self, parts: list[str]) -> str:
        """The path that has these parts."""
        return "/".join(parts)

    def resolve_for_listing(self, path: str) -> list[str]:
        """As `resolve`, for a folder that is to be walked."""
        return self.resolve(path)

    def put(self, path: str, draft: str, executable: bool) -> None:
        """Move a finished file into place."""
        parts = self.resolve(path)
        with self.open_folder(path, parts[:-1], create=True) as folder:
            if not parts:
                raise IsADirectoryError(errno.EISDIR, "Is a directory")
            if executable:
                os.chmod(draft, 0o755)
            if self.owner is not None:
                os.chown(draft, self.owner, self.owner)
            os.rename(draft, parts[-1], dst_dir_fd=folder)

    def put_folder(self, path: str, draft: str) -> None:
        """Move a finished folder into place, or merge it into the one that is there."""

        def open_linked(link: str) -> contextlib.AbstractContextManager[int]:
            return self.open_folder(link, self.resolve(link), create=True)

        parts = self.resolve(path) or ["."]
        with self.open_folder(path, parts[:-1], create=True) as parent:
            try:
                merge(draft, parent, parts[-1], "/".join(parts), open_linked)
            except WorkspaceError as error:  # Its own reason may tell a replay that nothing has changed.
                raise WorkspaceError(error.message, hint=error.hint) from None

    def is_folder(self, path: str) -> bool:
        """Whether what is at a path is a folder."""
        parts = self.resolve(path) or ["."]
        with self.open_folder(path, parts[:-1]) as parent:
            return stat.S_ISDIR(os.lstat(parts[-1], dir_fd=parent).st_mode)

    def open(self, path: str) -> IO[bytes]:
        """Open a regular file for reading."""
        parts = self.resolve(path) or ["."]
        with self.open_folder(path, parts[:-1]) as folder:
            descriptor = os.open(parts[-1], os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise WorkspaceError(f"{path!r} is not a file.", hint="`download` copies a folder.")
        return open(descriptor, "rb", buffering=0)

    def listing(self, path: str) -> Listing:
        """Files, links to files in the workspace, and folders, all the way down."""
        parts = self.resolve_for_listing(path) or ["."]
        entries: list[ListedEntry] = []
        timer = ListingTimer(path)

        def visit(folder: int, name: str, prefix: str) -> None:
            if prefix.count("/") > MAX_DEPTH or len(entries) > MAX_ENTRIES:
                message = f"{path!r} is over {MAX_DEPTH} folders deep, or has over {MAX_ENTRIES:,} entries."
                raise LimitExceeded(message, hint="Have a tool pack it into an archive.", reason="size")
            inner = os.open(name, OPEN_FOLDER, dir_fd=folder)
            try:
                for entry in sorted(os.scandir(inner), key=lambda entry: entry.name):
                    timer.check()
                    if entry.is_dir(follow_symlinks=False):
                        entries.append(ListedEntry(prefix + entry.name, folder=True, size=0))
                        visit(inner, entry.name, f"{prefix}{entry.name}/")
                    elif (size := self._size_of(self.path_of([*parts, prefix + entry.name]), entry)) is not None:
                        entries.append(ListedEntry(prefix + entry.name, folder=False, size=size))
            finally:
                os.close(inner)

        with self.open_folder(path, parts[:-1]) as parent:
            if is_folder := stat.S_ISDIR(os.stat(parts[-1], dir_fd=parent, follow_symlinks=False).st_mode):
                visit(parent, parts[-1], "")
        return Listing(is_folder, entries)

    def _size_of(self, path: str, entry: os.DirEntry[str]) -> int | None:
        if entry.is_file(follow_symlinks=False):
            return entry.stat(follow_symlinks=False).st_size
        with contextlib.suppress(WorkspaceError), self.open(path) as file:
            return os.fstat(file.fileno()).st_size
        return None

    def resolve(self, path: str) -> list[str]:
        """The parts of a path, after its links. `open_folder` follows none, so a swap in between gains nothing."""
        done: list[str] = []
        left, links, steps = self.check(path)[::-1], 0, 0
        while left:
            if (steps := steps + 1) > _MAX_STEPS:
                raise WorkspaceError(f"{path[:200]!r} has links of over {_MAX_STEPS:,} parts.", reason="path")
            if (part := left.pop()) == ".." and done:
                done.pop()
                continue
            if (target := "/" if part == ".." else self._link_at(path, done, part)) is None:
                done.append(part)
                continue
            done, target = self._follow(path, done, target)
            if (links := links + 1) > _MAX_LINKS:
                raise WorkspaceError(f"{path[:200]!r} leads through over {_MAX_LINKS} links.", reason="path")
            left += [part for part in target.split("/")[::-1] if part not in ("", ".")]
        return done

    def _follow(self, path: str, done: list[str], target: str) -> tuple[list[str], str]:
        """The folder from which the way goes on after a link in the folder `done`, and that way."""
        if f"{target}/".startswith(f"{self.inside}/"):
            done, target = [], target[len(self.inside) + 1 :]
        if target.startswith("/"):
            raise WorkspaceError(f"{path!r} is a link that leads outside the workspace.", reason="path")
        return done, target

    def _open_top(self) -> int:
        return os.open(self.root, OPEN_FOLDER)

    def _link_at(self, path: str, parts: list[str], name: str) -> str | None:
        # The quick look may pass through a link that was swapped in, so it is not what reads the target.
        if not os.path.islink("/".join([self.root, *parts, name])):
            return None
        with self.open_folder(path, parts) as folder:
            return os.readlink(name, dir_fd=folder)

    @contextlib.contextmanager
    def open_folder(self, path: str, parts: list[str], create: bool = False) -> Iterator[int]:
        """Open the folder with these parts, following no link. An `OSError` in the block is a fault about `path`."""
        folder = -1
        try:
            folder = self._open_top()
            for part in parts:
                if create:
                    with contextlib.suppress(FileExistsError):
                        make_folder(part, self.ids, folder)
                outer, folder = folder, os.open(part, OPEN_FOLDER, dir_fd=folder)
                os.close(outer)
            yield folder
        except (OSError, UnicodeError) as error:
            raise self._fault(path, error) from None
        finally:
            if folder >= 0:
                os.close(folder)

    def _fault(self, path: str, error: OSError | UnicodeError) -> FleetError:
        reason = "missing" if isinstance(error, FileNotFoundError) else ""
        cause = getattr(error, "strerror", error)
        where = error.filename if isinstance(error, MergeError) else path
        return WorkspaceError(f"{where[:200]!r} in {self.called}: {cause}.", reason=reason)


def make_folder(path: str, ids: tuple[int, int], parent: int | None = None) -> None:
    """Make a folder that belongs to this user and group, where -1 stands for the agent's."""
    os.mkdir(path, dir_fd=parent)
    if ids != (-1, -1):
        os.chown(path, *ids, dir_fd=parent, follow_symlinks=False)
