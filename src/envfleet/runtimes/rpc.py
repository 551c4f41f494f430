"""A process that takes numbered requests as JSON lines on its standard streams."""

import asyncio
import contextlib
import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from envfleet.errors import FleetError, LimitExceeded, RolloutLost, copy_of
from envfleet.pending import Pending
from envfleet.runtimes import stdio
from envfleet.wire import mcp
from envfleet.wire.protocol import MAX_MESSAGE

# A line from the process, unchecked. `guest.contract` and MCP say what it may hold.
JsonLine = dict[str, Any]
# Takes a request's reply, or the fault that kept it from getting one. It is called once, and never from `request`.
OnReply = Callable[[JsonLine | FleetError], None]
_LOG_IN_ERROR = 4000
_READ = 65536


class RpcProcess(ABC):
    """The agent's end of a process's pipes. A subclass says how the process is run, and so how it is stopped."""

    def __init__(self, tail: stdio.Tail) -> None:
        self.tail = tail
        self.on_death: Callable[[RolloutLost], None] = _ignore
        self.on_request: Callable[[JsonLine], object] = _ignore
        # Asked after output is read, and before any of it is acted on. If it says no, that output is dropped.
        self.is_believed: Callable[[], bool] = _always
        self.death: RolloutLost | None = None
        self.code: int | None = None
        # Whether an error that names no request fails all that wait. Some servers answer a notification with one.
        self.heeds_parse_errors = False
        self._loop = asyncio.get_running_loop()
        self.gone: asyncio.Future[None] = self._loop.create_future()  # Done when nothing that it started is left.
        ends: list[int] = []
        try:
            for _ in range(3):
                ends += os.pipe()
        except OSError:
            for end in ends:
                os.close(end)
            raise
        self.their_ends = [ends[0], ends[3], ends[5]]
        self._in, self._out, self._err = ends[1], ends[2], ends[4]
        for end in (self._in, self._out, self._err):
            os.set_blocking(end, False)
        self._loop.add_reader(self._out, self._read_output)
        self._loop.add_reader(self._err, self._read_errors)
        self._lines = stdio.Lines(tail)
        self._pending: Pending[OnReply] = Pending()
        self._outbox = bytearray()
        self._blocked = False

    @abstractmethod
    def kill(self) -> None:
        """End the process and all that it started."""

    @abstractmethod
    def interrupt(self, since: float, *, signal_it: bool, done: Callable[[], None]) -> None:
        """Kill what it started after the monotonic time `since`, and perhaps signal it. Then call `done`."""

    @property
    def busy(self) -> bool:
        """Whether any request waits for its reply."""
        return bool(self._pending)

    def request(self, message: Mapping[str, Any], on_reply: OnReply) -> int:
        """Send a message under a new id, and give that id."""
        number = self._pending.add(on_reply)
        if self.death is not None:
            self._loop.call_soon(self._settle, number, copy_of(self.death))
        else:
            self.send({"id": number, **message})
        return number

    async def ask(self, message: Mapping[str, Any]) -> JsonLine:
        """Send a request, and give its reply or raise its fault."""
        answer: asyncio.Future[JsonLine | FleetError] = self._loop.create_future()
        self.request(message, lambda reply: None if answer.done() else answer.set_result(reply))
        if isinstance(reply := await answer, FleetError):
            raise reply
        return reply

    def forget(self, number: int) -> OnReply | None:
        """Stop waiting for a reply, and give what was waiting."""
        return self._pending.pop(number, None)

    def send(self, message: Mapping[str, Any]) -> None:
        """Send a message that gets no reply."""
        if self.death is None:
            line = stdio.encode(message)
            if not self._outbox:
                self._loop.call_soon(self._write)
            self._outbox += line

    def exited(self, code: int | None) -> None:
        """The process has ended: read what it left in its pipes, and fail the requests that have no reply."""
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
        message = f"The server {_ending(code)}."
        if log := self.tail.text(_LOG_IN_ERROR).strip():
            message += f" The end of its log:\n{log}"
        self.code, self.death = code, RolloutLost(message, reason="server_died")
        self.on_death(self.death)
        self.on_death = self.on_request = _ignore
        self.is_believed = _always
        for on_reply in self._pending.take_all():
            on_reply(copy_of(self.death))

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
        if (data := self._read(self._out)) and not self.is_believed():
            return True
        for message in self._lines.feed(data):
            if isinstance(message, stdio.Overlong):
                limit = f"The result is over the limit of {MAX_MESSAGE >> 20} MiB."
                self._settle(message.id, LimitExceeded(limit, hint="Have the tool write a file.", reason="size"))
            elif isinstance(message, stdio.Unreadable):
                self._settle(message.id, bad_reply(f"it is not JSON, or is nested too deeply: {message.start}"))
            elif "method" in message:
                self.on_request(message)
            elif type(number := message.get("id")) is int:
                self._settle(number, message)
            elif isinstance(number, str) and number.isascii() and number.isdigit() and len(number) < 20:
                self._settle(int(number), bad_reply("its id is text, and was sent as a number"))
            elif self.heeds_parse_errors and error_in(message).get("code") == mcp.NOT_JSON:
                self._settle(None, bad_reply(f"it says that it could not parse a request: {message['error']!s:.500}"))
        return bool(data)

    def _settle(self, number: int | None, reply: JsonLine | FleetError) -> None:
        """A fault whose request is not known fails every request that it could belong to."""
        if number is None:
            for on_reply in self._pending.take_all():
                on_reply(reply)
        elif (waiting := self._pending.pop(number, None)) is not None:
            waiting(reply)


def error_in(reply: JsonLine) -> dict[str, Any]:
    """A reply's `error`, or an empty one."""
    error = reply.get("error")
    return error if isinstance(error, dict) else {}


def bad_reply(why: str) -> FleetError:
    """The fault of a request whose reply makes no sense."""
    hint = "`envfleet logs NAME --rollout ID` has the server's output."
    return FleetError(f"The server's reply could not be read: {why.rstrip('.')}.", hint=hint, reason="bad_reply")


def _always() -> bool:
    return True


def _ignore(_: object) -> None:
    """Replaces a dead process's callbacks, so that it does not keep its server alive."""


def _ending(code: int | None) -> str:
    if code is None:
        return "ended"
    if code >= 0:
        return f"exited with code {code}"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"
