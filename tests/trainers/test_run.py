import json
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from rig import Rig
from support import ROOT, cli, until
from trainers.model import script
from trainers.tools import TALLY, calls, left_behind, read_lines, tally_spec, write_lines

LONG_RUN = [{"calls": calls(1)}, {"calls": calls("meet")}, *[{"calls": calls(1)}] * 50]


def play(fleet, folder, tasks, *options, code=0):
    write_lines(folder / "tasks.jsonl", tasks)
    done = cli("run", fleet, "--tasks", "tasks.jsonl", "--out", "out.jsonl", *options, cwd=folder, check=False)
    assert done.returncode == code, done.stdout + done.stderr
    lines = read_lines(folder / "out.jsonl") if (folder / "out.jsonl").exists() else []
    return done, {each["id"]: each for each in lines}


def test_the_math_example_scores_its_tasks_and_leaves_nothing(tmp_path, monkeypatch):
    home, scratch = tmp_path / "home", tmp_path / "tmp"
    scratch.mkdir()
    monkeypatch.setenv("ENVFLEET_HOME", str(home))
    monkeypatch.setenv("TMPDIR", str(scratch))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    command = "run examples/math/fleet.yaml --tasks examples/math/tasks.jsonl --out results.jsonl"
    done = cli(*command.split(), cwd=tmp_path)
    results = read_lines(tmp_path / "results.jsonl")
    wrong = {each["id"] for each in results if each["rewards"] == {"match": 0.0}}
    assert wrong == {f"math-{number:02}" for number in range(6, 61, 6)}
    assert sum(each["rewards"] == {"match": 1.0} for each in results) == 50
    assert "60 rollouts: 60 ok, 0 lost, 0 error" in done.stdout
    until(lambda: not left_behind(home))
    assert not list(home.glob("fleets/*")) and not [path for path in scratch.iterdir() if path.is_dir()]


def test_only_a_wrong_answer_scores_0_and_resume_plays_the_rest(fleet_url, tmp_path):
    tasks = [
        {"id": "right", "task": {"start": 1}, "calls": calls(1, "nope", "finish", 5), "ground_truth": 2},
        {"id": "wrong", "calls": calls(1), "ground_truth": 2, "extra": {"bonus": 0.5}, "completion": "two"},
        {"id": "raises", "calls": calls(1), "ground_truth": "raise"},
        {"id": "dies", "calls": calls(1, "die"), "ground_truth": 1},
        {"id": "bad setup", "task": 5},
    ]
    done, results = play(fleet_url, tmp_path, tasks, code=3)
    assert {name: (each["status"], each["rewards"]) for name, each in results.items()} == {
        "right": ("ok", {"match": 1.0}),
        "wrong": ("ok", {"match": 0.0, "bonus": 0.5}),
        "raises": ("error", None),
        "dies": ("lost", None),
        "bad setup": ("error", None),
    }
    assert "2 ok, 1 lost, 2 error" in done.stdout and "match: mean 0.500 over 2" in done.stdout
    assert [each["is_error"] for each in results["right"]["transcript"][1::2]] == [False, True, False]
    assert results["right"]["logs"] == ["total 2, completion 'finished'"]
    assert results["wrong"]["logs"] == ["total 1, completion 'two'"]
    assert "no such truth" in results["raises"]["error"]["traceback"] and results["raises"]["logs"]
    assert [each["content"] for each in results["dies"]["transcript"] if each["role"] == "tool"] == ["1"]

    tasks[2]["ground_truth"], tasks[3]["calls"], tasks[4]["task"] = 1, calls(1), {}
    with open(tmp_path / "out.jsonl", "a") as file:
        file.write('{"version": 1, "id": "di')
    done, again = play(fleet_url, tmp_path, tasks)
    assert "3 of 5 rollouts are left" in done.stderr and len(read_lines(tmp_path / "out.jsonl")) == 5
    assert again["right"] == results["right"] and again["dies"]["rewards"] == {"match": 1.0}


