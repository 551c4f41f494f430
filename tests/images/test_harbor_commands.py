"""`run`, `check`, `dataset` and the trainers' adapters, on Harbor tasks and on task files that ask for a box."""

import json
import os

import pytest

from envfleet.adapters import trl
from envfleet.adapters.benchmax import FleetEnv
from harbor_folders import write_task
from support import cli, peer_python, write_files
from trainers.model import ScriptedModel, script
from trainers.test_peers import PEERS, RENDERERS, VERIFIERS, call, last_json, outcomes
from trainers.tools import read_lines, run, write_lines

pytestmark = [pytest.mark.images]

SOLVES = script([["bash", {"command": "touch /done"}]], "Done.") + "\n"
GRADER = """
import envfleet
from envfleet.shell import ShellTools


class Grader(ShellTools, envfleet.Environment):
    def setup(self, task):
        return self.bash("cat /in/seed; nproc")

    def reward(self, completion, ground_truth):
        return float(self.bash("cat /hidden") == completion)
"""


def write_spec(folder, name, **keys):
    (folder / "fleet.yaml").write_text(json.dumps({"name": name, "env": "./env", **keys}))
    return folder / "fleet.yaml"


@pytest.fixture(scope="module")
def tasks(tmp_path_factory, busybox):
    """The folder of the tasks of a running fleet, which is called "harbor"."""
    top = tmp_path_factory.mktemp("set")
    write_task(top / "env" / "good", image=busybox, **{"instruction.md": SOLVES})
    write_task(top / "env" / "unsolved", image=busybox, solve=None, **{"instruction.md": script("No.")})
    write_task(top / "env" / "gpu", image=busybox, environment="gpus = 1")
    cli("up", write_spec(top, "harbor"))
    yield top / "env"
    cli("down", "harbor")


@pytest.mark.slow
def test_run_plays_every_task_and_does_not_mix_in_other_work(tasks, tmp_path):
    out = tmp_path / "results.jsonl"
    assert "or --oracle" in cli("run", "harbor", "--out", out, check=False).stderr
    assert cli("run", "harbor", "--oracle", "--out", out, check=False).returncode == 3
    rows = {row["id"]: row for row in read_lines(out)}
    assert rows["good"]["rewards"] == {"reward": 1} and "has no solution" in rows["unsolved"]["error"]["message"]
    assert "needs a GPU" in rows["gpu"]["error"]["message"]
    with ScriptedModel() as model:
        playing = ("--model-url", model.url, "--model", "m")
        assert "played by --oracle" in cli("run", "harbor", "--out", out, *playing, check=False).stderr
        cli("run", "harbor", "--out", tmp_path / "model.jsonl", *playing, check=False)
    rows = {row["id"]: row for row in read_lines(tmp_path / "model.jsonl")}
    assert (rows["good"]["rewards"], rows["unsolved"]["rewards"]) == ({"reward": 1}, {"reward": 0})
    assert rows["good"]["transcript"][0] == {"role": "user", "content": SOLVES}
    (tasks / "good" / "tests" / "new").touch()  # The running fleet has its own copy.
    assert "2 of 3 rollouts are left" in cli("run", "harbor", "--oracle", "--out", out, check=False).stderr
    assert "'good' has changed" in cli("run", tasks.parent, "--oracle", "--out", out, check=False).stderr


@pytest.mark.slow
def test_check_names_each_task_that_its_solution_or_doing_nothing_shows_wrong(tmp_path, busybox):
    tasks = {
        "good": {"settings": "[metadata]\nany = 1\n[verifier]\nenviroment_mode = 'separate'"},
        "unsolved": {"solve": None},
        "compose": {"environment/docker-compose.yaml": ""},
        "free": {"passes_if": "true"},
        "wrong": {"passes_if": "cat /nothing"},
        "silent": {"test": "test -f /done && echo 1 > /logs/verifier/reward.txt"},
    }
    for name, task in tasks.items():
        write_task(tmp_path / "env" / name, image=busybox, **task)
    done = cli("check", write_spec(tmp_path, "checked"), "--oracle", check=False)
    assert done.returncode == 1 and "3 of 4 tasks failed: free, silent, wrong." in done.stderr
    for line in (
        "--  Task compose cannot be played. It needs Docker Compose",
        "ok  tasks: 5 of 6 can be played",
        "--  task unsolved: not tried",
        "ok  task good",
        "the key verifier.enviroment_mode is unknown and has no effect, in good",
        'free:\n      Doing nothing scored {"reward": 1.0}',
        "silent:\n      Doing nothing got no reward",
        "can't open '/nothing'",
    ):
        assert line in done.stdout
    assert "metadata" not in done.stdout


@pytest.mark.slow
def test_check_with_oracle_fails_for_a_task_with_a_mistake_and_not_for_one_that_needs_more(tmp_path, busybox):
    for name, task in {"good": {}, "gpu": {"environment": "gpus = 1"}, "untested": {"test": None}}.items():
        write_task(tmp_path / "env" / name, image=busybox, **task)
    done = cli("check", write_spec(tmp_path, "checked"), "--oracle", check=False)
    assert done.returncode == 1 and "1 task could not be played" in done.stderr and "ok  task good" in done.stdout


