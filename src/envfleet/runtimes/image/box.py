"""The box that is a container from an image, with a writable `/` and root inside."""

import asyncio
import contextlib
import itertools
import math
import os
import posixpath
import stat
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from envfleet import memory_maps
from envfleet.errors import RolloutLost, SpecError, Unsaveable, WorkspaceError
from envfleet.images.image import Image
from envfleet.isolation.cgroups import Caps, Cgroup, Cgroups, Strike
from envfleet.isolation.network.networks import Network, Networks
from envfleet.marks import new_marks
from envfleet.runtimes.box import Box, Command, SavedFolder, Usage, strike_of
from envfleet.runtimes.image import configs, container, kit, users, variables
from envfleet.runtimes.image import processes as box_processes
from envfleet.runtimes.image.commands import TIMED_OUT_CODE, BoxProcess
from envfleet.runtimes.image.container import Container, ContainerEngine
from envfleet.runtimes.image.crun import Running, file_of
from envfleet.runtimes.image.files import BoxFiles
from envfleet.runtimes.image.jobs import ENDLESS_SLEEP, Services
from envfleet.runtimes.image.meter import Meter
from envfleet.runtimes.image.places import Places
from envfleet.runtimes.image.plan import BoxPlan
from envfleet.runtimes.image.printed import Printed
from envfleet.runtimes.jobs import Job
from envfleet.shell import processes
from envfleet.system import tree
from envfleet.system.tasks import background
from envfleet.system.threads import finish_in_thread, outlast
from envfleet.wire.messages import Executed
from envfleet.wire.status import ResourceUse

ENTRYPOINT_WAIT = 2.0
MAX_USERS_FILE = 2**20
_ENTRYPOINT_PAUSE = 0.01
_SHARED_MEMORY = "/dev/shm"
_MAX_SERVICE_FILES = 1000
_BASHES = ("/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash")
_turns = itertools.count()  # New boxes take the cores in turn, and `cores.py` moves them later.


@dataclass(frozen=True)
class BoxResources:
    """What one box is given by its node. `folder` is its own, and does not exist yet."""

    engine: ContainerEngine
    folder: str
    system_layer: Path
    caps: Caps
    cgroups: Cgroups | None
    networks: Networks | None


