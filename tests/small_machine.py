"""A cgroup of the test's own, which stands for a small machine."""

import contextlib
import os

import pytest

from envfleet.isolation import hierarchy
from support import until


class SmallMachine:
    """Commands that begin with `prefix` run in it."""

    def __init__(self, version, tops, members):
        self.version, self.tops = version, tops
        joins = "".join(f"echo $$ > {folder}/cgroup.procs && " for folder in members)
        self.prefix = ["sh", "-c", f'{joins}exec "$@"', "sh"]

    def groups(self):
        """The cgroups that agents have made in it."""
        return [group for top in set(self.tops.values()) for group in top.glob("envfleet-*")]


@contextlib.contextmanager
def small_machine(memory, threads):
    """Skips the test where no cgroup can be made."""
    position = hierarchy.position()
    try:
        tops = {name: parent / f"small-{os.getpid()}" for name, parent in position.parents().items()}
        for top in set(tops.values()):
            top.mkdir()
    except OSError as error:
        if os.environ.get("ENVFLEET_TEST_SANDBOX"):
            raise
        pytest.skip(f"needs cgroups: {error}")
    members = set(tops.values())
    try:
        (tops["pids"] / "pids.max").write_text(str(threads))
        if position.version == "v1":
            (tops["memory"] / "memory.limit_in_bytes").write_text(str(memory))
            (tops["memory"] / "memory.swappiness").write_text("0")
        else:  # As under systemd: the agent is in a leaf, whose parent hands out the controllers.
            (tops["memory"] / "memory.max").write_text(str(memory))
            (tops["memory"] / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in tops))
            members = {tops["memory"] / "agent"}
            (tops["memory"] / "agent").mkdir()
        yield SmallMachine(position.version, tops, members)
    finally:
        for folder in (*members, *tops.values()):
            until(lambda folder=folder: _removed(folder))


def _removed(folder):
    with contextlib.suppress(OSError):
        folder.rmdir()
    return not folder.exists()
