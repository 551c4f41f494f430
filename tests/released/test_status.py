"""This checkout's `status`, on a fleet that the release started and that is still running."""

import os

import pytest

from released.helpers import RELEASE, printed, project, unpack_release
from support import cli


@pytest.mark.slow
def test_status_shows_a_fleet_that_the_release_started(tmp_path):
    if not unpack_release(tmp_path / "release", "src"):
        pytest.skip(f"the release's commit, {RELEASE}, is not in this clone")
    released = os.environ | {"PYTHONPATH": str(tmp_path / "release" / "src")}
    try:
        cli("up", project(tmp_path), env=released)
        theirs, ours = printed("status", "demo", env=released), printed("status", "demo")
        shown = cli("status", "demo").stdout
    finally:
        cli("down", "demo", "--forget", env=released)
    assert [(node["id"], node["state"], node["slots"]) for node in ours["nodes"]] == [("n1", "ready", 2)]
    assert all(ours[key] == theirs[key] for key in ("name", "url", "slots", "balancer", "controller"))
    assert "n1" in shown and "ready" in shown
