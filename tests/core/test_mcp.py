"""Folders of MCP servers."""

import json
import shutil
from pathlib import Path

import pytest

from core.helpers import sleeper
from envfleet import CallTimeout, RewardError, RolloutLost
from envfleet.wire import messages
from rig import Rig, ask
from support import eventually, until, write_files

RAW = (Path(__file__).parent / "servers" / "raw.py").read_text()
REVISIONS = ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"]
COUNTER = """
    import pathlib, random
    {imports}

    server = Server("counter")
    total = 0
    pathlib.Path("started-here").touch()

    @server.tool()
    def add(n: int) -> int:
        "Add n."
        global total
        total += n
        return total

    @server.tool()
    def boom() -> str:
        raise ValueError("boom")

    server.run()
"""


def config(**servers):
    return json.dumps({"mcpServers": servers})


def python_server(*args):
    return {"command": "python", "args": ["${{ sync_workdir }}/server.py", *args]}


async def test_every_revision_and_untidy_output(tmp_path):
    servers = {f"r{number}": python_server(revision) for number, revision in enumerate(REVISIONS)}
    wrapped = ["-c", 'python "$0" "$@"', "${{ sync_workdir }}/server.py", REVISIONS[0], "a b; $HOME"]
    servers["wrapped"] = {"command": "sh", "args": wrapped, "env": {"FLAVOUR": "${LEVEL}"}}
    env = write_files(tmp_path / "env", {"mcp.json": config(**servers), "server.py": RAW})
    with Rig(tmp_path, env, servers_per_node=1, envs={"LEVEL": "hard"}) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            assert len(await fleet.tools()) == 4 * len(servers)
            for name in servers:
                assert json.loads((await rollout.call(f"{name}_noisy")).text)["id"] == "mine"
            assert json.loads((await rollout.call("wrapped_about")).text) == [[REVISIONS[0], "a b; $HOME"], "hard"]
            assert (await rollout.call("about")).is_error
            log = (await ask(fleet, messages.FindRecord(rollout.id))).stderr
            assert "last words" in log and len(log) < 20_000
            with pytest.raises(RewardError, match="no reward_fn"):
                await rollout.reward("", "")
            command, running = sleeper()
            with pytest.raises(CallTimeout):
                await rollout.call("r4_hang", {"command": command}, timeout=2)
            await eventually(lambda: not running())
            with pytest.raises(RolloutLost, match="code 3"):
                await rollout.call("r4_exit")


@pytest.mark.parametrize("shared", [1, 3])
async def test_reward_functions(tmp_path, shared):
    rewards = """
        import asyncio

        def plain(completion, workspace, task):
            return (workspace / "answer").read_text() == completion == task["wanted"]

        async def through_a_tool(mcp_client, ground_truth, rollout_id, **extra):
            log_env(rollout_id, "asking")
            return len((await mcp_client.call_tool(extra["tool"], {})).content) == ground_truth

        async def forgiving(mcp_client, completion):
            try:
                await mcp_client.call_tool("exit" if completion == "kill" else "about", {})
            except Exception:
                return 0
            return 1 / len(completion)

        reward_functions = {"plain": plain, "tool": through_a_tool, "forgiving": forgiving}
        group_reward_functions = {"rank": lambda completions: [sorted(completions).index(c) for c in completions]}
    """
    files = {"mcp_config.yml": config(only=python_server(REVISIONS[2])), "server.py": RAW, "reward_fn.py": rewards}
    with Rig(tmp_path, write_files(tmp_path / "env", files), rollouts_per_server=shared) as rig:
        async with rig.connect() as fleet, fleet.rollout({"wanted": "42"}) as rollout, fleet.rollout() as other:
            await rollout.write("answer", "42")
            assert await rollout.reward("42", 1, {"tool": "about"}) == {"plain": 1, "tool": 1, "forgiving": 0.5}
            assert rollout.logs == ["asking"]
            with pytest.raises(RewardError, match="ZeroDivisionError") as caught:
                await rollout.reward("", 1, {"tool": "about"})
            assert caught.value.scores == {"plain": 0, "tool": 1}
            assert await fleet.group_reward([other, rollout], ["b", "a"], [0, 0]) == [{"rank": 1}, {"rank": 0}]
            with pytest.raises(RolloutLost):
                await rollout.reward("kill", 1, {"tool": "about"})


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"server.py": "import no_such_module"}, ["code 1", "No module named 'no_such_module'"]),
        ({"requirements.txt": "", "setup.sh": "echo broken step\r\nexit 9\r\n"}, ["setup.sh", "code 9", "broken step"]),
        ({"reward_fn.py": "reward_functions = []"}, ["reward_functions"]),
        ({"mcp_config.yaml": config(a={"command": "no-such-command"})}, ["'no-such-command'", "not found"]),
    ],
)
def test_a_broken_environment_fails_the_start_with_its_cause(tmp_path, files, words):
    good = {"mcp_config.yaml": config(a=python_server(REVISIONS[0])), "server.py": RAW}
    rig = Rig(tmp_path, write_files(tmp_path / "env", good | files), nodes=0)
    try:
        rig.start_node(wait=False)
        until(lambda: rig.nodes[0].poll() is not None)
    finally:
        rig.__exit__()
    assert rig.nodes[0].returncode != 0 and all(word in rig.log("n0") for word in words), rig.log("n0")


