"""The process that runs the trainer's commands in a forked box. It stays, so that their background jobs do."""

import base64
import contextlib
import json
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO, NoReturn

from envfleet.errors import FleetError, to_wire
from envfleet.guest import contract
from envfleet.marks import new_marks
from envfleet.shell import processes, programs, shortages
from envfleet.shell.command import file_of
from envfleet.shell.countdown import TICK, Countdown
from envfleet.shell.output import Output

_CHUNK = 2**16
_LAST_READS = 17  # A pipe holds at most 1 MiB.
_NOT_RUNNABLE, _NOT_FOUND = 126, 127
_starting, _replying = threading.Lock(), threading.Lock()


def main(variables: Mapping[str, str]) -> NoReturn:
    """Run each command on a thread of its own, with these variables, until the agent goes."""
    cancelled: dict[int, threading.Event] = {}

    def serve(number: int, command: contract.Execute) -> None:
        reply = contract.ServerReply(id=number)
        pipes: list[IO[bytes]] = []
        try:
            reply["result"] = _run(command, variables, cancelled[number], pipes)
        except Exception as error:
            fault = error if isinstance(error, FleetError) else shortages.overloaded(f"A command failed: {error!r}.")
            reply["error"] = to_wire(fault)
        del cancelled[number]
        with _replying:
            print(json.dumps(reply), flush=True)
        del reply
        _drain(pipes)

    for line in sys.stdin.buffer:
        message: contract.ToExecutor = json.loads(line)
        if "execute" in message:
            cancelled[message["id"]] = threading.Event()
            threading.Thread(target=serve, args=(message["id"], message["execute"]), daemon=True).start()
        elif event := cancelled.get(message["cancel"]):
            event.set()
    os._exit(0)


def _run(
    command: contract.Execute, variables: Mapping[str, str], cancelled: threading.Event, pipes: list[IO[bytes]]
) -> contract.Executed:
    """Run a command to its end. `pipes` gains those that it prints to, which its jobs may still hold."""
    marks, kills_before = new_marks(), shortages.kills_for_memory()
    try:
        process = _start(command, variables, marks[0])
    except (BlockingIOError, MemoryError):
        raise shortages.overloaded("A command could not be started, for lack of process ids or memory.") from None
    except OSError as error:
        if error.filename is None:  # It is not about the command's program or folder.
            raise
        code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
        return _executed(b"", f"{error.filename}: {error.strerror}\n".encode(errors="replace"), code, timed_out=False)
    assert process.stdout and process.stderr
    pipes += process.stdout, process.stderr
    outputs = {pipe.fileno(): Output(command["limit"]) for pipe in pipes}

    def everything() -> list[int]:
        own = [process.pid] if process.returncode is None else []
        return processes.with_descendants({*own, *processes.marked(marks)} - {os.getpid()})

    countdown = None if command["timeout"] is None else Countdown(command["timeout"], everything)
    open_pipes = set(outputs)
    try:
        while process.poll() is None and not cancelled.is_set() and not (countdown and countdown.expired()):
            if open_pipes:
                _read(open_pipes, outputs, TICK)
            else:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(TICK)
    finally:
        if timed_out := process.returncode is None:
            processes.kill(everything, unreaped=process.pid)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        code = process.wait()
    for _ in range(_LAST_READS):
        _read(open_pipes, outputs, 0)
    stdout, stderr = map(bytes, outputs.values())
    shortages.check(None if timed_out else code, stderr.decode(errors="replace"), kills_before, Path.cwd())
    return _executed(stdout, stderr, code if code >= 0 else 128 - code, timed_out)


def _start(command: contract.Execute, variables: Mapping[str, str], mark: int) -> "subprocess.Popen[bytes]":
    line, folder = command["line"], os.path.abspath(command["cwd"])
    shell = shutil.which("bash", path=programs.full_path()) or "/bin/sh"
    with file_of(base64.b64decode(command["stdin"])) as stdin, _starting:
        if sys.platform == "linux":  # The child inherits it. No code may run between a thread's fork and its exec.
            resource.setrlimit(processes.RLIMIT_LOCKS, (mark, resource.getrlimit(processes.RLIMIT_LOCKS)[1]))
        return subprocess.Popen(
            [shell, "-c", line] if isinstance(line, str) else line,
            env={**variables, "PWD": folder, **command["env"]},
            cwd=folder,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )


def _read(open_pipes: set[int], outputs: Mapping[int, Output], seconds: float) -> None:
    poll = select.poll()
    for pipe in open_pipes:
        poll.register(pipe, select.POLLIN)
    for pipe, _ in poll.poll(seconds * 1000):
        if data := os.read(pipe, _CHUNK):
            outputs[pipe].add(data)
        else:
            open_pipes.remove(pipe)


def _drain(pipes: list[IO[bytes]]) -> None:
    """Drop what a command's jobs print, until they have ended. They would die of a pipe that was closed."""
    dropped = {pipe.fileno(): Output(0) for pipe in pipes}
    open_pipes = set(dropped)
    while open_pipes:
        _read(open_pipes, dropped, -1)
        if open_pipes:
            time.sleep(TICK)
    for pipe in pipes:
        pipe.close()


def _executed(stdout: bytes, stderr: bytes, code: int, timed_out: bool) -> contract.Executed:
    out, errors = base64.b64encode(stdout).decode(), base64.b64encode(stderr).decode()
    return contract.Executed(stdout=out, stderr=errors, exit_code=code, timed_out=timed_out)