@pytest.mark.slow
async def test_trl_and_benchmax_play_a_task_by_its_name(tasks):
    environment = trl.environment_factory("harbor")()
    assert environment.reset(prompt="", task="good").strip() == SOLVES.strip()
    await environment.bash(command="touch /done")
    assert trl.fleet([""], [environment]) == [1]
    async with FleetEnv("harbor") as env:
        await env.init_rollout("one", name="good")
        await env.run_tool("one", "bash", command="touch /done")
        assert await env.compute_reward("one", "", None) == {"reward": 1}


@pytest.mark.slow
async def test_a_task_files_box_reaches_the_rollout_by_run_and_by_a_row(tmp_path, busybox):
    write_files(tmp_path, {"env/environment.py": GRADER, "seed": "seven\n", "answer": "42"})
    box = {"image": busybox, "cpus": 1, "memory": "64MB"}
    box |= {"setup_files": {"/in/seed": str(tmp_path / "seed")}, "reward_files": {"/hidden": str(tmp_path / "answer")}}
    peek = [{"tool": "bash", "args": {"command": "test -e /hidden && echo seen || echo unseen"}}]
    write_lines(tmp_path / "tasks.jsonl", [box | {"calls": peek, "completion": "42", "collect": "/in/seed"}])
    async with FleetEnv(write_spec(tmp_path, "boxes", servers_per_node=1)) as env:
        await env.init_rollout("one", **env.dataset_preprocess(box | {"envfleet_version": 2})["init_rollout_args"])
        assert await env.compute_reward("one", "42", None) == {"reward": 1}
        cli("run", "boxes", "--tasks", tmp_path / "tasks.jsonl", "--out", tmp_path / "out.jsonl")
    [row] = read_lines(tmp_path / "out.jsonl")
    assert row["observation"].split() == ["seven", "1"] and row["rewards"] == {"reward": 1}
    assert row["transcript"][-1]["content"].strip() == "unseen"
    assert (tmp_path / row["collected"]["/in/seed"]).read_text() == "seven\n"


@pytest.mark.peer
def test_skyrl_plays_the_dataset_of_a_harbor_folder(tmp_path, busybox, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    python = peer_python("skyrl", "skyrl-gym==0.4.0", "datasets==5.2.0", "pyarrow==27.0.0", with_envfleet=True)
    turns = script(call("bash", command="touch /done"), "Done.")
    write_task(tmp_path / "env" / "good", image=busybox, **{"instruction.md": turns})
    write_task(tmp_path / "env" / "gpu", image=busybox, environment="gpus = 1")
    cli("up", write_spec(tmp_path, "skyrl"))
    try:
        run(python, "-m", "envfleet", "dataset", "skyrl", "--out", tmp_path, "--test-share", 0)
        run(python, "-m", "envfleet", "dataset", tmp_path / "fleet.yaml", "--out", tmp_path / "same", "--test-share", 0)
        played = last_json(run(python, PEERS / "with_skyrl.py", "skyrl", tmp_path / "train.parquet"))["played"]
    finally:
        cli("down", "skyrl")
    assert (tmp_path / "same" / "train.parquet").read_bytes() == (tmp_path / "train.parquet").read_bytes()
    assert list(played) == ["good"] and played["good"]["reward"] == 1
    assert [message["content"] for message in played["good"]["prompt"][1:]] == [turns]


@pytest.mark.manual
def test_verifiers_plays_a_harbor_folder_with_no_task_file(tasks, tmp_path):
    python = peer_python("verifiers", VERIFIERS, RENDERERS, with_envfleet=True)
    with ScriptedModel() as model:
        command = [python.with_name("vf-eval"), "envfleet-taskset", "--env.taskset.task.fleet", "harbor", "-m", "m"]
        command += ["--client.base-url", model.url, "--client.api-key-var", "KEY", "--no-push", "--no-rich", "-o", "."]
        run(*command, cwd=tmp_path, KEY="none", PATH=f"{python.parent}{os.pathsep}{os.environ['PATH']}")
    episodes = read_lines(next(tmp_path.rglob("traces.jsonl")))
    traces = {episode["task"]["data"]["id"]: episode["traces"][0] for episode in episodes}
    assert outcomes(traces) == {"good": {"reward": 1}, "unsolved": {"reward": 0}}
    assert {body["messages"][0]["content"] for body in model.requests} == {SOLVES, script("No.")}


@pytest.mark.manual
def test_ray_workers_play_harbor_tasks_on_a_fleet_that_the_actor_launches(tmp_path, busybox):
    python = peer_python("ray", "ray==2.60.0", with_envfleet=True)
    write_task(tmp_path / "env" / "good", image=busybox, environment='env = {TARGET = "${HARBOR_TARGET}"}')
    # With this file in its home, Ray does not ask which cloud it is on.
    write_files(tmp_path, {"ray_bootstrap_config.yaml": "{}"})
    variables = {"HOME": tmp_path, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Loopback only.
    printed = run(python, PEERS / "with_ray_on_harbor.py", write_spec(tmp_path, "shared"), cwd=tmp_path, **variables)
    assert [{"reward": 1}, {"reward": 0}] in [json.loads(line) for line in printed.splitlines() if line[:2] == "[{"]
