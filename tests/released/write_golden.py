"""Writes golden/ and names.json with the release's own code. Run it on Python 3.11, with pyarrow installed:

    PYTHONPATH=tests python -m released.write_golden

The files stand for what users have on disk, so a failing test is no reason to write them again. Only the fleet records
are edited afterwards: their processes are made impossible, and their clock is set back so that every deadline is past.
"""

import asyncio
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from released.helpers import GOLDEN, HERE, WRITTEN_IN, project, unpack_release
from support import cli, until, write_files

WORK = Path(WRITTEN_IN)
RELEASE, HOME = WORK / "release", WORK / "home"
CREATED = 1_700_000_000
# Raised under a computed name, in node/limits.py, node/workspace.py, controller/steering.py and SkyPilot's driver.
COMPUTED_REASONS = "budget capacity credentials extra idle launch lifetime memory missing processes spec workspace"
OFFERS = [
    {"hourly_usd": 36.0, "cloud": "alpha", "region": "north", "machine": "small", "spot": True},
    {"hourly_usd": 40.0, "cloud": "beta", "region": "south", "machine": "small", "spot": True},
    {"hourly_usd": 90.0, "cloud": "alpha", "region": "north", "machine": "large"},
]
TASKS = [
    {"id": "right", "task": {"start": 40}, "ground_truth": 42, "calls": [{"tool": "add", "args": {"n": 2}}]},
    {"id": 2, "prompt": "Zähle bis drei.", "ground_truth": 3, "calls": [{"tool": "add", "args": {"n": 2}}]},
    {"id": "lost", "ground_truth": 0, "calls": [{"tool": "stumble"}]},
    {"id": "error", "ground_truth": 0, "extra": {"strict": True}, "completion": "nothing"},
]
ROWS = [
    {"prompt": "Add two.", "task": {"start": 40}, "ground_truth": 42, "extra": {"weight": 0.5}},
    {"prompt": "Say so.", "task": {"start": 0}, "ground_truth": "so"},  # Mixed types are stored as JSON text.
]
BUNDLING = {
    "units.py": 'UNIT = "kg"\n',
    "make.py": '''
        import sys
        import envfleet
        from envfleet import log_env

        class Scale(envfleet.ShellTools, envfleet.Environment):
            system_prompt = "Weigh things."

            def __init__(self, factor):
                self.factor = factor

            @envfleet.tool
            def weigh(self, n: int) -> str:
                """Weigh n."""
                import units
                log_env(self.rollout_id, "weighed")
                return f"{n * self.factor} {units.UNIT}"

            @envfleet.tool(terminal=True)
            def submit(self) -> str:
                return "submitted"

            def reward(self, completion, ground_truth, **extra):
                return {"match": float(completion == ground_truth)}

        envfleet.bundle(Scale, sys.argv[1], args={"factor": 3}, modules=["units"])
    ''',
}


def keep(record, name):
    def edited(value):
        if isinstance(value, dict):
            impossible = {"pid": 2**30, "born": -1e9} if "born" in value else {}
            return {key: edited(item) for key, item in value.items()} | impossible
        if isinstance(value, list):
            return [edited(item) for item in value]
        return value - int(record["created"]) + CREATED if isinstance(value, float) and value > 1e9 else value

    (GOLDEN / name).write_text(json.dumps(edited(record), indent=1) + "\n")


