"""The steps of a SkyPilot task. Those that run as processes are never a machine's first job, so they end nothing."""

import ast
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import uv

from envfleet.controller.providers.base import Machine, Offer
from envfleet.controller.providers.shipping import PACKAGE, SharedArchive
from envfleet.controller.providers.skypilot import payload, resources, sealing
from envfleet.skynode import credentials, install, pod, serve
from envfleet.skynode.job import LISTENING, PORT, Job, StepError, claim
from envfleet.spec import Spec
from support import ROOT, write_files

SECRET = "s" * 40
AWKWARD = 'it\'s "$(touch hit)" `x` ${HOME} \\n\nEND\n é: #'
MAIN = PACKAGE / "skynode" / "main.py"


def variables(cloud="AWS", number=2, **others):
    task = f"sky-2030-01-01-00-00-00-000000_my_fleet_{number}"
    return {"SKYPILOT_TASK_ID": task, "SKYPILOT_CLUSTER_INFO": json.dumps({"cloud": cloud}), **others}


def job(cloud="AWS", number=2, **others):
    return Job.from_variables(variables(cloud, number, **others))


def test_the_steps_keep_to_the_syntax_of_python_3_8_and_to_the_standard_library():
    imported = set()
    for file in MAIN.parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 8))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
                imported |= {name.partition(".")[0] for name in names}
    assert imported - sys.stdlib_module_names == {"envfleet"}
    assert PORT == resources.PORT


def test_a_machine_is_the_fleets_only_if_the_fleet_was_its_first_job(tmp_path):
    assert not any(claim(each, tmp_path) for each in (job(number=2), job(number=11), job("Slurm", 1)))
    assert claim(job(number=1), tmp_path) and claim(job(number=2), tmp_path)


def test_a_pod_does_not_inherit_the_mark_of_another_that_had_its_home(tmp_path):
    assert claim(job("Kubernetes", 1, SKYPILOT_POD_UID="a"), tmp_path)
    assert claim(job("Kubernetes", 2, SKYPILOT_POD_UID="a"), tmp_path)
    assert not claim(job("Kubernetes", 2, SKYPILOT_POD_UID="b"), tmp_path)


@pytest.mark.parametrize(
    ("cloud", "owned", "ending", "flags"),
    [
        ("AWS", True, ["now"], {"--rented", "--spot"}),
        ("GCP", False, [], {"--spot"}),
        ("Lambda", True, ["now"], {"--rented"}),
        ("Kubernetes", True, ["delete-pod"], {"--rented"}),
        ("SSH", True, ["delete-pod"], {"--rented"}),
        ("Kubernetes", False, [], set()),
    ],
)
def test_only_what_the_fleet_made_is_ended(tmp_path, cloud, owned, ending, flags):
    plan = serve.plan(job(cloud, ENVFLEET_SPOT="1"), tmp_path, [], tmp_path / "status", owned=owned)
    assert (plan.ending[-1:], {"--rented", "--spot"} & set(plan.agent)) == (ending, flags)
    assert "--on-skypilot" in plan.agent and plan.power_off_after == 600


def test_only_the_head_waits_for_the_others(tmp_path):
    ranks = [job(SKYPILOT_NODE_IPS="10.0.0.1\n10.0.0.2", SKYPILOT_NODE_RANK=rank) for rank in "01"]
    plans = [serve.plan(each, tmp_path, [], tmp_path / "status", owned=True) for each in ranks]
    assert [(plan.wait_for, bool(plan.sky_folder)) for plan in plans] == [(["10.0.0.1", "10.0.0.2"], True), ([], False)]


def test_one_of_several_nodes_fails_the_job_only_if_it_could_not_start():
    assert [serve.job_status(status, 1) for status in (0, 1, 2, 137)] == [0, 1, 2, 137]
    assert [serve.job_status(status, 2) for status in (0, 1, 2, 137)] == [0, 1, 1, 0]


@pytest.mark.parametrize("text", ["soon", "-1", "nan", "inf"])
def test_a_bad_time_is_refused_by_name(text):
    with pytest.raises(StepError, match="ENVFLEET_POWER_OFF_AFTER"):
        job(ENVFLEET_POWER_OFF_AFTER=text)


