"""Where the controller gets its nodes. `inject/chaos_provider.py` is the other side."""

import asyncio
import contextlib
import signal

from aiohttp import web

from chaos.processes import Server

_PORT = 7001
URL = f"http://127.0.0.1:{_PORT}"


class Cloud:
    """An HTTP service that starts and ends a node's agent on a host, when the controller asks and never otherwise.

    A replacement gets the host, and so the address, of the node that it replaces. The second balancer, which is given
    addresses once, finds it there.
    """

    def __init__(self, hosts, spec_file, folder):
        self.hosts = hosts
        self.agents = {}  # By host.
        self.secret = None  # The fleet's, as the controller gives it to its nodes.
        self.launched = 0
        self.found_dead = 0  # Agents that ended though nobody told them to.
        self._host_of = {}  # By the controller's name for the node.
        self._spec_file, self._folder = spec_file, folder

    @contextlib.asynccontextmanager
    async def serving(self):
        app = web.Application()
        app.router.add_post("/launch/{node}", self._launch)
        app.router.add_post("/failure/{node}", self._failure)
        app.router.add_post("/remove/{node}", self._remove)
        runner = web.AppRunner(app)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", _PORT).start()
            yield
        finally:
            await runner.cleanup()

    def folder_of(self, host):
        return self._folder / host.name

    async def _launch(self, request):
        """Answers with the node's address, or with null while every host is taken."""
        node = request.match_info["node"]
        self.secret = (await request.json())["secret"]
        host = next((host for host in self.hosts if host not in self.agents), None)
        if host is None:
            return web.json_response(None)
        arguments = ["node", self._spec_file, "--id", node, "--dir", self.folder_of(host)]
        self.agents[host] = Server(host, arguments, self.secret, self._folder / f"{host.name}.log")
        self._host_of[node] = host
        self.launched += 1
        return web.json_response(host.url)

    async def _failure(self, request):
        host = self._host_of.get(request.match_info["node"])
        running = host is not None and self.agents[host].running()
        return web.json_response(None if running else "Its agent has ended.")

    async def _remove(self, request):
        node = request.match_info["node"]
        if host := self._host_of.get(node):
            agent = self.agents[host]
            if not agent.running() and not agent.told_to_end:
                self.found_dead += 1
            try:
                await asyncio.wait_for(agent.end(signal.SIGINT), 60)
            except TimeoutError:
                await agent.end(signal.SIGKILL)
            if self._host_of.pop(node, None):  # A new controller may have asked again meanwhile.
                del self.agents[host]
        return web.json_response(None)
