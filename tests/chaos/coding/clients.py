"""Three ways to drive a rollout: the Python client, plain HTTP, and MCP. None rebuilds a rollout by itself."""

import asyncio
import contextlib
import time
import uuid

import aiohttp

from chaos.deployment import PATIENCE_SECONDS
from envfleet import RolloutLost
from support import eventually


class PythonRollout:
    """A rollout of the Python client. The other two classes have the same methods."""

    def __init__(self, fleet):
        self._fleet, self._rollout = fleet, None

    async def open(self, image):
        self._rollout = await self._fleet.rollout(image=image)

    async def write(self, path, data):
        await self._rollout.write(path, data)

    async def call(self, tool, args):
        return (await self._rollout.call(tool, args)).text

    async def reward(self, ground_truth):
        return await self._rollout.reward("", ground_truth)

    async def close(self):
        await self._rollout.close()


class HttpRollout:
    """A rollout under /v1. A request with no reply is sent again, with the same Idempotency-Key."""

    def __init__(self, session):
        self._session, self._opened = session, None

    async def open(self, image):
        self._opened = await self._request("POST", "/v1/rollouts", json={"image": image} if image else {})

    async def write(self, path, data):
        await self._request("PUT", f"{self._path}/files/{path}", data=data)

    async def call(self, tool, args):
        return (await self._request("POST", f"{self._path}/call", json={"tool": tool, "args": args}))["text"]

    async def reward(self, ground_truth):
        body = {"completion": "", "ground_truth": ground_truth}
        return (await self._request("POST", f"{self._path}/reward", json=body))["scores"]

    async def close(self):
        await self._request("DELETE", self._path)

    @property
    def _path(self):
        return f"/v1/rollouts/{self._opened['id']}"

    async def _request(self, method, path, **body):
        headers = {"Idempotency-Key": str(uuid.uuid4())}

        async def send():
            async with self._session.request(method, path, headers=headers, **body) as response:
                reply = await response.json()
            if not response.ok:
                raise _error(reply["error"])
            return reply

        return await _repeating(send)


class McpRollout(HttpRollout):
    """A rollout whose tools are called over MCP. Its owner opens, scores and closes it over HTTP."""

    def __init__(self, session, calls):
        super().__init__(session)
        self._calls = calls

    async def call(self, tool, args):
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": args}}
        async with self._calls.one(), self._session.post(self._opened["mcp_path"], json=message) as response:
            reply = await response.json()
        if "error" in reply:
            raise _error(reply["error"].get("data") or reply["error"])
        return "".join(block["text"] for block in reply["result"]["content"])


class McpCalls:
    """The MCP calls in flight. MCP has no safe way to send one again, so their balancer is killed between them."""

    def __init__(self):
        self._in_flight, self._starting = 0, asyncio.Lock()

    @contextlib.asynccontextmanager
    async def one(self):
        async with self._starting:
            self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1

    @contextlib.asynccontextmanager
    async def none(self):
        async with self._starting:
            await eventually(lambda: not self._in_flight, PATIENCE_SECONDS)
            yield


async def _repeating(send):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
            return await send()
        await asyncio.sleep(0.2)
    raise TimeoutError("The balancer did not come back.")


def _error(body):
    if body.get("type") == "RolloutLost":
        return RolloutLost(body["message"], reason=body["reason"])
    return RuntimeError(body)
