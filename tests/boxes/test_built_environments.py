"""The network of environments that install packages, and so cannot be built in a world with no package index."""

import asyncio
import socket

import pytest

from bench.meter import free_port
from boxes.helpers import ASK, SERVE, reaches
from boxes.world import Echo, TcpServer, serving
from core.helpers import require_sandbox
from rig import PROBE, Rig
from support import until, write_files

pytestmark = pytest.mark.slow


async def test_on_a_skypilot_node_only_the_services_of_setup_sh_are_reached(tmp_path, monkeypatch):
    monkeypatch.setenv("ENVFLEET_HOME", str(tmp_path / "home"))
    port = free_port()
    script = f"nohup python -m http.server --bind 127.0.0.1 {port} >/dev/null 2>&1 &"
    env = write_files(tmp_path / "env", {"environment.py": (PROBE / "environment.py").read_text(), "setup.sh": script})
    rig = Rig(tmp_path, env)
    rig.node_flags = ["--on-skypilot"]
    await asyncio.sleep(2)  # A process's start is known only to the second, and this one must count as older.
    with serving(TcpServer(("127.0.0.1", 0), Echo)) as older, rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            await require_sandbox(fleet)
            until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
            assert await reaches(rollout, "localhost", port) and not await reaches(rollout, "localhost", older)


async def test_a_reward_in_its_own_process_reaches_its_rollouts_server(tmp_path):
    files = {
        "mcp_config.yaml": "mcpServers: {tools: {command: python, args: [server.py]}}",
        "requirements.txt": "mcp<2",
        "server.py": f"""
from mcp.server.fastmcp import FastMCP
app = FastMCP("tools")
@app.tool()
def serve(word: str) -> str:
    exec({SERVE!r}.format(word=word, host="127.0.0.1"), {{}})
    return "serving"
app.run()
""",
        "reward_fn.py": f"""
def own(completion, ground_truth, **extra):
    exec({ASK!r}, scope := {{}})
    return float(scope["result"] == ground_truth)
reward_functions = {{"own": own}}
""",
    }
    with Rig(tmp_path, write_files(tmp_path / "env", files), servers_per_node=2) as rig:
        async with rig.connect() as fleet, fleet.rollout() as ann, fleet.rollout() as bob:
            await require_sandbox(fleet)
            await ann.call("serve", {"word": "ann"}), await bob.call("serve", {"word": "bob"})
            assert [await ann.reward("", "ann"), await bob.reward("", "bob")] == [{"own": 1}] * 2
