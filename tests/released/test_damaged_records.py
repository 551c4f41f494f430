"""A record with a key too few or too many is reported, and never read as a fleet with no nodes."""

import json
import re
import socket

import pytest

from released.helpers import GOLDEN, WRITTEN_IN
from support import cli, write_files

slow = pytest.mark.slow


def damage(*path, unknown=False, marks=slow):
    return pytest.param(path, unknown, id=f"{'unknown' if unknown else 'no'} {'.'.join(map(str, path))}", marks=marks)


@pytest.mark.parametrize("command", ["down demo", "cost demo", "status demo", "status"])
@pytest.mark.parametrize(
    ("path", "unknown"),
    [
        damage("nodes", marks=()),
        damage("nodes", 0, "machine", "handle"),
        damage("nodes", 0, "shift", "started"),
        damage("keys", "provider"),
        damage("keys", "budget"),
        damage("machines", unknown=True),
        damage("nodes", 0, "machine", "disks", unknown=True),
        damage("keys", "region", unknown=True),
    ],
)
def test_a_damaged_record_is_reported_and_kept(tmp_path, monkeypatch, command, path, unknown):
    monkeypatch.setenv("ENVFLEET_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HOME", str(tmp_path))  # With no ~/.sky, `status` asks no cloud for strays.
    monkeypatch.setenv("PYTHONPATH", str(GOLDEN.parent.parent / "control" / "inject"))  # Nor does `down`.
    with socket.socket() as shut:
        shut.bind(("127.0.0.1", 0))
        text = (GOLDEN / "running.json").read_text().replace(WRITTEN_IN, str(tmp_path))
        record = holder = json.loads(re.sub(r"127\.0\.0\.1:\d+", f"127.0.0.1:{shut.getsockname()[1]}", text))
        for step in path[:-1]:
            holder = holder[step]
        if unknown:
            holder[path[-1]] = []
        else:
            del holder[path[-1]]
        folder = write_files(tmp_path / "home/fleets/demo", {"fleet.json": json.dumps(record), "secret": "0" * 64})
        done = cli(*command.split(), check=False)
    said = done.stdout + done.stderr
    assert "damaged" in said and "Traceback" not in said, said
    assert done.returncode != 0 or command == "status"
    assert json.loads((folder / "fleet.json").read_text()) == record
