"""What really ran, as told by the tool and not by the fleet."""

import asyncio
import os
from collections import Counter


class Journal:
    """Every execution of the tool, reported by the tool itself through a named pipe that no fault touches."""

    def __init__(self, path):
        os.mkfifo(path)
        path.chmod(0o666)
        self._pipe, self._text = os.open(path, os.O_RDWR | os.O_NONBLOCK), bytearray()
        asyncio.get_running_loop().add_reader(self._pipe, lambda: self._text.extend(os.read(self._pipe, 2**20)))

    def audit(self, undisturbed):
        """`undisturbed` holds the entries of rollouts that were never replayed, which must have run exactly once."""
        lines = Counter(self._text.decode().splitlines())
        instances = Counter(line.split()[0] for line in lines)
        twice_in_one_instance = lines.total() - len(lines)
        return {
            "calls_run": lines.total(),
            "calls_applied_twice": twice_in_one_instance + sum(instances[entry] > 1 for entry in undisturbed),
            "calls_never_run": sum(not instances[entry] for entry in undisturbed),
            "calls_repeated_by_replay": instances.total() - len(instances),
        }
