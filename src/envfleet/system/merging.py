"""Moves a finished folder into place. Whoever changes the target meanwhile, no link in it is followed."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator

OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

# Opens the folder that is to stand for a link in the target, given the link's path.
OpenLinked = Callable[[str], contextlib.AbstractContextManager[int]]


def merge(source: str, parent: int, name: str, path: str = ".", open_linked: OpenLinked | None = None) -> None:
    """Move the folder `source` to `name` in the open folder `parent`, or merge it into the folder that is there.

    A file or a link takes the place of a file or a link. So does a folder of a link, unless `open_linked` is given.
    `path` is the target as `open_linked` and errors know it. `source` must be out of everyone else's reach.
    """
    with _naming(path), _opened(source) as folder, _writable(folder) as was_read_only:
        is_link = _is_link(parent, name)
        if is_link and open_linked is None:
            os.unlink(name, dir_fd=parent)
        if _move_if_absent(source, parent, name):
            return
        with contextlib.ExitStack() as stack:
            target = stack.enter_context(open_linked(path) if is_link and open_linked else _opened(name, parent))
            if was_read_only:  # So is the target, if it is an earlier copy.
                stack.enter_context(_writable(target))
            for entry in list(os.scandir(source)):
                if entry.is_dir(follow_symlinks=False):
                    merge(entry.path, target, entry.name, f"{path}/{entry.name}", open_linked)
                else:
                    with _naming(f"{path}/{entry.name}"):
                        os.rename(entry.path, entry.name, dst_dir_fd=target)


class MergeError(OSError):
    """A merge has stopped part of the way. `filename` is the place in the target."""


def _is_link(parent: int, name: str) -> bool:
    try:
        return stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode)
    except FileNotFoundError:
        return False


def _move_if_absent(source: str, parent: int, name: str) -> bool:
    # A rename would replace an empty folder, which a process may be working in.
    if os.access(name, os.F_OK, dir_fd=parent, follow_symlinks=False):
        return False
    try:
        os.rename(source, name, dst_dir_fd=parent)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False  # Another transfer has just made it.
    return True


@contextlib.contextmanager
def _opened(name: str, parent: int | None = None) -> Iterator[int]:
    folder = os.open(name, OPEN_FOLDER, dir_fd=parent)
    try:
        yield folder
    finally:
        os.close(folder)


@contextlib.contextmanager
def _writable(folder: int) -> Iterator[bool]:
    """Lets a folder's owner move it and change it for the length of the block, and says whether it was read-only."""
    mode = stat.S_IMODE(os.fstat(folder).st_mode)
    if mode & stat.S_IWUSR:
        yield False
        return
    os.fchmod(folder, mode | stat.S_IWUSR)
    try:
        yield True
    finally:
        os.fchmod(folder, mode)


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except MergeError:
        raise
    except OSError as error:
        raise MergeError(error.errno, error.strerror, path) from None
