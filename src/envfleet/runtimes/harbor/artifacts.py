"""Carries files from the model's box to a separate verifier's, through a tar file. All of this blocks."""

import contextlib
import fnmatch
import os
import posixpath
import shutil
import stat
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from envfleet.errors import LimitExceeded, WorkspaceError
from envfleet.harbor_tasks.settings import Artifact
from envfleet.runtimes.image.files import BoxFiles
from envfleet.system import tree
from envfleet.system.merging import OPEN_FOLDER

FOLDER = "/logs/artifacts"
MAX_SIZE = 4 * 2**30
MAX_ENTRIES = 200_000
MAX_DEPTH = 64


def with_logs_folder(declared: Sequence[Artifact]) -> list[Artifact]:
    """The declared artifacts, after /logs/artifacts unless that is one of them."""
    if any(artifact.source.rstrip("/") == FOLDER for artifact in declared):
        return list(declared)
    return [Artifact(source=FOLDER), *declared]


def pack(files: BoxFiles, artifacts: Sequence[Artifact], target: IO[bytes]) -> list[str]:
    """Write each artifact under its position in the list, and give the paths of those that the box lacks."""
    lacking = []
    with tarfile.open(fileobj=target, mode="w") as tar:
        packer = _Packer(tar)
        for position, artifact in enumerate(artifacts):
            with contextlib.ExitStack() as opened:
                try:
                    *parts, name = files.resolve(artifact.source) or ["."]
                    with files.open_folder(artifact.source, parts) as above:
                        os.lstat(name, dir_fd=above)
                        opened.callback(os.close, parent := os.dup(above))
                except WorkspaceError:
                    lacking.append(artifact.source)
                    continue
                packer.add(parent, name, [str(position)], artifact.exclude)
    return lacking


def unpack(source: IO[bytes], artifacts: Sequence[Artifact], scratch: Path, files: BoxFiles) -> None:
    """Put what `pack` wrote in place of what another box has there. `scratch` is an empty folder of the node's."""
    source.seek(0)
    with tarfile.open(fileobj=source) as tar:
        # `_Packer` chose every name, and wrote none below a link. Debian 12's Python has no argument `filter`.
        tar.extraction_filter = lambda entry, _: entry
        tar.extractall(scratch)
    for position, artifact in enumerate(artifacts):
        if (item := scratch / str(position)).is_dir():
            _clear(files, artifact.source, keep_folder=True)
            files.put_folder(artifact.source, str(item))
        elif item.exists():
            _clear(files, artifact.source, keep_folder=False)
            files.put(artifact.source, str(item), executable=bool(item.stat().st_mode & stat.S_IXUSR))


def _clear(files: BoxFiles, path: str, keep_folder: bool) -> None:
    """Remove what is at a path. Merged with that, a model's links and folders could lead to the tests' own files."""
    *above, name = files.resolve_for_listing(path)
    with files.open_folder(path, above, create=True) as parent:
        if not (keep_folder and tree.is_folder(name, parent)):
            _remove(name, parent)
            return
    with files.open_folder(path, [*above, name]) as folder:
        for inner in os.listdir(folder):
            _remove(inner, folder)


def _remove(name: str, parent: int) -> None:
    if tree.is_folder(name, parent):
        shutil.rmtree(name, dir_fd=parent)
    else:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=parent)


class _Packer:
    """Adds files, folders and the links that stay inside their artifact to a tar file, within the limits."""

    def __init__(self, tar: tarfile.TarFile) -> None:
        self._tar, self._size, self._entries = tar, 0, 0

    def add(self, parent: int, name: str, parts: list[str], exclude: Sequence[str]) -> None:
        """Add an entry of the open folder `parent`, with all below it. `parts` is its path in the tar file."""
        details = os.lstat(name, dir_fd=parent)
        self._size, self._entries = self._size + details.st_size, self._entries + 1
        if self._size > MAX_SIZE or self._entries > MAX_ENTRIES or len(parts) > MAX_DEPTH:
            limits = f"{MAX_SIZE >> 30} GB, {MAX_ENTRIES:,} files or {MAX_DEPTH} folders deep"
            raise LimitExceeded(
                f"The artifacts are over {limits}.", hint="Leave some out with `exclude`.", reason="size"
            )
        member = tarfile.TarInfo("/".join(parts))
        member.mode = 0o755 if details.st_mode & stat.S_IXUSR or stat.S_ISDIR(details.st_mode) else 0o644
        if stat.S_ISREG(details.st_mode):
            member.size = details.st_size
            with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent), "rb") as file:
                self._tar.addfile(member, file)
        elif stat.S_ISLNK(details.st_mode):
            member.type, member.linkname = tarfile.SYMTYPE, os.readlink(name, dir_fd=parent)
            if _stays_inside(parts[1:], member.linkname):
                self._tar.addfile(member)
        elif stat.S_ISDIR(details.st_mode):
            member.type = tarfile.DIRTYPE
            self._tar.addfile(member)
            folder = os.open(name, OPEN_FOLDER, dir_fd=parent)
            try:
                for inner in sorted(os.listdir(folder)):
                    if not is_excluded([*parts[1:], inner], exclude):
                        self.add(folder, inner, [*parts, inner], exclude)
            finally:
                os.close(folder)


def is_excluded(parts: Sequence[str], patterns: Sequence[str]) -> bool:
    """Whether `tar --exclude` would leave out this path: a pattern may match from any of its parts to its end."""
    path = [".", *parts]
    endings = ["/".join(path[start:]) for start in range(len(path))]
    return any(fnmatch.fnmatchcase(ending, pattern.rstrip("/")) for pattern in patterns for ending in endings)


def _stays_inside(parts: Sequence[str], target: str) -> bool:
    """Whether a link at this path in an artifact cannot lead out of it, as to the tests' own answers.

    A `..` counts only at the start, since after another link it could lead anywhere.
    """
    steps = [step for step in target.split("/") if step not in ("", ".")]
    ups = steps.count("..")
    return not posixpath.isabs(target) and steps[:ups] == [".."] * ups and ups < len(parts)
