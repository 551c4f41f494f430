"""The plain HTTP API under /v1, for curl and for other languages. It keeps no state of its own."""

import hashlib
import json
import re
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from aiohttp import web

from envfleet import auth
from envfleet.balancer.frontends import bodies, exchange, openapi
from envfleet.balancer.frontends.openapi import Route
from envfleet.balancer.router import HUB
from envfleet.errors import FleetError, SpecError, to_wire
from envfleet.wire.access import GRANT
from envfleet.wire.protocol import new_id

MAX_RECORDS = 1000
_ONE = "/v1/rollouts/{rollout}"


class _Caller:
    """One request, with its body checked."""

    def __init__(self, request: web.Request, body: Any) -> None:
        self._request = request
        self.hub, self.grant, self.query = request.app[HUB], request[GRANT], request.query
        self.body = {} if body is None else msgspec.structs.asdict(body)
        self.rollout = request.match_info.get("rollout", "")
        if self.rollout and not re.fullmatch(bodies.ID_PATTERN, self.rollout):
            raise SpecError(f"{self.rollout[:80]!r} is not a rollout's id.", hint="Use the `id` that opening gave.")
        self.key = ""
        if chosen := request.headers.get("Idempotency-Key"):
            # The path and body count too, so a key that is reused by mistake never gets another request's answer.
            self.key = hashlib.sha256(exchange.encode([chosen, request.path, self.body])).hexdigest()[:32]

    async def send(self, op: str, body: dict[str, Any] | None = None, rollout: str = "") -> dict[str, Any]:
        return await self.hub.request(self.grant, op, rollout or self.rollout, body or {}, self.key)

    async def opened(self, rollout: str, reply: dict[str, Any]) -> bodies.Opened:
        token = reply["token"]
        lease = (await exchange.describe(self._request, self.grant))["lease_timeout"]
        return bodies.Opened(rollout, reply["node"], token, f"/mcp/{token}", lease, reply.get("observation"))


async def _status(caller: _Caller) -> Any:
    return await caller.hub.request(caller.grant, "status")


async def _tools(caller: _Caller) -> bodies.Tools:
    return msgspec.convert(await caller.hub.request(caller.grant, "describe"), bodies.Tools)


async def _document(caller: _Caller) -> Any:
    return openapi.document([*(route for route, _ in ROUTES), *openapi.FILE_ROUTES])


async def _open(caller: _Caller) -> bodies.Opened:
    rollout = caller.key or new_id()
    return await caller.opened(rollout, await caller.send("open", caller.body | {"token": True}, rollout))


async def _fork(caller: _Caller) -> bodies.Opened:
    twin = caller.key or new_id()
    reply = await caller.send("fork", {"twin": twin, "token": True})
    if not reply["forked"]:
        # The Python client replays its own log at this point. Only the caller has one here.
        hint = "Open another rollout with the same task, and repeat the calls."
        error = FleetError(f"The rollout cannot be copied: {reply['why']}.", hint=hint, reason="uncopied")
        raise web.HTTPConflict(text=json.dumps({"error": to_wire(error)}), content_type="application/json")
    return await caller.opened(twin, reply)


async def _call(caller: _Caller) -> bodies.Result:
    reply = await caller.send("call", caller.body)
    return msgspec.convert({"structured": None, **reply, "text": exchange.text_of(reply["content"])}, bodies.Result)


async def _reward(caller: _Caller) -> bodies.Scored:
    return msgspec.convert(await caller.send("reward", caller.body), bodies.Scored)


async def _group_reward(caller: _Caller) -> bodies.GroupScored:
    reply = await caller.send("group_reward", caller.body, caller.body["rollouts"][0])
    return msgspec.convert(reply, bodies.GroupScored)


async def _renew(caller: _Caller) -> bodies.Nothing:
    await caller.hub.request(caller.grant, "touch", caller.rollout)
    return bodies.Nothing()


async def _close(caller: _Caller) -> bodies.Nothing:
    await caller.hub.request(caller.grant, "close", caller.rollout)
    return bodies.Nothing()


async def _list(caller: _Caller) -> Any:
    return await caller.hub.request(caller.grant, "list", caller.rollout, {"path": caller.query.get("path", ".")})


async def _record(caller: _Caller) -> Any:
    return await caller.hub.request(caller.grant, "record", body={"rollout": caller.rollout})


async def _records(caller: _Caller) -> Any:
    text = caller.query.get("limit", "50")
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= (limit := int(text)) <= MAX_RECORDS:
        raise SpecError(f"`limit` must be a whole number from 1 to {MAX_RECORDS}, not {text[:40]!r}.")
    replies = await caller.hub.ask_all("records", {"limit": limit})
    records = [*caller.hub.lost, *(record for reply in replies.values() for record in reply["records"])]
    records.sort(key=lambda record: (record["outcome"] in ("open", "ok"), -record["started"]))
    return {"records": records[:limit]}


_Handler = Callable[[_Caller], Awaitable[Any]]
_LIMIT = {"limit": {"type": "integer", "minimum": 1, "maximum": MAX_RECORDS, "default": 50}}
_PATH = {"path": {"type": "string", "default": "."}}

ROUTES: list[tuple[Route, _Handler]] = [
    (Route("GET", "/v1/status", "viewer", "Slots, queue and nodes", bodies.Status), _status),
    (Route("GET", "/v1/tools", None, "The tools and the system prompt", bodies.Tools), _tools),
    (Route("GET", "/v1/openapi.json", None, "This document", dict[str, Any]), _document),
    (Route("POST", "/v1/rollouts", "trainer", "Open a rollout", bodies.Opened, bodies.Open, 201), _open),
    (Route("GET", "/v1/rollouts", "viewer", "Recent records, failures first", bodies.Records, query=_LIMIT), _records),
    (Route("GET", _ONE, "viewer", "A rollout's record, also after it ended", bodies.Record), _record),
    (Route("DELETE", _ONE, "rollout", "Close a rollout", bodies.Nothing), _close),
    (Route("POST", f"{_ONE}/call", "rollout", "Call a tool", bodies.Result, bodies.Call), _call),
    (Route("POST", f"{_ONE}/reward", "rollout", "Score a rollout", bodies.Scored, bodies.Reward), _reward),
    (Route("POST", f"{_ONE}/fork", "trainer", "Copy a rollout", bodies.Opened, bodies.Nothing, 201), _fork),
    (Route("POST", f"{_ONE}/renew", "rollout", "Renew a lease", bodies.Nothing, bodies.Nothing), _renew),
    (Route("GET", f"{_ONE}/listing", "rollout", "List workspace files", bodies.Listing, query=_PATH), _list),
    (
        Route("POST", "/v1/group-reward", "trainer", "Score rollouts jointly", bodies.GroupScored, bodies.GroupReward),
        _group_reward,
    ),
]


def mount(app: web.Application) -> None:
    for route, handler in ROUTES:
        app.router.add_route(route.method, route.path, _served(route, handler))


def _served(route: Route, handler: _Handler) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def serve(request: web.Request) -> web.Response:
        if route.scope:
            grant: auth.Grant = request[GRANT]
            grant.require(route.scope, request.match_info.get("rollout", ""))
        body = route.request and exchange.shaped(await exchange.read_json(request), route.request)
        return exchange.respond(await handler(_Caller(request, body)), route.status)

    return serve
