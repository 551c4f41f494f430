"""What a run came to."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from envfleet.play.result_file import STATUSES, JobOutcome

MAX_LINES = 12  # Of rewards, and of failures.


def counts(statuses: Counter[str]) -> str:
    """The number of rollouts of each status, as in "2 ok, 1 lost, 0 error"."""
    return ", ".join(f"{statuses[status]:,} {status}" for status in STATUSES)


def summarize(results: list[JobOutcome], wanted: int) -> list[str]:
    """The lines that end a run. Means are over `ok` results alone: the others have no reward."""
    noun = "rollout" if wanted == 1 else "rollouts"
    lines = [f"{wanted:,} {noun}: {counts(Counter(result['status'] for result in results))}"]
    if len(results) < wanted:
        lines[0] += f", {wanted - len(results):,} not played"
    if recovered := sum(bool(result.get("recovered")) for result in results if result["status"] == "ok"):
        lines.append(f"  {recovered:,} of the ok were recovered by replay")
    scores: dict[str, list[float]] = defaultdict(list)
    failures: dict[str, list[str]] = defaultdict(list)
    for result in results:
        if result["status"] == "ok":
            for name, score in (result.get("rewards") or {}).items():
                scores[name].append(score)
        else:
            stored = result.get("error")
            error: Mapping[str, Any] = stored if isinstance(stored, dict) else {}
            failures[f"{result['status']} ({error.get('reason', 'unknown')})"].append(error.get("message", ""))
    for name, values in sorted(scores.items())[:MAX_LINES]:
        lines.append(f"  reward {one_line(name)}: mean {fmean(values):.3f} over {len(values):,}")
    if len(scores) > MAX_LINES:
        lines.append(f"  and {len(scores) - MAX_LINES:,} more rewards")
    for kind, messages in sorted(failures.items(), key=lambda item: -len(item[1]))[:MAX_LINES]:
        lines.append(f"  {len(messages):,} {kind}, such as: {one_line(messages[0])}")
    return lines


def one_line(text: str) -> str:
    """The start of a text, made printable. An environment wrote it, so it may hold a terminal's escapes."""
    return "".join(letter if letter.isprintable() else " " for letter in text[:200])
