"""A fleet with snapshots whose nodes a test can kill and bring back, and a witness of what its rollouts run."""

import asyncio
import contextlib
import http.server
import threading
from collections import defaultdict
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from envfleet.system import tree
from rig import Rig, port_of
from support import eventually

NOTES = Path(__file__).with_name("notes")


class Witness(http.server.ThreadingHTTPServer):
    """`ran` lists what rollouts have told it. One that tells a name in `held` waits until that is let go."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Told)
        self.ran, self.held = [], defaultdict(threading.Event)
        self.task = {"witness": f"http://127.0.0.1:{self.server_port}"}
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, *_):
        """Its callers are often killed."""

    async def start_held(self, name, call):
        """The task of a call that has begun, and now waits in `name`."""
        self.held[name].clear()
        before, running = self.ran.count(name), asyncio.ensure_future(call)
        await eventually(lambda: self.ran.count(name) > before)
        return running

    def let_go(self, name):
        self.held.pop(name).set()


class _Told(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        held = self.server.held.get(name := self.path[1:])
        self.server.ran.append(name)
        if held is not None:
            held.wait(120)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


class SnapshotRig(Rig):
    def __init__(self, folder, env=NOTES, nodes=2, **spec):
        self.witness = Witness()
        super().__init__(folder, env, nodes, recovery="snapshot", node_ports=[self.witness.server_port], **spec)
        self.store = self.folder / "store"

    def __exit__(self, *details):
        self.witness.shutdown()
        self.witness.server_close()
        super().__exit__(*details)

    def start_balancer(self, *args, nodes=None):
        return super().start_balancer("--dir", self.store, *args, nodes=nodes)

    def kill(self, *names):
        """Kill these nodes, and lose their disks."""
        for name in names:
            self.node(name).kill()
        for name in names:
            self.node(name).wait()
            tree.remove(str(self.folder / name))

    def node(self, name):
        return self.nodes[int(name[1:])]

    def revive(self):
        """Start a node at the address of each that has ended."""
        for number, node in enumerate(self.nodes):
            if node.poll() is not None:
                self.start_node("--port", port_of(self.node_urls[number]), name=f"n{number}")
                self.nodes[number] = self.nodes.pop()

    def stored(self):
        return sum(file.stat().st_size for file in self.store.glob("*.sqlite*") if file.exists())

    @contextlib.asynccontextmanager
    async def http(self, token=None):
        headers = {"Authorization": f"Bearer {token or self.token('admin')}"}
        async with aiohttp.ClientSession(self.url, headers=headers) as session:
            yield session

    async def counts(self):
        """The metrics' outcomes that are not 0, and their recoveries."""
        async with self.http() as http, http.get("/metrics") as response:
            samples = [
                each for family in text_string_to_metric_families(await response.text()) for each in family.samples
            ]
        counts = {
            each.labels["outcome"]: each.value for each in samples if each.name == "envfleet_rollouts_ended_total"
        }
        counts["recovered"] = next(each.value for each in samples if each.name == "envfleet_rollouts_recovered_total")
        return {name: count for name, count in counts.items() if count}
