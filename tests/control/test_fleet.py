"""Local fleets, through the real command line and real processes."""

import asyncio
import json
import re
import signal
import subprocess
import sys

import psutil
import pytest

import envfleet
from envfleet import auth
from envfleet.controller import store
from envfleet.controller.record import load
from envfleet.system.process import ProcessId
from rig import PROBE, Rig
from support import cli, eventually, until


async def run(*args, **options):
    return await asyncio.to_thread(cli, *args, **options)


def agents():
    return {node.id: ProcessId(**node.machine.handle) for node in load("demo").nodes}


async def ready(fleet):
    return {node["id"]: node["pid"] for node in (await fleet.status())["nodes"] if node["state"] == "ready"}


def pids(agents):
    return {node: agent.pid for node, agent in agents.items()}


async def ready_are(fleet, *names):
    async def reached():
        return set(await ready(fleet)) == set(names)

    await eventually(reached)


def test_the_starter_is_played_by_run_and_leaves_nothing(site):
    folder = site.folder / "my env"
    cli("init", folder)
    assert "already holds" in cli("init", folder, check=False).stderr
    done = cli("run", folder / "fleet.yaml", "--tasks", folder / "tasks.jsonl", "--out", folder / "out.jsonl")
    results = [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]
    assert {r["id"]: r["rewards"]["match"] for r in results} == {"one-step": 1, "two-steps": 1, "wrong": 0}
    assert "Estimated cost: $0.00" in done.stderr and "3 rollouts" in done.stderr
    assert not list(site.home.glob("fleets/*"))
    until(lambda: not site.processes())


def test_mistakes_at_the_command_line_get_a_line_and_no_traceback(site):
    for args, code, text in [
        (["stats"], 2, "Did you mean 'status'?"),
        (["up", "missing.yaml"], 2, "does not exist"),
        (["up", site.spec(secrets=["NOT_SET_ANYWHERE"])], 2, "NOT_SET_ANYWHERE"),
        (["cost", "../demo"], 2, "not a fleet's name"),
        (["token", "demo"], 1, "No fleet named 'demo'"),
    ]:
        done = cli(*args, check=False)
        assert done.returncode == code and text in done.stderr and "Traceback" not in done.stderr


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "envfleet", "--help"], capture_output=True, text=True
    )
    assert "balancer" in done.stdout and not re.search("pydantic|aiohttp|rich|asyncio", done.stderr)


def test_a_record_that_is_damaged_or_newer_is_refused_and_kept(site):
    store.create("demo", "secret")
    later = json.dumps({"version": store.VERSION + 1})
    for text, message in [(later, "newer"), ("{", "damaged"), ('{"version": 1}', "damaged")]:
        store.record_file("demo").write_text(text)
        with pytest.raises(envfleet.LaunchError, match=message):
            load("demo")
    store.discard("demo")


async def test_a_process_that_took_over_a_pid_is_left_alone(site):
    bystander = site.start("-c", "input()", stdin=subprocess.PIPE)
    assert await ProcessId(bystander.pid, ProcessId.of(bystander.pid).born - 100).stop(signal.SIGKILL)
    assert ProcessId.of(bystander.pid).alive()


@pytest.mark.slow
async def test_down_leaves_no_process_and_keeps_the_cost(site):
    await run("up", site.spec())
    for _ in range(2):
        async with envfleet.connect("demo") as fleet, fleet.rollout() as rollout:
            await rollout.call("add", {"n": 1})
    await run("down", "demo")
    await eventually(lambda: not site.processes())
    assert "No fleet named demo" in (await run("down", "demo")).stdout
    assert json.loads((await run("cost", "demo", "--json")).stdout)["rollouts"] == 2


@pytest.mark.slow
async def test_down_removes_the_files_that_a_killed_controller_had_not_got_to(site, monkeypatch):
    async def stop_and_leave_files(*args, **options):
        stopped = await stop(*args, **options)
        (folder / "revisions").mkdir(parents=True, exist_ok=True)
        return stopped

    stop = ProcessId.stop
    async with envfleet.launch(site.spec()):
        folder = load("demo").folder
        monkeypatch.setattr(ProcessId, "stop", stop_and_leave_files)
    assert not folder.exists()


@pytest.mark.slow
async def test_the_balancer_the_controller_and_a_node_are_killed_in_turn(site):
    async with envfleet.launch(site.spec(nodes=2)) as fleet, fleet.rollout() as rollout:
        await rollout.call("add", {"n": 1})
        before, first = agents(), load("demo")
        assert await ready(fleet) == pids(before)
        first.balancer.signal(signal.SIGKILL)
        assert (await rollout.call("add", {"n": 1})).text == "2"

        first.controller.signal(signal.SIGKILL)
        await eventually(lambda: load("demo").controller not in (None, first.controller))
        await ready_are(fleet, "n1", "n2")
        assert agents() == before and await ready(fleet) == pids(before)

        other = next(node for node in before if node != rollout.node)
        before[other].signal(signal.SIGKILL)
        await ready_are(fleet, rollout.node, "n3")
        assert (await rollout.call("add", {"n": 1})).text == "3"
    await eventually(lambda: not site.processes())


