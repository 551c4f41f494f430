"""The pipe that a lasting shell and its jobs print to."""

import contextlib
import os
import select
import threading

from envfleet.shell.output import Output

_CHUNK = 2**16
_MAX_READS = 16
_PAUSE = 0.05


class OutputPipe:
    """What a shell and its jobs have printed since the last result.

    A thread reads it between commands too, since a job would stop when the pipe is full.
    """

    def __init__(self, limit: int) -> None:
        self._output = Output(limit)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        threading.Thread(target=self._keep_reading, daemon=True).start()

    def read(self) -> None:
        """Take what is in the pipe. The reads are counted, since a job may never stop printing."""
        with self._lock, contextlib.suppress(BlockingIOError):
            for _ in range(_MAX_READS):
                self._output.add(os.read(self.reader, _CHUNK))

    def take(self, limit: int) -> str:
        """All that has been printed. From now on `limit` bytes are kept."""
        self.read()
        with self._lock:
            output, self._output = self._output, Output(limit)
        return str(output)

    def unshown(self) -> Output:
        """What `take` would give now."""
        self.read()
        with self._lock:
            return self._output.copy()

    def start_with(self, unshown: Output) -> None:
        """Have this in place of all that has been printed."""
        self.read()
        with self._lock:
            self._output = unshown

    def close(self) -> None:
        """End the thread, which closes the pipe."""
        self._closed.set()
        with contextlib.suppress(OSError):
            os.write(self.writer, b"\n")  # To wake it.
        os.close(self.writer)

    def _keep_reading(self) -> None:
        poll = select.poll()
        poll.register(self.reader, select.POLLIN)
        # The pause keeps a job that prints without end from taking the server's time.
        while poll.poll() and not self._closed.wait(_PAUSE):
            self.read()
        os.close(self.reader)
