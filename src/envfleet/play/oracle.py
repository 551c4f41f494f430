"""Judges Harbor tasks by what their solutions score, and what doing nothing does. Pure."""

import json
from collections.abc import Mapping

from envfleet.play.result_file import ResultRow

FULL_MARKS = 1.0
MAX_QUOTED = 12  # Lines of a log.


def has_full_marks(scores: Mapping[str, float]) -> bool:
    """Whether the score named `reward` is 1 or more. With none of that name, every score must be."""
    counted = [scores["reward"]] if "reward" in scores else list(scores.values())
    return bool(counted) and min(counted) >= FULL_MARKS


def mistakes_in(solved: ResultRow, untouched: ResultRow) -> list[str]:
    """What is wrong with a task, given the rollout of its solution and one in which nothing was done."""
    mistakes = []
    if solved["error"] is not None:
        mistakes.append(f"Its solution got no reward. {solved['error']['message']}")
    elif not has_full_marks(solved["rewards"] or {}):
        lines = [f"Its solution scored {json.dumps(solved['rewards'])}."]
        lines += _quoted("The solution's output", str(solved["completion"] or "").splitlines())
        lines += _quoted("The tests' log", solved["logs"])
        mistakes.append("\n".join(lines))
    if untouched["error"] is None:
        if has_full_marks(untouched["rewards"] or {}):
            mistakes.append(f"Doing nothing scored {json.dumps(untouched['rewards'])}.")
    elif solved["error"] is None or solved["error"]["type"] != untouched["error"]["type"]:
        mistakes.append(f"Doing nothing got no reward, so no failure would count. {untouched['error']['message']}")
    return mistakes


def _quoted(what: str, lines: list[str]) -> list[str]:
    return [f"{what} ends:", *(f"  {line}" for line in lines[-MAX_QUOTED:])] if lines else []
