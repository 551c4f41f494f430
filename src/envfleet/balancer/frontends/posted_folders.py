"""A build folder in a tar file of anyone's making, rewritten as a node takes it. Nothing is unpacked here."""

import asyncio
import tarfile
import tempfile
from pathlib import PurePosixPath
from typing import IO

from aiohttp import web

from envfleet import image_keys
from envfleet.balancer import files
from envfleet.balancer.frontends import bodies, exchange
from envfleet.balancer.router import ROUTER
from envfleet.errors import LimitExceeded, SpecError, WorkspaceError
from envfleet.system.threads import finish_in_thread
from envfleet.wire import image_routes, streams
from envfleet.wire.access import GRANT

MAX_PATH = 4096
MAX_BODY = image_keys.MAX_FOLDER_SIZE + 2**30  # With room for its headers.
_HINT = "Make it with `tar -C FOLDER -c .`, not compressed, where FOLDER holds the Dockerfile."


async def receive(request: web.Request) -> web.Response:
    """Pass a posted build folder to a node, and answer with its key."""
    request[GRANT].require("trainer")
    try:
        with tempfile.TemporaryFile() as posted, tempfile.TemporaryFile() as packed:
            await _save(request, posted)
            key = await finish_in_thread(repack, posted, packed)
            packed.seek(0)
            await files.send_build_folder(request.app[ROUTER], key, packed)
    except OSError as error:
        raise WorkspaceError(f"The balancer could not keep the build folder: {error}.") from None
    return exchange.respond(bodies.BuildFolder(key))


async def _save(request: web.Request, file: IO[bytes]) -> None:
    def check(size: int) -> None:
        if size > MAX_BODY:
            raise _too_large()

    try:
        async with asyncio.timeout(image_routes.COPY_TIMEOUT):
            await streams.receive(request.content, [file], check, ends_in_digest=False)
    except TimeoutError:
        raise SpecError(f"The body did not arrive within {image_routes.COPY_TIMEOUT:g}s.") from None
    except web.RequestPayloadError as error:
        raise SpecError(f"The body cannot be read: {error}") from None
    file.seek(0)


def repack(posted: IO[bytes], target: IO[bytes]) -> str:
    """Write a tar file again as `image_keys.pack_folder` would, and give its key. Both files must seek. This blocks."""
    try:
        with tarfile.open(fileobj=posted, mode="r:") as source, tarfile.open(fileobj=target, mode="w") as packed:
            copy = _Copy(source, packed)
            for count, member in enumerate(source):
                if count > image_keys.MAX_FOLDER_FILES or member.size < 0:
                    raise _too_large()
                copy.add(member)
    except (tarfile.TarError, ValueError) as error:
        raise SpecError(f"The body is not a whole tar file of a build folder: {error}.", hint=_HINT) from None
    if PurePosixPath("Dockerfile") not in copy.members:
        raise SpecError("The tar file has no Dockerfile at its top.", hint=_HINT)
    target.seek(0)
    return image_keys.of_packed(target)


class _Copy:
    """Copies entries with plain names, each after its folders. Hard links become files, and devices are left out."""

    def __init__(self, source: tarfile.TarFile, packed: tarfile.TarFile) -> None:
        self.members = {PurePosixPath(): _folder()}  # The source's, by path.
        self._source, self._packed, self._size = source, packed, 0

    def add(self, member: tarfile.TarInfo) -> None:
        """Copy an entry. Raises ValueError for one that no folder could hold."""
        path = PurePosixPath(member.name)
        if path.is_absolute() or ".." in path.parts or len(member.name) > MAX_PATH:
            raise ValueError(f"{member.name[:200]!r} is not a path inside it")
        if member.islnk():
            if (linked := self.members.get(PurePosixPath(member.linkname))) is None:
                raise ValueError(f"{member.name[:200]!r} is a hard link to nothing in it")
            member = linked
        for parent in reversed(path.parents):
            if parent not in self.members:
                self._write(parent, _folder())
            elif not self.members[parent].isdir():
                raise ValueError(f"{str(path)[:200]!r} is under a file or a link")
        if path in self.members:
            if not (member.isdir() and self.members[path].isdir()):
                raise ValueError(f"it holds {str(path)[:200]!r} twice")
        elif member.isreg() or member.isdir() or member.issym():
            self._write(path, member)

    def _write(self, path: PurePosixPath, member: tarfile.TarInfo) -> None:
        entry = tarfile.TarInfo(str(path))
        entry.mode = member.mode & 0o777
        if member.isreg():
            entry.size = member.size
        elif member.issym():
            entry.type, entry.linkname, entry.mode = tarfile.SYMTYPE, member.linkname, 0o777
        else:
            entry.type = tarfile.DIRTYPE
        self._size += entry.size
        if len(self.members) > image_keys.MAX_FOLDER_FILES or self._size > image_keys.MAX_FOLDER_SIZE:
            raise _too_large()
        self.members[path] = member
        self._packed.addfile(entry, self._source.extractfile(member) if member.isreg() else None)


def _too_large() -> LimitExceeded:
    return LimitExceeded(
        f"The build folder holds over {image_keys.MAX_FOLDER_FILES:,} files or {image_keys.MAX_FOLDER_SIZE >> 30} GB.",
        hint="Keep in it only what the Dockerfile copies, or push the image to a registry.",
    )


def _folder() -> tarfile.TarInfo:
    """A folder that the tar file has files in, and does not list."""
    folder = tarfile.TarInfo()
    folder.type, folder.mode = tarfile.DIRTYPE, 0o755
    return folder
