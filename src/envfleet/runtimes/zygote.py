"""The agent's handle on a zygote: the process from which every server of one program is forked."""

import asyncio
import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from envfleet.errors import LaunchError, RolloutLost
from envfleet.runtimes.rpc import Message, Process
from envfleet.runtimes.stdio import Tail
from envfleet.system.home import write_atomically

_BOOT = (
    "import sys; sys.path[:1] = [sys.argv.pop()] + [p for p in sys.path[:1] if p]\n"
    "from envfleet.guest.fork_server import main; main()"
)
_numbers = itertools.count(1)


@dataclass
class Program:
    """`how` is one of `{exec, env}`, `{argv, module, own}` for Python, or `{guest, shared}`; each may have `cwd`."""

    name: str
    python: list[str]
    env: dict[str, str]
    how: dict[str, Any]
    imports: Path | None = None  # Where what it imports is remembered.


@dataclass
class Site:
    """What the zygotes of one environment on one node have in common."""

    package: Path
    folder: Path
    boxes: Path
    sandbox: dict[str, Any] | None
    notes: list[str] = field(default_factory=list)


class Zygote:
    def __init__(self, program: Program, site: Site) -> None:
        self.program, self._site = program, site
        self.processes: dict[int, Process] = {}
        self._loop = asyncio.get_running_loop()
        self._starting: asyncio.Task[None] | None = None
        self._control: socket.socket | None = None
        self._outbox: deque[tuple[bytes, list[int]]] = deque()
        self._answers: deque[asyncio.Future[Message]] = deque()
        self._inbox = b""
        self._tail = Tail()
        self._recorder: socket.socket | None = None
        self._imports: Message | None = None
        if program.imports is None or sys.platform != "linux":
            self._imports = {}
        else:
            with contextlib.suppress(OSError, ValueError):
                self._imports = json.loads(program.imports.read_bytes())

    async def ready(self) -> None:
        """Starts it, or starts it again if it has died."""
        starting = self._starting
        if starting is None or (starting.done() and self._control is None):
            starting = self._starting = asyncio.create_task(self._start())
        if not starting.done():
            await asyncio.wait([starting])
        starting.result()

    async def spawn(self, box: str, tail: Tail) -> Process:
        await self.ready()
        process, extra = self._new_process(tail), []
        if record := self._imports is None and self._recorder is None:
            self._recorder, theirs = socket.socketpair()
            extra = [theirs.detach()]
        copyable = "guest" in self.program.how and sys.platform == "linux"
        order = {"do": "spawn", "box": process.number, "name": box, "record": record, "copyable": copyable}
        self.send(order, process.theirs + extra)
        return process

    async def prepare_twin(self, origin: Process, box: str, tail: Tail) -> Process:
        """The process that `origin` is about to be copied into."""
        process = self._new_process(tail)
        await self.ask({"do": "twin", "box": process.number, "origin": origin.number, "name": box}, process.theirs)
        return process

    async def learn(self, schemas: list[Message]) -> None:
        """Ask the first server what it has imported, and load that for all later ones."""
        if (recorder := self._recorder) is None or self.program.imports is None:
            return
        text = b""
        with recorder, contextlib.suppress(OSError, TimeoutError):
            recorder.setblocking(False)
            recorder.send(b"?")
            while not text.endswith(b"\n") and (
                data := await asyncio.wait_for(self._loop.sock_recv(recorder, 65536), 30)
            ):
                text += data
        self._recorder, self._imports = None, json.loads(text) if text.endswith(b"\n") else {}
        if self._imports:
            self._imports["schemas"] = schemas
            write_atomically(self.program.imports, json.dumps(self._imports).encode())
            self._starting = asyncio.create_task(self._preload())

    def send(self, order: Message, descriptors: list[int] | None = None) -> None:
        """The descriptors are closed once they are sent."""
        self._outbox.append(
            (json.dumps(order | {"descriptors": len(descriptors or ())}).encode() + b"\n", descriptors or [])
        )
        if self._control is None:
            self._ended()
        elif len(self._outbox) == 1:
            self._write()

    async def ask(self, order: Message, descriptors: list[int] | None = None) -> Message:
        answer: asyncio.Future[Message] = self._loop.create_future()
        self._answers.append(answer)
        self.send(order, descriptors)
        return await answer

    async def close(self) -> None:
        if self._starting is not None and self._starting is not asyncio.current_task():
            self._starting.cancel()
        if (control := self._control) is not None:
            # It kills its servers and exits, unless it is stuck in an import.
            with contextlib.suppress(OSError):
                control.shutdown(socket.SHUT_WR)
            for _ in range(300):
                if self._control is not control:
                    break
                await asyncio.sleep(0.01)
            self._ended()

    def _new_process(self, tail: Tail) -> Process:
        process = Process(self, next(_numbers), tail)
        self.processes[process.number] = process
        return process

    async def _start(self) -> None:
        ours, theirs = socket.socketpair()
        site, reader, writer = self._site, *os.pipe()
        with theirs, open(writer, "wb"):
            self._child = subprocess.Popen(
                [*self.program.python, "-c", _BOOT, str(theirs.fileno()), site.package],
                env=self.program.env,
                cwd="/",
                stdin=subprocess.PIPE,
                stdout=writer,
                stderr=writer,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        ours.setblocking(False)
        os.set_blocking(reader, False)
        self._control, self._output, self._inbox = ours, reader, b""
        self._loop.add_reader(ours.fileno(), self._read)
        self._loop.add_reader(reader, self._read_output)
        config = {"program": self.program.how, "folder": str(site.folder), "boxes": str(site.boxes)}
        if trouble := (await self.ask({"do": "configure", "sandbox": site.sandbox, **config}))["trouble"]:
            self._ended()
            raise LaunchError(trouble, reason="sandbox")
        await self._preload()

    async def _preload(self) -> None:
        if not self._imports:
            return
        try:
            trouble = (await self.ask({"do": "preload", **self._imports}))["trouble"]
        except RolloutLost:
            trouble = "loading its libraries ahead of it failed"
        if trouble:
            self._site.notes.append(f"{self.program.name} starts plainly, without the fork server: {trouble}.")
            self._imports = {}
            await self.close()
            await self._start()

    def _write(self) -> None:
        assert self._control is not None
        while self._outbox:
            data, descriptors = self._outbox[0]
            try:
                sent = socket.send_fds(self._control, [data], descriptors) if descriptors else self._control.send(data)
            except BlockingIOError:
                self._loop.add_writer(self._control.fileno(), self._resume)
                return
            except OSError:
                self._loop.call_soon(self._ended)
                return
            for descriptor in descriptors:
                os.close(descriptor)
            self._outbox.popleft()
            if sent < len(data):
                self._outbox.appendleft((data[sent:], []))

    def _resume(self) -> None:
        assert self._control is not None
        self._loop.remove_writer(self._control.fileno())
        self._write()

    def _read_output(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._tail.add(data := os.read(self._output, 65536))
            if not data:
                self._loop.remove_reader(self._output)

    def _read(self) -> None:
        assert self._control is not None
        try:
            data = self._control.recv(65536)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._ended()
            return
        *lines, self._inbox = (self._inbox + data).split(b"\n")
        for event in map(json.loads, lines):
            if event["event"] == "answer":
                if not (answer := self._answers.popleft()).done():
                    answer.set_result(event)
            elif event["event"] == "exited":
                self.processes[event["box"]].exited(event["code"])
            else:
                self.processes.pop(event["box"]).gone.set_result(None)

    def _ended(self) -> None:
        if (control := self._control) is not None:
            self._control = None
            self._read_output()
            self._loop.remove_writer(control.fileno())
            for descriptor in (control.fileno(), self._output):
                self._loop.remove_reader(descriptor)
            os.close(self._output)
            control.close()
            self._child.kill()
            self._child.communicate()
        while self._outbox:
            for descriptor in self._outbox.popleft()[1]:
                os.close(descriptor)
        while self._answers:
            if not (answer := self._answers.popleft()).done():
                message = f"The fork server of {self.program.name} ended. {self._tail.text(2000)}".strip()
                answer.set_exception(RolloutLost(message, reason="server_died"))
        while self.processes:
            process = self.processes.popitem()[1]
            process.exited(None)
            process.gone.set_result(None)
