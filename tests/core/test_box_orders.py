"""`exec`, `setup_files` and `reward_files` in the clients, on forked boxes. tests/images has what needs an image."""

import asyncio
from pathlib import Path

import pytest

from core.helpers import status_is
from envfleet import RolloutLost, SpecError, Unauthorized, WorkspaceError, sync
from envfleet.client import boxes
from envfleet.wire import checks, messages
from fronts.helpers import Api
from rig import Rig, ask
from support import eventually, write_files

GRADER = """
    import asyncio, os
    import envfleet

    class Grader(envfleet.Environment):
        async def setup(self, task):
            self.calls = 0
            envfleet.log_env(self.rollout_id, "set up")
            if task.get("fail"):
                raise ValueError("no such level")
            if task.get("die_first") and "." not in self.rollout_id:
                os._exit(3)
            if task.get("stall"):
                await asyncio.sleep(1000)
            return {path.name: path.read_text()[:5] for path in self.workspace.rglob("*") if path.is_file()}

        @envfleet.tool
        def count(self) -> int:
            self.calls += 1
            return self.calls

        @envfleet.tool
        def die(self) -> str:
            os._exit(3)

        def reward(self, completion, ground_truth, **extra):
            return {"key": float((self.workspace / "tests/key").read_text()[:5]), "calls": self.calls}
"""


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orders")
    with Rig(folder, write_files(folder / "grader", {"environment.py": GRADER}), recovery="replay") as rig:
        yield rig


@pytest.fixture
async def fleet(rig):
    async with rig.connect() as fleet:
        yield fleet
        await status_is(fleet, busy=0)


@pytest.fixture
def given(tmp_path):
    """One file that rides the link, and a folder that streams."""
    write_files(tmp_path, {"small": "1", "folder/key": "2.000" + "0" * 100_000})
    return tmp_path


async def kill_server(fleet, rollout):
    with pytest.raises(RolloutLost):
        await ask(fleet, messages.Call("die", {}), (await ask(fleet, messages.FindRecord(rollout.id))).id)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"image": "Not An Image"}, "not the reference"),
        ({"image": ""}, "not the reference"),
        ({"image": 3}, "image is 3"),
        ({"image": Path(__file__).parent}, "has no Dockerfile"),
        *(({"cpus": cpus}, "cpus is") for cpus in (0, -1, True, "2", float("nan"), 10**6)),
        *(({"memory": memory}, "memory is") for memory in (0, 512, -1, True, "much", "10" * 20)),
        ({"setup_files": ["a"]}, "setup_files is"),
        ({"setup_files": {"a": b"content"}}, "setup_files maps 'a'"),
        ({"reward_files": {"a": "/absent"}}, "In reward_files, /absent is not a file"),
        ({"reward_files": {"a\0": __file__}}, "holds a NUL"),
    ],
)
async def test_a_wrong_order_is_refused_by_name(options, said):
    with pytest.raises(SpecError, match=said):
        await boxes.order(**options)


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        *(({"line": line}, "The command") for line in ([], None, b"ls", "a\0b", "\ud800")),
        ({"line": ["echo", 1]}, "Argument 1 of the command is of type int"),
        ({"cwd": 1}, "cwd is of type int"),
        *(({"user": user}, "user is") for user in (-1, True, 1.0, "a b", "a:b:c", ":")),
        ({"env": ["A=1"]}, "env is of type list"),
        ({"env": {"A": 1}}, r"env\['A'\] is of type int"),
        ({"env": {"A=B": ""}}, "holds '='"),
        ({"stdin": 3}, "stdin is of type int"),
        *(({"timeout": timeout}, "timeout is") for timeout in (0, -1, "1", float("nan"), float("inf"))),
    ],
)
def test_a_wrong_command_is_refused_by_name(wrong, said):
    right = {"line": "true", "cwd": None, "user": None, "env": None, "stdin": None, "timeout": None}
    with pytest.raises(SpecError, match=said):
        checks.command(**right | wrong)


def test_a_command_may_be_given_with_paths_numbers_and_text():
    request = checks.command(("cat", Path("/a")), Path("/b"), 0, {"A": ""}, "é", 1)
    assert request == messages.Exec(["cat", "/a"], "/b", "0", {"A": ""}, "é".encode(), 1)


async def test_setup_sees_its_files_and_only_the_reward_sees_the_others(fleet, given):
    files = {"setup_files": {"a": given / "small", "in": given / "folder"}, "reward_files": {"tests": given / "folder"}}
    async with fleet.rollout(**files) as rollout:
        assert (rollout.observation, rollout.logs) == ({"a": "1", "key": "2.000"}, ["set up"])
        (given / "folder/key").write_text("3")  # It has not left yet.
        for _ in range(2):
            with pytest.raises(WorkspaceError):
                await rollout.read("tests/key")
            assert (await rollout.reward())["key"] == 3


async def test_what_is_sent_after_a_reward_waits_for_its_files(fleet, given):
    async with fleet.rollout(reward_files={"tests": given / "folder"}) as rollout:
        first, _, second = await asyncio.gather(rollout.reward(), rollout.call("count"), rollout.reward())
    assert (first, second) == ({"key": 2, "calls": 0}, {"key": 2, "calls": 1})


