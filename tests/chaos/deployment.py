"""The fleet under test: a controller, its nodes and its balancer, and a second balancer over the same nodes."""

import asyncio
import contextlib
import json
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import envfleet
from chaos import cloud
from chaos.network import PORT, Host
from chaos.processes import Server
from support import cli, eventually

NAME = "chaos"
NODES = 4
SERVERS_PER_NODE = 10
SLOTS = NODES * SERVERS_PER_NODE
LEASE_SECONDS = 60
PATIENCE_SECONDS = 300  # For anything that the fleet must do by itself, such as to replace a node.
_HERE = Path(__file__).parent


@dataclass
class Balancer:
    """One balancer, with the trainer's connection to it."""

    name: str
    host: Host  # Where its connections to the nodes come from.
    address: str  # Where the trainer reaches it.
    fleet: object  # What `envfleet.connect` gave.


class Deployment:
    """Starts and stops the fleet with the commands that a user would type, and says what state it is in."""

    def __init__(self, network, folder, settings, helpers=()):
        """`settings` are more keys for the fleet's spec. Every log ends up in `folder`.

        `helpers` are the pids of the run's own servers, which are no part of the fleet.
        """
        self.network, self.folder, self.helpers = network, folder, helpers
        self._spec_file = folder / "fleet.json"
        spec = {"name": NAME, "env": str(_HERE / "ledger"), "listen": f"127.0.0.1:{PORT}", "nodes": NODES}
        spec |= {"servers_per_node": SERVERS_PER_NODE, "lease_timeout": LEASE_SECONDS}
        self._spec_file.write_text(json.dumps(spec | settings))
        hosts = [network.add_host(f"host{number}") for number in range(1, NODES + 1)]
        self.cloud = cloud.Cloud(hosts, self._spec_file, folder)
        self._second_host = network.add_host("second")
        self._connections = contextlib.AsyncExitStack()
        self.first = self.second = self.second_server = None

    @property
    def balancers(self):
        return [self.first, self.second]

    async def start(self):
        await self.up()
        self.start_second_balancer()
        fleet = await self._connect(f"http://127.0.0.1:{PORT}")
        self.first = Balancer("first", self.network.home, "127.0.0.1", fleet)
        await eventually(lambda: self._second_host.run(f"ss --listening --tcp --no-header sport {PORT}"))
        fleet = await self._connect(self._second_host.url)
        self.second = Balancer("second", self._second_host, self._second_host.address, fleet)
        for host in self.cloud.hosts:
            await self.wait_until_serving(host)

    async def stop(self):
        """`envfleet down` has to end everything but the second balancer, which it does not know of."""
        await self._connections.aclose()
        await self.second_server.end(signal.SIGINT)
        # `down` deletes the logs of the controller and the first balancer. A second name keeps them to their last line.
        logs = list((self.folder / "home" / "fleets").rglob("*.log"))
        assert logs, "The controller's logs are not where they used to be."
        for log in logs:
            os.link(log, self.folder / log.name)
        await self._command("down", NAME)

    async def up(self):
        """Start the fleet, or give it a controller if it has lost its own."""
        await self._command("up", self._spec_file)

    def start_second_balancer(self):
        arguments = ["balancer", "--name", NAME, *(f"--node={host.url}" for host in self.cloud.hosts)]
        log = self.folder / "second-balancer.log"
        self.second_server = Server(self._second_host, arguments, self.cloud.secret, log)

    async def pid_of(self, role):
        """The pid of the "controller" or of the first "balancer". A new balancer takes a moment to learn the former."""

        async def reported():
            return (await self.first.fleet.status()).get(role)

        return (await eventually(reported, PATIENCE_SECONDS))["pid"]

    async def ready_node(self, balancer, host):
        """The id of the node on this host, if the balancer takes it to be ready, and otherwise None."""
        nodes = (await balancer.fleet.status())["nodes"]
        agent = self.cloud.agents.get(host)
        if agent is None or not agent.running():
            return None
        return next((node["id"] for node in nodes if node["pid"] == agent.pid and node["state"] == "ready"), None)

    async def wait_until_serving(self, host):
        """Wait until both balancers take the node on this host to be ready."""
        await eventually(lambda: self.ready_node(self.first, host), PATIENCE_SECONDS)
        await eventually(lambda: self.ready_node(self.second, host), PATIENCE_SECONDS)

    async def wait_until_missed(self, balancer, host):
        """Wait until this balancer has noticed that something is wrong with the node on this host."""

        async def missed():
            return not await self.ready_node(balancer, host)

        await eventually(missed, PATIENCE_SECONDS)

    def logged_tracebacks(self):
        """How many tracebacks each log has, for those that have any."""
        logs = sorted(self.folder.glob("*.log"))
        counts = {log.name: log.read_bytes().count(b"Traceback (most recent") for log in logs}
        return {name: count for name, count in counts.items() if count}

    async def _connect(self, url):
        return await self._connections.enter_async_context(envfleet.connect(url, secret=self.cloud.secret))

    async def _command(self, *arguments):
        path = os.pathsep.join(filter(None, [str(_HERE / "inject"), os.environ.get("PYTHONPATH")]))
        variables = {"PYTHONPATH": path, "CHAOS_CLOUD": cloud.URL, "ENVFLEET_HOME": str(self.folder / "home")}
        await asyncio.to_thread(cli, *arguments, env=os.environ | variables, timeout=PATIENCE_SECONDS)
