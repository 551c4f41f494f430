"""What the tests of the fleet's guarantees share."""

import asyncio
import contextlib
import json
import socket
from pathlib import Path

from core.helpers import Relay
from fronts.helpers import Api, ready
from rig import Rig
from support import eventually

AWKWARD, HANDMADE = Path(__file__).parent / "awkward", Path(__file__).parent / "handmade"
HALF = "\ud83d"  # Of an emoji.
OPEN = "/v1/rollouts"


@contextlib.contextmanager
def serving(folder, env, **spec):
    """A rig whose nodes are all ready. Its leases outlast any test, unless the spec says otherwise."""
    with Rig(folder, env, **{"lease_timeout": 600, **spec}) as rig:
        ready(rig)
        yield rig


def api_of(rig, url=None):
    return Api(url or rig.url, rig.token())


def call(api, rollout, tool, **args):
    """The status and the body of a call over HTTP."""
    return api("POST", f"{OPEN}/{rollout}/call", {"tool": tool, "args": args})


def mcp_call(url, tool, **args):
    """The JSON-RPC reply from a rollout's MCP endpoint."""
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": args}}
    return Api(url, "").ok("POST", "", request)


def reply_line(**fields):
    """What the handmade server's `reply_with` is to answer."""
    return json.dumps({"jsonrpc": "2.0", "id": "ID", **fields})


def kill_server(rig, rollout):
    """Over HTTP, so that the call is not part of what the Python client replays."""
    status, body = call(api_of(rig), rollout, "die")
    assert (status, body["error"]["reason"]) == (410, "server_died")


async def node_is(api, state):
    """Wait until a balancer says so of its first node."""

    async def says_so():
        return (await asyncio.to_thread(api.ok, "GET", "/v1/status"))["nodes"][0]["state"] == state

    await eventually(says_so)


class RefusingRelay(Relay):
    """A relay that can refuse connections for a while. Its port stays bound meanwhile, so nothing else gets it."""

    async def __aenter__(self):
        self._holder = socket.socket()
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._holder.bind(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._holder.getsockname()[1]}"
        await self.accept()
        return self

    async def __aexit__(self, *_):
        self.refuse()
        self._holder.close()

    async def accept(self):
        self._server = await asyncio.start_server(self._serve, *self._holder.getsockname(), reuse_port=True)

    def refuse(self):
        self._server.close()
        self.cut()
