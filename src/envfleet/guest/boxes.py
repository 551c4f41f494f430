"""A fork server's account of the processes it started: which belong to which server, and how they all end."""

import contextlib
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable

from envfleet.guest import contract, linux

_LINUX = sys.platform == "linux"
_PAGE = os.sysconf("SC_PAGE_SIZE")


class Box:
    """One server and all that it starts.

    `main` is the server's pid. In a sandbox `init` heads its PID namespace, and takes the rest along when killed.
    `side` is the socket on which a server that can be copied is handed its twin's streams.
    """

    def __init__(self, number: int, side: socket.socket | None, origin: "Box | None" = None) -> None:
        self.number, self.side, self.origin = number, side, origin
        self.main = self.init = 0
        self.handles: dict[int, int] = {}
        self.twins: set[Box] = set()
        self.killed = self.running = False

    def signal(self, pid: int, number: int) -> None:
        """Signal `main` or `init`, but never a stranger who has since been given that pid."""
        with contextlib.suppress(OSError):
            if pid in self.handles:
                signal.pidfd_send_signal(self.handles[pid], number)
            elif pid == self.main and self.running:  # Our child, not yet reaped, so the number is still its own.
                os.kill(pid, number)

    def others(self) -> list[int]:
        """The pids of what the server has started, without its twins."""
        roots = [pid for pid in (self.main if self.running else 0, self.init) if pid]
        return linux.descendants(roots, {pid for twin in self.twins for pid in (twin.main, twin.init)})


