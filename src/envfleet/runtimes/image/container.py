"""The processes of one image box: its init, and each command that crun starts beside that."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from envfleet.errors import RolloutLost
from envfleet.images.image import Ids, Image
from envfleet.isolation.cgroups import Cgroup
from envfleet.runtimes.image import configs, mounts
from envfleet.runtimes.image.crun import Crun, Running, Streams, file_of, path_of
from envfleet.runtimes.image.orphans import Orphans
from envfleet.shell import processes
from envfleet.system import tree
from envfleet.system.threads import outlast

START_TIMEOUT = 120
EXIT_TIMEOUT = 10
_EXIT_PAUSE = 0.5


@dataclass(frozen=True)
class ContainerEngine:
    """What all of a node's containers are made with. `mapping` is as `mounts.id_mapping` gives it."""

    crun: Crun
    kit: Path
    seccomp: bytes
    ids: Ids
    mapping: int | None
    orphans: Orphans


class Container:
    """One container, whose changes to its image go to `folder`/upper. `on_exit` is called when its init ends."""

    def __init__(
        self,
        engine: ContainerEngine,
        folder: str,
        cgroup: Cgroup | None,
        network: int | None,
        on_exit: Callable[[], None],
    ) -> None:
        self.init = 0  # The node's pid of its first process, while that runs.
        self._engine, self._folder, self._cgroup, self._on_exit = engine, folder, cgroup, on_exit
        self._name = os.path.basename(folder)
        self._network = None if network is None else path_of(network)
        self._cgroup_files = cgroup.members_files if cgroup else []
        self._running: set[Running] = set()
        self._graders = itertools.count(1)
        self._loop = asyncio.get_running_loop()
        self._lifeline: socket.socket | None = None
        self._init_handle = -1
        self._exited: asyncio.Future[None] = self._loop.create_future()

    async def start(self, image: Image, system_layer: Path, memory: int) -> int:
        """Start its init, and give a descriptor of its `/`. Raises OSError or `RolloutLost` if that fails."""
        engine, folder = self._engine, self._folder
        self._lifeline, theirs = socket.socketpair()

        def start_crun() -> tuple[int, int]:
            os.mkdir(f"{folder}/work")
            config = configs.box(engine.ids, self._network, memory, engine.seccomp)
            Path(folder, "config.json").write_bytes(msgspec.json.encode(config))
            mounts.stage_image(image, engine.mapping, system_layer, engine.kit, folder)
            arguments = ["run", "--detach", "--no-new-keyring", "--bundle", mounts.OWN]
            with open(os.devnull, "wb") as nothing:
                streams = theirs.fileno(), nothing.fileno(), nothing.fileno()
                arguments += ["--pid-file", f"{mounts.OWN}/pid", self._name]
                return engine.crun.start(arguments, self._cgroup_files, streams)

        with theirs:
            running = self._keep(Running(*await mounts.in_own_thread(start_crun)))
        try:
            async with asyncio.timeout(START_TIMEOUT):
                ending = await running.ending()
        except TimeoutError:
            running.signal(signal.SIGKILL)
            raise OSError(f"crun did not start it in {START_TIMEOUT}s") from None
        engine.orphans.sweep_soon()  # crun has detached a copy of itself.
        if ending.code:
            raise OSError(ending.complaint.strip() or f"crun exited with {ending.code}")
        init = int(Path(folder, "pid").read_bytes())
        self._init_handle, self.init = os.pidfd_open(init), init
        self._loop.add_reader(self._init_handle, self._init_exited)
        return os.open(f"/proc/{init}/root", os.O_RDONLY | os.O_DIRECTORY)

    def run(self, process: configs.Config, streams: Streams, cores: Sequence[int]) -> Running:
        """Start a process in it."""
        described = file_of(msgspec.json.encode(process | {"execCPUAffinity": {"initial": ",".join(map(str, cores))}}))
        try:
            arguments = ["exec", "--process", path_of(described), self._name]
            started = self._engine.crun.start(arguments, self._cgroup_files, streams)
        except BaseException:
            os.close(described)
            raise
        return self._keep(Running(*started, held=[described]))

    async def run_grader(
        self, process: configs.Config, streams: Streams, private: Path, sources: Mapping[str, Path]
    ) -> Running:
        """Start a process that also has each of `sources`, which lie in the folder `private`, at its place."""
        shown = {place: str(source.relative_to(private)) for place, source in sources.items()}
        config = configs.grader(process, self.init, self._network, shown, self._engine.seccomp)
        name = f"{self._name}-{next(self._graders)}"

        def start_crun() -> tuple[int, int]:
            with open(f"/proc/{self.init}/ns/mnt", "rb") as box_mounts:
                mounts.stage_running(box_mounts.fileno(), private)
            Path(mounts.STAGE, "config.json").write_bytes(msgspec.json.encode(config))
            arguments = ["run", "--no-new-keyring", "--bundle", mounts.STAGE, name]
            return self._engine.crun.start(arguments, self._cgroup_files, streams)

        async def start() -> Running:
            return self._keep(Running(*await mounts.in_own_thread(start_crun)))

        starting = asyncio.ensure_future(start())
        try:
            return await asyncio.shield(starting)
        finally:
            await outlast(starting)  # The caller is about to close the streams.

    def pids(self) -> list[int]:
        """The node's pids of the processes in it, besides its init. Any thread may call this."""
        outside = {self.init, *(running.pid for running in list(self._running))} - {0}
        everything = cgroup.pids() if (cgroup := self._cgroup) else processes.with_descendants(outside)
        return [pid for pid in everything if pid not in outside]

    async def kill(self) -> None:
        """End all its processes. `start` must have returned."""
        if self._lifeline is not None:
            self._lifeline.close()
        if self.init:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._init_handle, signal.SIGKILL)
        for running in self._running:
            running.signal(signal.SIGCONT)  # The init is not gone until each has reaped its command.
        waits: list[asyncio.Future[Any]] = [running.ended for running in self._running]
        waits += [self._exited] if self.init else []
        for _ in range(round(EXIT_TIMEOUT / _EXIT_PAUSE)):
            self._engine.orphans.sweep_soon()  # For a command whose crun was killed, as for memory.
            if not waits:
                break
            waits = list((await asyncio.wait(waits, timeout=_EXIT_PAUSE))[1])
        for running in self._running:
            running.signal(signal.SIGKILL)
        self._cgroup = None  # It goes to another box, whose processes `pids` must not give.

    def remove_state(self) -> None:
        """Remove what crun keeps of it. This blocks."""
        for name in (self._name, *(f"{self._name}-{number}" for number in range(1, next(self._graders)))):
            if tree.exists(state := f"{self._engine.crun.state}/{name}"):
                tree.remove(state)

    def check_alive(self) -> None:
        """Raise `RolloutLost` if its init is ending, and so all its processes."""
        # The kernel kills the others before it says that the init has ended, but only after that has lost its root.
        if not self.init or not os.access(f"/proc/{self.init}/root", os.F_OK):
            raise ended()

    def _keep(self, running: Running) -> Running:
        self._running.add(running)
        running.ended.add_done_callback(lambda _: self._running.discard(running))
        return running

    def _init_exited(self) -> None:
        self._loop.remove_reader(self._init_handle)
        with contextlib.suppress(ChildProcessError):  # `Orphans` was quicker.
            os.waitid(os.P_PIDFD, self._init_handle, os.WEXITED | os.WNOHANG)
        os.close(self._init_handle)
        self.init = 0
        self._exited.set_result(None)
        self._on_exit()


def ended() -> RolloutLost:
    """The fault of a rollout whose container is gone."""
    return RolloutLost("The rollout's box has ended.", reason="server_died")
