"""JSON lines out of a stream that may also hold banners, broken text and lines that are too long. Pure."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from envfleet.wire.protocol import MAX_MESSAGE

TAIL = 16 * 2**10
_EDGE = 200
_ID_AT_START = re.compile(rb'^\s*\{(?:\s*"jsonrpc"\s*:\s*"2.0"\s*,)?\s*"id"\s*:\s*(\d+)')
_ID_AT_END = re.compile(rb'"id"\s*:\s*(\d+)\s*(?:,\s*"jsonrpc"\s*:\s*"2.0"\s*)?\}\s*$')
_REPLY = re.compile(rb'\s*\{.{0,200}?"(?:result|error)"\s*:')
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


class Tail:
    """The end of what a server wrote that was not protocol."""

    __slots__ = ("_data",)

    def __init__(self) -> None:
        self._data = b""

    def add(self, data: bytes) -> None:
        """Append output, and drop the oldest."""
        self._data = (self._data + data[-TAIL:])[-TAIL:]

    def text(self, limit: int = TAIL) -> str:
        """The last `limit` bytes, as text."""
        return self._data[-limit:].decode(errors="replace")


@dataclass(frozen=True)
class Overlong:
    """A line over the limit, with the id of the request that it answers, if that can be told."""

    id: int | None


@dataclass(frozen=True)
class Unreadable:
    """A line that looks like the reply to this request, and does not parse."""

    id: int
    start: str


class Lines:
    """Splits a stream into messages. Whatever is not one goes to `junk`."""

    def __init__(self, junk: Tail, limit: int = MAX_MESSAGE) -> None:
        self._junk, self._limit = junk, limit
        self._parts: list[bytes] = []
        self._size = 0

    def feed(self, data: bytes) -> Iterator[dict[str, Any] | Overlong | Unreadable]:
        """Take the next bytes, and give the messages that they complete."""
        *lines, rest = data.split(b"\n")
        for line in lines:
            size = self._size + len(line)
            if self._parts:
                line, self._parts, self._size = b"".join([*self._parts, line]), [], 0
            if size > self._limit:
                yield Overlong(_id_in(line))
            elif type(value := _parse(line)) is dict and ("id" in value or "method" in value):
                yield value
            elif messages := self._salvage(line, value):
                yield from messages
            elif value is None and _REPLY.match(line) and (number := _id_in(line)) is not None:
                yield Unreadable(number, line[:_EDGE].decode(errors="replace"))
        if rest:
            self._parts.append(rest)
            self._size += len(rest)
            if self._size > self._limit:  # Only its ends are kept, where its id is.
                whole = b"".join(self._parts)
                self._parts = [whole[:_EDGE], whole[_EDGE:][-_EDGE:]]

    def _salvage(self, line: bytes, value: Any) -> list[dict[str, Any]]:
        """A batch, or a message behind a banner that had no line ending."""
        if value is None and (found := re.search(rb'\[?\{\s*"(?:jsonrpc|id|result)"', line)) and found.start():
            value = _parse(line[found.start() :])
            line = line if value is None else line[: found.start()]
            self._junk.add(line + b"\n")
            line = b""
        batch = value if isinstance(value, list) else [value]
        messages = [item for item in batch if isinstance(item, dict) and "jsonrpc" in item]
        if not messages and line.strip():
            self._junk.add(line + b"\n")
        return messages


def encode(message: Mapping[str, Any]) -> bytes:
    """A message as one line. Lone surrogates are escaped, and infinity is written as Python's `json` reads it."""
    try:
        line = _encode(message)
    except UnicodeError:
        line = None
    # msgspec is ten times as fast, but writes infinity as null. A line with no null in it had none.
    if line is None or b"null" in line:
        line = json.dumps(message).encode()
    return line + b"\n"


def _id_in(line: bytes) -> int | None:
    """The id of a message that cannot be parsed, if it is the first or the last field."""
    found = _ID_AT_START.search(line[:_EDGE]) or _ID_AT_END.search(line[-_EDGE:])
    return int(found[1]) if found else None


def _parse(line: bytes) -> Any:
    try:
        return _decode(line)
    except (ValueError, RecursionError):
        try:  # Slower, and takes NaN, lone surrogates and bytes that are not UTF-8.
            return json.loads(line.decode(errors="replace"))
        except (ValueError, RecursionError):
            return None
