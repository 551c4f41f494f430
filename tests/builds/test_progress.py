"""A build's progress reaches whoever launches the fleet or asks for its status."""

import json
import subprocess
import sys

import pytest

from support import cli


@pytest.mark.slow
def test_up_and_status_show_the_latest_line_of_setup(source, tmp_path):
    source.script(f"echo fetching the data; until [ -e {tmp_path}/go ]; do sleep 0.05; done")
    (spec := tmp_path / "fleet.yaml").write_text(json.dumps({"name": "demo", "env": "source", "servers_per_node": 1}))
    command = [sys.executable, "-m", "envfleet", "up", spec]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as up:
        try:
            assert any(line.endswith("n1  setup.sh: fetching the data\n") for line in up.stderr)
            assert "n1: setup.sh: fetching the data" in cli("status", "demo").stdout
            (tmp_path / "go").touch()
            assert up.wait() == 0
            assert "setup.sh" not in cli("status", "demo").stdout
        finally:
            up.kill()
            cli("down", "demo")


@pytest.mark.slow
def test_check_shows_a_build_whose_script_has_the_virtualenv_whatever_the_path(source, tmp_path):
    is_active = '[ "$(command -v python)" = "$VIRTUAL_ENV/bin/python" ]'
    source.script(f"{is_active}; echo fetching; until [ -e {tmp_path}/go ]; do sleep 0.05; done")
    keys = {"name": "demo", "env": "source", "envs": {"PATH": "/usr/bin:/bin:$PATH"}}
    (spec := tmp_path / "fleet.yaml").write_text(json.dumps(keys))
    command = [sys.executable, "-m", "envfleet", "check", spec]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as check:
        try:
            assert any(line.endswith("setup.sh: fetching\n") for line in check.stdout)
        finally:
            (tmp_path / "go").touch()
        assert check.stdout.read().count("`envs.PATH` holds a `$`") == 1 and check.wait() == 0
