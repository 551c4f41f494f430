"""An environment can say that it has failed. The trainer hears of it, the model does not, and nothing is scored."""

import json

import pytest

import envfleet
from envfleet import FleetError
from envfleet.adapters.benchmax import FleetEnv
from guarantees.helpers import AWKWARD, OPEN, api_of, call, mcp_call, reply_line, serving
from support import cli, write_files

SAID = "The database is down."
MARK = {"envfleet/fault": SAID}
# What is raised, and the class and the reason that the trainer gets.
RAISED = [
    ({"kind": "FleetError"}, "FleetError", "environment"),
    ({"kind": "CallTimeout"}, "CallTimeout", "environment"),
    ({"kind": "LaunchError"}, "LaunchError", "environment"),
    ({"kind": "DatabaseDown"}, "LimitExceeded", "environment"),
    ({"kind": "FleetError", "reason": "database"}, "FleetError", "database"),
]
each_fault = pytest.mark.parametrize(
    ("raised", "kind", "reason"), RAISED, ids=["-".join(raised.values()) for raised, *_ in RAISED]
)
MARKED = {
    "result": reply_line(result={"content": [], "_meta": MARK}),
    "block": reply_line(result={"content": [{"type": "text", "text": "sorry", "_meta": MARK}], "isError": True}),
    "error": reply_line(error={"code": -32603, "message": "sorry", "data": MARK}),
}
each_mark = pytest.mark.parametrize("line", MARKED.values(), ids=MARKED)
ASYNC_SETUP = """
    import asyncio
    import envfleet

    async def connect():
        raise envfleet.WorkspaceError("The database is down.")

    class Env(envfleet.Environment):
        async def setup(self, task):
            if task["how"] == "awaited":
                await connect()
            async with asyncio.TaskGroup() as group:
                group.create_task(connect())
"""
SDK_SERVER = """
    from mcp.types import TextContent
    {imports}

    server = Server("database")

    @server.tool()
    def query(sql: str):
        if sql == "down":
            return TextContent(type="text", text="", _meta={{"envfleet/fault": "The database is down."}})
        return "1 row"

    server.run()
"""


def facts(error):
    return type(error), error.reason, error.message


async def assert_ended(rollout):
    with pytest.raises(FleetError):
        await rollout.reward("", "")
    assert not rollout.recoveries


@each_fault
@pytest.mark.parametrize("tool", ["fail", "async_fail", "fail_in_group"])
async def test_a_tools_fault_reaches_the_trainer_and_ends_the_rollout(fleet, tool, raised, kind, reason):
    async with fleet.rollout() as rollout:
        with pytest.raises(FleetError) as caught:
            await rollout.call(tool, raised)
        assert facts(caught.value) == (getattr(envfleet, kind), reason, SAID)
        await assert_ended(rollout)


@each_fault
async def test_a_setups_fault_reaches_the_trainer(fleet, raised, kind, reason):
    with pytest.raises(FleetError) as caught:
        await fleet.rollout({"fault": raised})
    assert facts(caught.value) == (getattr(envfleet, kind), reason, SAID)


@pytest.fixture(scope="module")
def async_rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("async")
    env = write_files(folder / "env", {"environment.py": ASYNC_SETUP})
    with serving(folder, env, servers_per_node=1, rollouts_per_server=2) as rig:
        yield rig


@pytest.mark.parametrize("how", ["awaited", "in a task group"])
async def test_an_async_setups_fault_reaches_the_trainer(async_rig, how):
    async with async_rig.connect() as fleet:
        with pytest.raises(FleetError) as caught:
            await fleet.rollout({"how": how})
    assert facts(caught.value) == (envfleet.WorkspaceError, "environment", SAID)


@each_fault
def test_over_http_a_tools_fault_is_an_error_and_ends_the_rollout(api, raised, kind, reason):
    rollout = api.ok("POST", OPEN, {})["id"]
    status, body = call(api, rollout, "fail", **raised)
    assert status >= 400 and (body["error"]["type"], body["error"]["reason"]) == (kind, reason)
    status, body = api("POST", f"{OPEN}/{rollout}/reward", {})
    assert status >= 400 and list(body) == ["error"]


@each_fault
def test_over_http_a_setups_fault_is_an_error(api, raised, kind, reason):
    status, body = api("POST", OPEN, {"task": {"fault": raised}})
    assert status >= 400 and (body["error"]["type"], body["error"]["reason"]) == (kind, reason)


@each_fault
async def test_at_the_mcp_url_a_tools_fault_is_no_result_and_ends_the_rollout(fleet, raised, kind, reason):
    async with fleet.rollout() as rollout:
        reply = mcp_call(rollout.mcp_url, "fail", **raised)
        assert "result" not in reply
        assert (reply["error"]["data"]["type"], reply["error"]["data"]["reason"]) == (kind, reason)
        await assert_ended(rollout)


@pytest.mark.parametrize("number", range(len(RAISED)), ids=["-".join(raised.values()) for raised, *_ in RAISED])
def test_through_openreward_a_tools_fault_ends_the_session_unscored(api, number):
    session = {"X_Session_ID": f"fault-{number}"}
    api.ok("POST", "/create", {"task_spec": {"ground_truth": ""}}, **session)
    stream = api.ok("POST", "/call", {"name": "fail", "input": RAISED[number][0]}, **session).decode()
    # Its client hands an `error` event to the model, as the tool's own failure.
    assert [line for line in stream.splitlines() if line.startswith("event:")] == ["event: task_id"]
    assert api("POST", "/call", {"name": "final_answer", "input": {"message": ""}}, **session)[0] == 410


def test_through_openreward_a_setups_fault_fails_the_session(api):
    body = {"task_spec": {"task": {"fault": {"kind": "FleetError"}}}}
    status, reply = api("POST", "/create", body, X_Session_ID="fault-in-setup")
    assert status == 410 and SAID in reply["detail"]


