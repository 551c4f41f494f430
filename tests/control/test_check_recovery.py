"""What `envfleet check` says of recovery, from trials on real environments."""

import json

import pytest

from support import ROOT, cli, write_files

slow = pytest.mark.slow

ENVIRONMENT = """
    import os, socket
    import envfleet

    class Tally(envfleet.Environment):
        def setup(self, task):
            self.total = 0

        @envfleet.tool
        def add(self) -> int:
            self.total += 1
            return self.total

        @envfleet.tool
        def add_in_a_library(self) -> int:
            socket.total = 1  # A library's memory is in no snapshot.
            return 1

        @envfleet.tool
        def draw(self) -> str:
            return "the same start, " * 20 + os.urandom(8).hex()

        @envfleet.tool
        def connect(self) -> str:
            self.line = socket.socket()
            return "connected"

        def reward(self, completion, ground_truth, **extra):
            return dict(total=self.total + getattr(socket, "total", 0))
"""
REFUSES_TO_BE_RESTORED = """
        def __setstate__(self, state):
            raise ValueError("not today")
"""


def check(folder, tools, more="", **keys):
    """What a check that passes prints, from its line on replay."""
    files = {
        "env/environment.py": ENVIRONMENT + more,
        "fleet.yaml": json.dumps({"name": "tally", "env": "env", **keys}),
        "tasks.jsonl": json.dumps({"calls": [{"tool": tool} for tool in tools]}),
    }
    said = cli("check", write_files(folder, files) / "fleet.yaml", "--tasks", folder / "tasks.jsonl").stdout
    return said[said.index("  replay: ") - 2 :]


def test_the_first_result_that_differs_is_named_and_a_spec_with_replay_is_warned(tmp_path):
    said = check(tmp_path, ["add", "draw", "draw"], recovery="replay", sandbox="none")
    replay, snapshot, caveat, conclusion = said.splitlines()
    assert replay.startswith("--  replay: would fail, since call 2 (`draw`) gave '...")
    before, after = replay.split("'")[1::2]
    assert before != after and len(replay) < 200
    assert snapshot.startswith("ok  snapshot: it was saved after setup and 3 calls") and "same reward" in snapshot
    assert "tried with no sandbox" in caveat
    assert conclusion.startswith("!!  recovery: the spec's `replay`") and "set `recovery: snapshot`" in conclusion


@slow
def test_the_coding_example_has_the_recovery_that_a_shell_needs():
    said = cli("check", ROOT / "examples/coding/fleet.yaml").stdout
    assert "--  replay: would fail, since a typical command (`mktemp -u`) gave" in said
    assert "ok  recovery: the spec's `snapshot` suits" in said and "No call of a task was tried" in said


@slow
def test_state_that_cannot_be_saved_is_named_with_the_next_step(tmp_path):
    said = check(tmp_path, ["add", "connect", "add"], recovery="snapshot")
    assert said.startswith("ok  replay: setup and 3 calls gave the same results twice")
    (line,) = (line for line in said.splitlines() if line.startswith("--  snapshot: would fail"))
    assert "after call 2 (`connect`)" in line and "attribute `line`" in line and "__getstate__" in said
    assert "!!  recovery: the spec's `snapshot`" in said and "set `recovery: replay`" in said


@slow
def test_state_that_is_left_behind_shows_in_the_reward(tmp_path):
    said = check(tmp_path, ["add_in_a_library", "draw"])
    assert 'it scored {"total": 1.0}, and {"total": 0.0} when it was restored' in said
    assert "--  recovery: the spec has none, and neither kind suits" in said


@slow
def test_a_snapshot_that_cannot_be_restored_does_not_suit_though_a_fork_could_be_replayed(tmp_path):
    said = check(tmp_path, ["add"], REFUSES_TO_BE_RESTORED)
    assert "--  snapshot: would fail, since it was saved, but did not go on" in said and "not today" in said


@slow
def test_shared_servers_are_led_to_replay_and_told_what_snapshots_need(tmp_path):
    said = check(tmp_path, ["add"], rollouts_per_server=4)
    assert "since rollouts share a server\n      With `rollouts_per_server: 1`, it was saved" in said
    assert "--  recovery: the spec has none; for rollouts to outlive a node, set `recovery: replay`" in said
