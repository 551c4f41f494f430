"""The OpenAPI document, made from the table that the routes are served from."""

import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from envfleet.auth import Scope
from envfleet.balancer.frontends import bodies
from envfleet.version import __version__
from envfleet.wire.protocol import DIGEST_HEADER


@dataclass(frozen=True)
class Route:
    """One route of the API. `scope` is the narrowest token that may call it, or None for any. `bytes` is sent raw."""

    method: str
    path: str
    scope: Scope | None
    summary: str
    reply: Any
    request: Any = None
    status: int = 200
    query: dict[str, dict[str, Any]] = field(default_factory=dict)


_FILE = "/v1/rollouts/{rollout}/files/{path}"
_FILE_OPTIONS = {
    "executable": {"type": "string", "enum": ["1"]},
    "for_reward": {"type": "string", "enum": ["1"], "description": "Only the reward sees it. Needs a trainer token."},
}
# These have handlers of their own, since they stream.
FILE_ROUTES = [
    Route("PUT", _FILE, "rollout", "Write a workspace file", bodies.Stored, bytes, query=_FILE_OPTIONS),
    Route("GET", _FILE, "rollout", "Read a workspace file", bytes),
    Route("POST", "/v1/images", "trainer", "Send a build folder, as a tar file", bodies.BuildFolder, bytes),
]

_TEXT = {"type": "string"}
_IN_PATH: dict[str, dict[str, Any]] = {
    "rollout": {"schema": {"type": "string", "pattern": bodies.ID_PATTERN}},
    "path": {"schema": _TEXT, "description": "From the workspace, or absolute in an image box. It may hold slashes."},
}
_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "schema": _TEXT,
    "description": "A request repeated with the same key, path and body runs once.",
}
_CHECKSUM_IS = {"schema": _TEXT, "description": "The file's BLAKE3 digest, in hex."}


def document(routes: list[Route]) -> dict[str, Any]:
    """The OpenAPI 3.1 document of these routes."""
    types = [bodies.Failure, *(body for route in routes for body in (route.request, route.reply))]
    types = [body for body in dict.fromkeys(types) if body not in (None, bytes)]
    schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    content: dict[Any, Any] = {
        body: {"application/json": {"schema": schema}} for body, schema in zip(types, schemas, strict=True)
    }
    content[bytes] = {"application/octet-stream": {}}
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, content)
    return {
        "openapi": "3.1.0",
        "info": {"title": "envfleet", "version": __version__},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer", "bearerFormat": "JWT"}},
        },
    }


def _operation(route: Route, content: dict[Any, Any]) -> dict[str, Any]:
    names = re.findall(r"\{(\w+)\}", route.path)
    parameters = [{"name": name, "in": "path", "required": True, **_IN_PATH[name]} for name in names]
    parameters += [{"name": name, "in": "query", "schema": schema} for name, schema in route.query.items()]
    success = {"description": "Done.", "content": content[route.reply]}
    if route.method == "POST" and route.request is not bytes:
        parameters.append(_KEY)
    if route.method == "PUT":
        parameters.append({"name": DIGEST_HEADER, "in": "header", **_CHECKSUM_IS})
    if route.reply is bytes:
        success["headers"] = {DIGEST_HEADER: _CHECKSUM_IS}
    failure = {"description": "A fault. Never give it to the model, or score it.", "content": content[bodies.Failure]}
    operation = {
        "operationId": "_".join([route.method.lower(), *re.findall(r"[a-z]+", route.path.removeprefix("/v1"))]),
        "summary": route.summary,
        "description": f"Needs a {route.scope} token, or a wider one." if route.scope else "Takes any token.",
        "parameters": parameters,
        "responses": {str(route.status): success, "default": failure},
    }
    if route.request:
        needed = route.request is bytes or any(field.required for field in msgspec.structs.fields(route.request))
        operation["requestBody"] = {"required": needed, "content": content[route.request]}
    return operation
