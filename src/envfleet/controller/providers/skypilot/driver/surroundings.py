"""Keeps the driver working on a full disk and in a deleted folder, since it must still remove machines then."""

from __future__ import annotations

import io
import os
import sys
from typing import Any


class _LossyFile(io.FileIO):
    """A file that drops what cannot be written."""

    def write(self, data: Any) -> int:
        """Write the bytes, or pretend to."""
        try:
            return super().write(data)
        except OSError:
            return len(data)


def send_prints_to_log() -> int:
    """Send all that is printed to standard error, where it never raises. Returns a descriptor of the old output."""
    replies = os.dup(1)
    os.dup2(2, 1)
    log = io.BufferedWriter(_LossyFile(2, "w", closefd=False))
    sys.stdout = sys.stderr = io.TextIOWrapper(log, "utf-8", "backslashreplace", line_buffering=True)
    return replies


def leave_deleted_folder() -> None:
    """Move to the root if the working folder is gone, since SkyPilot looks there for a project's settings."""
    try:
        os.getcwd()
    except OSError:
        os.chdir("/")
