"""The release's source, and the small environment that these tests serve."""

import io
import json
import subprocess
import tarfile
from pathlib import Path

from support import ROOT, cli, write_files

RELEASE = "32b41be"
HERE = Path(__file__).parent
GOLDEN = HERE / "golden"
WRITTEN_IN = "/tmp/golden"  # The only folder that the golden files name.

COUNTER = """
    import os
    import envfleet

    class Counter(envfleet.Environment):
        def setup(self, task):
            self.total = (task or {{}}).get("start", 0)
            return f"Starting at {{self.total}}."

        @envfleet.tool
        def add(self, n: int) -> int:
            envfleet.log_env(self.rollout_id, f"adding {{n}}")
            self.total += n * {factor}
            return self.total

        @envfleet.tool
        def stumble(self) -> str:
            if {broken}:
                os._exit(7)
            return "steady"

        def reward(self, completion, ground_truth, weight=1, strict=False):
            if strict and {broken}:
                raise ValueError("no judge")
            return {{"match": weight * float(self.total == ground_truth)}}
"""


def project(folder, *, factor=1, broken=False, **keys):
    """Writes the counter and its spec, and returns the spec's path."""
    spec = {"name": "demo", "env": "env", "servers_per_node": 2, **keys}
    files = {"env/environment.py": COUNTER.format(factor=factor, broken=broken), "fleet.yaml": json.dumps(spec)}
    return write_files(folder, files) / "fleet.yaml"


def unpack_release(folder, *paths):
    """Whether this clone has the release's commit. If so, its `paths` are now under `folder`."""
    done = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, *paths], capture_output=True)
    if done.returncode == 0:
        with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
            archive.extractall(folder, filter="data")
    return done.returncode == 0


def printed(*args, **options):
    """What a command prints with `--json`."""
    return json.loads(cli(*args, "--json", **options).stdout)


def read_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]
