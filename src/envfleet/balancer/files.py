"""Files pass through the balancer as streams, on connections of their own."""

from collections.abc import AsyncIterator
from typing import IO
from urllib.parse import quote

import aiohttp
from aiohttp import web
from yarl import URL

from envfleet import faults, image_keys
from envfleet.balancer.node_link import NodeLink
from envfleet.balancer.router import ROUTER, Router
from envfleet.errors import FleetError, RolloutLost, SpecError
from envfleet.wire import image_routes, messages
from envfleet.wire.access import GRANT
from envfleet.wire.endpoint import error_in
from envfleet.wire.protocol import DIGEST_HEADER
from envfleet.wire.streams import CACHE_HEADER, STREAM_HEADER, chunks_of

_PASSED = ("Content-Length", "Content-Type", DIGEST_HEADER, STREAM_HEADER, CACHE_HEADER)


async def relay(request: web.Request) -> web.StreamResponse:
    """Pass an upload or a download between a client and its rollout's node."""
    rollout = request.match_info["rollout"]
    request[GRANT].require("rollout", rollout)
    if STREAM_HEADER in request.headers or CACHE_HEADER in request.headers:
        request[GRANT].require("trainer")  # The cache is shared by all of a node's rollouts.
    query = {"path": request.match_info["path"], "executable": request.query.get("executable", "")}
    if (for_reward := request.query.get("for_reward")) is not None:
        if for_reward != "1":
            raise SpecError(f"`for_reward` is {for_reward[:40]!r}.", hint="Set it to 1, or leave it out.")
        request[GRANT].require("trainer")  # The model may hold a rollout's token, and must not write what grades it.
        query["for_reward"] = "1"
    router = request.app[ROUTER]
    if not router.snapshots.knows(rollout):
        return await _pass_on(request, rollout, query)
    await router.request(request[GRANT], messages.Touch(), rollout)  # If it is lost, it is restored first.
    async with router.snapshots.transfer(rollout, changes=request.method == "PUT") as attempt:
        try:
            return await _pass_on(request, attempt, query | {"balancer": router.nodes.balancer_id})
        except FleetError as error:
            if not faults.of(error).recoverable:
                raise
            raise RolloutLost(
                f"The transfer broke. {error.message}", hint="Send it again.", reason="transfer"
            ) from None


async def _pass_on(request: web.Request, rollout: str, query: dict[str, str]) -> web.StreamResponse:
    """A download is streamed. Any other answer is short, and has not been sent when this returns."""
    nodes = request.app[ROUTER].nodes
    rollout, node = await nodes.locate(rollout)
    url = URL(f"{node.endpoint.url}/node/files/{quote(rollout, safe='')}", encoded=True).with_query(query)
    options = node.endpoint.options({name: request.headers[name] for name in _PASSED if name in request.headers})
    data = chunks_of(request.content) if request.method == "PUT" else None
    response = web.StreamResponse()
    try:
        async with node.while_alive(), nodes.http.request(request.method, url, data=data, **options) as answer:
            if not answer.ok:
                raise await error_in(answer)
            headers = {name: answer.headers[name] for name in _PASSED if name in answer.headers}
            if request.method == "PUT":
                return web.Response(body=await answer.read(), headers=headers)
            response.headers.update(headers)
            await response.prepare(request)
            async for chunk in chunks_of(answer.content):
                await response.write(chunk)
    except (aiohttp.ClientError, OSError):
        if not response.prepared:
            raise _broken(node) from None
        if request.transport is not None:
            request.transport.abort()  # The only way left to say that the body is not whole.
    return response


async def relay_build_folder(request: web.Request) -> web.Response:
    """Pass on a build folder that the Python client has packed."""
    request[GRANT].require("trainer")
    image_keys.check(key := request.match_info["key"])
    await send_build_folder(request.app[ROUTER], key, chunks_of(request.content))
    return web.json_response({})


async def send_build_folder(router: Router, key: str, body: AsyncIterator[bytes] | IO[bytes]) -> None:
    """Give a packed build folder to the node that is to build its image."""
    if (node := router.images.node_for(key)) is None:
        raise router.refusal() or RolloutLost("No node is ready to take a build folder.", reason="transfer")
    url = image_routes.url_of(node.endpoint, image_routes.FOLDER, key)
    try:
        async with node.while_alive(), router.nodes.http.put(url, data=body, **node.endpoint.options()) as answer:
            if not answer.ok:
                router.images.note_fault(key, node, error := await error_in(answer))
                raise error
    except (aiohttp.ClientError, OSError):
        raise _broken(node) from None
    router.images.note_folder(key, node)


def _broken(node: NodeLink) -> RolloutLost:
    return RolloutLost(f"The transfer to or from node {node.health.id} broke.", reason="transfer")
