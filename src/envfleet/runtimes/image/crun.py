"""Runs crun, inside a box's cgroup, and tells its own failures from those of the commands that it starts."""

import asyncio
import contextlib
import json
import os
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from envfleet.errors import RolloutLost

Streams = tuple[int, int, int]
# Its arguments are the log, the files by which a cgroup is joined, `--`, and the command.
_JOIN = """exec 3>>"$1"; shift
until [ "$1" = -- ]; do { echo 0 >"$1"; } 2>&3 || exit 125; shift; done; shift
{ echo 1000 >/proc/self/oom_score_adj; } 2>&3 || exit 125
exec "$@" 3>&-"""
# What crun says when a command's program or folder is wrong, which is the command's doing.
_NOT_STARTED = re.compile(r"executable|exec container process|chdir|cannot find `|the path `|working directory")
_NODE_IS_SHORT = re.compile(r": (?:Cannot allocate memory|Resource temporarily unavailable|Too many open files.*)$")
_MAX_LOG = 8192
_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


class Ending(NamedTuple):
    """A command's exit code. If it could not be started, `complaint` says why, as a shell would."""

    code: int
    complaint: str = ""


def ending_of(code: int, log: str) -> Ending:
    """How a command ended, from crun's exit code and log. Raises `RolloutLost` if crun or the box failed. Pure."""
    errors = list(filter(None, map(_error_in, log.splitlines())))
    if code == 0 or (code > 0 and not errors):
        return Ending(code)
    if errors and _NOT_STARTED.search(errors[0]) and not _NODE_IS_SHORT.search(errors[0]):
        is_missing = "No such file" in errors[0] or "not found" in errors[0]
        return Ending(127 if is_missing else 126, f"{errors[0]}\n")
    why = "; ".join(errors) or f"it was killed by signal {-code}"
    raise RolloutLost(f"crun failed in the rollout's box: {why}.", reason="server_died")


def _error_in(line: str) -> str:
    try:
        entry = json.loads(line, strict=False)
    except ValueError:
        return line.strip()  # From the shell that joins the cgroup, or cut short.
    return str(entry["msg"]).strip() if entry["level"] == "error" else ""


@dataclass(frozen=True)
class Crun:
    """The descriptor of the folder in which it is installed, and the folder in which it keeps its state of each box.

    The first is on a read-only mount. From any other, crun would mount and start itself again each time.
    """

    prefix: int
    state: Path

    def start(self, arguments: Sequence[str], cgroup_files: Sequence[str], streams: Streams) -> tuple[int, int]:
        """Start it, and give its pid and the descriptor of its log. Any thread may call this."""
        log = os.memfd_create("log")
        try:
            options = ["--root", str(self.state), "--cgroup-manager=disabled", "--log-format=json"]
            command = [f"{path_of(self.prefix)}/bin/crun", *options, "--log", path_of(log), *arguments]
            pid = os.posix_spawn(
                "/bin/sh",
                ["sh", "-c", _JOIN, "sh", path_of(log), *cgroup_files, "--", *command],
                {"LD_LIBRARY_PATH": f"{path_of(self.prefix)}/lib"},
                file_actions=[(os.POSIX_SPAWN_DUP2, stream, number) for number, stream in enumerate(streams)],
                setsid=True,
                setsigdef=_SIGNALS,
            )
        except BaseException:
            os.close(log)
            raise
        return pid, log


class Running:
    """A crun that has been started. `ended` gets its exit code and log, and then the descriptors `held` are closed."""

    def __init__(self, pid: int, log: int, held: Sequence[int] = ()) -> None:
        self.pid, self._log, self._held = pid, log, held
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[tuple[int, str]] = self._loop.create_future()
        try:
            self._handle = os.pidfd_open(pid)
        except OSError:
            os.kill(pid, signal.SIGKILL)
            self._reap()
            raise
        self._loop.add_reader(self._handle, self._exited)

    def signal(self, number: int) -> None:
        """Send it a signal, unless it has ended."""
        if not self.ended.done():
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._handle, number)

    async def ending(self) -> Ending:
        """Wait for it, and give `ending_of` it."""
        return ending_of(*await asyncio.shield(self.ended))

    def _exited(self) -> None:
        self._loop.remove_reader(self._handle)
        os.close(self._handle)
        self._reap()

    def _reap(self) -> None:
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self.ended.set_result((code, os.pread(self._log, _MAX_LOG, 0).decode(errors="replace")))
        for descriptor in (self._log, *self._held):
            os.close(descriptor)


def path_of(descriptor: int) -> str:
    """The path by which crun opens one of the agent's descriptors."""
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def file_of(data: bytes) -> int:
    """The descriptor of a new file in memory that holds this, at its start."""
    descriptor = os.memfd_create("data")
    try:
        with open(descriptor, "wb", closefd=False) as file:
            file.write(data)
        os.lseek(descriptor, 0, os.SEEK_SET)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor
