"""Reads what a task's test script left in /logs/verifier. All of this blocks."""

import json
import math
import os
from pathlib import Path
from typing import Any

from envfleet import faults
from envfleet.errors import RewardError, WorkspaceError
from envfleet.runtimes.workspace import Workspace

FOLDER = "/logs/verifier"
TEST_LOG = "test-stdout.txt"
MAX_REWARD_FILE = 64 * 2**10
MAX_LOG_END = 4000  # Bytes.


def scores_in(folder: Path) -> dict[str, float]:
    """The scores in reward.json, or else the one in reward.txt. Raises `RewardError` where Harbor would give none."""
    if (text := _text(folder, "reward.json")) is not None:
        try:
            found = json.loads(text)
        except (ValueError, RecursionError):
            found = None
        if not isinstance(found, dict) or not found:
            raise RewardError(f"{FOLDER}/reward.json holds {text[:80]!r}, which is not a JSON object of scores.")
        return {name: _score(value, f"{FOLDER}/reward.json has, for {name[:80]!r},") for name, value in found.items()}
    if (text := _text(folder, "reward.txt")) is not None:
        try:
            return {"reward": _score(float(text), f"{FOLDER}/reward.txt holds")}
        except ValueError:
            raise RewardError(f"{FOLDER}/reward.txt holds {text[:80]!r}, which is not one number.") from None
    raise RewardError(f"The tests wrote neither reward.txt nor reward.json in {FOLDER}.")


def end_of_log(files: Workspace, path: str) -> str:
    """The end of a log, or "" if it cannot be read."""
    try:
        with files.open(path) as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - MAX_LOG_END))
            return file.read(MAX_LOG_END).decode(errors="replace").strip()
    except WorkspaceError:
        return ""


def as_workspace(folder: Path) -> Workspace:
    """The folder that stood at /logs/verifier. The tests may have run the model's code, so no link leads out of it."""
    return Workspace(str(folder), FOLDER, owner=None)


def _text(folder: Path, name: str) -> str | None:
    try:
        with as_workspace(folder).open(name) as file:
            data = file.read(MAX_REWARD_FILE + 1)
    except WorkspaceError as error:
        if faults.of(error) is faults.MISSING:
            return None
        raise RewardError(f"{FOLDER}/{name} is not a plain file.") from None
    if len(data) > MAX_REWARD_FILE:
        raise RewardError(f"{FOLDER}/{name} is over {MAX_REWARD_FILE:,} bytes long.")
    if not (text := data.decode("utf-8-sig", errors="replace").strip()):
        raise RewardError(f"{FOLDER}/{name} is empty.")
    return text


def _score(value: Any, where: str) -> float:
    try:
        if isinstance(value, int | float) and math.isfinite(value):
            return float(value)
    except OverflowError:
        pass
    raise RewardError(f"{where} {repr(value)[:80]}, which is not a finite number.")
