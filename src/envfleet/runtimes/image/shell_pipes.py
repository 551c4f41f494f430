"""The agent's ends of the pipes of the shell toolset's processes. Those are the model's, so nothing here blocks."""

import asyncio
import contextlib
import fcntl
import os
from collections.abc import Callable

from envfleet.shell.output import Output

PAUSE = 0.05
_CHUNK = 2**16
_LARGEST_PIPE = 2**20


class InboundPipe:
    """A pipe whose data goes to `on_data`. Processes are given `writer`.

    It pauses after each time that it is emptied, so one that prints without end takes little of the agent's time.
    """

    def __init__(self, on_data: Callable[[bytes], None]) -> None:
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._on_data = on_data
        self._loop = asyncio.get_running_loop()
        self._paused: asyncio.TimerHandle | None = None
        self._closed = self._enlarged = False
        self._loop.add_reader(self._reader, self._readable)

    def read(self) -> None:
        """Take what is in the pipe now."""
        for _ in range(0 if self._closed else _LARGEST_PIPE // _CHUNK):
            try:
                data = os.read(self._reader, _CHUNK)
            except BlockingIOError:
                return
            self._on_data(data)
            if len(data) > _CHUNK // 2 and not self._enlarged:  # With the pauses, this lets 20 MB through a second.
                self._enlarged = True
                with contextlib.suppress(OSError):
                    fcntl.fcntl(self._reader, fcntl.F_SETPIPE_SZ, _LARGEST_PIPE)

    def resume(self) -> None:
        """End a pause."""
        if self._paused is not None:
            self._paused.cancel()
            self._paused = None
            self._loop.add_reader(self._reader, self._readable)

    def close(self) -> None:
        """Close both ends. Safe to repeat."""
        if not self._closed:
            self._closed = True
            self.resume()
            self._loop.remove_reader(self._reader)
            os.close(self._reader)
            os.close(self.writer)

    def _readable(self) -> None:
        self._loop.remove_reader(self._reader)
        self._paused = self._loop.call_later(PAUSE, self.resume)
        self.read()


class PrintedPipe(InboundPipe):
    """A pipe that keeps the start and the end of what is printed to it, in `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._output = Output(limit)
        super().__init__(lambda data: self._output.add(data))

    def take(self, limit: int = 0) -> bytes:
        """All that has been printed. From now on `limit` bytes are kept."""
        self.read()
        output, self._output = self._output, Output(limit)
        return bytes(output)

    def unshown(self) -> Output:
        """What `take` would give now."""
        self.read()
        return self._output.copy()

    def start_with(self, unshown: Output) -> None:
        """Have this in place of all that has been printed."""
        self.read()
        self._output = unshown


class OutboundPipe:
    """A pipe to a process, which is given `reader`."""

    def __init__(self) -> None:
        self.reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._loop = asyncio.get_running_loop()
        self._unsent = memoryview(b"")
        self._closed = False

    def send(self, data: bytes) -> None:
        """Write this as the process takes it, in place of whatever it has not taken before."""
        if not self._closed:
            self._unsent = memoryview(data)
            self._write()
            if self._unsent:
                self._loop.add_writer(self._writer, self._writable)

    def close(self) -> None:
        """Close both ends. Safe to repeat."""
        if not self._closed:
            self._closed = True
            self._loop.remove_writer(self._writer)
            os.close(self._writer)
            os.close(self.reader)

    def _writable(self) -> None:
        self._write()
        if not self._unsent:
            self._loop.remove_writer(self._writer)

    def _write(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._unsent = memoryview(self._unsent[os.write(self._writer, self._unsent) :] or b"")
