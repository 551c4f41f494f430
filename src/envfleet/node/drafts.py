"""Uploads while they arrive. They are written outside every workspace, where no rollout can reach them."""

import asyncio
import contextlib
import os
import sys
from typing import IO

from envfleet.node.blobs import Blobs
from envfleet.node.snapshots.scanner import Content, Stamp
from envfleet.node.snapshots.uploads import UploadedFiles
from envfleet.runtimes.workspace import Workspace
from envfleet.system import tree
from envfleet.system.threads import finish_in_thread
from envfleet.wire.protocol import PIECE
from envfleet.wire.streams import CHUNK, Chunk
from envfleet.wire.unpacking import Unpacker


class FileDraft:
    """A file on its way into a workspace."""

    def __init__(self, path: str, workspace: Workspace) -> None:
        self.path, self._workspace = path, workspace
        self._file = open(path, "wb", buffering=0)  # noqa: SIM115  `close` does it.

    def write(self, chunk: Chunk) -> None:
        """Take the next piece."""
        _write_all(self._file, chunk)

    def copy_some(self, cached: IO[bytes]) -> bool:
        """Take the next piece from the cache, and say whether there was one."""
        if sys.platform == "linux":  # The kernel copies it, or shares its blocks where the file system can.
            with contextlib.suppress(OSError):
                return bool(os.copy_file_range(cached.fileno(), self._file.fileno(), 16 * CHUNK))
        self.write(chunk := cached.read(CHUNK))
        return bool(chunk)

    async def put(self, path: str, executable: bool) -> None:
        """Move the file to this path in its workspace."""
        size = self._file.tell()
        self._file.close()
        if size > PIECE:  # To replace a file, ext4 first starts to write the new one to the disk.
            await finish_in_thread(self._workspace.put, path, self.path, executable)
        else:
            self._workspace.put(path, self.path, executable)

    def close(self) -> None:
        """Remove the draft, if it was not put in place."""
        self._file.close()
        _remove_file(self.path)


class FolderDraft:
    """A folder on its way into a workspace. `limit` is the most bytes that it may take.

    With `files`, those are noted as they are written, and are in `known` once the folder has been put in place.
    """

    def __init__(self, path: str, workspace: Workspace, limit: int, files: UploadedFiles | None = None) -> None:
        self.path, self._workspace, self.files = path, workspace, files
        self.known: dict[Stamp, Content] = {}
        self._unpacker = Unpacker(path, workspace.owner, limit, files)

    def write(self, chunk: Chunk) -> None:
        """Take the next piece of its stream."""
        self._unpacker.write(chunk)

    def copy_some(self, cached: IO[bytes]) -> bool:
        """Take the next piece from the cache, and say whether there was one."""
        self.write(chunk := cached.read(CHUNK))
        return bool(chunk)

    async def put(self, path: str, executable: bool) -> None:
        """Merge the folder into this path in its workspace. Its stream holds its modes, so `executable` is unused."""
        await finish_in_thread(self._unpacker.finish)
        if self.files is not None:
            self.known = await finish_in_thread(self.files.known)
        await finish_in_thread(self._workspace.put_folder, path, self.path)

    def close(self) -> None:
        """Start to remove what was not put in place."""
        self._unpacker.close()
        if tree.exists(self.path):
            asyncio.get_running_loop().run_in_executor(None, tree.remove, self.path)


class Spare:
    """The cache's copy of an upload. If there is no room for it, the upload goes on without it."""

    def __init__(self, path: str, blobs: Blobs) -> None:
        self._path, self._blobs, self._size = path, blobs, 0
        self._file: IO[bytes] | None = None
        with contextlib.suppress(OSError):
            self._file = open(path, "wb", buffering=0)  # noqa: SIM115  `close` does it.

    def write(self, chunk: Chunk) -> None:
        """Take the next piece."""
        if self._file is None:
            return
        self._size += len(chunk)
        with contextlib.suppress(OSError):
            if self._size <= self._blobs.limit and len(chunk) <= self._blobs.room():
                return _write_all(self._file, chunk)
        self._file.close()
        self._file = None
        os.unlink(self._path)

    def add_as(self, key: str) -> None:
        """Move the copy into the cache, if it is whole."""
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._blobs.add(key, self._path, self._size)

    def close(self) -> None:
        """Remove the copy, if the cache did not take it."""
        if self._file is not None:
            self._file.close()
            _remove_file(self._path)


def _write_all(file: IO[bytes], chunk: Chunk) -> None:
    rest = memoryview(chunk)
    while rest:
        rest = rest[file.write(rest) :]


def _remove_file(path: str) -> None:
    """Freeing a large file takes long, so that is left to a thread."""
    with contextlib.suppress(FileNotFoundError):
        if os.stat(path).st_size <= PIECE:
            os.unlink(path)
        else:
            asyncio.get_running_loop().run_in_executor(None, os.unlink, path)
