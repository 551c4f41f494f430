"""What a command in an image box prints to one of its streams."""

import asyncio
import os
from collections import deque

from envfleet.runtimes.box import MAX_PRINTED

_CHUNK = 2**16
_LAST_READS = 17  # A pipe holds at most 1 MiB.
# After each read, once nothing more will be kept whole. So a command that prints without end cannot hog the agent.
_PAUSE_OVER_LIMIT, _PAUSE_AFTERWARDS = 0.001, 0.05


class Printed:
    """A pipe, and the start and the end of what comes through it. Whoever gives away `writer` must close it."""

    def __init__(self) -> None:
        self._reader, self.writer = os.pipe()
        self._start = bytearray()
        self._end: deque[bytes] = deque()
        self._end_size = self._dropped = 0
        self._taken = self._closed = False
        self._loop = asyncio.get_running_loop()
        os.set_blocking(self._reader, False)
        self._listen()

    def take(self) -> str:
        """All that has been printed. What background jobs print later is dropped, so that they can go on."""
        for _ in range(_LAST_READS):
            if not self._read():
                break
        gap = f"\n[output limit reached: {self._dropped} bytes left out]\n".encode() if self._dropped else b""
        text = b"".join([self._start, gap, *self._end]).decode(errors="replace")
        self._taken = True
        self._start.clear()
        self._end.clear()
        return text

    def _listen(self) -> None:
        if not self._closed:
            self._loop.add_reader(self._reader, self._readable)

    def _readable(self) -> None:
        if self._read() and (self._taken or self._dropped):
            self._loop.remove_reader(self._reader)
            self._loop.call_later(_PAUSE_AFTERWARDS if self._taken else _PAUSE_OVER_LIMIT, self._listen)

    def _read(self) -> bool:
        if self._closed:
            return False
        try:
            data = os.read(self._reader, _CHUNK)
        except BlockingIOError:
            return False
        if not data:
            self._closed = True
            self._loop.remove_reader(self._reader)
            os.close(self._reader)
        elif not self._taken:
            self._keep(data)
        return bool(data)

    def _keep(self, data: bytes) -> None:
        room = MAX_PRINTED // 2 - len(self._start)
        self._start += data[:room]
        if rest := data[room:]:
            self._end.append(rest)
            self._end_size += len(rest)
        while self._end and self._end_size - len(self._end[0]) >= MAX_PRINTED // 2:
            size = len(self._end.popleft())
            self._end_size, self._dropped = self._end_size - size, self._dropped + size
