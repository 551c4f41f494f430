"""One process of a server, as JSON-RPC over its pipes."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from envfleet.errors import FleetError, LimitExceeded, RolloutLost, from_wire, to_wire
from envfleet.runtimes import stdio
from envfleet.wire.protocol import MAX_MESSAGE

if TYPE_CHECKING:
    from envfleet.runtimes.zygote import Zygote

Message = dict[str, Any]
Done = Callable[[Message], None]
_LAST_WORDS = 4000
_READ = 65536


class Process:
    """A reply holds `result`, or `error` from the process, or `fault` from us."""

    def __init__(self, zygote: "Zygote", number: int, tail: stdio.Tail) -> None:
        self.zygote, self.number, self.tail = zygote, number, tail
        self.on_death: Callable[[RolloutLost], None] = _nothing
        self.on_request: Callable[[Message], object] = _nothing
        self.death: RolloutLost | None = None
        self.code: int | None = None
        self._loop = asyncio.get_running_loop()
        self.gone: asyncio.Future[None] = self._loop.create_future()
        ends: list[int] = []
        try:
            for _ in range(3):
                ends += os.pipe()
        except OSError:
            for end in ends:
                os.close(end)
            raise
        self.theirs, (self._in, self._out, self._err) = [ends[0], ends[3], ends[5]], (ends[1], ends[2], ends[4])
        for end in (self._in, self._out, self._err):
            os.set_blocking(end, False)
        self._loop.add_reader(self._out, self._read_output)
        self._loop.add_reader(self._err, self._read_errors)
        self._lines = stdio.Lines(tail)
        self._pending: dict[int, Done] = {}
        self._outbox = bytearray()
        self._count = 0
        self._blocked = False

    def request(self, method: str, params: Message, done: Done) -> int:
        self._count = number = self._count + 1
        if self.death is not None:
            self._loop.call_soon(done, {"fault": to_wire(self.death)})
        else:
            self.send({"jsonrpc": "2.0", "id": number, "method": method, "params": params})
            self._pending[number] = done
        return number

    async def ask(self, method: str, params: Message) -> Message:
        answer: asyncio.Future[Message] = self._loop.create_future()
        self.request(method, params, lambda reply: None if answer.done() else answer.set_result(reply))
        if "fault" in (reply := await answer):
            raise from_wire(reply["fault"])
        return reply

    def forget(self, number: int) -> Done | None:
        return self._pending.pop(number, None)

    def send(self, message: Message) -> None:
        if self.death is None:
            line = stdio.encode(message)
            if not self._outbox:
                self._loop.call_soon(self._write)
            self._outbox += line

    def kill(self) -> None:
        if not self.gone.done():
            self.zygote.send({"do": "kill", "box": self.number})

    def exited(self, code: int | None) -> None:
        if self.death is not None:
            return
        for read in (self._read_errors, self._read_output):
            for _ in range(16):
                if not read():
                    break
        for end in (self._out, self._err):
            self._loop.remove_reader(end)
        if self._blocked:
            self._loop.remove_writer(self._in)
        for end in (self._in, self._out, self._err):
            os.close(end)
        how = "ended" if code is None else f"exited with code {code}" if code >= 0 else f"was killed by {_name(-code)}"
        words = self.tail.text(_LAST_WORDS).strip()
        message = f"The server {how}." + (f" The end of its log:\n{words}" if words else "")
        self.code, self.death = code, RolloutLost(message, reason="server_died")
        self.on_death(self.death)
        pending, self._pending = self._pending, {}
        self.on_death = self.on_request = _nothing
        for done in pending.values():
            done({"fault": to_wire(self.death)})

    def _write(self) -> None:
        if self.death is not None:
            return
        try:
            del self._outbox[: os.write(self._in, self._outbox)]
        except BlockingIOError:
            pass
        except OSError:
            self._outbox.clear()
            self._loop.call_later(0.5, self.kill)
        if self._outbox and not self._blocked:
            self._loop.add_writer(self._in, self._write)
        elif self._blocked and not self._outbox:
            self._loop.remove_writer(self._in)
        self._blocked = bool(self._outbox)

    def _read(self, end: int) -> bytes:
        try:
            if data := os.read(end, _READ):
                return data
        except BlockingIOError:
            return b""
        self._loop.remove_reader(end)
        if end == self._out:  # It is of no more use, but gets a moment to exit with a code of its own.
            self._loop.call_later(0.5, self.kill)
        return b""

    def _read_errors(self) -> bool:
        self.tail.add(data := self._read(self._err))
        return bool(data)

    def _read_output(self) -> bool:
        for message in self._lines.feed(data := self._read(self._out)):
            if isinstance(message, stdio.Overlong):
                self._overlong(message.id)
            elif "method" in message:
                self.on_request(message)
            elif type(number := message.get("id")) is int:
                message.pop("fault", None)
                if (done := self._pending.pop(number, None)) is not None:
                    done(message)
        return bool(data)

    def _overlong(self, number: int | None) -> None:
        if number is None and len(self._pending) == 1:
            number = next(iter(self._pending))
        if done := self._pending.pop(number or 0, None):
            limit = f"The result is over the limit of {MAX_MESSAGE >> 20} MiB."
            done({"fault": to_wire(LimitExceeded(limit, hint="Have the tool write a file.", reason="size"))})


def failure(reply: Message) -> FleetError | None:
    """The error in a reply from one of our own guests."""
    error = reply.get("fault") or reply.get("error")
    return from_wire(error) if isinstance(error, dict) else None


def _nothing(_: object) -> None:
    """Replaces a dead process's callbacks, so that it does not keep its server alive."""


def _name(number: int) -> str:
    with contextlib.suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"
