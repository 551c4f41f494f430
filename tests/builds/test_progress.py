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
