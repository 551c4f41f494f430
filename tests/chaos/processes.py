"""Starting, finding and signalling the run's processes. Nothing here reaches beyond the run's own descendants."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from envfleet import auth
from support import eventually

_PR_SET_CHILD_SUBREAPER = 36
_INIT = ["sleep", "2000000000"]


class Server:
    """A running `envfleet node` or `envfleet balancer` on one of the run's hosts."""

    def __init__(self, host, arguments, secret, log):
        listening = ["--host", host.address, "--port", host.port, "--owner", os.getpid()]
        command = [*host.enter, sys.executable, "-m", "envfleet", *map(str, [*arguments, *listening])]
        variables = os.environ | {auth.SECRET_VARIABLE: secret}
        with open(log, "ab") as output:
            self._process = subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        self.pid = self._process.pid
        self.told_to_end = False

    def running(self):
        return self._process.poll() is None

    def family(self):
        """The server's process, and then its descendants."""
        if not self.running():
            return []
        process = psutil.Process(self.pid)
        return alive([process, *process.children(recursive=True)])

    async def end(self, number):
        """Signal the server alone, so that whatever it leaves behind shows up as a leak. Returns when it has ended."""
        self.told_to_end = True
        self._process.send_signal(number)
        await eventually(lambda: not self.running(), timeout=700)


@contextlib.contextmanager
def owning_descendants():
    """Orphans become this process's children, so that none can escape the count. All are killed at the end."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "Cannot adopt orphaned processes")
    try:
        yield
    finally:
        while remaining := descendants():
            send(remaining, signal.SIGKILL)


def descendants():
    return alive(psutil.Process().children(recursive=True))


def descendant(pid):
    """The process with a pid that the fleet reported, which must be one of ours."""
    for process in descendants():
        if process.pid == pid:
            return process
    raise LookupError(f"Process {pid} is not running under this one.")


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def command_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def started_by_tool(process):
    """Whether it is a server's child. A server leads a session, and marks itself first to go when memory runs out."""
    try:
        in_server = Path(f"/proc/{process.pid}/oom_score_adj").read_text() == "1000\n"
        return in_server and os.getsid(process.pid) != process.pid and command_of(process) != _INIT
    except OSError:
        return False


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
