"""Processes that outlive the one that started them, and so are known by more than a pid."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from envfleet.system.home import open_private

_children: dict[int, subprocess.Popen[bytes]] = {}
# The shell waits for a line and then becomes the command. It exits instead if its input ends first.
_WAIT_THEN_RUN = 'read _ && exec "$@" </dev/null'


@dataclass(frozen=True)
class ProcessId:
    """One process of this machine, which may have ended."""

    pid: int
    born: float  # Tells it from a later process that was given the same pid.

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        """The process that has this pid now. If there is none, the result is never alive."""
        try:
            return cls(pid, _born(psutil.Process(pid)))
        except psutil.Error:
            return cls(pid, -10.0)

    def alive(self) -> bool:
        """Whether it still runs. A stopped process does, and a zombie does not."""
        try:
            found = psutil.Process(self.pid)
            return abs(_born(found) - self.born) < 2 and found.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    def ending(self) -> str:
        """How it ended, as far as this process can know."""
        code = _children[self.pid].wait() if self.pid in _children else None
        if code is None:
            return "ended"
        return f"exited with code {code}" if code >= 0 else f"was killed by signal {-code}"

    def signal(self, number: int) -> None:
        """Send it a signal, unless it has ended."""
        if self.alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    async def stop(self, polite: int, grace: float = 20) -> bool:
        """Send `polite`, then SIGKILL after `grace` seconds. Returns whether the process is gone."""
        for number in (polite, signal.SIGKILL):
            self.signal(number)
            self.signal(signal.SIGCONT)
            deadline = time.monotonic() + grace
            while self.alive() and time.monotonic() < deadline:
                await asyncio.sleep(0.02)
        return not self.alive()


def spawn(
    module: str,
    arguments: Sequence[object],
    log: Path,
    variables: Mapping[str, str],
    *,
    note_id: Callable[[ProcessId], object],
    keep: Sequence[int] = (),
) -> ProcessId:
    """Run a Python module in a session of its own, so that the terminal's Ctrl-C leaves the order of teardown to us.

    The module starts only once `note_id` has returned. So whenever we are killed, no process is left that nobody knows.
    """
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    with open_private(log) as output:
        child = subprocess.Popen(
            ["/bin/sh", "-c", _WAIT_THEN_RUN, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **variables},
            start_new_session=True,
            pass_fds=keep,
            bufsize=0,
        )
    process = ProcessId.of(child.pid)
    _children[child.pid] = child
    threading.Thread(target=child.wait, daemon=True).start()
    assert child.stdin is not None
    with child.stdin, contextlib.suppress(BrokenPipeError):  # The caller sees that it has ended.
        note_id(process)
        child.stdin.write(b"\n")
    return process


async def read_port(process: ProcessId, file: Path, patience: float) -> int | None:
    """The port that a server writes to `file`, or None if it ends or takes too long before it listens."""
    deadline = time.monotonic() + patience
    while not file.exists():
        if not process.alive() or time.monotonic() > deadline:
            return None
        await asyncio.sleep(0.02)
    return int(file.read_text())


def tail(log: Path, size: int = 256 * 1024) -> str:
    """The end of a log, from the start of a line."""
    try:
        with open(log, "rb") as file:
            skipped = file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            text = file.read(size).decode(errors="replace")
    except FileNotFoundError:
        return ""
    return (text.partition("\n")[2] or text) if skipped else text


async def wait_for_exit(pid: int) -> None:
    """Return once a process that is not our child has ended."""
    try:
        handle = os.pidfd_open(pid)
    except (AttributeError, OSError):
        with contextlib.suppress(psutil.NoSuchProcess):
            owner = psutil.Process(pid)
            while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
                await asyncio.sleep(1)
        return
    gone, loop = asyncio.Event(), asyncio.get_running_loop()
    loop.add_reader(handle, gone.set)
    try:
        await gone.wait()
    finally:
        loop.remove_reader(handle)
        os.close(handle)


def _born(process: psutil.Process) -> float:
    # Linux keeps the time since boot, and psutil adds a boot time that moves whenever the clock is set.
    origin = psutil.boot_time() if sys.platform == "linux" else 0.0
    return process.create_time() - origin
