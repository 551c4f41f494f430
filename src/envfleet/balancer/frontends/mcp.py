"""MCP over streamable HTTP, for one rollout. The token in the path names it, so there is no MCP session to keep."""

import asyncio
from typing import Any

from aiohttp import web

import envfleet
from envfleet.auth import Grant
from envfleet.balancer.frontends import exchange
from envfleet.balancer.frontends.events import BEAT, Events
from envfleet.balancer.router import HUB
from envfleet.errors import FleetError, SpecError, Unauthorized, to_wire
from envfleet.wire.access import own_auth

HANDSHAKE_REVISIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_REVISIONS = ("2026-07-28",)
MAX_BATCH = 1000
_META = "io.modelcontextprotocol/"
_SERVER = {"name": "envfleet", "version": envfleet.__version__}
_CAPABILITIES: dict[str, Any] = {"tools": {}}
_UNCACHED = {"ttlMs": 0, "cacheScope": "private"}

_NOT_JSON, _BAD_REQUEST, _NO_METHOD, _BAD_PARAMS, _FAULT = -32700, -32600, -32601, -32602, -32603
_HEADER_MISMATCH, _BAD_REVISION = -32020, -32022


class _Refusal(Exception):
    def __init__(self, code: int, message: str, data: Any = None) -> None:
        self.error = {"code": code, "message": message} | ({} if data is None else {"data": data})


def mount(app: web.Application) -> None:
    app.router.add_route("*", "/mcp/{token}", _serve)


@own_auth
async def _serve(request: web.Request) -> web.StreamResponse:
    grant = exchange.grant_of(request)
    if grant.scope != "rollout":
        raise Unauthorized("This address takes one rollout's token.", hint="Use `rollout.mcp_url`.", reason="scope")
    if request.method != "POST":
        raise web.HTTPMethodNotAllowed(request.method, ["POST"])
    try:
        message = await exchange.read_json(request)
    except SpecError as error:
        return exchange.respond(_failed(None, _Refusal(_NOT_JSON, str(error))), 400)
    if isinstance(message, list) and 0 < len(message) <= MAX_BATCH:  # Only revision 2025-03-26 has batches.
        replies = [reply for reply, _ in await asyncio.gather(*(_answer(request, grant, m) for m in message)) if reply]
        return exchange.respond(replies) if replies else web.Response(status=202)
    work = asyncio.ensure_future(_answer(request, grant, message))
    try:
        if (
            "text/event-stream" in request.headers.get("Accept", "")
            and not (await asyncio.wait([work], timeout=BEAT))[0]
        ):
            events = Events()
            await events.prepare(request)
            await events.send("message", exchange.encode((await events.during(work))[0]))
            return events
        reply, status = await work
        return exchange.respond(reply, status) if reply else web.Response(status=202)
    finally:
        work.cancel()


async def _answer(request: web.Request, grant: Grant, message: Any) -> tuple[dict[str, Any] | None, int]:
    """The reply, if the message calls for one, and the HTTP status."""
    if not isinstance(message, dict) or message.get("jsonrpc") != "2.0":
        return _failed(None, _Refusal(_BAD_REQUEST, f"Send a JSON-RPC 2.0 message, or 1 to {MAX_BATCH} of them.")), 400
    if "id" not in message or "method" not in message:
        return None, 202
    number, method, params = message["id"], message["method"], message.get("params") or {}
    if not isinstance(params, dict):
        return _failed(number, _Refusal(_BAD_PARAMS, "`params` must be an object.")), 400
    try:
        stateless = method != "initialize" and _is_stateless(request, method, params)
    except _Refusal as refusal:
        return _failed(number, refusal), 400
    try:
        result = await _run(request, grant, method, params, stateless)
    except _Refusal as refusal:
        # To a client of the older revisions, 404 means that its session is over.
        status = (404 if refusal.error["code"] == _NO_METHOD else 400) if stateless else 200
        return _failed(number, refusal), status
    except FleetError as error:
        # Never a result with isError, which clients hand to the model.
        return _failed(number, _Refusal(_FAULT, str(error), to_wire(error))), 200
    if stateless:
        result |= {"resultType": "complete", "_meta": {f"{_META}serverInfo": _SERVER, **result.get("_meta", {})}}
    return {"jsonrpc": "2.0", "id": number, "result": result}, 200


def _is_stateless(request: web.Request, method: Any, params: dict[str, Any]) -> bool:
    meta, header = params.get("_meta"), request.headers.get("MCP-Protocol-Version")
    revision = (meta.get(f"{_META}protocolVersion") if isinstance(meta, dict) else None) or header
    if revision is None or revision in HANDSHAKE_REVISIONS:
        return False
    if revision not in STATELESS_REVISIONS:
        data = {"supported": [*STATELESS_REVISIONS, *HANDSHAKE_REVISIONS], "requested": str(revision)}
        raise _Refusal(_BAD_REVISION, "This revision of MCP is not supported.", data)
    if header not in (None, revision) or request.headers.get("Mcp-Method", method) != method:
        raise _Refusal(_HEADER_MISMATCH, "The MCP headers do not match the body.")
    return True


async def _run(
    request: web.Request, grant: Grant, method: Any, params: dict[str, Any], stateless: bool
) -> dict[str, Any]:
    if method == "tools/call":
        return await _call(request, grant, params, stateless)
    if method not in ("initialize", "server/discover", "tools/list", "ping"):
        raise _Refusal(_NO_METHOD, f"This server has tools only, and no method {str(method)[:80]!r}.")
    await request.app[HUB].request(grant, "touch", grant.rollout)
    if method == "ping":
        return {}
    described = await exchange.describe(request, grant)
    if method == "tools/list":
        tools = [
            {
                "name": tool["name"],
                "description": tool["description"],
                "inputSchema": {"type": "object", **tool["input_schema"]},
            }
            for tool in described["tools"]
        ]
        return {"tools": tools, **(_UNCACHED if stateless else {})}
    about = {"capabilities": _CAPABILITIES} | ({"instructions": text} if (text := described["system_prompt"]) else {})
    if method == "server/discover":
        return about | _UNCACHED | {"supportedVersions": list(STATELESS_REVISIONS)}
    asked = params.get("protocolVersion")
    agreed = asked if asked in HANDSHAKE_REVISIONS else HANDSHAKE_REVISIONS[-1]
    return about | {"protocolVersion": agreed, "serverInfo": _SERVER}


async def _call(request: web.Request, grant: Grant, params: dict[str, Any], stateless: bool) -> dict[str, Any]:
    tool, args = params.get("name"), params.get("arguments")
    if not isinstance(tool, str) or not isinstance(args, dict | None):
        raise _Refusal(_BAD_PARAMS, "A call has a `name`, and `arguments` that are an object.")
    reply = await request.app[HUB].request(grant, "call", grant.rollout, {"tool": tool, "args": args or {}})
    result = {"content": reply["content"], "isError": reply["is_error"], "_meta": {"envfleet/done": reply["done"]}}
    structured = reply.get("structured")
    # The older revisions allow only an object here. A hosted framework's holds the reward, which is not for the model.
    if isinstance(structured, dict) or (stateless and structured is not None):
        result |= {} if "protocol" in await exchange.describe(request, grant) else {"structuredContent": structured}
    return result


def _failed(number: Any, refusal: _Refusal) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": number, "error": refusal.error}
