"""What a rollout can reach, and what it cannot."""

import asyncio
import socket
import subprocess
import sys

import pytest

from boxes.world import FAR, METADATA, NODE, Echo, TcpServer, serving, world
from core.helpers import as_user, python, require_sandbox
from rig import PROBE, Rig, port_of
from support import until, write_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="namespaces need Linux")
NAMED_PORT = 9200
SERVE = """
import socket, threading
def serve(listener):
    while True:
        with listener.accept()[0] as client:
            client.sendall({word!r}.encode())
threading.Thread(target=serve, args=[socket.create_server(({host!r}, 8000))], daemon=True).start()
"""
ASK = "import socket\nwith socket.create_connection(('localhost', 8000)) as link: result = link.recv(99).decode()"
SERVICE = "import socket, sys; held = socket.create_server(('0.0.0.0', {})); print(flush=True); sys.stdin.read()"


async def reaches(rollout, host, port):
    return await python(rollout, f"import socket; result = socket.socket().connect_ex(({host!r}, {port}))") == 0


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    with world(tmp_path_factory.mktemp("world")) as prefix:
        yield prefix


@pytest.fixture(scope="module", params=["root", pytest.param("not root", marks=pytest.mark.slow)])
def rig(request, prefix, tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("rig"), PROBE, servers_per_node=4, node_ports=[NAMED_PORT])
    rig.prefix = prefix + (as_user("--map-user=1000", "--map-group=1000") if request.param == "not root" else [])
    with rig:
        yield rig


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
async def test_rollouts_and_their_forks_bind_one_port_and_each_reaches_its_own(rig, host):
    async with rig.connect() as fleet, fleet.rollout() as ann, fleet.rollout() as bob, bob.fork() as twin:
        await require_sandbox(fleet)
        rollouts = {"ann": ann, "bob": bob, "twin": twin}
        for word, rollout in rollouts.items():
            assert not await reaches(rollout, "127.0.0.1", 8000)
            await python(rollout, SERVE.format(word=word, host=host))
        for _ in range(2):
            assert [await python(rollout, ASK) for rollout in rollouts.values()] == list(rollouts)
        assert socket.socket().connect_ex(("127.0.0.1", 8000)) != 0


async def test_the_internet_is_reached_by_name_and_its_bytes_arrive_whole(rig):
    code = """
import os, socket, threading
sent, result = os.urandom(3_000_000), []
def talk():
    with socket.create_connection(("packages.example", 80)) as link:
        threading.Thread(target=lambda: (link.sendall(sent), link.shutdown(socket.SHUT_WR))).start()
        result.append([link.getpeername()[0], link.makefile("rb").read() == sent])
threads = [threading.Thread(target=talk) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
"""
    async with rig.connect() as fleet, fleet.rollout() as rollout, rollout.fork() as twin:
        assert await asyncio.gather(python(rollout, code), python(twin, code)) == [[[FAR, True]] * 4] * 2
        assert not await reaches(rollout, FAR, 81)


