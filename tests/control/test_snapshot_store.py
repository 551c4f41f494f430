"""Where a controller's balancer keeps snapshots, and what a user is shown of a recovery."""

import json
import os
import signal
import socket
import subprocess

import pytest

import envfleet
from envfleet.controller.record import load
from envfleet.system.process import ProcessId
from support import ROOT, cli

pytestmark = pytest.mark.slow
ENV = str(ROOT / "tests/lab/env")


def holding(folder, data):
    return [file for file in folder.rglob("*") if file.is_file() and data in file.read_bytes()]


def test_the_store_is_out_of_a_boxs_sight_and_goes_with_a_fleet_whose_controller_was_killed(site):
    cli("up", site.spec(env=ENV, recovery="snapshot"))
    record, mark = load("demo"), os.urandom(16).hex()
    store = record.folder / "snapshots"
    with envfleet.sync.connect("demo") as fleet, fleet.rollout() as rollout:
        rollout.call("bash", {"command": f"echo {mark} > note"})
        assert holding(store, mark.encode())
        assert [each for each in holding(site.home, mark.encode()) if not each.is_relative_to(record.folder)] == []
        if fleet.status()["nodes"][0]["sandbox"]["namespaces"]:
            assert "No such file" in rollout.call("bash", {"command": f"ls {store}"}).text
    record.controller.signal(signal.SIGKILL)
    assert store.exists()
    cli("down", "demo")
    assert not store.exists() and not holding(site.home, mark.encode())


def test_a_run_shows_a_restored_rollout_as_recovered(site):
    cli("up", site.spec(env=ENV, recovery="snapshot", nodes=2))
    tasks, out = site.folder / "tasks.jsonl", site.folder / "results.jsonl"
    with socket.create_server(("127.0.0.1", 0)) as gate, envfleet.sync.connect("demo") as fleet:
        gate.settimeout(120)
        wait = f"cat < /dev/tcp/127.0.0.1/{gate.getsockname()[1]}"
        calls = [("bash", {"command": "mktemp"}), ("add", {"n": 3}), ("bash", {"command": wait})]
        tasks.write_text(
            json.dumps({"calls": [{"tool": tool, "args": args} for tool, args in calls], "ground_truth": 3})
        )
        running = site.start("-m", "envfleet", "run", "demo", "--tasks", tasks, "--out", out, stderr=subprocess.STDOUT)
        with gate.accept()[0]:
            (busy,) = (node for node in fleet.status()["nodes"] if node["busy"])
            ProcessId.of(busy["pid"]).signal(signal.SIGKILL)
            gate.accept()[0].close()  # The call that was in flight runs again.
        said, _ = running.communicate(timeout=120)
    result = json.loads(out.read_text())
    assert (result["status"], result["rewards"], result["recovered"]) == ("ok", {"match": 1.0}, True)
    assert result["node"] != busy["id"] and "1 of the ok were recovered" in said
    assert f"on {result['node']}: ok, recovered" in cli("logs", "demo", "--rollout", result["rollout"]).stdout