@pytest.mark.slow
async def test_an_update_and_a_smaller_size_cost_no_rollout(site):
    await run("up", site.spec(nodes=2))
    async with envfleet.connect("demo") as fleet:
        before = agents()
        old = [await fleet.rollout(), await fleet.rollout()]
        site.environment(factor=10)
        await run("up", site.file)
        site.environment(**{"environment.py": "import no_such_module"})
        failed = await run("up", site.file, check=False)
        assert failed.returncode == 1 and "no_such_module" in failed.stderr
        assert "servers_per_node" in (await run("up", site.spec(servers_per_node=3), check=False)).stderr
        async with fleet.rollout() as one, fleet.rollout() as two:
            assert [(await each.call("add", {"n": 1})).text for each in (*old, one, two)] == ["1", "1", "10", "10"]
        assert agents() == before and await ready(fleet) == pids(before)

        scaling = site.start("-m", "envfleet", "scale", "demo", 0)
        await ready_are(fleet)
        for rollout in old:
            assert await rollout.reward("", 1) == {"match": 1}
            await rollout.close()
        assert await asyncio.to_thread(scaling.wait) == 0
        assert not any(agent.alive() for agent in before.values())

        await run("scale", "demo", 1)  # From the fleet's own copy: the folder is still broken.
        async with fleet.rollout() as rollout:
            assert (await rollout.call("add", {"n": 1})).text == "10"


@pytest.mark.slow
async def test_queueing_grows_an_elastic_fleet(site):
    async with envfleet.launch(site.spec(nodes={"min": 1, "max": 2}, servers_per_node=1)) as fleet:
        assert len(agents()) == len(await ready(fleet)) == 1
        async with fleet.rollout() as first, fleet.rollout() as second:
            assert (first.node, second.node) == ("n1", "n2")


@pytest.mark.slow
@pytest.mark.parametrize("controller_too", [False, True])
def test_a_launched_fleet_dies_with_its_owner(site, controller_too):
    script = "import envfleet, sys; envfleet.sync.launch(sys.argv[1]).rollout(); print(1, flush=True); input()"
    owner = site.start("-c", script, site.spec(), stdin=subprocess.PIPE)
    assert owner.stdout.readline(), owner.stderr.read()
    family = [ProcessId.of(child.pid) for child in psutil.Process(owner.pid).children(recursive=True)]
    assert len(family) > 3
    if controller_too:
        owner.send_signal(signal.SIGSTOP)
        load("demo").controller.signal(signal.SIGKILL)
    owner.kill()
    until(lambda: not any(process.alive() for process in family))
    assert store.exists("demo") == controller_too


@pytest.mark.slow
def test_check_names_a_missing_dependency_and_then_passes(site):
    site.environment(**{"environment.py": "import no_such_module"})
    failed = cli("check", site.rented(), check=False)
    assert failed.returncode == 1 and "no_such_module" in failed.stderr and "code 1" in failed.stderr
    site.environment()
    assert "2 tools (add, variables)" in cli("check", site.file).stdout
    assert not store.names() and not site.billing()


@pytest.mark.slow
def test_check_and_up_say_when_the_limits_cannot_fit(site):
    too_much = "2 slots at `limits.memory` could take 2,048GB, and the machine has"
    site.spec(limits={"memory": "1024GB", "workspace": "1MB"})
    for command in ("check", "up"):
        done = cli(command, site.file)
        assert too_much in done.stdout + done.stderr and "limits.workspace" not in done.stdout + done.stderr
    rented = site.rented({"memory": "6+"}, name="rented")
    assert "the machine has 6GB of memory" in cli("check", rented).stdout


@pytest.mark.slow
@pytest.mark.parametrize("sharing", [1, 2])
def test_results_give_what_a_rollout_used_unless_it_shared_a_server(site, sharing):
    tasks, results = site.folder / "tasks.jsonl", site.folder / "results.jsonl"
    tasks.write_text(json.dumps({"calls": [{"tool": "add", "args": {"n": 1}}], "ground_truth": 1}))
    cli("run", site.spec(rollouts_per_server=sharing), "--tasks", tasks, "--out", results)
    used = json.loads(results.read_text())["resources"]
    if sharing > 1:
        assert used is None
    else:
        assert used["cpu_seconds"] > 0 and used["cpu_wait_seconds"] >= 0 and used["peak_memory_bytes"] > 2**16


@pytest.mark.slow
async def test_attached_nodes_are_used_and_left_running(site, monkeypatch):
    with Rig(site.folder / "rig", PROBE, nodes=2, servers_per_node=1) as rig:
        site.spec(provider="attach", addresses=rig.node_urls)
        monkeypatch.setenv("ENVFLEET_SECRET", auth.new_secret())
        with pytest.raises(envfleet.LaunchError, match="same ENVFLEET_SECRET"):
            async with envfleet.launch(site.file):
                pass
        monkeypatch.setenv("ENVFLEET_SECRET", rig.secret)
        async with envfleet.launch(site.file) as fleet, fleet.rollout() as one, fleet.rollout() as two:
            assert one.node != two.node and (await two.call("add", {"n": 2})).text == "2"
            assert [node["url"] for node in (await fleet.status())["nodes"]] == rig.node_urls
            assert (await fleet.status())["cost"]["spent_usd"] is None
        assert rig.alive == 2
