"""Files pass through the balancer as streams, on connections of their own."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from urllib.parse import quote

import aiohttp
from aiohttp import web
from yarl import URL

from envfleet.balancer.node_link import NodeLink
from envfleet.balancer.router import ROUTER
from envfleet.errors import RolloutLost
from envfleet.wire.access import GRANT
from envfleet.wire.protocol import DIGEST_HEADER
from envfleet.wire.streams import CACHE_HEADER, STREAM_HEADER

_PASSED = ("Content-Length", "Content-Type", DIGEST_HEADER, STREAM_HEADER, CACHE_HEADER)


async def relay(request: web.Request) -> web.StreamResponse:
    """Pass an upload or a download between a client and its rollout's node."""
    rollout = request.match_info["rollout"]
    request[GRANT].require("rollout", rollout)
    if STREAM_HEADER in request.headers or CACHE_HEADER in request.headers:
        request[GRANT].require("trainer")  # The cache is shared by all of a node's rollouts.
    query = {"path": request.match_info["path"], "executable": request.query.get("executable", "")}
    if request.query.get("for_reward"):
        request[GRANT].require("trainer")  # The model may hold a rollout's token, and must not write what grades it.
        query["for_reward"] = "1"
    nodes = request.app[ROUTER].nodes
    rollout, node = await nodes.locate(rollout)
    url = URL(f"{node.endpoint.url}/node/files/{quote(rollout, safe='')}", encoded=True).with_query(query)
    options = node.endpoint.options({name: request.headers[name] for name in _PASSED if name in request.headers})
    data = chunks_of(request.content) if request.method == "PUT" else None
    response = web.StreamResponse()
    try:
        async with _while_alive(node), nodes.http.request(request.method, url, data=data, **options) as answer:
            response.set_status(answer.status)
            response.headers.update({name: answer.headers[name] for name in _PASSED if name in answer.headers})
            await response.prepare(request)
            async for chunk in chunks_of(answer.content):
                await response.write(chunk)
    except (aiohttp.ClientError, OSError):
        if not response.prepared:
            raise RolloutLost(f"The transfer to or from node {node.health.id} broke.", reason="transfer") from None
        if request.transport is not None:
            request.transport.abort()  # The only way left to say that the body is not whole.
    return response


async def chunks_of(body: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """A body as it arrives. aiohttp's own `iter_chunks` never ends on an empty body, once it has been used on one."""
    while not body.at_eof():
        if chunk := (await body.readchunk())[0]:
            yield chunk


@contextlib.asynccontextmanager
async def _while_alive(node: NodeLink) -> AsyncIterator[None]:
    """Raises TimeoutError once the node counts as lost, since a frozen one never closes its connections."""

    async def watch() -> None:
        while node.health.lost_because is None:
            await asyncio.sleep(1)
        limit.reschedule(0)

    async with asyncio.timeout(None) as limit:
        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            watcher.cancel()
