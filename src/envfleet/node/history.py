"""What a node remembers: each recent rollout's story, and counts of everything."""

import json
import time
from collections import Counter, deque
from typing import Any

from envfleet.errors import FleetError, printable
from envfleet.runtimes.stdio import Tail
from envfleet.wire.histogram import Histogram
from envfleet.wire.protocol import Body, unpack

KEPT = 1000  # Of those that ended well, and as many again of the others.
MAX_CALLS = 100
MAX_LOGS = 1000
CLIP = 1000
_MAX_LOG_BYTES = 256 * 2**10


class Record:
    __slots__ = ("calls", "ended", "error", "id", "log_bytes", "logs", "recovered", "rewards", "started", "tail")

    def __init__(self, rollout: str, tail: Tail, recovered: bool) -> None:
        self.id, self.tail, self.recovered = rollout, tail, recovered
        self.started, self.ended = time.time(), 0.0
        self.calls: list[tuple[str, bytes | str, str, bool, float, float]] = []
        self.logs: list[str] = []
        self.log_bytes = 0
        self.rewards: dict[str, float] | None = None
        self.error: FleetError | None = None  # What ended it, or else the last fault that it met.

    @property
    def outcome(self) -> str:
        return "open" if not self.ended else self.error.reason if self.error else "ok"

    def add_call(self, request: bytes, params: Body, text: str, is_error: bool, queued: float, running: float) -> None:
        args = request if len(request) <= CLIP else json.dumps(_clipped(params["args"]), default=repr)[:CLIP]
        self.calls.append((params["tool"][:100], args, text[:CLIP], is_error, queued, running))
        if len(self.calls) > MAX_CALLS:
            del self.calls[0]

    def add_logs(self, lines: list[str]) -> None:
        for line in lines:
            if len(self.logs) < MAX_LOGS and self.log_bytes < _MAX_LOG_BYTES:
                self.logs.append(line)
                self.log_bytes += len(line)

    def to_wire(self, node: str, brief: bool = False) -> Body:
        summary = {"id": self.id, "node": node, "started": self.started, "ended": self.ended or None}
        summary |= {"outcome": self.outcome, "error": printable(str(self.error or "")), "recovered": self.recovered}
        if brief:
            return summary | {"calls": len(self.calls), "rewards": self.rewards}
        calls = [
            {"tool": tool, "args": args if isinstance(args, str) else _arguments(args), "text": text}
            | {"is_error": is_error, "queued": queued, "running": running}
            for tool, args, text, is_error, queued, running in self.calls
        ]
        return summary | {"calls": calls, "rewards": self.rewards, "logs": self.logs, "stderr": self.tail.text()}


class ToolCounts:
    def __init__(self) -> None:
        self.calls = self.errors = self.timeouts = 0
        self.queued, self.running = Histogram(), Histogram()

    def to_wire(self) -> Body:
        return vars(self) | {"queued": self.queued.to_wire(), "running": self.running.to_wire()}


class Records:
    def __init__(self) -> None:
        self.by_id: dict[str, Record] = {}
        self.opened = self.recovered = self.forked = 0
        self.outcomes: Counter[str] = Counter()
        self.rewards: Counter[str] = Counter()
        self.tools: dict[str, ToolCounts] = {}
        self._good: deque[Record] = deque()
        self._bad: deque[Record] = deque()

    def open(self, record: Record) -> None:
        self.by_id[record.id] = record
        self.opened += 1
        self.recovered += record.recovered

    def end(self, record: Record) -> None:
        record.ended = time.time()
        self.outcomes[record.outcome] += 1
        kept = self._bad if record.error else self._good
        kept.append(record)
        if len(kept) > KEPT and self.by_id.get((oldest := kept.popleft()).id) is oldest:
            del self.by_id[oldest.id]

    def tool(self, name: str) -> ToolCounts:
        return self.tools.get(name) or self.tools.setdefault(name, ToolCounts())

    def find(self, rollout: str) -> Record | None:
        """The latest life of a rollout."""
        return next(
            (record for name, record in reversed(self.by_id.items()) if rollout in (name, name.rpartition(".")[0])),
            None,
        )

    def recent(self, limit: int) -> list[Record]:
        failures = list(self._bad)[::-1][: max(limit // 2, limit - len(self.by_id) + len(self._bad))]
        others = (record for record in reversed(self.by_id.values()) if not (record.ended and record.error))
        return failures + [record for _, record in zip(range(limit - len(failures)), others, strict=False)]

    def counts(self) -> Body:
        totals = {"opened": self.opened, "recovered": self.recovered, "forked": self.forked}
        tools = {name: counts.to_wire() for name, counts in self.tools.items()}
        return totals | {"outcomes": dict(self.outcomes), "rewards": dict(self.rewards), "tools": tools}


def _arguments(request: bytes) -> str:
    return json.dumps(unpack(request).get("args"), default=repr, ensure_ascii=False)


def _clipped(args: Any) -> Any:
    if not isinstance(args, dict):
        return type(args).__name__
    return {name: value[: CLIP // 2] if isinstance(value, str) else value for name, value in args.items()}