def test_files_go_in_and_come_back_for_each_rollout(fleet_url, tmp_path):
    (tmp_path / "my é.txt").write_text("abc")
    copy = {"tool": "copy", "args": {"source": "in/a.txt", "target": "out/b.txt"}}
    task = {"id": "../t", "files": {"in/a.txt": "my é.txt"}, "calls": [copy], "collect": ["out", "absent.txt"]}
    play(fleet_url, tmp_path, [task], "--rollouts-per-task", 3)
    results = read_lines(tmp_path / "out.jsonl")
    assert sorted(each["index"] for each in results) == [0, 1, 2]
    assert len(list((tmp_path / "out.files").rglob("b.txt"))) == 3
    for each in results:
        assert (tmp_path / each["collected"]["out"] / "b.txt").read_text() == "ABC"
        assert list(each["uncollected"]) == ["absent.txt"]


def test_a_model_plays_and_never_sees_a_fault(fleet_url, tmp_path, model, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sesame")
    add = ["add", {"n": 1}]
    prompts = {
        "right": script([add, add], 503, "done"),
        "overlaps": script([["meet", {}], ["meet", {}]], [add, add, ["finish", {}]], "unreached"),
        "garbled": script([["add", "{n: 1"]], "sorry"),
        "endless": script([add]),
        "dies": script([["die", {}]], "unreached"),
        "refused": script(400, "unreached"),
    }
    tasks = [
        {"id": name, "prompt": text, "task": {"hint": "Hint."}, "ground_truth": 2} for name, text in prompts.items()
    ]
    options = ["--model-url", model.url, "--model", "m", "--max-turns", 3, "--api-key-var", "MY_KEY"]
    _, results = play(fleet_url, tmp_path, tasks, *options, "--sampling", '{"seed": 7}', code=3)
    assert {name: (each["status"], each["stop"], each["rewards"]) for name, each in results.items()} == {
        "right": ("ok", "stop", {"match": 1.0}),
        "overlaps": ("ok", "done", {"match": 1.0}),
        "garbled": ("ok", "stop", {"match": 0.0}),
        "endless": ("ok", "max_turns", {"match": 0.0}),
        "dies": ("lost", None, None),
        "refused": ("error", None, None),
    }
    assert results["right"]["completion"] == "done" and results["right"]["usage"]["total_tokens"] == 24
    assert {text.partition(":")[0] for text in model.tool_outputs()} == {
        "1",
        "2",
        "met",
        "The arguments are not valid JSON",
    }
    first = model.requests[0]
    assert first["messages"][0]["content"] == "Count with the tools." and first["messages"][1]["content"].endswith(
        "Hint."
    )
    assert first["seed"] == 7 and "add" in [tool["function"]["name"] for tool in first["tools"]]
    assert model.keys == {"Bearer sesame"}


def test_a_refused_key_stops_the_run(fleet_url, tmp_path, model):
    tasks = [{"prompt": script(401, "no")}] + [{"prompt": script("yes")}] * 5
    done, results = play(
        fleet_url, tmp_path, tasks, "--model-url", model.url, "--model", "m", "--concurrency", 1, code=2
    )
    assert "401" in done.stderr and "5 not played" in done.stdout and results[1]["rewards"] is None


def test_a_fault_that_the_environment_reports_does_not_stop_the_run(fleet_url, tmp_path):
    kinds = ["FleetBusy", "LaunchError", "Unauthorized", "LimitExceeded"]
    tasks = [*({"id": kind, "task": {"fault": kind}} for kind in kinds), {"id": "sound", "ground_truth": 0}]
    _, results = play(fleet_url, tmp_path, tasks, "--concurrency", 1, code=3)
    assert {name: each["status"] for name, each in results.items()} == dict.fromkeys(kinds, "error") | {"sound": "ok"}


def test_mistakes_are_found_before_anything_is_launched(tmp_path):
    spec = tally_spec(tmp_path)
    done, _ = play(spec, tmp_path, [{"prompt": "6 * 7?"}], code=2)
    assert "--model-url" in done.stderr
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        done, _ = play(spec, tmp_path, [{"prompt": "6 * 7?"}], "--model-url", url, "--model", "m", code=2)
    assert "Nothing answers" in done.stderr and not (tmp_path / "out.jsonl").exists()


def start(fleet, folder, tasks, *options):
    write_lines(folder / "tasks.jsonl", tasks)
    command = [sys.executable, "-m", "envfleet", "run", fleet, "--tasks", "tasks.jsonl", "--out", "out.jsonl", *options]
    return subprocess.Popen(
        command,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background jobs ignore it.
    )


def play_until_the_fleet_ends(fleet, folder, end):
    """The output of a run whose first task is scored, whose second never ends, and whose other 50 wait behind it."""
    out = folder / "out.jsonl"
    process = start(fleet, folder, LONG_RUN, "--concurrency", "1")
    try:
        until(lambda: process.poll() is not None or (out.exists() and out.read_text().endswith("\n")))
        end()
        output, _ = process.communicate(timeout=200)
    finally:
        process.kill()
    first, *cut_off = read_lines(out)
    assert process.returncode == 1 and first["status"] == "ok", output
    assert [(each["id"], each["rewards"]) for each in cut_off] in ([], [(2, None)])
    assert f"{51 - len(cut_off)} not played" in output
    return output


@pytest.mark.slow
def test_a_run_stops_at_the_fleets_lifetime_and_a_resume_plays_the_rest(fleet_url, tmp_path):
    output = play_until_the_fleet_ends(tally_spec(tmp_path, max_lifetime=20), tmp_path, lambda: None)
    assert "reached its lifetime" in output.partition("error:")[2]
    done, results = play(fleet_url, tmp_path, [LONG_RUN[0]] * 52)
    assert "51 of 52 rollouts are left" in done.stderr and len(results) == 52


@pytest.mark.slow
def test_a_run_stops_when_its_fleet_is_taken_down(tmp_path):
    cli("up", tally_spec(tmp_path))
    try:
        output = play_until_the_fleet_ends("tally", tmp_path, lambda: cli("down", "tally"))
    finally:
        cli("down", "tally")
    assert "was taken down" in output.partition("error:")[2]


@pytest.mark.slow
def test_a_run_stops_when_its_balancer_is_gone(tmp_path, monkeypatch):
    with Rig(tmp_path / "rig", TALLY, servers_per_node=1) as rig:
        monkeypatch.setenv("ENVFLEET_TOKEN", rig.token())
        output = play_until_the_fleet_ends(rig.url, tmp_path, rig.balancer.kill)
    assert "has not answered" in output.partition("error:")[2]


@pytest.mark.slow
def test_ctrl_c_keeps_the_finished_results_and_tears_down(tmp_path, monkeypatch):
    monkeypatch.setenv("ENVFLEET_HOME", str(tmp_path / "home"))
    process = start(tally_spec(tmp_path), tmp_path, [{"calls": calls(1)}, {"calls": calls("meet")}])
    try:
        until(lambda: (tmp_path / "out.jsonl").exists() and (tmp_path / "out.jsonl").read_text().endswith("\n"))
        assert left_behind(tmp_path / "home")
        os.killpg(process.pid, signal.SIGINT)
        output, _ = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 130 and "1 ok, 0 lost, 0 error, 1 not played" in output
    assert [each["id"] for each in read_lines(tmp_path / "out.jsonl")] == [1]
    until(lambda: not left_behind(tmp_path / "home"))


@pytest.mark.slow
def test_a_running_fleet_is_played_by_name_and_a_recovered_rollout_is_marked(tmp_path, model):
    def status():
        return json.loads(cli("status", "tally", "--json").stdout)

    def kill_the_node(body):
        if len(model.requests) == 1:  # Between the two turns.
            psutil.Process(next(node["pid"] for node in status()["nodes"] if node["busy"])).kill()
        return answer(body)

    answer, model.answer = model.answer, kill_the_node
    cli("up", tally_spec(tmp_path, nodes=2, servers_per_node=1, recovery="replay"))
    try:
        task = {"prompt": script([["add", {"n": 1}]], [["add", {"n": 1}]], "done"), "ground_truth": 2}
        done, results = play("tally", tmp_path, [task], "--model-url", model.url, "--model", "m")
        assert results[1]["recovered"] and results[1]["rewards"] == {"match": 1.0}
        assert "1 of the ok were recovered" in done.stdout
        until(lambda: status()["slots"] and not status()["busy"])
    finally:
        cli("down", "tally")
