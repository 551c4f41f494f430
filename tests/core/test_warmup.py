"""An MCP server whose libraries were warmed up in the fork server does what one that starts plainly does."""

import asyncio
import json

import pytest

from envfleet.wire import messages
from rig import Rig, ask
from support import write_files

pytestmark = pytest.mark.peer

FASTMCP_2 = ("fastmcp~=2.12.0\npydantic<2.14", "from fastmcp import FastMCP as Server")
LIBRARIES = {
    "fastmcp 2.12": FASTMCP_2,
    "fastmcp 3": ("fastmcp>=3,<4", "from fastmcp import FastMCP as Server"),
    "mcp 1": ("mcp<2\npydantic<2.14", "from mcp.server.fastmcp import FastMCP as Server"),
    "mcp 2": ("mcp>=2.3,<2.4", "from mcp.server import MCPServer as Server"),
}
SERVER = """
    import asyncio, json, logging, os, sys, threading
    {imports}
    import anyio

    at_start = {{
        "threads": threading.active_count(),
        "log handlers": len(logging.root.handlers),
        "has a loop": not asyncio.get_event_loop().is_closed(),
        "file": type(anyio.wrap_file(sys.stderr)).__name__,
    }}
    {before}
    server = Server("tested")

    @server.tool()
    def found() -> str:
        return json.dumps(at_start)

    @server.tool()
    def evaluate(code: str) -> str:
        return json.dumps(eval(code))

    @server.tool()
    async def repeat(text: str, times: int = 1) -> str:
        return text * times

    server.run()
"""
CALLS = [
    ("found", {}),
    ("repeat", {"text": "é\n\U0001f600", "times": 2}),
    ("repeat", {"text": "x", "times": 2**20}),
    ("repeat", {"text": 1}),
    ("repeat", {}),
    ("evaluate", {"code": "1 / 0"}),
    ("count", {"text": "a tool of the sample server"}),
]


def both_ways(folder, requirements, imports, before=""):
    """A folder with the same server twice. One that a shell starts is not forked from its libraries."""
    script = "${{ sync_workdir }}/server.py"
    servers = {
        "warm": {"command": "python", "args": [script]},
        "cold": {"command": "sh", "args": ["-c", 'exec python "$0"', script]},
    }
    files = {
        "mcp.json": json.dumps({"mcpServers": servers}),
        "server.py": SERVER.format(imports=imports, before=before),
        "requirements.txt": requirements,
    }
    envs = {"FASTMCP_CHECK_FOR_UPDATES": "off"}
    return Rig(folder, write_files(folder / "env", files), servers_per_node=1, envs=envs)


async def evaluate(rollout, code):
    """What the warm server and the cold one make of this."""
    return [json.loads((await rollout.call(f"{way}_evaluate", {"code": code})).text) for way in ("warm", "cold")]


async def answers(rollout, way):
    results = await asyncio.gather(*(rollout.call(f"{way}_{tool}", args) for tool, args in CALLS))
    return [(result.is_error, result.content, result.structured) for result in results]


@pytest.mark.parametrize("name", LIBRARIES)
async def test_a_warm_server_answers_as_a_cold_one_does(tmp_path, name):
    with both_ways(tmp_path, *LIBRARIES[name]) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            assert (await fleet.status())["nodes"][0]["notes"] == []
            assert await evaluate(rollout, "sys.modules['mcp.server.stdio'].anyio is anyio") == [False, True]
            warm = await answers(rollout, "warm")
            assert warm == await answers(rollout, "cold")
            assert [is_error for is_error, *_ in warm] == [False] * 3 + [True] * 4


@pytest.mark.parametrize(
    ("before", "port", "made_ahead"),
    [
        ("", 8000, True),
        ("import fastmcp; fastmcp.settings.port = 1234", 1234, False),
        ("import functools; Server = functools.partial(Server, port=1234)", 1234, False),
        ("Server('first').settings.port = 1234", 8000, False),
    ],
)
async def test_each_fastmcp_server_has_the_settings_that_it_would_have_made(tmp_path, before, port, made_ahead):
    count = (
        "import fastmcp.server.server as module; made = []; real = module.Settings; "
        "module.Settings = lambda **values: made.append(1) or real(**values); "
    )
    with both_ways(tmp_path, *FASTMCP_2, count + before) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            warm, cold = await evaluate(rollout, "server.settings.model_dump(mode='json')")
            assert warm == cold and warm["port"] == port
            assert await evaluate(rollout, "not made") == [made_ahead, False]


async def test_fastmcp_still_logs_its_start_and_its_errors(tmp_path):
    with both_ways(tmp_path, *FASTMCP_2) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            await rollout.call("warm_evaluate", {"code": "sys.modules['fastmcp.server.server'].logger.error('oh no')"})
            log = (await ask(fleet, messages.FindRecord(rollout.id))).stderr
            assert "INFO Starting MCP server 'tested' with transport 'stdio'\n" in log and "oh no" in log
