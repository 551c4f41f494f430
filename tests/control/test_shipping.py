"""Harbor tasks, build folders and logins on their way to nodes."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from envfleet import LaunchError, SpecError, folder, image_keys
from envfleet.controller import startup
from envfleet.controller.providers import images, provider_for, shipping
from envfleet.controller.providers.ray import node_actor
from envfleet.controller.providers.skypilot import image_hosts, payload
from envfleet.harbor_tasks.listing import task_folders
from envfleet.harbor_tasks.task_set import TaskFolders
from envfleet.skynode import unpack
from envfleet.spec import Spec
from envfleet.specfile import load_spec
from envfleet.system import tree
from support import cli, write_files

LOGINS = json.dumps({"auths": {"registry.example": {"auth": "bWFya2VyOm1hcmtlcg=="}}})


def write_build(place):
    names = ["Dockerfile", ".env", ".git/HEAD", "data.log", "__pycache__/a.pyc", "venv/pyvenv.cfg", "locked/key"]
    write_files(place, dict.fromkeys([*names, "é " + "n" * 200, os.fsdecode(b"\xff")], "x") | {".gitignore": "*.log"})
    (place / "empty").mkdir()
    for name, target in {"near": "data.log", "far": "/etc/passwd", "broken": "../../../nowhere"}.items():
        (place / name).symlink_to(target)
    for name, mode in {".env": 0o600, "data.log": 0o4777, "empty": 0o777, "locked/key": 0o400, "locked": 0o500}.items():
        (place / name).chmod(mode)
    return place


def write_task(place, settings=""):
    write_build(place / "environment")
    return write_files(place, {"task.toml": settings, "instruction.md": "Do it.", "tests/test.sh": "true"})


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A spec with two tasks, one of them ignored by Git and one a link, and with an image to build."""
    monkeypatch.setenv("ENVFLEET_HOME", str(tmp_path / "home"))
    tasks = write_files(tmp_path / "tasks", {".env": "A=1", ".git/HEAD": "", ".gitignore": "more", "out.jsonl": ""})
    write_task(tasks / "more/one")
    (tasks / "two").symlink_to(write_task(tmp_path / "elsewhere"))
    (tasks / "more/one/solution").symlink_to(write_files(tasks / "shared", {"solve.sh": "true"}))
    write_build(tmp_path / "box")
    yield write_files(tmp_path, {"fleet.yaml": "name: demo\nenv: tasks\nimage: ./box\n"})
    tree.remove(str(tmp_path))


def by_freezing(spec, place):
    return Spec.model_validate(startup.freeze(spec, place))


def by_skypilot(spec, place):
    (place / "outbox").mkdir(parents=True, exist_ok=True)
    archive = shipping.SharedArchive(place / "fleet.tar", payload.fleet_files)
    payload.add_fleet(archive.of(by_freezing(spec, place / os.urandom(4).hex())), place / "outbox")
    unpack.unpack(place / "outbox", place / "envfleet")
    return load_spec(place / "envfleet/fleet/fleet.yaml")


def by_ray(spec, place):
    class Actor:
        class unpack:
            async def remote(name, archive):
                actor.unpack(name, archive)

    place.mkdir()
    actor = node_actor.NodeActor.__new__(node_actor.NodeActor)  # A started one would end this process when unused.
    actor._folder, actor._uploads = place, {}
    provider = provider_for(spec.model_copy(update={"provider": "ray"}), "s" * 40, place)

    async def find(machine):
        return Actor

    provider._actor = find
    asyncio.run(provider.update(None))
    return load_spec(place / "fleet/fleet.json")


def by_rendering(spec, place):
    write_files(place, {"fleet.yaml": spec.model_dump_json()})
    file = yaml.safe_load(cli("render", place / "fleet.yaml").stdout)
    assert os.listdir(file["workdir"]) == ["fleet.tar"] and file["envs"]["ENVFLEET_PACKED"]
    unpack.unpack(Path(file["workdir"]), place / "envfleet")
    write_files(place / "envfleet/fleet", {"fleet.yaml": file["envs"]["ENVFLEET_SPEC"]})
    return load_spec(place / "envfleet/fleet")


def keys(spec):
    builds = {name: image_keys.of_folder(task / "environment") for name, task in task_folders(spec.env).items()}
    return builds, image_keys.of_spec(spec.image), folder.fingerprint(spec.env)


