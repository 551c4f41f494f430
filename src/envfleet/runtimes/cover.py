"""Lays a reward's files over a forked box's workspace, and takes them off again."""

import contextlib
import itertools
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from envfleet.runtimes.workspace import Workspace
from envfleet.system import tree


class _Change(NamedTuple):
    """A name in the workspace's folder `parts` that was given to one of the files, and where its owner is kept."""

    parts: list[str]
    name: str
    kept_at: str | None


class Cover:
    """Copies of some files in a workspace. Its methods block, follow no link, and raise `WorkspaceError` or OSError.

    A folder that the workspace also has is merged with it. Anything else with the same name is set aside, in
    `private`: a folder on the same file system that the box cannot see.
    """

    def __init__(self, workspace: Workspace, private: Path) -> None:
        self._workspace, self._private = workspace, private
        self._aside = ""
        self._numbers = itertools.count()
        self._changes: list[_Change] = []

    def put_on(self, files: Path) -> None:
        """Copy in a folder that mirrors the workspace. `take_off` must follow, even if this fails."""
        self._aside = tempfile.mkdtemp(prefix="aside-", dir=self._private)
        copy = shutil.copytree(files, self._new_place(), symlinks=True)
        for folder, folders, names in os.walk(copy):
            _unlock(folder)
            if (owner := self._workspace.owner) is not None:
                for name in (*folders, *names):
                    os.chown(os.path.join(folder, name), owner, owner, follow_symlinks=False)
        _unlock(self._workspace.root)
        self._merge(copy, [])

    def take_off(self) -> None:
        """Remove the copies, with all that was written into their folders, and put back what they covered."""
        while self._changes:
            parts, name, kept_at = self._changes.pop()
            with self._opened(parts) as folder:
                self._set_aside(folder, name)
                if kept_at is not None:
                    os.rename(kept_at, name, dst_dir_fd=folder)
        if self._aside:
            tree.remove(self._aside)

    def _merge(self, source: str, parts: list[str]) -> None:
        to_merge = []
        with self._opened(parts) as folder:
            for entry in list(os.scandir(source)):
                if entry.is_dir(follow_symlinks=False) and tree.is_folder(entry.name, folder):
                    _unlock(entry.name, folder)
                    to_merge.append(entry)
                else:
                    self._changes.append(_Change(parts, entry.name, self._set_aside(folder, entry.name)))
                    os.rename(entry.path, entry.name, dst_dir_fd=folder)
        for entry in to_merge:
            self._merge(entry.path, [*parts, entry.name])

    def _set_aside(self, folder: int, name: str) -> str | None:
        """Move away whatever has this name, and say where to."""
        place = self._new_place()
        try:
            _unlock(name, folder)
            os.rename(name, place, src_dir_fd=folder)
        except FileNotFoundError:
            return None
        return place

    def _new_place(self) -> str:
        return f"{self._aside}/{next(self._numbers)}"

    @contextlib.contextmanager
    def _opened(self, parts: list[str]) -> Iterator[int]:
        with self._workspace.open_folder("/".join(parts), parts, create=True) as folder:
            yield folder


def _unlock(name: str, parent: int | None = None) -> None:
    """Let an agent that is not root change or move a folder. A model must not escape its score by locking one."""
    mode = os.lstat(name, dir_fd=parent).st_mode
    if os.geteuid() and stat.S_ISDIR(mode) and ~mode & stat.S_IRWXU:
        os.chmod(name, stat.S_IMODE(mode) | stat.S_IRWXU, dir_fd=parent)
