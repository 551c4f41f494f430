"""Real nodes and a real balancer, with no controller, for tests that need to reach the processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from envfleet import auth
from envfleet.client import Fleet
from envfleet.client.admin import Admin
from envfleet.client.connection import Connection
from envfleet.wire.endpoint import Endpoint
from support import eventually, until

PROBE = Path(__file__).parent / "core" / "probe"


class Rig:
    def __init__(self, folder, env, nodes=1, **spec):
        self.folder, self.secret = Path(folder), auth.new_secret()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.spec = self.folder / "rig.yaml"
        self.spec.write_text(json.dumps({"name": "rig", "env": str(env), **spec}))
        self.nodes, self.node_urls, self._count, self._started = [], [], nodes, []
        self.prefix, self.node_flags = [], []

    def __enter__(self):
        try:
            for _ in range(self._count):
                self.start_node(*self.node_flags, wait=False)
            self.node_urls = [self._url(f"n{number}", node) for number, node in enumerate(self.nodes)]
            self.balancer, self.url = self.start_balancer()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.send_signal(signal.SIGCONT)
            process.send_signal(signal.SIGINT)
        for process in self._started:
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def start_node(self, *args, name=None, wait=True):
        name = name or f"n{len(self.nodes)}"
        self.nodes.append(self._start(name, "node", self.spec, "--id", name, "--dir", self.folder / name, *args))
        return self._url(name, self.nodes[-1]) if wait else None

    def start_balancer(self, *args, nodes=None):
        name = f"balancer{len(self._started)}"
        listed = [word for url in nodes or self.node_urls for word in ("--node", url)]
        process = self._start(name, "balancer", *listed, *args)
        return process, self._url(name, process)

    def restart_balancer(self):
        self.balancer.kill()
        self.balancer.wait()
        self.balancer, _ = self.start_balancer("--port", port_of(self.url))

    def token(self, scope="trainer", rollout=""):
        return auth.mint(self.secret, scope, 3600, rollout=rollout)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    @contextlib.asynccontextmanager
    async def connect(self, url=None, ready=True, **credentials):
        fleet = Fleet(await Connection.to(Endpoint(url or self.url, **(credentials or {"secret": self.secret}))))

        async def serving():
            nodes = (await fleet.status())["nodes"]
            assert not [node for node in nodes if node["state"] == "failed"], nodes
            assert any(node.poll() is None for node in self.nodes), self.log("n0")
            return sum(node["state"] == "ready" for node in nodes) >= min(len(nodes), self.alive)

        try:
            if ready:
                await eventually(serving, 280)
            yield fleet
        finally:
            await fleet.close()

    @property
    def alive(self):
        return sum(node.poll() is None for node in self.nodes)

    def _start(self, name, *args):
        (self.folder / f"{name}.port").unlink(missing_ok=True)
        command = [sys.executable, "-m", "envfleet", *args, "--port-file", self.folder / f"{name}.port"]
        with open(self.folder / f"{name}.log", "a") as log:
            process = subprocess.Popen(
                [*self.prefix, *map(str, command), "--owner", str(os.getpid())],
                env=os.environ | {auth.SECRET_VARIABLE: self.secret},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._started.append(process)
        return process

    def _url(self, name, process):
        file = self.folder / f"{name}.port"
        until(lambda: file.exists() or process.poll() is not None, 280)
        assert file.exists(), self.log(name)
        return f"http://127.0.0.1:{file.read_text()}"


def ask(fleet, request, target=""):
    """Send one of the protocol's requests, past the client's own rules."""
    return Admin(fleet).connection.request(request, target)


def port_of(url):
    return url.rpartition(":")[2]