def test_run_fails_only_the_tasks_whose_environment_failed(rig, tmp_path, monkeypatch):
    monkeypatch.setenv("ENVFLEET_TOKEN", rig.token())
    good = {"calls": [{"tool": "append", "args": {"item": "a"}}], "ground_truth": "a"}
    kinds = ["FleetError", "LaunchError", "Unauthorized", "SpecError"]
    tasks = [{"id": f"tool {kind}", "calls": [{"tool": "fail", "args": {"kind": kind}}]} for kind in kinds]
    tasks += [{"id": f"setup {kind}", "task": {"fault": {"kind": kind}}, **good} for kind in kinds]
    failing = [task["id"] for task in tasks]
    tasks += [{"id": f"good {number}", **good} for number in range(8)]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    command = ["run", rig.url, "--tasks", "tasks.jsonl", "--out", "out.jsonl"]
    done = cli(*command, cwd=tmp_path, check=False)
    assert done.returncode == 3, done.stderr
    lines = {line["id"]: line for line in map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())}
    for name in failing:
        line = lines.pop(name)
        assert (line["rewards"], line["error"]["reason"]) == (None, "environment")
        assert SAID not in json.dumps(line["transcript"])
    assert [line["rewards"] for line in lines.values()] == [{"match": 1.0}] * 8


@each_mark
async def test_an_mcp_servers_fault_reaches_the_trainer_and_ends_the_rollout(mcp_fleet, line):
    async with mcp_fleet.rollout() as rollout:
        with pytest.raises(FleetError) as caught:
            await rollout.call("reply_with", {"line": line})
        assert facts(caught.value) == (FleetError, "environment", SAID)
        await assert_ended(rollout)


async def test_a_mark_with_no_message_is_a_fault(mcp_fleet):
    result = {"content": [{"type": "text", "text": "ok"}], "_meta": {"envfleet/fault": ""}}
    async with mcp_fleet.rollout() as rollout:
        with pytest.raises(FleetError, match="reported a fault"):
            await rollout.call("reply_with", {"line": reply_line(result=result)})


async def test_text_that_looks_like_the_mark_is_no_fault(mcp_fleet):
    result = {"content": [{"type": "text", "text": json.dumps({"_meta": MARK})}], "structuredContent": {"_meta": MARK}}
    async with mcp_fleet.rollout() as rollout:
        assert SAID in (await rollout.call("reply_with", {"line": reply_line(result=result)})).text


@each_mark
async def test_a_reward_function_that_catches_a_tools_fault_does_not_score(mcp_fleet, line):
    async with mcp_fleet.rollout() as rollout:
        assert await rollout.reward("call and forgive", reply_line(result={"content": []})) == {"passed": 0}
        with pytest.raises(FleetError) as caught:
            await rollout.reward("call and forgive", line)
    assert facts(caught.value) == (FleetError, "environment", SAID)


async def test_an_mcp_servers_internal_error_is_a_result_and_is_counted_apart(mcp_rig, mcp_fleet):
    async with mcp_fleet.rollout() as rollout:
        for code in (-32603, -32602, -32603):
            result = await rollout.call("reply_with", {"line": reply_line(error={"code": code, "message": "sorry"})})
            assert (result.text, result.is_error) == ("sorry", True)
        assert await rollout.reward() == {"passed": 1.0}
    lines = api_of(mcp_rig).ok("GET", "/metrics").decode().splitlines()
    assert sum(float(line.split()[-1]) for line in lines if line.startswith("envfleet_call_internal_errors_total")) == 2


@pytest.mark.peer
@pytest.mark.parametrize(
    ("imports", "files"),
    [
        pytest.param("from fastmcp import FastMCP as Server", {"setup.sh": "true"}, id="fastmcp 2.12"),
        pytest.param("from mcp.server import MCPServer as Server", {"requirements.txt": "mcp>=2.3,<2.4"}, id="mcp 2.3"),
    ],
)
async def test_a_server_on_a_real_sdk_can_report_a_fault(tmp_path, imports, files):
    config = {"mcpServers": {"database": {"command": "python", "args": ["${{ sync_workdir }}/server.py"]}}}
    files = {"mcp_config.yaml": json.dumps(config), "server.py": SDK_SERVER.format(imports=imports), **files}
    with serving(tmp_path, write_files(tmp_path / "env", files), servers_per_node=1) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            assert (await rollout.call("query", {"sql": "select"})).text == "1 row"
            with pytest.raises(FleetError) as caught:
                await rollout.call("query", {"sql": "down"})
    assert facts(caught.value) == (FleetError, "environment", SAID)


@pytest.mark.parametrize("kind", ["Unauthorized", "LaunchError", "SpecError", "FleetBusy"])
async def test_a_rewards_fault_is_not_taken_for_the_fleets(fleet, kind):
    async with fleet.rollout() as rollout:
        with pytest.raises(getattr(envfleet, kind)) as raised:
            await rollout.reward("fault", kind)
    assert raised.value.reason == "environment"


async def test_the_benchmax_adapter_scores_no_rollout_whose_call_met_a_fault(tmp_path):
    with serving(tmp_path, AWKWARD, call_timeout=1, servers_per_node=1) as rig:
        async with FleetEnv(rig.url, token=rig.token()) as env:
            await env.init_rollout("a")
            with pytest.raises(envfleet.CallTimeout):
                await env.run_tool("a", "sleep", seconds=1000)
            with pytest.raises(envfleet.CallTimeout):
                await env.compute_group_reward(["a"], [""], [""])
            with pytest.raises(envfleet.CallTimeout):
                await env.compute_reward("a", "", "")