async def play_counter(rig):
    async with rig.connect() as fleet:
        assert (await fleet.status())["nodes"][0]["notes"] == []
        assert "Add n." in [tool.description for tool in await fleet.tools()]
        for _ in range(3):
            async with fleet.rollout() as rollout:
                assert [(await rollout.call("add", {"n": 2})).text for _ in range(2)] == ["2", "4"]
                for mistake in (("boom", {}), ("add", {"n": "x"}), ("nope", {})):
                    assert (await rollout.call(*mistake)).is_error
                assert await rollout.read("started-here") == b""
                assert await rollout.reward([{"role": "assistant", "content": "4"}], 4) == {"total": 1.0}


@pytest.mark.peer
async def test_a_benchmax_workdir_on_fastmcp_2_12(tmp_path):
    files = {
        "mcp_config.yaml": "mcpServers:\n  c:\n    command: python\n    args:\n      - ${{ sync_workdir }}/server.py\n",
        "server.py": COUNTER.format(imports="from fastmcp import FastMCP as Server"),
        "setup.sh": "#!/bin/bash\nuv pip install six==1.16.0\necho made > artefact\n",
        "reward_fn.py": """
            import six, yaml
            from fastmcp import Client
            from fastmcp.exceptions import ToolError
            from mcp.types import TextContent

            async def total(completion, ground_truth, mcp_client: Client, workspace, **kwargs):
                assert mcp_client.is_connected() and open("artefact").read() == "made\\n"
                try:
                    await mcp_client.call_tool("boom", {})
                except ToolError:
                    result = await mcp_client.call_tool("add", {"n": 0})
                    return isinstance(result.content[0], TextContent) and result.data == ground_truth

            reward_functions = {"total": total}
        """,
    }
    with Rig(tmp_path, write_files(tmp_path / "env", files), servers_per_node=2) as rig:
        await play_counter(rig)


@pytest.mark.peer
async def test_a_server_on_the_current_sdk(tmp_path):
    files = {
        "mcp_config.yaml": config(counter=python_server()),
        "server.py": COUNTER.format(imports="from mcp.server import MCPServer as Server"),
        "requirements.txt": "mcp>=2.3,<2.4",
        "reward_fn.py": """
            async def total(ground_truth, mcp_client):
                return (await mcp_client.call_tool("add", {"n": 0})).content[0].text == str(ground_truth)

            reward_functions = {"total": total}
        """,
    }
    with Rig(tmp_path, write_files(tmp_path / "env", files), servers_per_node=2) as rig:
        await play_counter(rig)


@pytest.mark.peer
@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js")
async def test_pasted_npx_and_uvx_servers(tmp_path):
    servers = {
        "files": {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-filesystem", "."]},
        "math": {"command": "uvx", "args": ["--with", "mcp<2", "--with", "pydantic<2.14", "mcp-server-calculator"]},
    }
    env = write_files(tmp_path / "env", {"mcp.json": config(**servers)})
    with Rig(tmp_path, env, servers_per_node=1) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            await rollout.write("in.txt", "from the trainer")
            assert (await rollout.call("files_read_text_file", {"path": "in.txt"})).text == "from the trainer"
            assert not (await rollout.call("files_write_file", {"path": "out.txt", "content": "é"})).is_error
            assert await rollout.read("out.txt") == "é".encode()
            assert (await rollout.call("math_calculate", {"expression": "6 * 7"})).text == "42"
