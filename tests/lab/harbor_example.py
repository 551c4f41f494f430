"""examples/harbor as a lab can play it, with one more task, whose image needs a login."""

import json
import shutil

import yaml

from support import ROOT, write_files

EXAMPLE = ROOT / "examples/harbor"
SLOTS = 2  # Of each node.
TIMES = SLOTS + 1  # That each task is played. One node cannot hold the first task's rollouts, so its image is copied.
PRIVATE_TASK = {
    "instruction.md": "Write your variables to /seen.",
    "solution/solve.sh": "env >/seen",
    "tests/test.sh": "{ grep -q PATH /seen && ! grep -q AUTH /seen && echo 1 || echo 0; } >/logs/verifier/reward.txt",
}


def write_spec(lab, outside, name, **keys):
    """Gives the spec, and the names of its tasks."""
    example = yaml.safe_load((EXAMPLE / "fleet.yaml").read_text())
    tasks = shutil.copytree(EXAMPLE / example.pop("env"), lab.folder / f"{name}-tasks")
    settings = f'[environment]\ndocker_image = "{outside.private_image}"\nmemory_mb = 512'
    write_files(tasks / "private", PRIVATE_TASK | {"task.toml": settings})
    mirrors = dict.fromkeys(example["images"]["mirrors"], outside.apt_source)
    example |= {"name": name, "servers_per_node": SLOTS, "images": {"mirrors": mirrors, "insecure": [outside.registry]}}
    return lab.spec(env=tasks, **example | keys), sorted(task.name for task in tasks.iterdir())


def start_oracle(lab, outside, fleet, out):
    """`fleet` is a spec or a name."""
    command = ("envfleet", "run", fleet, "--oracle", "--out", out, "--rollouts-per-task", TIMES, "-y")
    return lab.start(*command, env={"REGISTRY_AUTH_FILE": str(outside.logins)})


def all_solved(out, tasks):
    """Gives the nodes that took part."""
    results = [json.loads(line) for line in out.read_text().splitlines()]
    assert [each for each in results if (each["status"], each.get("rewards")) != ("ok", {"reward": 1.0})] == []
    assert len(results) == len(tasks) * TIMES
    return {each["node"] for each in results}
