"""What was done to a rollout, so that it can be done again to another and checked."""

import json
from dataclasses import dataclass
from typing import Any

import msgspec
from blake3 import blake3

from envfleet.client.transfer import Upload
from envfleet.wire import messages
from envfleet.wire.protocol import unpack

MAX_JOURNAL = 256 * 2**20
_KEPT_WHOLE = 4096


class _Compared(msgspec.Struct):
    """The fields of any reply that must be the same in a replay. Ids and timings differ."""

    observation: Any = None
    content: Any = None
    is_error: Any = None
    done: Any = None
    structured: Any = None
    scores: Any = None
    stdout: Any = None
    stderr: Any = None
    exit_code: Any = None
    timed_out: Any = None


@dataclass(slots=True)
class Step:
    """A packed request, with its packed reply, or the digest of a large one."""

    kind: type[messages.Request[Any]]
    request: bytes
    reply: bytes | str

    def matches(self, reply: bytes) -> bool:
        """Whether a replay's reply says the same."""
        digest = _digest(reply)
        return bool(digest) and digest == (self.reply if isinstance(self.reply, str) else _digest(self.reply))


class Journal:
    """A rollout's steps and uploads, in order. `why_incomplete` is set once it has missed one."""

    def __init__(self) -> None:
        self.steps: list[Step | Upload] = []
        self.why_incomplete = ""
        self._size = 0

    def add(self, kind: type[messages.Request[Any]], request: bytes, reply: bytes) -> None:
        """Note a request that succeeded."""
        if not self.why_incomplete:
            self.steps.append(Step(kind, request, reply if len(reply) <= _KEPT_WHOLE else _digest(reply)))
            self._grow(len(request) + min(len(reply), _KEPT_WHOLE))

    def add_upload(self, upload: Upload) -> None:
        """Note a file or a folder that arrived."""
        if not self.why_incomplete:
            self.steps.append(upload)
            self._grow(len(upload.content) if isinstance(upload.content, bytes) else 0)

    def mark_incomplete(self, why: str) -> None:
        """Rule out replay, and let go of the steps."""
        self.why_incomplete, self.steps = self.why_incomplete or why, []

    def copy(self) -> "Journal":
        """The journal of a twin."""
        twin = Journal()
        twin.steps, twin.why_incomplete, twin._size = list(self.steps), self.why_incomplete, self._size
        return twin

    def _grow(self, size: int) -> None:
        self._size += size + 200
        if self._size > MAX_JOURNAL:
            self.mark_incomplete(f"its calls and writes passed {MAX_JOURNAL >> 20} MiB")


def describe(kind: type[messages.Request[Any]], request: bytes) -> str:
    """A packed request in words, for an error."""
    if kind is messages.Call:
        return f"the call of {unpack(request, messages.Call).tool!r}"
    if kind is messages.Exec:
        return f"the command {unpack(request, messages.Exec).command!r:.80}"
    return "setup" if kind in (messages.Open, messages.SetUp) else f"the {kind.op}"


def _digest(reply: bytes) -> str:
    compared = msgspec.structs.astuple(unpack(reply, _Compared))
    try:
        return blake3(json.dumps(compared, sort_keys=True).encode()).hexdigest()
    except RecursionError:
        return ""  # Too deep to compare, so it matches nothing.