@pytest.mark.parametrize("ship", [by_freezing, by_skypilot, by_ray, by_rendering])
def test_tasks_and_build_folders_arrive_with_their_keys(project, ship):
    spec = load_spec(project)
    arrived = ship(spec, project / "node")
    assert arrived.env.is_relative_to(project / "node") and arrived.image_folder.is_relative_to(project / "node")
    assert keys(arrived) == keys(spec) and list(keys(spec)[0]) == ["more/one", "two"]
    assert sorted(os.listdir(arrived.env)) == ["more", "two"]
    assert not (arrived.env / "two").is_symlink() and not (arrived.env / "more/one/solution").is_symlink()
    assert (arrived.image_folder / "data.log").stat().st_mode & 0o7777 == 0o777


def test_a_link_out_of_the_tasks_brings_no_file_into_the_copy(project):
    (project / "tasks/more/one/tests").rename(project / "private")
    (project / "tasks/more/one/tests").symlink_to(project / "private")
    frozen = by_freezing(load_spec(project), project / "frozen")
    assert (frozen.env / "more/one/tests").is_symlink()
    with pytest.raises(SpecError, match="tests is a link that leads out"):
        TaskFolders(frozen.env, {}).read("one")


def test_a_single_task_keeps_its_name_and_leaves_its_own_secrets_home(project):
    write_files(project / "elsewhere", {".env": "A=1", ".git/HEAD": ""})
    spec = load_spec(project).model_copy(update={"env": project / "elsewhere"})
    arrived = by_skypilot(spec, project / "node")
    assert keys(arrived) == keys(spec) and list(keys(spec)[0]) == ["elsewhere"]
    assert sorted(os.listdir(arrived.env)) == ["environment", "instruction.md", "task.toml", "tests"]


def test_an_update_leaves_open_rollouts_their_tasks_and_old_uploads_go(project):
    spec = load_spec(project)
    first = by_skypilot(spec, project / "node")
    (project / "elsewhere/instruction.md").write_text("Do more.")
    second = by_skypilot(spec, project / "node")
    assert [(each.env / "two/instruction.md").read_text() for each in (first, second)] == ["Do it.", "Do more."]
    for _ in range(unpack.UPLOADS_KEPT - 1):
        by_skypilot(spec, project / "node")
    assert not first.env.exists() and second.env.exists()


def test_the_fingerprint_follows_the_tasks_and_nothing_beside_them(project):
    tasks, build = project / "tasks", project / "elsewhere/environment"
    seen = {folder.fingerprint(tasks)}
    (tasks / "out.jsonl").write_text("a result")
    assert folder.fingerprint(tasks) in seen
    edits = [
        lambda: (build / "data.log").write_text("y"),
        lambda: (build / ".env").chmod(0o644),
        lambda: (build / "empty").rmdir(),
        lambda: (build / "link").symlink_to("a"),
        lambda: (tasks / "shared/solve.sh").write_text("false"),
    ]
    for edit in edits:
        edit()
        seen.add(folder.fingerprint(tasks))
    assert len(seen) == len(edits) + 1


def test_an_archive_is_made_once_for_each_spec(tmp_path):
    packed = []
    archive = shipping.SharedArchive(tmp_path / "a.tar", lambda spec: packed.append(spec.name) or {})
    for name in "aabb":
        archive.of(Spec(name=name))
    assert packed == ["a", "b"]


def test_what_is_shipped_is_measured(project):
    assert shipping.size_of({"a": project / "fleet.yaml"}) == (project / "fleet.yaml").stat().st_size
    before = shipping.size_of(shipping.fleet_files(load_spec(project), "env"))
    (project / "box/data.log").write_text("x" * 1001)
    assert shipping.size_of(shipping.fleet_files(load_spec(project), "env")) == before + 1000


def test_the_variables_of_tasks_become_secrets_and_stay_through_an_update(project, monkeypatch, caplog):
    (project / "elsewhere/task.toml").write_text('[verifier.env]\nA = "${JUDGE_MODEL}"\nB = "${JUDGE_KEY}"')
    monkeypatch.setenv("JUDGE_MODEL", "small")
    monkeypatch.setenv("JUDGE_KEY", "marker")
    running = startup.as_launched(load_spec(project))
    assert running.secrets == ["JUDGE_MODEL"] and "JUDGE_MODEL" in caplog.text
    monkeypatch.delenv("JUDGE_MODEL")
    assert startup.as_update(load_spec(project), running).secrets == ["JUDGE_MODEL"]
    had_the_key = running.model_copy(update={"secrets": ["JUDGE_KEY", "JUDGE_MODEL"]})
    assert startup.as_update(load_spec(project), had_the_key).secrets == ["JUDGE_MODEL"]