class Boxes:
    """Every box of one fork server. It reports each one's exit, and then that nothing is left of it."""

    def __init__(self, report: Callable[[contract.FromForkServer], None], poll: "select.poll") -> None:
        self.all: dict[int, Box] = {}
        self._report, self._poll = report, poll
        self._watched: dict[int, tuple[Box, int]] = {}
        self.polled: set[Box] = set()  # Where there are no pidfds, exits are polled for.

    def add(self, box: Box, main: int, init: int, handles: list[int] | None = None) -> None:
        """Watch a box whose processes have started. `handles` are their pidfds, if they are not our children."""
        box.main, box.init, box.running = main, init, True
        self.all[box.number] = box
        pids = [pid for pid in (main, init) if pid]
        try:
            box.handles = dict(zip(pids, handles or [os.pidfd_open(pid) for pid in pids], strict=False))
        except (AttributeError, OSError):
            self.polled.add(box)
        for pid, handle in box.handles.items():
            self._watch(handle, box, pid)

    def sides(self) -> list[socket.socket]:
        """The sockets for copying, which a new box must not keep."""
        return [box.side for box in self.all.values() if box.side is not None]

    def expect(self, twin: Box) -> None:
        """A server is about to be copied, and the copy will name its processes on its side socket."""
        assert twin.side is not None and twin.origin is not None
        self.all[twin.number] = twin
        twin.origin.twins.add(twin)
        twin.side.setblocking(False)
        self._watch(twin.side.fileno(), twin, 0)

    def ready(self, descriptor: int) -> None:
        """Handle a descriptor that the poll found readable: a process has ended, or a twin has named itself."""
        if descriptor not in self._watched:
            return
        box, pid = self._watched[descriptor]
        if not pid:
            self._adopt_twin(box, descriptor)
        elif _is_ready(descriptor):  # The number may have been reused since the poll.
            self._unwatch(descriptor)
            os.close(box.handles.pop(pid))
            code = _reap(pid, 0)
            if pid == box.main:
                self._exited(box, code)
            else:
                box.init = 0
                self._forget_if_gone(box)

    def check_polled(self) -> None:
        """Look for exits of the servers that have no pidfd."""
        for box in list(self.polled):
            if (code := _reap(box.main, os.WNOHANG)) is not None:
                self.polled.discard(box)
                self._exited(box, code)

    def kill(self, box: Box) -> None:
        """End a box and all that runs in it. Its twins go on."""
        box.killed = True
        if box.init and not box.twins:
            box.signal(box.init, signal.SIGKILL)
        elif box.main:
            # The server stops first: it must not see its children die, and report that as a tool's output.
            box.signal(box.main, signal.SIGSTOP)
            self._kill_others(box, 0)
            if not _LINUX:
                with contextlib.suppress(OSError):
                    os.killpg(box.main, signal.SIGKILL)
            box.signal(box.main, signal.SIGKILL)

    def interrupt(self, box: Box, since: float, signal_it: bool) -> None:
        """Kill what a box began after the monotonic time `since`, and with `signal_it` break into its call."""
        if signal_it:  # Held still, or its call would go on as if the killed command had finished.
            box.signal(box.main, signal.SIGSTOP)
            box.signal(box.main, signal.SIGUSR2)
        try:
            if _LINUX and box.running:
                # The kernel gives a process's start in ticks since boot, and that clock also runs during a suspend.
                since_boot = since + time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()
                self._kill_others(box, int(since_boot * os.sysconf("SC_CLK_TCK")))
        finally:
            if signal_it:
                box.signal(box.main, signal.SIGCONT)

    def usage(self, box: Box, exact_above: int) -> tuple[int, int]:
        """A box's bytes of memory and its processes. Shared pages are slow to apportion, so only a large box's are."""
        pids = [box.main, *box.others()]
        memory = sum(int(fields[21]) * _PAGE for fields in map(linux.stat, pids) if fields)
        if memory > exact_above:
            shares = [linux.status(f"/proc/{pid}/smaps_rollup", "Pss") for pid in pids]
            memory = sum(int(share[0]) * 1024 for share in shares if share) if shares[0] else memory
        return memory, len(pids)

    def sweep(self) -> None:
        """Without a sandbox: end the orphans of dead servers, which come to us as their subreaper."""
        for descriptor, (box, pid) in list(self._watched.items()):
            if not pid:
                self._adopt_twin(box, descriptor)
        known = {box.main for box in self.all.values() if box.running}
        while strays := [pid for pid in linux.children(os.getpid()) if pid not in known]:
            _kill_all(strays)
            for pid in strays:
                _reap(pid, 0)

    def _kill_others(self, box: Box, since: int) -> None:
        for _ in range(50):
            living = [(pid, linux.stat(pid)) for pid in box.others()]
            victims = [pid for pid, fields in living if fields and fields[0] != "Z" and int(fields[19]) >= since]
            if not victims:
                return
            _kill_all(victims)
            time.sleep(0.001)

    def _adopt_twin(self, twin: Box, descriptor: int) -> None:
        assert twin.side is not None
        try:
            handles = socket.recv_fds(twin.side, 1, 2)[1]
        except BlockingIOError:
            return
        except OSError:
            handles = []
        self._unwatch(descriptor)
        for handle in handles:
            os.set_inheritable(handle, False)
        pids = [int((linux.status(f"/proc/self/fdinfo/{handle}", "Pid") or ["-1"])[0]) for handle in handles]
        if not pids or min(pids) <= 0:
            for handle in handles:
                with contextlib.suppress(OSError):
                    signal.pidfd_send_signal(handle, signal.SIGKILL)
                os.close(handle)
            self._exited(twin, None)
            return
        self.add(twin, pids[0], pids[1] if len(pids) > 1 else 0, handles)
        if twin.killed:
            self.kill(twin)

    def _exited(self, box: Box, code: int | None) -> None:
        box.running = False
        self._report({"event": "exited", "box": box.number, "code": code})
        self.kill(box)
        if _LINUX and os.getpid() != 1:
            self.sweep()
        self._forget_if_gone(box)

    def _forget_if_gone(self, box: Box) -> None:
        if box.running:
            return
        # Twins live inside their origin's PID namespace, so its init stays for them, though its slot is free.
        if (not box.init or box.twins) and self.all.pop(box.number, None) is not None:
            if box.side is not None:
                box.side.close()
            self._report({"event": "gone", "box": box.number})
        if not box.init and (origin := box.origin) is not None:
            box.origin = None
            origin.twins.discard(box)
            if origin.killed and origin.init:
                self.kill(origin)

    def _watch(self, descriptor: int, box: Box, pid: int) -> None:
        self._watched[descriptor] = box, pid
        self._poll.register(descriptor, select.POLLIN)

    def _unwatch(self, descriptor: int) -> None:
        del self._watched[descriptor]
        self._poll.unregister(descriptor)


def _is_ready(descriptor: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(0))


def _kill_all(pids: list[int]) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def _reap(pid: int, options: int) -> int | None:
    try:
        found, status = os.waitpid(pid, options)
    except ChildProcessError:
        return None
    return os.waitstatus_to_exitcode(status) if found else None
