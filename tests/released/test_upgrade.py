"""This checkout's commands, on a fleet that the release started and that is still running."""

import contextlib
import os
import subprocess
import sys

import psutil
import pytest

from released.helpers import RELEASE, printed, project, unpack_release
from support import cli, until

ADD_ONE = """
import envfleet
with envfleet.sync.connect("demo") as fleet, fleet.rollout() as rollout:
    print(rollout.call("add", {"n": 1}).text)
"""


class Released:
    """The release's view of its fleet. It needs no help from this checkout to tell what happened."""

    def __init__(self, source, home):
        self.home, self.variables = home, os.environ | {"PYTHONPATH": str(source)}

    def python(self, code):
        return subprocess.check_output([sys.executable, "-c", code], env=self.variables, text=True, timeout=120).strip()

    def status(self):
        return printed("status", "demo", env=self.variables)

    def processes(self):
        """Those that inherited this home, and their descendants, which are given other variables."""
        found = set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("ENVFLEET_HOME") == str(self.home) and process.pid != os.getpid():
                    found |= {process, *process.children(recursive=True)}
        return found


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    if not unpack_release(folder, "src"):
        pytest.skip(f"the release's commit, {RELEASE}, is not in this clone")
    assert Released(folder / "src", None).python("import envfleet; print(envfleet.__file__)").startswith(str(folder))
    return folder / "src"


@pytest.fixture
def released(source, tmp_path, monkeypatch):
    home = tmp_path.resolve() / "home"
    monkeypatch.setenv("ENVFLEET_HOME", str(home))
    released = Released(source, home)
    try:
        cli("up", project(tmp_path), env=released.variables)
        yield released
    finally:
        if (home / "fleets/demo").exists():
            cli("down", "demo", "--forget", env=released.variables)


def refused_clearly(done):
    return done.returncode in (1, 2) and "error:" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("controller", ["alive", "killed"])
def test_down_leaves_no_process_and_no_record(released, controller):
    status, processes = released.status(), released.processes()
    by_pid = {process.pid: process for process in processes}
    assert {status["controller"]["pid"], status["balancer"]["pid"], status["nodes"][0]["pid"]} <= by_pid.keys()
    if controller == "killed":
        by_pid[status["controller"]["pid"]].kill()
        until(lambda: not alive(by_pid[status["controller"]["pid"]]))
    cli("down", "demo", timeout=90)
    until(lambda: not any(map(alive, processes | released.processes())), timeout=15)
    assert not list(released.home.glob("fleets/*"))


@pytest.mark.slow
def test_the_release_calls_this_checkouts_record_newer_and_not_damaged(source, tmp_path, scratch_home):
    cli("up", project(tmp_path, recovery="snapshot"))
    try:
        done = cli("status", "demo", env=Released(source, scratch_home).variables, check=False)
    finally:
        cli("down", "demo")
    assert refused_clearly(done) and "written by a newer envfleet" in done.stderr


@pytest.mark.slow
def test_scale_takes_effect_or_is_refused_clearly(released):
    done = cli("scale", "demo", 2, check=False, timeout=90)
    assert done.returncode == 0 or refused_clearly(done), done.stderr
    assert [node["state"] for node in released.status()["nodes"]] == ["ready"] * (1 if done.returncode else 2)


@pytest.mark.slow
def test_up_takes_effect_or_is_refused_clearly(released, tmp_path):
    done = cli("up", project(tmp_path, factor=10), check=False, timeout=90)
    assert done.returncode == 0 or refused_clearly(done), done.stderr
    assert released.python(ADD_ONE) == ("1" if done.returncode else "10")
