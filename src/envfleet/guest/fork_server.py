"""The parent of one program's servers. It holds libraries and never a rollout's state.

The agent sends JSON lines, with descriptors attached. When the agent goes, every server is killed.
"""

import contextlib
import json
import os
import resource
import select
import signal
import socket
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from envfleet.guest import linux, preload
from envfleet.guest.boxes import Box, Boxes
from envfleet.guest.sandbox import BOXES, NOBODY, WORKSPACE, Sandbox

_LINUX = sys.platform == "linux"
_OPEN_FILES = 65536


class Zygote:
    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._buffer = b""
        self._descriptors: deque[int] = deque()
        self._poll = select.poll()
        self._poll.register(control, select.POLLIN)
        self._boxes = Boxes(self._report, self._poll)
        self._sandbox: Sandbox | None = None
        self._config: dict[str, Any] = {}

    def serve(self) -> Callable[[], None]:
        """Returns only in a new server, with what it is to run."""
        while True:
            for descriptor, _ in self._poll.poll(20 if self._boxes.polled else None):
                if descriptor != self._control.fileno():
                    self._boxes.ready(descriptor)
                    continue
                for order in self._read():
                    attached = [self._descriptors.popleft() for _ in range(order.get("descriptors", 0))]
                    if program := self._obey(order, attached):
                        return program
                    for each in attached:
                        os.close(each)
            self._boxes.check_polled()

    def _read(self) -> list[dict[str, Any]]:
        try:
            data, descriptors, _, _ = socket.recv_fds(self._control, 65536, 253)
        except OSError:
            data = b""
        if not data:
            for box in list(self._boxes.all.values()):
                self._boxes.kill(box)
                box.running = False
            if _LINUX and self._sandbox is None:
                self._boxes.sweep()
            os._exit(0)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self._descriptors += descriptors
        *lines, self._buffer = (self._buffer + data).split(b"\n")
        return [json.loads(line) for line in lines]

    def _report(self, event: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            self._control.sendall(json.dumps(event).encode() + b"\n")

    def _obey(self, order: dict[str, Any], attached: list[int]) -> Callable[[], None] | None:
        box = self._boxes.all.get(order.get("box", -1))
        match order["do"]:
            case "configure":
                self._report({"event": "answer", "trouble": self._configure(order)})
            case "preload":
                trouble = preload.preload(order, self._config["folder"])
                if self._sandbox:
                    self._sandbox.remember_files()
                self._report({"event": "answer", "trouble": trouble})
            case "usage":
                found = [self._boxes.all.get(number) for number in order["boxes"]]
                usage = [self._boxes.usage(box, order["above"]) if box and box.running else [0, 0] for box in found]
                self._report({"event": "answer", "usage": usage})
            case "kill" if box:
                self._boxes.kill(box)
            case "interrupt" if box:
                self._boxes.interrupt(box, order["age"], order["nudge"])
            case "spawn" | "twin":
                try:
                    if order["do"] == "spawn":
                        return self._spawn(order, attached)
                    self._twin(order, attached)
                except OSError as error:
                    os.write(attached[2], f"The server could not be started: {error}\n".encode())
                    self._report({"event": "exited", "box": order["box"], "code": None})
                    self._report({"event": "gone", "box": order["box"]})
                finally:
                    if order["do"] == "twin":
                        self._report({"event": "answer"})
        return None

    def _configure(self, config: dict[str, Any]) -> str:
        self._config = config
        try:
            if config["sandbox"]:
                os.close(os.pidfd_open(os.getpid()))
                self._sandbox = Sandbox(config["sandbox"])
            elif _LINUX:
                linux.prctl(linux.SUBREAPER, 1)
        except (OSError, AttributeError) as error:
            return str(error) if config["sandbox"] else ""
        if "guest" in config["program"]:
            import envfleet.guest.serve  # noqa: F401
        return ""

    def _spawn(self, order: dict[str, Any], attached: list[int]) -> Callable[[], None] | None:
        ours, theirs = socket.socketpair() if order["copyable"] else (None, None)
        init, pid = self._sandbox.fork() if self._sandbox else (0, os.fork())
        if pid:
            self._boxes.add(Box(order["box"], ours), pid, init)
            if theirs is not None:
                theirs.close()
            return None
        # Sockets let go of their numbers now, or they would close a stranger's when they are collected.
        for each in (self._control, ours, *self._boxes.sides()):
            if each is not None:
                each.detach()
        kept = [*attached, *([theirs.detach()] if theirs else [])]
        for target, descriptor in enumerate(kept[:3]):
            os.dup2(descriptor, target)
        for low, high in zip([2, *sorted(kept[3:])], [*sorted(kept[3:]), 2**20 if _LINUX else 10240], strict=True):
            os.closerange(low + 1, high)
        return partial(self._become, order, kept[3:])

    def _become(self, order: dict[str, Any], extra: list[int]) -> None:
        os.setsid()
        if self._sandbox:
            linux.write("/proc/self/oom_score_adj", "500")  # If memory runs out, the agent is not the one to go.
            self._sandbox.enter(order["name"])
        elif _LINUX:
            linux.prctl(linux.PDEATHSIG, signal.SIGKILL)
            linux.prctl(linux.SUBREAPER, 1)
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, _OPEN_FILES), hard))
        program, folder = self._config["program"], self._config["folder"]
        workspace = WORKSPACE if self._sandbox else f"{self._config['boxes']}/{order['name']}/workspace"
        os.chdir(program.get("cwd") or workspace)
        if "exec" in program:
            _execute(program["exec"], program["env"])
        preload.reseed()
        if order["record"]:
            preload.Recorder(extra.pop(0), folder, program.get("own", []))
        if "guest" in program:
            from envfleet.guest import serve

            serve.main(program, folder, self._sandbox, extra[0] if extra else None)
        else:
            _run_python(program)

    def _twin(self, order: dict[str, Any], attached: list[int]) -> None:
        origin = self._boxes.all.get(order["origin"])
        if origin is None or origin.side is None:
            raise OSError("its origin has ended")
        ours, theirs = socket.socketpair()
        trees = [linux.detach_copy(f"{BOXES}/{order['name']}")] if self._sandbox else []
        try:
            with theirs:
                if self._sandbox and os.geteuid() == 0:
                    for descriptor in attached:
                        os.fchown(descriptor, NOBODY, NOBODY)
                socket.send_fds(origin.side, [b"."], [*attached, theirs.fileno(), *trees])
        finally:
            for tree in trees:
                os.close(tree)
        self._boxes.expect(Box(order["box"], ours, origin))


def _execute(command: list[str], env: dict[str, str]) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and programs do not expect that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        print(f"Cannot run {command[0]!r}: {error.strerror}.", file=sys.stderr, flush=True)
        os._exit(127)


def _run_python(program: dict[str, Any]) -> None:
    import runpy

    sys.argv[:] = program["argv"]
    if program["module"]:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
        runpy.run_path(sys.argv[0], run_name="__main__")


def main() -> None:
    os.umask(0o022)
    control = socket.socket(fileno=int(sys.argv[1]))
    control.set_inheritable(False)
    Zygote(control).serve()()
