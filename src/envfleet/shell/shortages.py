"""Tells a tool that failed because its node ran short from one that failed by itself."""

import contextlib
import os
import re
import signal
from collections.abc import Iterator
from pathlib import Path

from envfleet.environment import note_fault, shortage_behind
from envfleet.errors import RolloutLost
from envfleet.shell import processes

# A disk with less room than this counts as full, since a program that fails often removes what it had written.
MIN_FREE_BYTES = 16 * 2**20
MIN_FREE_FILES = 16
_KILLED_CODES = (-signal.SIGKILL, 128 + signal.SIGKILL)
# What bash, dash and other programs print when a child of theirs has died of SIGKILL.
_KILLED_WORDS = re.compile(r"(?m)(?:^|\d |: )Killed\b|SIGKILL|\bsignal:? 9\b")


def overloaded(message: str) -> RolloutLost:
    """The fault of a rollout whose node ran short."""
    return RolloutLost(message, hint="Lower `servers_per_node`, or use larger nodes.", reason="overloaded")


def kills_for_memory() -> int:
    """How many processes the kernel has killed on this machine for lack of memory."""
    return int(processes.read("/proc/vmstat").partition(b"\noom_kill ")[2].partition(b"\n")[0] or 0)


def check(code: int | None, text: str, kills_before: int, workspace: Path) -> None:
    """Raise `RolloutLost` if a command that gave this exit code and output met a lack of memory or disk."""
    if (code in _KILLED_CODES or _tells_of_a_kill(text)) and kills_for_memory() > kills_before:
        raise overloaded("A process of a command was killed while the node was out of memory.")
    check_disk(text, workspace, Path("/tmp"))


def check_disk(text: str, *folders: Path) -> None:
    """Raise `RolloutLost` if a command that printed this met a lack of room on the disk of one of these folders."""
    if "no space left on device" in text.lower() and any(map(_is_full, folders)):
        raise overloaded("A command found the node's disk full.")


@contextlib.contextmanager
def noted_for(tools: object) -> Iterator[None]:
    """Raise a shortage as a fault, and note it for the rollout, since the environment's code may catch it."""
    try:
        try:
            yield
        except OSError as error:
            if (shortage := shortage_behind(error)) is None:
                raise
            raise overloaded(f"A shell tool failed because the node ran short: {shortage}.") from error
    except RolloutLost as fault:
        if hasattr(tools, "rollout_id"):
            note_fault(tools.rollout_id, overloaded(fault.message))  # A copy, which holds no frames.
        raise


def _tells_of_a_kill(text: str) -> bool:
    # The pattern alone would take a millisecond over a long output.
    return any(word in text for word in ("Killed", "SIGKILL", "signal")) and bool(_KILLED_WORDS.search(text))


def _is_full(folder: Path) -> bool:
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False
    # Some file systems do not count files, and give 0 for both numbers.
    return disk.f_bavail * disk.f_frsize < MIN_FREE_BYTES or disk.f_favail < MIN_FREE_FILES <= disk.f_files