async def test_commands_and_files_are_replayed_and_forked(fleet, given):
    files = {"setup_files": {"a": given / "small"}, "reward_files": {"tests/key": given / "small"}}
    async with fleet.rollout(**files) as rollout:
        await rollout.exec("cat a - > b", stdin="2")
        await rollout.reward()
        await kill_server(fleet, rollout)
        assert (await rollout.exec(["cat", "b"])).stdout == "12" and rollout.recoveries == 1
        async with rollout.fork() as twin:
            assert (twin.observation, (await twin.reward())["key"], await twin.read("b")) == ({"a": "1"}, 1, b"12")


async def test_a_command_with_another_output_is_not_replayed(fleet):
    async with fleet.rollout() as rollout:
        await rollout.exec("head -c 12 /dev/urandom | base64")
        await kill_server(fleet, rollout)
        with pytest.raises(RolloutLost, match="step 1, the command 'head -c 12"):
            await rollout.exec("true")


async def test_a_held_setup_that_fails_or_is_cancelled_gives_its_slot_back(fleet, given):
    files = {"a": given / "small"}
    with pytest.raises(RolloutLost, match="no such level"):
        await fleet.rollout({"fail": True}, setup_files=files)
    with pytest.raises(WorkspaceError):
        await fleet.rollout(setup_files={"../a": given / "small"})
    await status_is(fleet, busy=0)
    opening = asyncio.ensure_future(fleet.rollout({"stall": True}, setup_files=files))
    await eventually(lambda: "1 open" in repr(fleet))
    opening.cancel()
    await asyncio.wait([opening])
    assert "0 open" in repr(fleet)


@pytest.mark.slow
async def test_a_server_that_dies_in_a_held_setup_is_replaced_even_without_replay(rig, tmp_path, given):
    with Rig(tmp_path / "rig", rig.folder / "grader", servers_per_node=1) as plain:
        files = {"a": given / "small"}
        async with plain.connect() as fleet, fleet.rollout({"die_first": True}, setup_files=files) as rollout:
            assert (rollout.observation, rollout.recoveries) == ({"a": "1"}, 0)
            await kill_server(fleet, rollout)
            with pytest.raises(RolloutLost):
                await rollout.call("count")


async def test_a_trainer_token_runs_no_command_in_a_forked_box(rig):
    async with rig.connect(token=rig.token()) as fleet, fleet.rollout() as rollout:
        with pytest.raises(Unauthorized, match="admin"):
            await rollout.exec("touch ran")
        with pytest.raises(WorkspaceError):
            await rollout.read("ran")


def test_the_blocking_client_offers_the_same(rig, given):
    files = {"setup_files": {"in/a": given / "small"}, "reward_files": {"tests/key": given / "small"}}
    with sync.connect(rig.url, secret=rig.secret) as fleet, fleet.rollout(memory="1GB", **files) as rollout:
        done = rollout.exec("cat a -; echo $B >&2; exit 3", cwd="in", env={"B": "b"}, stdin=b"2", timeout=100)
        assert (done.stdout, done.stderr, done.exit_code, done.timed_out) == ("12", "b\n", 3, False)
        assert rollout.reward()["key"] == 1
        with pytest.raises(SpecError, match="not the reference"):
            fleet.rollout(image="Not An Image")


def test_http_gives_files_to_setup_and_to_the_reward(rig):
    api = Api(rig.url, rig.token())
    opened = api.ok("POST", "/v1/rollouts", {"hold_setup": True})
    one, holder = f"/v1/rollouts/{opened['id']}", Api(rig.url, opened["token"])
    api.ok("PUT", f"{one}/files/a", b"1")
    assert holder("POST", f"{one}/call", {"tool": "count"})[0] == 400
    assert holder("POST", f"{one}/setup")[0] == 403
    assert api.ok("POST", f"{one}/setup") == {"observation": {"a": "1"}}
    assert api("POST", f"{one}/setup")[0] == 400
    api.ok("PUT", f"{one}/files/tests/key?for_reward=1", b"2")
    assert holder("PUT", f"{one}/files/tests/key?for_reward=1", b"3")[0] == 403
    assert api("PUT", f"{one}/files/tests/key?for_reward=0", b"3")[0] == 400
    assert holder("GET", f"{one}/files/tests/key")[0] == 404
    assert holder.ok("POST", f"{one}/reward")["scores"]["key"] == 2
    api.ok("DELETE", one)


@pytest.mark.parametrize(
    ("route", "body", "said"),
    [
        ("", {"image": "Not An Image"}, "not the reference"),
        ("", {"image": "build@short"}, "not the key"),
        ("", {"cpus": 0}, "cpus"),
        ("", {"memory": 512}, "memory is 512"),
        ("/any/exec", {}, "command"),
        ("/any/exec", {"command": []}, "The command is"),
        ("/any/exec", {"command": "a", "user": -1}, "user is"),
        ("/any/exec", {"command": "a", "stdin": "a", "stdin_base64": "YQ=="}, "not both"),
        ("/any/exec", {"command": "a", "stdin_base64": "?"}, "base64"),
        ("/any/exec", {"command": "a", "by_admin": True}, "unknown field"),
    ],
)
def test_http_refuses_a_wrong_box_or_command_by_name(rig, route, body, said):
    status, reply = Api(rig.url, rig.token())("POST", f"/v1/rollouts{route}", body)
    assert status == 400 and said in reply["error"]["message"]
