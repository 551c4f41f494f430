"""Running buildah and skopeo on the storage, each time in a jail."""

import asyncio
import contextlib
import json
import os
import ssl
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from envfleet.errors import RolloutLost
from envfleet.images import config_files, jail
from envfleet.images.programs import Programs

LOG_LINES = 40
_MAX_LINE = 2000
_ENDING_TIMEOUT = 30
_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")
_CA_FILES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem")


@dataclass(frozen=True)
class JailContents:
    """What one job's jail has besides the storage and the job's folder. The fields are those of `jail.Plan`."""

    variables: dict[str, str] = field(default_factory=dict)
    writable: dict[str, str] = field(default_factory=dict)
    readable: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    cgroups: list[str] = field(default_factory=list)
    network: int | None = None
    output: str = ""
    id_map: str = ""


class Process:
    """A program in a jail. `on_line` is told each line that it prints."""

    def __init__(self, process: asyncio.subprocess.Process, on_line: Callable[[str], None]) -> None:
        self.pid = process.pid
        self._process, self._on_line = process, on_line
        self._lines: deque[str] = deque(maxlen=LOG_LINES)
        self._reading = asyncio.create_task(self._read())

    @property
    def log(self) -> str:
        """The end of what it printed."""
        return "\n".join(self._lines)

    @property
    def succeeded(self) -> bool:
        """Whether it has ended, and well."""
        return self._process.returncode == 0

    async def has_ended(self, within: float | None) -> bool:
        """Wait up to this many seconds for it, and all that it started, to end."""
        done, _ = await asyncio.wait([self._reading], timeout=within)
        return bool(done)

    def kill(self) -> None:
        """End it, and all that it started."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()

    async def _read(self) -> None:
        assert self._process.stdout is not None
        rest = b""
        while data := await self._process.stdout.read(2**16):
            *lines, rest = (rest + data).split(b"\n")
            rest = rest[:_MAX_LINE]
            for line in lines:
                self._take(line)
            await asyncio.sleep(len(lines) / 100_000)  # A step that prints without end must not occupy the agent.
        self._take(rest)
        await self._process.wait()

    def _take(self, line: bytes) -> None:
        if text := line[:_MAX_LINE].decode(errors="replace").rstrip():
            self._lines.append(text)
            self._on_line(text)


class Job:
    """One pull, build or copy. Its `folder` goes when it ends, and the programs see `files` as config_files.WORK.

    `features` is where the storage notes what the kernel can do, so that it need not find out each time.
    """

    def __init__(self, programs: Programs, storage: Path, features: Path, folder: Path) -> None:
        self.programs, self.folder = programs, folder
        self.files, self.containers = folder / "files", folder / "containers"
        self._storage, self._features = storage, features
        for each in (self.files, self.containers, folder / "root"):
            each.mkdir(parents=True)

    @contextlib.asynccontextmanager
    async def start(
        self,
        command: Sequence[str],
        contents: JailContents | None = None,
        on_line: Callable[[str], None] = lambda line: None,
    ) -> AsyncIterator[Process]:
        """Run buildah or skopeo, which is killed when the block ends."""
        contents = contents or JailContents()
        started = await asyncio.create_subprocess_exec(
            *jail.COMMAND,
            env={},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            pass_fds=[] if contents.network is None else [contents.network],
            start_new_session=True,
        )
        process = Process(started, on_line)
        try:
            assert started.stdin is not None
            started.stdin.write(json.dumps(self._plan(command, contents)).encode())
            started.stdin.close()
            yield process
        finally:
            process.kill()
            await process.has_ended(_ENDING_TIMEOUT)

    async def run(self, command: Sequence[str], action: str, timeout: float) -> None:
        """Run a command that needs no network. Raises RolloutLost, saying that the node could not do `action`."""
        async with self.start(command) as process:
            if not await process.has_ended(timeout):
                raise node_failure(f"The node could not {action} within {timeout:g}s.")
            if not process.succeeded:
                raise node_failure(f"The node could not {action}:\n{process.log}")

    def _plan(self, command: Sequence[str], contents: JailContents) -> jail.Plan:
        readable = {path: path for path in (*_LIBRARIES, "/etc/resolv.conf") if os.path.exists(path)}
        readable[config_files.PROGRAMS] = str(self.programs.skopeo.parent.parent)
        for number, file in enumerate(dict.fromkeys([ssl.get_default_verify_paths().cafile, *_CA_FILES])):
            if file and os.path.isfile(file):
                readable[f"{config_files.CERTIFICATES}/{number}.pem"] = os.path.abspath(file)
        writable = {
            config_files.STORAGE: str(self._storage),
            f"{config_files.STORAGE}/overlay-containers": str(self.containers),
            config_files.WORK: str(self.files),
        }
        if not contents.id_map:  # What real root can do, another may not.
            writable[f"{config_files.RUN_STATE}/overlay"] = str(self._features)
        return jail.Plan(
            agent=os.getpid(),
            command=[f"{config_files.PROGRAMS}/bin/{command[0]}", *command[1:]],
            variables=config_files.VARIABLES | contents.variables,
            root=str(self.folder / "root"),
            writable=writable | contents.writable,
            readable=readable | contents.readable,
            files=config_files.common_files() | contents.files,
            cgroups=contents.cgroups,
            network=contents.network,
            output=contents.output,
            id_map=contents.id_map,
        )


def failure(message: str, hint: str = "") -> RolloutLost:
    """The fault of a rollout whose image could not be had."""
    return RolloutLost(message, hint=hint, reason="image")


def node_failure(message: str, hint: str = "") -> RolloutLost:
    """The fault for an image that this node cannot get through trouble of its own, which another need not have."""
    return RolloutLost(message, hint=hint, reason="node_unfit")
