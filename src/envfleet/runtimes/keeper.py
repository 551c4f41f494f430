"""The keeper: a process that runs setup.sh, and ends whatever that left running once no agent uses it.

Its input is a socket, on which it reads a `Job` and answers with an `Outcome`. Its output is the script's.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import TypedDict

import psutil

GRACE = 5
# A process that ends this soon after the script, as the `tee` of its log does, is not a service.
_SETTLE = 0.25
_SUBREAPER = 36


class Job(TypedDict):
    """Where and how to run setup.sh. The keeper locks `alive` while it lives, and agents lock `users`."""

    cwd: str
    env: dict[str, str]
    alive: str
    users: str


class Outcome(TypedDict):
    """How setup.sh ended, and whether it left services."""

    code: int
    left: bool


def main() -> None:
    """Do one job."""
    if os.fork():  # It serves every agent of the machine, so it is the child of none.
        os._exit(0)
    if sys.platform == "linux":  # Orphans come to us, however they detach.
        ctypes.CDLL(None).prctl(_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    agent = socket.socket(fileno=0)
    job: Job = json.loads(agent.makefile("rb").readline())
    with open(job["alive"], "w") as alive, open(job["users"]) as users:
        fcntl.flock(alive, fcntl.LOCK_EX)
        print(os.getpid(), file=alive, flush=True)
        script = subprocess.Popen(
            ["bash", "setup.sh"], cwd=job["cwd"], env=job["env"], stdin=subprocess.DEVNULL, start_new_session=True
        )
        os.chdir("/")
        try:
            signal.signal(signal.SIGTERM, _stop)
            _keep(script, agent, users.fileno())
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            _end_all(script.pid)
            os._exit(0)  # Both locks go at once, so no agent takes ended services for running ones.


def _stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit()


def _keep(script: "subprocess.Popen[bytes]", agent: socket.socket, users: int) -> None:
    """Return when there is no more reason for the script's processes to run."""
    answered, main_thread = threading.Event(), threading.get_ident()

    def stop_when_unused() -> None:
        with contextlib.suppress(OSError):
            agent.recv(1)
        if answered.is_set():  # Otherwise the agent has given up on the script.
            fcntl.flock(users, fcntl.LOCK_EX)
        signal.pthread_kill(main_thread, signal.SIGTERM)

    threading.Thread(target=stop_when_unused, daemon=True).start()
    # Orphans are reaped as they end, since the script may be waiting for one's pid to go.
    while (ended := os.wait())[0] != script.pid:
        pass
    code = os.waitstatus_to_exitcode(ended[1])
    left = code == 0 and not _within(_SETTLE, lambda: not _remaining(script.pid))
    if not left:
        _end_all(script.pid)
    answered.set()
    agent.sendall(json.dumps(Outcome(code=code, left=left)).encode() + b"\n")
    while left and _remaining(script.pid):
        try:
            os.wait()
        except ChildProcessError:  # Only Linux makes them our children.
            time.sleep(1)


def _remaining(session: int) -> list[psutil.Process]:
    """The processes that the script has left. Without Linux, those that made a session of their own are missed."""
    with contextlib.suppress(ChildProcessError):
        while True:  # Until we have no child. One that forks and exits as we look can hide its own.
            if not os.waitpid(-1, os.WNOHANG)[0] and (children := psutil.Process().children(recursive=True)):
                return children
    found = []
    for process in psutil.process_iter() if sys.platform != "linux" else ():
        with contextlib.suppress(OSError):
            if os.getsid(process.pid) == session:
                found.append(process)
    return found


def _end_all(session: int) -> None:
    def signal_all(number: int) -> bool:
        for process in (remaining := _remaining(session)):
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        return not remaining

    if not signal_all(signal.SIGTERM) and not _within(GRACE, lambda: not _remaining(session)):
        _within(GRACE, lambda: signal_all(signal.SIGKILL))


def _within(seconds: float, condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


if __name__ == "__main__":
    main()
