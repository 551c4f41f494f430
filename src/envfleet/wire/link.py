"""One WebSocket that carries messages both ways."""

import asyncio
import contextlib
import logging
from collections import Counter, deque
from collections.abc import Callable

from aiohttp import ClientError, ClientWebSocketResponse, WSMsgType, web

from envfleet.wire.protocol import FAILED, LAST_PART, MAX_MESSAGE, OK, PART, PIECE, PUSH, Envelope, decode_frame, encode

MAX_FRAME = 5 * PIECE  # Each of the two kinds of message may take up to two pieces of a frame.
MAX_BACKLOG = 2 * 2**30
_ENVELOPE_BYTES = 200  # About the most that one takes besides its body.
_log = logging.getLogger(__name__)

Receiver = Callable[[Envelope], None]


class Outbox:
    """The messages that wait to be sent, and the frames that they go in. Pure.

    A large message goes in pieces, and small ones pass it, unless they have the same target: a rollout's messages
    always arrive in the order in which they were sent, and so do pushes and the others that have no target.
    """

    def __init__(self) -> None:
        self.size = 0
        self._quick: deque[Envelope] = deque()
        self._quick_added = 0
        # Each with the number of quick messages before it, which it must not pass.
        self._slow: deque[tuple[Envelope, int]] = deque()
        self._slow_targets: Counter[str] = Counter()
        self._sent = 0  # Bytes of the first slow message.

    def add(self, envelope: Envelope) -> None:
        """Queue a message."""
        length = len(envelope.body)
        self.size += length + _ENVELOPE_BYTES
        if length > PIECE or (self._slow and envelope.target in self._slow_targets):
            self._slow.append((envelope, self._quick_added))
            self._slow_targets[envelope.target] += 1
        else:
            self._quick.append(envelope)
            self._quick_added += 1

    def next_frame(self) -> list[Envelope]:
        """Take about a piece's worth of each kind of message."""
        if self.size <= PIECE and not self._slow:  # Nearly always.
            frame, self.size = list(self._quick), 0
            self._quick.clear()
            return frame
        frame = []
        goal = self.size - PIECE
        while self._quick and self.size > goal:
            frame.append(envelope := self._quick.popleft())
            self.size -= len(envelope.body) + _ENVELOPE_BYTES
        goal = self.size - PIECE
        quick_sent = self._quick_added - len(self._quick)
        while self._slow and self.size > goal and self._slow[0][1] <= quick_sent:
            frame.append(self._next_piece())
        return frame

    def _next_piece(self) -> Envelope:
        envelope = self._slow[0][0]
        piece = envelope.body[self._sent : self._sent + PIECE]
        self._sent += len(piece)
        self.size -= len(piece)
        if self._sent < len(envelope.body):
            return Envelope(0, PART, "", "", piece)
        self._slow.popleft()
        self._sent = 0
        self.size -= _ENVELOPE_BYTES
        self._slow_targets[envelope.target] -= 1
        if self._slow_targets[envelope.target] <= 0:
            del self._slow_targets[envelope.target]
        if len(envelope.body) <= PIECE:
            return envelope
        return Envelope(envelope.number, LAST_PART + envelope.op, envelope.target, envelope.key, piece)


class Inbox:
    """Puts the frames that an `Outbox` made back together. Pure."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def feed(self, frame: bytes) -> list[Envelope]:
        """The messages that this frame completes. Raises ValueError if it is not of this protocol."""
        if len(frame) < PIECE and not self._parts:  # Nearly always. It is too short to begin a large message.
            return decode_frame(frame)
        whole = []
        for envelope in decode_frame(frame):
            if envelope.op == PART:
                self._parts.append(envelope.body)
                if len(envelope.body) > PIECE or len(self._parts) > MAX_MESSAGE // PIECE:
                    raise ValueError("A message is over the limit.")
                continue
            if envelope.op[:1] == LAST_PART:
                envelope.op = envelope.op.removeprefix(LAST_PART)
                envelope.body = b"".join([*self._parts, envelope.body])
                self._parts = []
            whole.append(envelope)
        return whole


class Link:
    """An open WebSocket that speaks the protocol. What is sent in one turn of the event loop shares a frame."""

    def __init__(self, socket: "ClientWebSocketResponse[bool] | web.WebSocketResponse") -> None:
        self.frames_received = 0
        self._socket = socket
        self._loop = asyncio.get_running_loop()
        self._outbox = Outbox()
        self._wake: asyncio.Future[None] | None = None
        self._closed: asyncio.Future[None] = self._loop.create_future()

    def send(self, envelope: Envelope) -> None:
        """Queue a message. On a closed link it is dropped, and a peer that reads too slowly is cut off."""
        if self._closed.done():
            return
        self._outbox.add(envelope)
        if self._outbox.size > MAX_BACKLOG:
            self.close()
        if (wake := self._wake) is not None:
            self._wake = None
            if not wake.done():
                wake.set_result(None)

    def respond(self, number: int, target: str, ok: bool, body: bytes) -> None:
        """Send the reply to a request. It names the target, so that a rollout's replies keep their order too."""
        self.send(Envelope(number, OK if ok else FAILED, target, "", body))

    def push(self, body: bytes) -> None:
        """Send a message that answers no request."""
        self.send(Envelope(0, PUSH, "", "", body))

    def close(self) -> None:
        """Make `run` return."""
        if not self._closed.done():
            self._closed.set_result(None)

    async def run(self, receive: Receiver) -> None:
        """Carry messages until either side closes, or the peer sends something that is not this protocol."""
        tasks = [self._loop.create_task(work) for work in (self._read(receive), self._write())]
        for task in tasks:
            task.add_done_callback(self._finished)
        try:
            await self._closed
        finally:
            self.close()
            for task in tasks:
                task.cancel()

    def _finished(self, task: asyncio.Task[None]) -> None:
        self.close()
        if not task.cancelled() and (error := task.exception()):
            _log.error("A link failed.", exc_info=error)

    async def _read(self, receive: Receiver) -> None:
        inbox = Inbox()
        while (frame := await self._socket.receive()).type is WSMsgType.BINARY:
            self.frames_received += 1
            try:
                envelopes = inbox.feed(frame.data)
            except (ValueError, RecursionError):
                return
            for envelope in envelopes:
                receive(envelope)

    async def _write(self) -> None:
        with contextlib.suppress(OSError, ClientError):
            while True:
                if not self._outbox.size:
                    self._wake = self._loop.create_future()
                    await self._wake
                await self._socket.send_bytes(encode(self._outbox.next_frame()))
                if self._outbox.size:
                    await asyncio.sleep(0)  # A long message must not keep the event loop to itself.