async def test_of_the_node_only_the_users_loopback_services_and_named_ports_are_reached(rig):
    with (
        serving(TcpServer(("0.0.0.0", 0), Echo)) as users,
        serving(TcpServer(("0.0.0.0", NAMED_PORT), Echo)),
        serving(TcpServer(("0.0.0.0", 46590), Echo)),
        subprocess.Popen(
            ["ray::IDLE", "-c", SERVICE.format(10002)],
            executable=sys.executable,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as worker,
    ):
        worker.stdout.readline()
        allowed = [("localhost", users), ("127.0.0.1", NAMED_PORT), (NODE, NAMED_PORT)]
        fleets_own = [("127.0.0.1", int(port_of(url))) for url in (rig.url, *rig.node_urls)]
        refused = [(NODE, users), (METADATA, 80), ("127.0.0.1", 46590), ("127.0.0.1", 10002), *fleets_own]
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            for address in allowed + refused:
                socket.create_connection(address).close()
                assert await reaches(rollout, *address) == (address in allowed), address


async def test_a_rollouts_own_server_comes_before_the_nodes_and_is_not_left_to_the_next(rig):
    with serving(TcpServer(("127.0.0.1", 8000), Echo)):
        async with rig.connect() as fleet:
            for _ in range(6):
                async with fleet.rollout() as rollout:
                    assert await reaches(rollout, "127.0.0.1", 8000)
                    await python(rollout, SERVE.format(word="own", host="127.0.0.1"))
                    assert await python(rollout, ASK) == "own"


async def test_datagrams_stay_in_their_box(rig):
    bind = "import socket; own = socket.socket(type=socket.SOCK_DGRAM); own.bind(('127.0.0.1', 8000))"
    send = "socket.socket(type=socket.SOCK_DGRAM).sendto({!r}, ('127.0.0.1', 8000)); result = own.recv(9).decode()"
    async with rig.connect() as fleet, fleet.rollout() as ann, fleet.rollout() as bob:
        await python(ann, bind), await python(bob, bind)
        assert [await python(ann, send.format(b"ann")), await python(bob, send.format(b"bob"))] == ["ann", "bob"]


@pytest.mark.slow
async def test_network_host_is_the_nodes(prefix, tmp_path):
    with Rig(tmp_path, PROBE, network="host") as rig:
        async with rig.connect() as fleet, fleet.rollout() as ann, fleet.rollout() as bob:
            await python(ann, SERVE.format(word="ann", host="127.0.0.1"))
            assert await python(bob, ASK) == "ann"
            assert (await fleet.status())["nodes"][0]["sandbox"]["own_network"] is False


@pytest.mark.slow
async def test_on_a_skypilot_node_only_the_services_of_setup_sh_are_reached(prefix, tmp_path, monkeypatch):
    monkeypatch.setenv("ENVFLEET_HOME", str(tmp_path / "home"))
    script = "nohup python -m http.server --bind 127.0.0.1 8123 >/dev/null 2>&1 &"
    env = write_files(tmp_path / "env", {"environment.py": (PROBE / "environment.py").read_text(), "setup.sh": script})
    rig = Rig(tmp_path, env)
    rig.node_flags = ["--on-skypilot"]
    await asyncio.sleep(2)  # A process's start is known only to the second, and this one must count as older.
    with serving(TcpServer(("127.0.0.1", 0), Echo)) as older, rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            until(lambda: socket.socket().connect_ex(("127.0.0.1", 8123)) == 0)
            assert await reaches(rollout, "localhost", 8123) and not await reaches(rollout, "localhost", older)


@pytest.mark.slow
async def test_a_reward_in_its_own_process_reaches_its_rollouts_server(prefix, tmp_path):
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
reward_functions = [own]
""",
    }
    with Rig(tmp_path, write_files(tmp_path / "env", files), servers_per_node=2) as rig:
        async with rig.connect() as fleet, fleet.rollout() as ann, fleet.rollout() as bob:
            await ann.call("serve", {"word": "ann"}), await bob.call("serve", {"word": "bob"})
            assert [await ann.reward("", "ann"), await bob.reward("", "bob")] == [{"own": 1}] * 2


@pytest.mark.slow
async def test_without_a_tun_device_auto_says_so_and_required_stops(prefix, tmp_path):
    auto, required = Rig(tmp_path / "a", PROBE), Rig(tmp_path / "r", PROBE, sandbox="required")
    auto.prefix = required.prefix = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none /dev/net && exec "$@"', "sh"]
    with auto, required:
        async with auto.connect() as fleet, fleet.rollout() as rollout:
            node = (await fleet.status())["nodes"][0]
            assert await reaches(rollout, FAR, 80)
        assert node["sandbox"]["own_network"] is False and "share the node's ports" in node["notes"][0]
        until(lambda: required.nodes[0].poll() is not None)
        assert "a network for each rollout" in required.log("n0")
