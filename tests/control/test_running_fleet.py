"""One fleet that `up` has left running, as other commands and clients find it."""

import json
import re

import pytest

import envfleet
from envfleet import auth
from envfleet.controller import store
from envfleet.controller.record import load
from support import cli, until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("up")]

MARKER = "marker-value-of-a-secret"


@pytest.fixture(scope="module")
def up(shared_site):
    """What `up` printed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("API_KEY", MARKER)
        yield cli("up", shared_site.spec(nodes=2, secrets=["API_KEY"])).stdout


@pytest.fixture
def rollout():
    with envfleet.sync.connect("demo") as fleet, fleet.rollout() as rollout:
        yield rollout
    until(lambda: status()["busy"] == 0)


def status():
    return json.loads(cli("status", "demo", "--json").stdout)


def kept_files():
    return [file for place in ("", "nodes/*/") for file in store.folder("demo").glob(f"{place}[!.]*") if file.is_file()]


def test_up_says_what_it_started(up):
    assert "2 nodes, 4 slots" in up


def test_status_shows_the_slots_and_the_recorded_agents():
    shown = status()
    assert (shown["slots"], shown["busy"], shown["waiting"]) == (4, 0, 0)
    assert [node["pid"] for node in shown["nodes"]] == [node.machine.handle["pid"] for node in load("demo").nodes]


def test_a_watched_status_counts_a_busy_slot(shared_site, rollout):
    watch = shared_site.start("-m", "envfleet", "status", "demo", "--watch")
    assert "1 of 4 slots busy" in watch.stdout.readline()
    watch.kill()
    watch.wait()


def test_a_token_has_the_lifetime_asked_for_and_lets_a_trainer_in():
    token = cli("token", "demo", "--lifetime", "2h").stdout
    claims = auth.peek(token.strip())
    assert (claims["scope"], claims["exp"] - claims["iat"]) == ("trainer", 7200)
    with envfleet.sync.connect(status()["url"], token=token) as fleet, fleet.rollout() as rollout:
        assert rollout.call("add", {"n": 41}).text == "41"


def test_a_rollouts_log_has_its_calls_its_scores_and_its_output_escaped(rollout):
    rollout.call("add", {"n": 41})
    rollout.reward("", 41)
    rollout.close()
    story = cli("logs", "demo", "--rollout", rollout.id).stdout
    assert 'add {"n": 41}' in story and '"match": 1.0' in story and "adding \\x1b[2J 41" in story


def test_the_logs_have_a_part_for_each_process():
    logs = cli("logs", "demo").stdout
    assert re.findall("==> (.*) <==", logs) == ["controller", "balancer", "n1", "n2"] and logs.count("Serving") == 2


def test_a_tool_sees_the_specs_secrets_and_not_the_fleets(rollout):
    variables = rollout.call("variables").text
    assert MARKER in variables and store.secret("demo") not in variables


def test_no_secret_shows_in_status_logs_command_lines_or_files(shared_site, rollout):
    rollout.call("variables")
    rollout.close()
    files = [file.read_bytes() for file in kept_files() if file.name != "secret"]
    seen = repr([status(), cli("logs", "demo").stdout, shared_site.processes(), files])
    assert files and MARKER not in seen and store.secret("demo") not in seen


def test_its_files_are_its_owners_alone(shared_site):
    assert {"secret", "fleet.json"} <= {file.name for file in kept_files()}
    assert [file for file in (shared_site.home, *kept_files()) if file.stat().st_mode & 0o077] == []


async def test_a_second_launch_under_its_name_is_refused(shared_site):
    with pytest.raises(envfleet.LaunchError, match="already running"):
        async with envfleet.launch(shared_site.file):
            pass