def records(envfleet):
    def record():
        return json.loads((HOME / "fleets/demo/fleet.json").read_text())

    def stages():
        return sorted(node["stage"] for node in record()["nodes"])

    def start(*args):
        command = stack.enter_context(subprocess.Popen([sys.executable, "-m", "envfleet", *map(str, args)]))
        stack.callback(command.kill)

    (WORK / "machines").mkdir()
    resources = {"machines": str(WORK / "machines"), "offers": OFFERS, "faults": {"n5": "hangs"}}
    rented = {"provider": "skypilot", "resources": resources, "budget": {"total": 500}}
    with contextlib.ExitStack() as stack:
        stack.callback(cli, "down", "demo")
        cli("up", project(WORK / "rented", nodes=3, **rented), "-y")
        fleet = stack.enter_context(envfleet.sync.connect("demo"))
        for _ in range(12):
            fleet.rollout().close()
        until(lambda: sum(node["shift"]["opened"] for node in record()["nodes"]) == 12)
        os.kill(record()["nodes"][0]["machine"]["handle"]["pid"], signal.SIGKILL)  # A past shift, and a warning.
        until(lambda: record()["past"] and stages() == ["serving"] * 3)
        for _ in range(6):  # With every slot held, a node that is dismissed stays `draining`.
            stack.enter_context(fleet.rollout())
        start("scale", "demo", 2)
        until(lambda: "draining" in stages())
        write_files(WORK / "rented", {"env/setup.sh": "sleep 60"})  # An update that is still under way.
        start("up", project(WORK / "rented", factor=2, nodes=3, **rented), "-y")
        until(lambda: stages() == ["draining", "serving", "updating", "uploading"])
        keep(record(), "running.json")

    rented["resources"] = resources | {"offers": OFFERS[2:]}
    try:
        cli("up", project(WORK / "ended", name="short", max_lifetime="20s", **rented), "-y")
        with envfleet.sync.connect("short") as fleet:
            for _ in range(4):
                fleet.rollout().close()
        until(lambda: json.loads((HOME / "fleets/short/fleet.json").read_text())["phase"] == "ended")
    finally:
        cli("down", "short")
    keep(json.loads((HOME / "ended/short.json").read_text()), "ended.json")


def results():
    tasks, out = GOLDEN / "tasks.jsonl", WORK / "played.jsonl"
    tasks.write_text("".join(json.dumps(task) + "\n" for task in TASKS))
    spec = project(WORK / "played", broken=True, recovery="none")
    done = cli("run", spec, "--tasks", tasks, "--out", out, "--concurrency", 1, check=False)
    assert done.returncode == 3, done.stderr
    shutil.copy(out, GOLDEN)


def bundle():
    subprocess.run([sys.executable, write_files(WORK / "script", BUNDLING) / "make.py", GOLDEN / "bundle"], check=True)


def dataset_row():
    from pyarrow import parquet

    (WORK / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    cli("dataset", project(WORK / "rows"), "--data", WORK / "rows.jsonl", "--out", WORK / "data", "--test-share", 0)
    row = parquet.read_table(WORK / "data/train.parquet").to_pylist()[0]
    (GOLDEN / "row.json").write_text(json.dumps(row, indent=1) + "\n")


def names():
    from released import surface

    source = "".join(file.read_text() for file in (RELEASE / "src").rglob("*.py"))
    commands = re.search(r"\| Commands \|(.*)", (RELEASE / "docs/compatibility.md").read_text())[1]
    found = {
        "exports": surface.exports(),
        "errors": surface.errors(),
        "commands": surface.commands(re.findall(r"\w+", commands)),
        "spec_keys": surface.spec_keys(WORK / "starter"),
        "reasons": sorted({*re.findall(r'reason ?= ?"(\w+)"', source), *COMPUTED_REASONS.split()}),
    }
    with surface.Probe.started(WORK / "probed") as probe:
        found["async_members"] = asyncio.run(surface.async_members(probe.name))
        found["sync_members"] = surface.sync_members(probe.name)
        found["routes"] = probe.routed(surface.ROUTES)
        assert found["routes"] == sorted(surface.ROUTES)
        for part in ("openapi", "metrics", "node_states", "status_keys", "cost_keys", "record_keys"):
            found[part] = getattr(probe, part)()
    (HERE / "names.json").write_text(json.dumps(found, indent=1, sort_keys=True) + "\n")


def main():
    WORK.mkdir()
    try:
        assert unpack_release(RELEASE, "src", "docs", "tests/control/inject")
        path = os.pathsep.join([f"{RELEASE}/src", f"{RELEASE}/tests/control/inject", os.environ["PYTHONPATH"]])
        os.environ.update(PYTHONPATH=path, ENVFLEET_HOME=str(HOME), ENVFLEET_CACHE=str(WORK / "cache"))
        sys.path.insert(0, str(RELEASE / "src"))
        import envfleet

        assert Path(envfleet.__file__).is_relative_to(RELEASE)
        shutil.rmtree(GOLDEN, ignore_errors=True)
        GOLDEN.mkdir()
        names()
        results()
        bundle()
        dataset_row()
        records(envfleet)
    finally:
        shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
