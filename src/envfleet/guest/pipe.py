"""A server's end of its JSON lines to the agent, and the event loop that it makes only if async code needs one."""

import asyncio
import contextlib
import json
import os
import select
import selectors
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from envfleet.guest import contract

_GATHER = 0.001


class AgentPipe:
    """Takes over the standard streams, passes each line from the agent to `receive`, and writes replies."""

    def __init__(self, receive: Callable[[contract.ToServer], None]) -> None:
        # The environment's code may print, or read its input, without touching the protocol.
        self._in, self._out = os.dup(0), os.dup(1)
        os.dup2(nothing := os.open(os.devnull, os.O_RDONLY), 0)
        os.close(nothing)
        os.dup2(2, 1)
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
        self._receive = receive
        self._partial: list[bytes] = []
        self._outbox: list[str] = []
        self._lock = threading.Lock()
        self._due = 0
        self._loop: Any = None
        self._ahead: deque[contract.ToServer] | None = None  # With `read_ahead`: what has been read and not handled.

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The server's event loop, made on first use. From then on it handles the input."""
        if self._loop is None:
            # poll keeps no state in the kernel, which a copy of this process would share.
            self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
            self._loop.add_reader(self._in, self._read_in_loop)
        loop: asyncio.AbstractEventLoop = self._loop
        return loop

    def loop_if_made(self) -> asyncio.AbstractEventLoop | None:
        """The server's event loop, unless no code has needed one."""
        loop: asyncio.AbstractEventLoop | None = self._loop
        return loop

    def wait(self) -> None:
        """Handle input until `pause` is called, or just once if there is no loop."""
        self.flush()
        if self._loop is not None:
            asyncio.set_event_loop(self._loop)
            self._loop.run_forever()
        elif self._due > 0 and not _readable(self._in, _GATHER):
            self._stop_gathering()
        else:
            self._read()

    def pause(self) -> None:
        """Make `wait` return, so that the main thread can run a blocking method."""
        if self._loop is not None and self._loop.is_running():
            self._loop.stop()

    def send(self, text: str) -> None:
        """Queue a line, from the thread that handles input."""
        if not self._outbox and self._loop is not None and self._loop.is_running():
            self._loop.call_soon(self.flush)
        self._outbox.append(text)

    def expect(self) -> None:
        """A thread will soon `deliver`. Replies that come within a millisecond share one write."""
        self._due = max(self._due, 0) + 1

    def deliver(self, text: str) -> None:
        """Queue a line, from any other thread."""
        self._outbox.append(text)
        self._due -= 1
        if self._due <= 0:
            self.flush()

    def flush(self) -> None:
        """Write the lines that are queued."""
        if self._outbox:
            with self._lock:
                count = len(self._outbox)
                data = memoryview("".join(self._outbox[:count]).encode())
                del self._outbox[:count]
                while data:
                    data = data[os.write(self._out, data) :]

    def read_ahead(self, take: Callable[[contract.ToServer], bool]) -> None:
        """From now on a thread shows each message to `take` at once. One that it does not take is handled as before.

        Call this from the thread that handles input.
        """
        source, (woken, wake) = os.dup(self._in), os.pipe()
        os.dup2(woken, self._in, inheritable=False)
        os.close(woken)
        os.set_blocking(wake, False)
        ahead = self._ahead = deque()

        def read_for_ever() -> None:
            while True:
                for message in self._messages_from(source):
                    if not take(message):
                        ahead.append(message)
                        with contextlib.suppress(BlockingIOError):
                            os.write(wake, b".")

        threading.Thread(target=read_for_ever, daemon=True).start()

    def quiesce(self) -> set[int]:
        """End the loop's idle threads, and give the descriptors that `rewire` replaces."""
        if self._loop is None:
            return {self._in, self._out}
        if (pool := self._loop._default_executor) is not None and not asyncio.all_tasks(self._loop):
            pool.shutdown()
            self._loop._default_executor = None
        return {self._in, self._out, self._loop._ssock.fileno(), self._loop._csock.fileno()}

    def rewire(self, reader: int, writer: int, errors: int) -> None:
        """In a copy of the process: talk to the agent on these streams from now on."""
        for source, target in ((reader, self._in), (writer, self._out), (errors, 1), (errors, 2)):
            os.dup2(source, target, inheritable=target <= 2)
        for descriptor in (reader, writer, errors):
            os.close(descriptor)
        self._partial.clear()
        self._outbox.clear()
        if self._loop is not None:  # asyncio has no public way to renew the socket by which threads wake it.
            self._loop._close_self_pipe()
            self._loop._make_self_pipe()

    def _stop_gathering(self) -> None:
        self._due = 0
        self.flush()

    def _read_in_loop(self) -> None:
        self._read()
        if self._due > 0:
            self._loop.call_later(_GATHER, self._stop_gathering)

    def _read(self) -> None:
        if self._ahead is None:
            for message in self._messages_from(self._in):
                self._receive(message)
            return
        os.read(self._in, 65536)
        while self._ahead:
            self._receive(self._ahead.popleft())

    def _messages_from(self, descriptor: int) -> list[contract.ToServer]:
        if not (data := os.read(descriptor, 65536)):
            os._exit(0)
        self._partial.append(data)
        if b"\n" not in data:
            return []
        *lines, rest = b"".join(self._partial).split(b"\n")
        self._partial = [rest] if rest else []
        messages: list[contract.ToServer] = json.loads(b"[%b]" % b",".join(lines))
        return messages


class ReadingThread:
    """A thread that handles the pipe's input for the length of a block, while the main one is in a blocking method."""

    def __init__(self, pipe: AgentPipe) -> None:
        self._loop = pipe.loop
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._needed = not self._loop.is_running()

    def __enter__(self) -> None:
        if self._needed:
            self._thread.start()

    def __exit__(self, *_: object) -> None:
        if self._needed:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()


def _readable(descriptor: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(seconds * 1000))
