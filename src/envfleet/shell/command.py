"""Runs one command, and leaves nothing of it behind."""

import contextlib
import os
import selectors
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from envfleet.marks import new_marks
from envfleet.shell import processes, programs, shortages
from envfleet.shell.countdown import TICK, Countdown
from envfleet.shell.output import Output, encode, ending, joined, timed_out

_CHUNK = 2**16
# The mark and the command go by standard input, since an argument holds only 128 KiB.
_BASH = ["bash", "-c", 'read -r; ulimit -Sx "$REPLY" 2>/dev/null; read -r -d ""; eval "$REPLY"']
# The guard leads the command's process group, and ends it if this process is killed in mid-call.
_GUARD = ["/bin/sh", "-c", "read _; kill -9 0"]


def run_in_new_shell(command: str, folder: Path, timeout: float, limit: int) -> str:
    """What a bash command prints, up to `limit` bytes, and how it ended. Raises `TimeoutError` with the same."""
    marks, output = new_marks(), Output(limit)
    given = b"%d\n%b\0" % (marks[0], encode(command).replace(b"\0", b""))
    code = run(_BASH, given, folder, programs.variables(folder), timeout, output, marks)
    return joined(str(output), ending(code))


def run(
    command: list[str],
    given: bytes,
    folder: Path,
    env: Mapping[str, str],
    timeout: float,
    output: Output,
    marks: range = range(0),
) -> int:
    """Run a program with `given` as its input, and give its exit code. Raises `TimeoutError` with its output."""
    kills_before = shortages.kills_for_memory()
    code = None
    with (
        file_of(given) as stdin,
        programs.start(_GUARD, {}, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0) as guard,
        programs.start(
            command,
            env,
            cwd=folder,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=guard.pid,
        ) as process,
    ):

        def everything() -> list[int]:
            own = [process.pid] if process.returncode is None else []
            return processes.with_descendants([*own, *processes.marked(marks)])

        def jobs() -> list[int]:
            return list(filter(processes.in_our_session, processes.marked(marks)))

        try:
            code = _follow(process, Countdown(timeout, everything), output)
        finally:
            try:
                # Only a command that ended by itself may leave what it started with `setsid`.
                all_killed = processes.kill(everything if code is None or code < 0 else jobs, unreaped=process.pid)
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(guard.pid, signal.SIGKILL)
                process.kill()  # It may have left the group.
    text = str(output)
    shortages.check(code, text, kills_before, folder)
    if code is None:
        raise TimeoutError(joined(text, timed_out(timeout, all_killed)))
    return code


@contextlib.contextmanager
def file_of(data: bytes) -> Iterator[IO[bytes]]:
    """A file with no name. It is in memory where that can be, so that a command can run when the disk is full."""
    with open(os.memfd_create("input"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        yield file


def _follow(process: "subprocess.Popen[bytes]", countdown: Countdown, output: Output) -> int | None:
    """The exit code, or None at the timeout."""
    assert process.stdout
    # A background job may hold the pipe open, so once the command has ended only a pipe's worth more is read.
    last_reads = 16
    with selectors.PollSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while last_reads:
            ended = process.poll() is not None
            if not ended and countdown.expired():
                return None
            if selector.select(0 if ended else TICK):
                if not (data := os.read(process.stdout.fileno(), _CHUNK)):
                    break
                output.add(data)
                if ended:
                    last_reads -= 1
            elif ended:
                break
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(TICK)
        if countdown.expired():
            return None
