"""Coding episodes that are under way while a test takes a node from them."""

import json
import sys

from lab.base import HERE, PATIENCE, finish
from support import until


class Episodes:
    """Runs `coder.py`, and returns once each of its episodes is halfway."""

    def __init__(self, lab, fleet, count, folder, env=None):
        folder.mkdir(exist_ok=True)
        self._gate = folder / "gate"
        self._coder = lab.start(sys.executable, HERE / "coder.py", fleet, count, self._gate, env=env)
        until(lambda: self._coder.poll() is not None or len(list(folder.glob("gate.*"))) == count, PATIENCE)
        assert self._coder.poll() is None, finish(self._coder)

    def all_outlive(self, node):
        """Let them finish. Those that began on this node, and no others, must have gone on elsewhere."""
        self._gate.touch()
        episodes = json.loads(finish(self._coder).stdout)
        for each in episodes:
            assert (each["rewards"], each["tests"]) == ({"match": 1.0}, [True, True])
            assert each["history_agrees"] and each["kept_tmp"]
        moved = [each for each in episodes if each["nodes"][0] != each["nodes"][1]]
        assert moved and moved == [each for each in episodes if each["nodes"][0] == node]
        commands, longest = sum(each["commands"] for each in episodes), max(each["longest"] for each in moved)
        print(f"{len(episodes)} episodes, {commands} commands; {len(moved)} left {node}, held up to {longest:.1f}s")
        return moved