def test_harbor_tasks_cannot_share_a_server(project):
    with pytest.raises(SpecError, match="`rollouts_per_server` must be 1"):
        startup.as_launched(Spec(name="a", env=project / "tasks", rollouts_per_server=2))


@pytest.mark.parametrize("provider", ["skypilot", "ray"])
def test_image_boxes_cannot_have_the_network_of_a_clusters_node(provider):
    with pytest.raises(SpecError, match="`network: host`"):
        startup.as_launched(Spec(name="a", image="ubuntu", provider=provider, network="host"))
    assert startup.as_launched(Spec(name="a", image="ubuntu", network="host")).network == "host"


def test_check_refuses_what_a_launch_would(tmp_path):
    write_files(tmp_path, {"fleet.yaml": "name: a\nimage: localhost:1/absent\nprovider: ray\nnetwork: host"})
    done = cli("check", tmp_path / "fleet.yaml", check=False)
    assert done.returncode == 2 and "Remove `network: host`" in done.stderr


def test_logins_go_only_to_fleets_that_may_use_them_and_into_no_file(project, monkeypatch):
    write_files(project, {"docker/config.json": LOGINS, "plain/environment.py": ""})
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(project / "docker/config.json"))
    monkeypatch.delenv("ENVFLEET_REGISTRY_AUTH", raising=False)
    other, service = Spec(name="a", env=project / "plain"), by_freezing(Spec(name="a"), project / "service")
    assert images.secrets_for_nodes(other) == {}
    for spec in (load_spec(project), service, other.model_copy(update={"image": "ubuntu"})):
        assert "bWFya2Vy" in images.secrets_for_nodes(spec)["ENVFLEET_REGISTRY_AUTH"]
    monkeypatch.setenv("ENVFLEET_REGISTRY_AUTH", LOGINS)
    assert list(images.secrets_for_nodes(other)) == ["ENVFLEET_REGISTRY_AUTH"]
    rendered = cli("render", project)
    assert "bWFya2Vy" not in rendered.stdout + rendered.stderr and "--secret ENVFLEET_REGISTRY_AUTH" in rendered.stderr


def test_a_setup_script_sees_no_login(tmp_path):
    write_files(tmp_path, {"fleet.yaml": "name: a\nenv: .\nsandbox: none", "environment.py": ""})
    write_files(tmp_path, {"setup.sh": 'echo "seen: [$ENVFLEET_REGISTRY_AUTH] [$OTHER]"; exit 1'})
    variables = {"ENVFLEET_SECRET": "s" * 40, "ENVFLEET_REGISTRY_AUTH": LOGINS, "OTHER": "yes"}
    variables["ENVFLEET_HOME"] = str(tmp_path / ".git")
    command = [sys.executable, "-m", "envfleet", "node", tmp_path]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert "seen: [] [yes]" in done.stderr


@pytest.mark.parametrize(
    ("resources", "words"),
    [
        ({"infra": "aws", "image_id": "docker:ubuntu:24.04"}, "Docker container"),
        ({"any_of": [{"infra": "aws"}, {"infra": "runpod"}]}, "runpod is a container"),
        ([{}, {"image_id": {"us-east-1": "skypilot:k80-ubuntu-2004"}}], "older than 5.19"),
    ],
)
async def test_machines_that_cannot_run_images_are_refused_before_any_is_priced(tmp_path, resources, words):
    spec = Spec(name="a", image="ubuntu", provider="skypilot", resources=resources)
    with pytest.raises(LaunchError, match=words) as caught:
        await provider_for(spec, "s" * 40, tmp_path).offers()
    assert caught.value.reason == "sandbox" and caught.value.hint
    image_hosts.require_workable(spec.model_copy(update={"image": ""}))


@pytest.mark.parametrize("choice", [{}, {"infra": "k8s", "image_id": "docker:a"}, {"image_id": "ami-12c6146b"}])
def test_other_machines_are_left_for_their_first_node_to_judge(choice):
    assert image_hosts.obstacle(choice) is None