@pytest.mark.parametrize(
    ("cloud", "rank", "kept"),
    [
        ("AWS", "0", []),
        ("GCP", "0", []),
        ("Azure", "0", [".azure/msal_token_cache.json"]),
        ("Azure", "1", []),
        ("Lambda", "0", [".lambda_cloud/lambda_keys"]),
    ],
)
def test_a_node_keeps_only_the_credentials_that_its_autodown_needs(tmp_path, monkeypatch, cloud, rank, kept):
    copied = [".aws/credentials", ".azure/msal_token_cache.json", ".lambda_cloud/lambda_keys", ".kube/config"]
    copied += [".config/gcloud/legacy_credentials/me/adc.json", ".ssh/sky-cluster-key", ".cache/huggingface/token"]
    others = [".ssh/authorized_keys", ".cache/huggingface/hub/model", ".aws/config"]  # The last is the user's own.
    uploads = {f".sky/.runtime_files/{number}": name for number, name in enumerate(copied)}
    write_files(tmp_path, {name: name for name in copied + others} | uploads)
    monkeypatch.setattr(os.path, "ismount", lambda path: False)  # /tmp may be one.
    credentials.delete_unneeded(job(cloud, SKYPILOT_SETUP_NODE_RANK=rank), tmp_path)
    assert {str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*") if file.is_file()} == {*kept, *others}


@pytest.mark.parametrize(
    ("cloud", "volume", "device", "left"),
    [
        ("AWS", "volume", 8, ["token"]),
        ("AWS", "home", 8, []),
        ("AWS", "home", 0, ["1", "credentials"]),
        ("Kubernetes", "home", 8, ["1", "credentials"]),
    ],
)
def test_a_credential_on_a_volume_is_left_with_a_warning(tmp_path, monkeypatch, capsys, cloud, volume, device, left):
    files = ["volume/huggingface/token", "home/.aws/credentials", "home/.sky/.runtime_files/1"]
    write_files(tmp_path, dict.fromkeys(files, "secret"))
    (tmp_path / "home/.cache").symlink_to(tmp_path / "volume")
    monkeypatch.setattr(os.path, "ismount", lambda path: path.name == volume)
    monkeypatch.setattr(os, "major", lambda _: device)
    credentials.delete_unneeded(job(cloud), tmp_path / "home")
    assert sorted(Path(name).name for name in files if (tmp_path / name).exists()) == left
    assert capsys.readouterr().out.count("is on a volume") == len(left)


def test_a_pod_adopts_only_its_own_clusters_services_that_lead_to_it():
    selectors = {
        "c-head": {"component": "c-head"},
        "c-head-ssh": {"component": "c-head"},
        "c--skypilot-lb": {"skypilot-cluster-name": "c"},
        "c-worker1": {"component": "c-worker1"},
        "c-2--skypilot-lb": {"skypilot-cluster-name": "c-2"},
        "c-external": None,
        "monitoring": {"parent": "skypilot"},
    }
    services = [{"metadata": {"name": name}, "spec": {"selector": each}} for name, each in selectors.items()]
    labels = {"parent": "skypilot", "skypilot-cluster-name": "c", "component": "c-head"}
    assert pod.services_of(labels, services) == ["c-head", "c-head-ssh", "c--skypilot-lb"]


def test_a_pod_with_no_token_says_so(tmp_path):
    with pytest.raises(StepError, match="no service account's token"):
        pod.Pod("p", "127.0.0.1", 0, tmp_path).delete()


def test_installing_may_take_no_longer_than_the_budget_has_paid_for():
    assert [install.time_allowed(deadline, 1000) for deadline in (None, 5000, 1100, 10)] == [900, 900, 100, 1]


def run_setup(home, python=sys.executable, path=None, **others):
    (home / "envfleet").mkdir(exist_ok=True)
    path = f"{path or Path(uv.find_uv_bin()).parent}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = [python, "-I", MAIN, "setup", "--prefix", home / "opt", "--requirement", os.devnull]
    env = variables(HOME=str(home), PATH=path, UV_OFFLINE="1", **others)
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


def oldest_python():
    found = subprocess.run([uv.find_uv_bin(), "python", "find", "--no-project", "3.8"], capture_output=True, text=True)
    if found.returncode:
        pytest.skip("needs Python 3.8")
    return found.stdout.strip()


@pytest.mark.parametrize("python", [lambda: sys.executable, oldest_python], ids=["this", "3.8"])
def test_setup_installs_the_package_afresh_and_leaves_a_used_machines_credentials(tmp_path, python):
    write_files(tmp_path, {"envfleet/package/__init__.py": "", "envfleet/package/old.py": "", ".aws/credentials": ""})
    assert (done := run_setup(tmp_path, python())).returncode == 0, done.stderr
    (tmp_path / "envfleet/package/old.py").rename(new := tmp_path / "envfleet/package/new.py")
    new.chmod(0o600)
    assert (done := run_setup(tmp_path, python())).returncode == 0, done.stderr
    subprocess.run([tmp_path / "envfleet/venv/bin/python", "-IBc", "import envfleet.new"], check=True)
    installed = {file.name: file.stat().st_mode & 0o777 for file in tmp_path.glob("opt/venv/lib/*/*/envfleet/*")}
    assert installed == {"__init__.py": 0o644, "new.py": 0o644}
    assert (tmp_path / "envfleet").stat().st_mode & 0o777 == 0o700 and (tmp_path / ".aws/credentials").exists()


def test_an_install_that_hangs_is_ended_with_its_children(tmp_path):
    write_files(tmp_path, {"bin/uv": "#!/bin/sh\nsleep 600 & wait"})
    (tmp_path / "bin/uv").chmod(0o755)
    done = run_setup(tmp_path, path=tmp_path / "bin", ENVFLEET_DEADLINE="1")  # A child would hold its output open.
    assert done.returncode == 1 and "ran out of time" in done.stderr and "package index" in done.stderr


def in_own_network(command):
    """Port 8443 is then free."""
    if os.geteuid() or not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("needs root, iproute2 and network namespaces")
    return ["unshare", "--net", "sh", "-c", f"ip link set lo up; {command}"]


def add_fleet(spec, outbox):
    payload.add_fleet(SharedArchive(outbox.with_suffix(".tar"), payload.fleet_files).of(spec), outbox)


def test_a_controllers_upload_serves_with_its_secrets_and_outlives_its_job(tmp_path):
    env = write_files(tmp_path / "env", {"stale": ""})
    # The node serves only if this can be imported.
    check = f"\nimport os\nassert os.environ['API_KEY'] == {AWKWARD!r} and 'ENVFLEET_SEALED' not in os.environ"
    (env / "environment.py").write_text((ROOT / "sky/counter/environment.py").read_text() + check)
    keys = {"name": "n", "env": env, "secrets": ["API_KEY"], "servers_per_node": 1, "resources": {"ports": 80}}
    spec = Spec.model_validate(keys)
    outbox, folder = tmp_path / "outbox", tmp_path / "envfleet"
    outbox.mkdir()
    add_fleet(spec, outbox)
    payload.pack_agent(SECRET, outbox)
    machine = Machine("n1", Offer(0.1))
    task = payload.launch_task(machine, outbox, sealing.seal(SECRET, {"API_KEY": AWKWARD}), None)
    given = os.environ | variables(HOME=str(tmp_path), SKYPILOT_NODE_IPS="127.0.0.1") | task["envs"] | task["secrets"]
    unpacking = payload.update_task(outbox)["run"]
    subprocess.run(unpacking, shell=True, cwd=outbox, env=given, check=True)
    assert [file.name for file in outbox.iterdir()] == ["unpack.py"] and (folder / "fleet/ports").read_text() == "80"
    (folder / "venv").symlink_to(sys.prefix)

    first = subprocess.Popen(in_own_network(f"exec {task['run']}"), cwd=outbox, env=given, stdout=subprocess.PIPE)
    assert any(LISTENING.encode() in line for line in first.stdout)
    agent = psutil.Process(int((folder / "agent").read_text()))
    try:
        first.kill()
        first.communicate()
        assert not (folder / "secret").exists()
        # As when Ray runs the job again.
        second = subprocess.Popen(task["run"], shell=True, cwd=outbox, env=given, stdout=subprocess.PIPE)
        assert any(b"Serving" in line for line in second.stdout)

        (env / "stale").rename(env / "fresh")
        add_fleet(spec, outbox)
        subprocess.run(unpacking, shell=True, cwd=outbox, env=given, check=True)
        assert {"stale", "fresh"} & set(os.listdir(folder / "fleet/env")) == {"fresh"}
    finally:
        if agent.is_running():
            agent.send_signal(signal.SIGINT)
    second.communicate()
    assert second.returncode == 0


def test_a_recipe_with_a_bad_spec_fails_with_the_cause(tmp_path):
    write_files(tmp_path, {"envfleet/fleet.yaml": ""})
    (tmp_path / "envfleet/venv").symlink_to(sys.prefix)
    given = variables(HOME=str(tmp_path), SKYPILOT_NODE_IPS="127.0.0.1 127.0.0.2", SKYPILOT_NODE_RANK="1")
    given |= {"ENVFLEET_SECRET": SECRET, "ENVFLEET_SPEC": "{name: n, env: ., recovry: replay}"}
    command = [sys.executable, "-I", MAIN, "serve"]
    done = subprocess.run(command, env=os.environ | given, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "recovry" in done.stdout and LISTENING not in done.stdout