class ImageBox(Box):
    """A container, with a cgroup and a network as far as the node has them. It releases its image when it is killed.

    `on_death` is called if it ends by itself. `user`, `variables`, `files` and `bash` are there once it has started.
    """

    def __init__(self, plan: BoxPlan, image: Image, resources: BoxResources) -> None:
        self.plan, self.folder, self.cpus = plan, resources.folder, plan.cpus
        self.image_user = image.user or "0"  # Its USER, which the plan may have replaced.
        self.workspace = posixpath.normpath(posixpath.join("/", image.workdir, plan.workdir))
        self.on_death: Callable[[RolloutLost], None] | None = None
        self.cores = sorted(os.sched_getaffinity(0))
        if plan.cpus is not None:
            count = len(self.cores)
            self.cores = sorted(self.cores[next(_turns) % count] for _ in range(min(math.ceil(plan.cpus), count)))
        self._image, self._resources = image, resources
        self._cgroup: Cgroup | None = None
        self._network: Network | None = None
        self._container: Container | None = None
        self._files: BoxFiles | None = None
        self._meter = Meter(None)
        self._starting: asyncio.Task[None] | None = None
        self._killing: asyncio.Task[None] | None = None
        self._shown: list[Places] = []
        self._is_restored = False
        self._services = Services()
        self._service_files: set[str] = set()  # The names in /dev/shm when setup ended.
        self._last_strike: Strike | None = None  # Kept, since its rollout may go on in another box.

    @property
    def files(self) -> BoxFiles:
        """Its files, which the agent may read and write with no link leading out of them."""
        if self._files is None:
            raise container.ended()
        return self._files

    @property
    def owner(self) -> int:
        """The node's id of its root. Any other user's is that plus its id inside."""
        return self._resources.engine.ids.first

    @property
    def saved_folders(self) -> dict[str, SavedFolder]:
        return {"layer": SavedFolder(f"{self.folder}/upper", layer=True)}

    @property
    def base(self) -> str:
        """What its writable layer is a change to. The layer means the same only in a box with the same `base`."""
        return f"{self._image.id} {self.owner}"

    @property
    def has_entrypoint(self) -> bool:
        """Whether its image has an ENTRYPOINT."""
        return bool(self._image.entrypoint)

    @property
    def is_grading(self) -> bool:
        """Whether commands now see a reward's files."""
        return bool(self._shown)

    def make_folders(self) -> None:
        """Ahead of `start`: make its `saved_folders`, for a snapshot to be put in. Raises OSError if it cannot."""
        self._is_restored = True
        os.makedirs(f"{self.folder}/upper")

    async def start(self) -> None:
        if self._killing is not None:
            raise container.ended()
        self._starting = background(self._start())
        await asyncio.shield(self._starting)  # `kill` waits for it.

    async def start_entrypoint(self) -> None:
        """Start the image's ENTRYPOINT with an endless sleep for its CMD, and give it a moment to get that far."""
        if not self._image.entrypoint:
            return
        with open(os.devnull, "r+b") as nothing:
            streams = [nothing.fileno()] * 3
            process = await self.spawn([*self._image.entrypoint, *ENDLESS_SLEEP], *streams, user=self.image_user)
        self._services.marks.add(process.mark)
        for _ in range(round(ENTRYPOINT_WAIT / _ENTRYPOINT_PAUSE)):
            if process.exited.done():
                if complaint := (await process.ending()).complaint:
                    raise RolloutLost(f"The image's ENTRYPOINT could not start: {complaint.strip()}.", reason="image")
                return
            if any(processes.read(f"/proc/{pid}/cmdline").startswith(kit.LOADER.encode()) for pid in self.pids()):
                return
            await asyncio.wait([process.exited], timeout=_ENTRYPOINT_PAUSE)

    def find_user(self, name: str) -> users.User:
        """The user that `user[:group]` now stands for. Raises SpecError if there is none."""
        passwd, group = (self._read(f"/etc/{file}") for file in ("passwd", "group"))
        return users.find(name, passwd, group, self._resources.engine.ids.count)

    async def execute(self, command: Command) -> Executed:
        argv = [*self._shell, "-c", command.line] if isinstance(command.line, str) else command.line
        with _as_fault(), contextlib.ExitStack() as ends:
            ends.callback(os.close, stdin := file_of(command.stdin))
            ends.callback(os.close, (stdout := Printed()).writer)
            ends.callback(os.close, (stderr := Printed()).writer)
            streams = stdin, stdout.writer, stderr.writer
            process = await self.spawn(argv, *streams, cwd=command.cwd, user=command.user, env=command.env)
        try:
            ending = await process.follow(command.timeout)
        finally:
            printed, complaints = stdout.take(), stderr.take()
        if ending is None:
            return Executed(printed, complaints, TIMED_OUT_CODE, timed_out=True)
        # With a complaint the command never ran, and the stream holds at most crun's own copy of that.
        return Executed(printed, ending.complaint or complaints, ending.code)

    async def spawn(
        self,
        argv: Sequence[str],
        stdin: int,
        stdout: int,
        stderr: int,
        *,
        cwd: str = "",
        user: str = "",
        env: Mapping[str, str] = {},
        mark: int | None = None,
    ) -> BoxProcess:
        """Start a command with these streams, which stay the caller's to close."""
        running_in, streams = self._live(), (stdin, stdout, stderr)
        who = self.find_user(user) if user else self.user
        mark = new_marks()[0] if mark is None else mark
        env = {"HOME": who.home, **self.variables, **env}
        if self.is_grading:  # crun gives a new container every core.
            argv = [*kit.command("taskset"), "--cpu-list", ",".join(map(str, self.cores)), *argv]
        process = configs.process(argv, who, posixpath.join(self.workspace, cwd), env, mark, self.is_grading)
        with _as_fault():
            for stream in streams:
                if stat.S_ISFIFO(os.fstat(stream).st_mode):  # So that /dev/stdout can be opened.
                    os.fchown(stream, self.owner + who.uid, self.owner + who.gid)
            if not self.is_grading:
                return BoxProcess(running_in, running_in.run(process, streams, self.cores), mark)
            sources = {place: source for places in self._shown for place, source in places.sources.items()}
            running: Running = await running_in.run_grader(process, streams, self.private, sources)
        return BoxProcess(running_in, running, mark)

    def pids(self) -> list[int]:
        """The node's pids of its processes, besides its init."""
        return [] if self._container is None else self._container.pids()

    def mark_setup_done(self) -> None:
        self._services.note(self.pids())
        if self._files is not None:
            with contextlib.suppress(OSError):  # The files then count as the model's.
                self._service_files = set(self._shared_memory_files(_MAX_SERVICE_FILES))

    async def jobs(self, shell: Collection[int]) -> list[Job]:
        pids = [pid for pid in self.pids() if pid not in shell]
        return await asyncio.to_thread(self._services.jobs_among, pids) if pids else []

    async def mapped_files(self, with_programs: bool) -> list[str]:
        pids = self.pids()
        return await asyncio.to_thread(memory_maps.written_names, pids) if pids else []

    def check_shared_memory(self, restarts: bool) -> None:
        """Raise `Unsaveable` if it has files in /dev/shm, but for those of services that it `restarts`."""
        for name in self._shared_memory_files(_MAX_SERVICE_FILES + 1):
            if not restarts or name not in self._service_files:
                raise Unsaveable(f"it has the file {f'{_SHARED_MEMORY}/{name}'!r}, which is only in memory")

    def set_cores(self, cores: list[int]) -> None:
        """Move its processes to these cores of the node."""
        self.cores = cores
        for _ in range(2):  # The second time finds those that began during the first.
            for thread in (thread for pid in self.pids() for thread in processes.threads(pid)):
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(int(os.path.basename(thread)), cores)

    @contextlib.asynccontextmanager
    async def grading(self, files: Path, whole: Sequence[str] = ()) -> AsyncIterator[None]:
        """`files` is a `private_folder` that mirrors `/`. The folders in `whole` replace the box's, and are not merged.

        Commands can write to what is shown, which can then be read in `files`. Its owner becomes the box's root.
        """
        places = Places(self.files, files, whole)
        try:
            await finish_in_thread(_give_away, files, self.owner)
            await finish_in_thread(places.make)
            self._shown.append(places)
            try:
                yield
            finally:
                self._shown.remove(places)
                await finish_in_thread(processes.kill, self._graders)
            if self._killing is None:
                places.check()
        finally:
            await finish_in_thread(places.remove)

    async def usage(self) -> Usage:
        return await self._meter.usage(list if self._killing else self.pids)

    def totals(self) -> ResourceUse:
        return self._meter.totals()

    def strike(self) -> Strike | None:
        return self._last_strike or strike_of(self._cgroup, self._network)

    def has_jobs(self) -> bool:
        return self._cgroup is not None and self._cgroup.has_more_than(1)

    def pause(self) -> None:
        if self._cgroup is not None:
            self._cgroup.pause()

    async def kill(self) -> None:
        self.on_death = None
        self._killing = self._killing or background(self._kill())
        await asyncio.shield(self._killing)

    async def _start(self) -> None:
        resources, plan = self._resources, self.plan
        if not self._is_restored:
            os.makedirs(f"{self.folder}/upper")
            os.chown(f"{self.folder}/upper", self.owner, self.owner)
        if resources.cgroups is not None:
            self._cgroup = resources.cgroups.take(resources.caps)
            self._meter = Meter(self._cgroup)
        if resources.networks is not None:
            self._network = await resources.networks.take()
        network = self._network.namespace if self._network else None
        self._container = Container(resources.engine, self.folder, self._cgroup, network, self._died)
        top = await self._container.start(self._image, resources.system_layer, resources.caps.memory)
        self._files = BoxFiles(top, self.workspace, self.owner)
        try:
            self.user = self.find_user(plan.user or self._image.user)
            self._files.ids = self.owner + self.user.uid, self.owner + self.user.gid
            if not self._is_restored:  # The model may have removed it.
                with self._files.open_folder(self.workspace, self._files.resolve(self.workspace), create=True):
                    pass
        except (SpecError, WorkspaceError) as error:
            raise RolloutLost(f"The box could not start. {error.message}", hint=error.hint, reason="image") from None
        self.variables = variables.of_box(self._image.variables, plan)
        bash = next(filter(self._has_file, _BASHES), None)
        self.bash = [bash] if bash else kit.command("bash")
        self._shell = ["/bin/sh"] if bash is None and self._has_file("/bin/sh") else self.bash

    async def _kill(self) -> None:
        if self._starting is not None:
            await outlast(self._starting)
        if self._container is not None:
            await self._container.kill()
        if self._cgroup is not None:
            await self._cgroup.empty()
        self._meter.stop()
        self._last_strike = self.strike()
        cgroup, network, self._cgroup, self._network = self._cgroup, self._network, None, None
        await asyncio.to_thread(self._remove_files)
        self._image.release()
        if cgroup is not None and self._resources.cgroups is not None:
            self._resources.cgroups.give_back(cgroup)
        if network is not None and self._resources.networks is not None:
            self._resources.networks.give_back(network)

    def _remove_files(self) -> None:
        if self._files is not None:
            self._files.close()
        if self._container is not None:
            self._container.remove_state()
        if tree.exists(self.folder):
            tree.remove(self.folder)

    def _live(self) -> Container:
        if self._killing is not None or self._container is None or not self._container.init:
            raise container.ended()
        return self._container

    def _died(self) -> None:
        if self.on_death is not None:
            self.on_death(container.ended())

    def _graders(self) -> list[int]:
        init = self._container.init if self._container else 0
        own = box_processes.mounts_of(init)
        return [pid for pid in self.pids() if own and box_processes.mounts_of(pid) not in (own, "")]

    def _shared_memory_files(self, limit: int) -> list[str]:
        with (
            contextlib.suppress(WorkspaceError),
            self.files.open_folder(_SHARED_MEMORY, self.files.check(_SHARED_MEMORY)) as folder,
            os.scandir(folder) as entries,
        ):
            return [entry.name for entry in itertools.islice(entries, limit)]
        return []

    def _read(self, path: str) -> str:
        with contextlib.suppress(WorkspaceError), self.files.open(path) as file:
            return file.read(MAX_USERS_FILE).decode(errors="replace")
        return ""

    def _has_file(self, path: str) -> bool:
        with contextlib.suppress(WorkspaceError), self.files.open(path):
            return True
        return False


@contextlib.contextmanager
def _as_fault() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RolloutLost(f"The node could not start a command in the box: {error}.", reason="overloaded") from None


def _give_away(folder: Path, owner: int) -> None:
    """Give a box's root those of these files that are still the node's."""
    for path in (folder, *(Path(top, name) for top, folders, files in os.walk(folder) for name in folders + files)):
        if path.lstat().st_uid < owner:
            os.chown(path, owner, owner, follow_symlinks=False)
