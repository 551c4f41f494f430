"""Plain `sky launch` on the simulated AWS. `sky/fleet.yaml` is in `test_aws_fleets.py`, since it waits to end."""

import json

import pytest

from lab import harbor_example
from lab.base import ENV
from lab.helpers import SECRET, check_rollouts, launch_recipe, recipe_flags, wait_for_slots
from lab.outside import LOGIN, Outside
from lab.reach import check_reach
from lab.world import url_of
from support import ROOT

pytestmark = pytest.mark.timeout(3600)
REGIONS = [{"infra": "aws/us-east-1", "cpus": 2}, {"infra": "aws/us-west-2", "cpus": 2}]


@pytest.mark.lab
def test_skypilot_parses_every_recipe(lab):
    script = """
import sys, sky, yaml
for path in sys.argv[1:]:
    task = sky.Task.from_yaml_config(yaml.safe_load(open(path)), [("FLEET_URL", "u")], [("ENVFLEET_SECRET", "s")])
    task.expand_and_validate_workdir(), task.expand_and_validate_file_mounts()
    print(all(each.autostop_config.down for each in task.resources))
"""
    rendered = lab.folder / "rendered.yaml"
    rendered.write_text(lab.run("envfleet", "render", lab.spec("two", ENV, resources=REGIONS)).stdout)
    assert lab.run("python", "-c", script, rendered, *(ROOT / "sky").glob("*.yaml")).stdout.split() == ["True"] * 5


@pytest.mark.lab
def test_the_spot_recipe_serves_and_keeps_rollouts_on_the_hosts_network_from_skypilot(lab):
    flags = ["--infra", "aws", "--cpus", "2", *recipe_flags("spot", recovery="replay", network="host")]
    head, worker = launch_recipe(lab, "spot", "sky/spot.yaml", *flags)
    assert head["spot"] and worker["spot"] and head["disk_gb"] == 64
    wait_for_slots(lab, url_of(head), 8)
    check_rollouts(lab.train(url_of(head), 8, env=SECRET), 8, nodes=2, network="host")
    check_reach(lab, url_of(head), SECRET["ENVFLEET_SECRET"], [head, worker])
    lab.run("sky", "down", "-y", "spot")
    assert lab.all_terminated()


@pytest.mark.manual
def test_a_rendered_file_launches_and_serves(lab):
    rendered = lab.folder / "rendered.yaml"
    rendered.write_text(lab.run("envfleet", "render", lab.spec("rendered", ENV)).stdout)
    (head,) = launch_recipe(lab, "rendered", rendered)
    check_rollouts(lab.train(url_of(head), 4, env=SECRET), 4, nodes=1)
    lab.run("sky", "down", "-y", "rendered")
    assert lab.all_terminated()


@pytest.mark.manual
def test_a_rendered_file_solves_the_harbor_example(lab):
    rendered, out = lab.folder / "rendered.yaml", lab.folder / "harbor.jsonl"
    with Outside(lab) as outside:
        spec, tasks = harbor_example.write_spec(lab, outside, "harbor")
        logins = {"ENVFLEET_REGISTRY_AUTH": outside.logins.read_text()}
        rendered.write_text(lab.run("envfleet", "render", spec, env=logins).stdout)
        assert LOGIN not in rendered.read_text()
        head, _ = launch_recipe(lab, "harbor", rendered, secrets=logins)
        wait_for_slots(lab, url_of(head), 2 * harbor_example.SLOTS)
        listed = lab.folder / "harbor-tasks.jsonl"  # A fleet that is given by its address lists none.
        listed.write_text("".join(json.dumps({"id": name, "task": name}) + "\n" for name in tasks))
        options = ("--tasks", listed, "--out", out, "--rollouts-per-task", harbor_example.TIMES)
        lab.run("envfleet", "run", url_of(head), "--oracle", *options, env=SECRET)
        assert len(harbor_example.all_solved(out, tasks)) == 2
        assert (outside.fetches_of("dash"), outside.pulls()) == (1, 1)
    lab.run("sky", "down", "-y", "harbor")
    assert lab.all_terminated()
