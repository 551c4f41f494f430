import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import uv
import yaml

from envfleet.controller.providers.skypilot import recipes
from envfleet.controller.providers.skypilot.driver.pod_config import FOR_SANDBOX
from envfleet.specfile import load_spec
from support import ROOT, cli, write_files

AWKWARD = 'it\'s "$(touch hit)" `x` ${HOME} \\n\nEND\n  @PORT@ é: #'


def spec_file(folder, **keys):
    write_files(folder, {"my env/environment.py": "", "my env/.env": "A=1"})
    (folder / "fleet.yaml").write_text(json.dumps({"name": "math", "env": "my env", **keys}))
    return folder / "fleet.yaml"


def render(folder, **keys):
    return yaml.safe_load(cli("render", spec_file(folder, **keys)).stdout)


def test_the_recipes_are_what_the_template_gives():
    assert {path.name: path.read_text() for path in (ROOT / "sky").glob("*.yaml")} == recipes.recipes()


def test_a_rendered_fleet_ends_itself_opens_one_port_and_holds_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("ENVFLEET_SECRET", "marker" * 8)
    monkeypatch.setenv("API_KEY", "marker")
    file = render(tmp_path, nodes=3, servers_per_node=7, secrets=["API_KEY"], resources={"cpus": "8+", "infra": "aws"})
    assert "marker" not in str(file)
    assert file["secrets"] == {"ENVFLEET_SECRET": None, "API_KEY": None}
    assert (file["num_nodes"], file["envs"]["SERVERS_PER_NODE"]) == (3, "7")
    assert file["workdir"] == str(tmp_path.resolve() / "my env")
    autodown = {"idle_minutes": 1, "down": True, "wait_for": "jobs"}
    assert file["resources"] == {"cpus": "8+", "infra": "aws", "disk_size": 64, "ports": 8443, "autostop": autodown}
    on_node = yaml.safe_load(file["envs"]["ENVFLEET_SPEC"])
    assert (on_node["idle_timeout"], on_node["max_lifetime"]) == (1800, 86400)
    for script in ("setup", "run"):
        subprocess.run(["bash", "-n"], input=file[script], text=True, check=True)


def test_the_users_text_reaches_the_node_as_text(tmp_path):
    values = {"A": AWKWARD, "B": "010", "C": "no", "D": "1e3", "E": "", "F": "\n x \n\n"}
    file = render(tmp_path, envs=values, limits={"memory": "1GB"}, call_timeout=0.00001)
    assert "touch hit" not in file["setup"] + file["run"]
    (tmp_path / "node.yaml").write_text(file["envs"]["ENVFLEET_SPEC"])
    spec = load_spec(tmp_path / "node.yaml")
    assert (spec.envs, spec.limits.memory, spec.call_timeout) == (values, 2**30, 0.00001)


def test_snapshots_on_spot_machines_are_led_to_a_balancer_beside_the_trainer(tmp_path):
    keys = {"recovery": "snapshot", "snapshot": {"files_only": True, "restart": AWKWARD}}
    done = cli("render", spec_file(tmp_path, resources={"use_spot": True}, **keys))
    assert "envfleet balancer" in done.stderr and "#   envfleet balancer" in done.stdout
    assert "Any node serves" not in done.stdout
    (tmp_path / "node.yaml").write_text(yaml.safe_load(done.stdout)["envs"]["ENVFLEET_SPEC"])
    assert load_spec(tmp_path / "node.yaml").model_dump(include=set(keys)) == keys


def test_a_recipe_fits_on_a_screen():
    assert max(text.count("\n") for text in recipes.recipes().values()) <= 48


def test_a_file_that_names_no_cloud_chooses_among_the_checked_and_one_for_pods_asks_for_the_sandbox(tmp_path):
    file = render(tmp_path, resources={"cpus": 2, "ports": [80, "9000-9010"]})
    assert [each["infra"] for each in file["resources"]["any_of"]] == ["aws", "gcp", "azure"]
    assert file["resources"]["disk_size"] == 64 and "config" not in file
    assert file["envs"]["ENVFLEET_PORTS"] == "80 9000-9010"
    assert render(tmp_path, resources={"infra": "kubernetes"})["config"] == {"kubernetes": {"pod_config": FOR_SANDBOX}}


def test_what_needs_a_controller_is_said_and_the_hourly_budget_is_kept(tmp_path):
    entries = [{"infra": "aws", "use_spot": True}, {"any_of": [{"infra": "gcp"}, {"max_hourly_cost": 0.1}]}]
    keys = {"nodes": {"min": 2, "max": 5}, "budget": {"total": 9, "hourly": 1}, "resources": entries}
    done = cli("render", spec_file(tmp_path, **keys))
    assert all(word in done.stderr for word in ("budget.total", "stays at 2", "cheapest entry", ".env"))
    file = yaml.safe_load(done.stdout)
    assert [each["max_hourly_cost"] for each in file["resources"]["any_of"]] == [0.479466, 0.486233, 0.1, 0.1, 0.1]
    assert file["envs"]["ENVFLEET_SPOT"] == "0"


@pytest.mark.parametrize("resources", [{"autostop": False}, {"any_of": "aws"}, {"any_of": [{}], "ordered": [{}]}])
def test_resources_that_cannot_work_are_refused_by_name(tmp_path, resources):
    done = cli("render", spec_file(tmp_path, resources=resources), check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert next(iter(resources)) in done.stderr


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_render_works_from_a_wheel(tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([uv.find_uv_bin(), "venv", "-q", "-p", sys.executable, venv], check=True)
    subprocess.run([uv.find_uv_bin(), "pip", "install", "-q", "-p", venv, source], check=True)
    shutil.rmtree(source)
    file = yaml.safe_load(subprocess.check_output([venv / "bin/envfleet", "render", spec_file(tmp_path)]))
    assert file["file_mounts"]["~/envfleet/package"].startswith(str(venv))
    assert (Path(file["file_mounts"]["~/envfleet/package"]) / "skynode/main.py").exists()
    assert "aiohttp" in file["setup"] and "skypilot>" not in file["setup"]
