"""What every frontend does with a request: read its JSON, find its token, and answer in JSON."""

import asyncio
import contextlib
import json
import math
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from envfleet import auth
from envfleet.balancer.router import HUB, Hub
from envfleet.errors import FleetError, LimitExceeded, SpecError
from envfleet.wire.protocol import MAX_MESSAGE, new_id

MAX_DEPTH = 200
_FRESH = 1.0

T = TypeVar("T")


@dataclass
class Description:
    value: dict[str, Any] | None = None
    stale_at: float = 0.0


DESCRIPTION = web.AppKey("description", Description)


def parse(data: bytes | str) -> Any:
    try:
        value = json.loads(data, parse_constant=_finite, parse_float=_finite)
    except ValueError as error:
        raise SpecError(f"The body is not JSON: {error}.") from None
    except RecursionError:
        raise _too_deep() from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (level := [item for item in level if isinstance(item, dict | list)]):
            return value
        level = [item for held in level for item in (held.values() if isinstance(held, dict) else held)]
    raise _too_deep()


async def read_json(request: web.Request) -> Any:
    """An empty body stands for `{}`. The content type is not looked at, so `curl -d` is enough."""
    try:
        data = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise LimitExceeded(f"The body is over {MAX_MESSAGE >> 20} MiB.", hint="Send large data as a file.") from None
    return parse(data) if data.strip() else {}


def shaped(value: Any, shape: type[T]) -> T:
    try:
        return msgspec.convert(value, shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        fields = ", ".join(getattr(shape, "__struct_fields__", ())) or "none"
        raise SpecError(f"The body is wrong: {error}.", hint=f"Its fields are: {fields}.") from None


def encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # A lone surrogate has an escape in JSON, but no UTF-8 form.
        return json.dumps(value, default=msgspec.structs.asdict).encode()


def respond(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=encode(value), status=status, content_type="application/json")


def text_of(content: list[dict[str, Any]]) -> str:
    return "\n".join(block["text"] for block in content if block.get("type") == "text")


def grant_of(request: web.Request) -> auth.Grant:
    """For other projects' clients: the token is in the path, in `X-API-Key`, or a bearer token."""
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    token = request.match_info.get("token") or request.headers.get("X-API-Key")
    return auth.verify(request.app[HUB].secret, (token or (bearer if scheme.lower() == "bearer" else "")).strip())


async def describe(request: web.Request, grant: auth.Grant) -> dict[str, Any]:
    """The environment's description, at most a moment old.

    With no node ready the last one stands, so that a request for a lost rollout is told so, and does not wait here.
    """
    hub, kept = request.app[HUB], request.app[DESCRIPTION]
    if kept.value is None:
        kept.value = await hub.request(grant, "describe")
    elif time.monotonic() > kept.stale_at:
        kept.stale_at = time.monotonic() + _FRESH
        if any(node["state"] == "ready" for node in hub.status()["nodes"]):
            with contextlib.suppress(FleetError, TimeoutError):
                kept.value = await asyncio.wait_for(hub.request(grant, "describe"), _FRESH)
    return kept.value


async def ask(hub: Hub, grant: auth.Grant, rollout: str, verb: str, body: Any = None, key: str = "") -> Any:
    """The answer to a request in the hosted framework's own protocol."""
    return (await hub.request(grant, "ask", rollout, {"verb": verb, "body": body}, key))["answer"]


def keeper(rollout: str) -> auth.Grant:
    """For the balancer's own upkeep of a rollout, which must not stop when the caller's token expires."""
    return auth.Grant("rollout", math.inf, rollout)


async def release(hub: Hub, rollout: str) -> None:
    with contextlib.suppress(FleetError):  # Its lease then frees the slot.
        await asyncio.shield(hub.request(keeper(rollout), "close", rollout))


@contextlib.asynccontextmanager
async def borrowed(hub: Hub, grant: auth.Grant, task: Any) -> AsyncIterator[str]:
    """A rollout for the length of the block."""
    rollout = new_id()
    await hub.request(grant, "open", rollout, {"task": task})
    try:
        yield rollout
    finally:
        await release(hub, rollout)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number


def _too_deep() -> SpecError:
    return SpecError(f"The body is nested over {MAX_DEPTH} levels deep.")
