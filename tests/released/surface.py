"""Lists the public names of whichever envfleet is importable. It makes names.json, and is what the tests compare."""

import contextlib
import http.client
import importlib
import inspect
import io
import json
import re
import runpy
import sys
from unittest import mock
from urllib.parse import urlsplit

import envfleet
from released.helpers import printed, project
from support import cli

# The adapters for SkyRL and verifiers cannot be imported without those trainers.
ADAPTERS = {
    "envfleet.adapters.benchmax": ["FleetEnv"],
    "envfleet.adapters.ray": ["SharedFleet", "find", "share"],
    "envfleet.adapters.trl": ["environment_factory", "reward_funcs"],
}
_PROTOCOLS = ("__aenter__", "__aexit__", "__await__", "__enter__", "__exit__")
_OPENENV = ["GET ws", "POST mcp", "GET schema", "GET metadata", "GET state", "POST reset", "POST step", "GET health"]
_SESSIONS = [
    *("GET version", "GET list_environments", "POST create_session", "POST delete_session"),
    *("POST create", "POST delete", "POST ping"),
]
_EPISODES = [
    *("GET tools", "GET splits", "POST tasks", "POST num_tasks", "POST task", "POST task_range"),
    *("GET prompt", "GET messages", "GET task_tools", "POST call", "POST score_group"),
]
ROUTES = [
    route.replace(" ", f" {prefix}")
    for prefix, routes in [
        ("/", [*_OPENENV, *_SESSIONS, *_EPISODES, "GET metrics", "GET dashboard", "GET dashboard/"]),
        ("/openenv/{token}/", _OPENENV),
        ("/{environment}/", _EPISODES),
        ("/mcp/", ["POST {token}"]),
    ]
    for route in routes
]


def parameters(function):
    """Each as `name`, `name=default`, `*name` or `**name`, with `/` and `*` where Python would write them."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return str(inspect.Signature(bare))


def members(name, thing):
    """`name.member` to its parameters, or to "attribute"."""
    found = {}
    for member in dir(thing):
        if member in _PROTOCOLS:
            found[f"{name}.{member}"] = "attribute"
        elif not member.startswith("_") and not hasattr(Exception, member):
            is_method = inspect.isroutine(inspect.getattr_static(thing, member)) and callable(getattr(thing, member))
            found[f"{name}.{member}"] = parameters(getattr(thing, member)) if is_method else "attribute"
    return found


def exports():
    found = {}
    for module, names in {"envfleet": envfleet.__all__, "envfleet.sync": ["connect", "launch"], **ADAPTERS}.items():
        for name in names:
            thing, full = getattr(importlib.import_module(module), name), f"{module}.{name}"
            found[full] = parameters(thing) if callable(thing) else "attribute"
            if inspect.isclass(thing):
                found |= members(full, thing("message") if issubclass(thing, envfleet.FleetError) else thing)
    found["envfleet.adapters.ray.SharedFleet"] = "attribute"  # Only `share` and `find` build one.
    for name in ("envfleet.sync.connect", "envfleet.sync.launch"):  # These may come to spell out what they pass on.
        found[name] = found[name].replace(", **options", "")
    return found


def errors():
    kinds = [kind for name in envfleet.__all__ if inspect.isclass(kind := getattr(envfleet, name))]
    return sorted(f"{kind.__name__} {kind('').reason}" for kind in kinds if issubclass(kind, envfleet.FleetError))


async def async_members(name):
    async with envfleet.connect(name) as fleet, fleet.rollout() as rollout:
        tool, result = (await fleet.tools())[0], await rollout.call("add", {"n": 1})
        things = {"Fleet": fleet, "Rollout": rollout, "Result": result, "Tool": tool}
        return {key: value for label, thing in things.items() for key, value in members(label, thing).items()}


def sync_members(name):
    with envfleet.sync.connect(name) as fleet, fleet.rollout() as rollout:
        things = {"Fleet": fleet, "Rollout": rollout, "Result": rollout.call("add", {"n": 1}), "Tool": fleet.tools()[0]}
        return {key: value for label, thing in things.items() for key, value in members(label, thing).items()}


def _help(*command):
    # In this process, since sixteen new interpreters would take seconds.
    with (
        mock.patch.object(sys, "argv", ["envfleet", *command, "--help"]),
        contextlib.redirect_stdout(io.StringIO()) as text,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("envfleet", run_name="__main__")
    return text.getvalue()


def commands(names):
    """Each command with each of its flags, and with each choice that a flag lists."""
    found = set()
    for name in names:
        for line in re.findall(r"(?m)^  (-\S.*?)(?:  |$)", _help(name)):
            for flag in re.findall(r"(?:^|, )(-[\w-]+)", line):
                choices = re.findall(r"[\w-]+", "".join(re.findall(r"\{.*?\}", line)))
                found |= {f"{name} {flag}", *(f"{name} {flag} {choice}" for choice in choices)}
    return sorted(found)


def _fields(schema, document, path=""):
    """The dotted path of every property in a JSON schema, and `path=value` for every value of an enum."""
    if "$ref" in schema:
        target = document
        for part in schema["$ref"].split("/")[1:]:
            target = target[part]
        yield from _fields(target, document, path)
    yield from (f"{path}={value}" for value in schema.get("enum", []))
    for name, inner in schema.get("properties", {}).items():
        yield (below := f"{path}.{name}".lstrip("."))
        yield from _fields(inner, document, below)
    for inner in [*schema.get("anyOf", []), *schema.get("oneOf", []), *schema.get("allOf", [])]:
        yield from _fields(inner, document, path)
    if isinstance(schema.get("items"), dict):
        yield from _fields(schema["items"], document, f"{path}[]")


def spec_keys(folder):
    cli("init", folder)
    schema = json.loads((folder / "fleet.schema.json").read_text())
    return sorted(set(_fields(schema, schema)))


def keys(value, path=""):
    """The dotted path of every key in a JSON value."""
    if isinstance(value, list):
        return sorted({key for item in value for key in keys(item, f"{path}[]")})
    pairs = [(f"{path}.{key}".lstrip("."), item) for key, item in value.items()] if isinstance(value, dict) else []
    return sorted({key for below, item in pairs for key in (below, *keys(item, below))})


class Probe:
    """A running local fleet that has scored one rollout."""

    name = "demo"

    def __init__(self):
        self.token = cli("token", self.name, "--scope", "admin").stdout.strip()
        with envfleet.sync.connect(self.name) as fleet, fleet.rollout() as rollout:
            rollout.call("add", {"n": 1})
            rollout.reward("", 1)
            self.url, self.rollout = fleet.url, rollout.id

    @classmethod
    @contextlib.contextmanager
    def started(cls, folder):
        try:
            cli("up", project(folder, budget={"total": 5}))  # With no budget, its metric is absent.
            yield cls()
        finally:
            cli("down", cls.name)

    def ask(self, method, path):
        with contextlib.closing(http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)) as connection:
            headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
            connection.request(method, path, "{}" if method == "POST" else None, headers)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def routed(self, routes):
        """Those that reach a handler. It may refuse the request, but not with 401, 404 or 405."""
        places = {"token": self.token, "environment": self.name}
        return sorted(route for route in routes if self.ask(*route.format(**places).split())[0] not in (401, 404, 405))

    def openapi(self):
        document, found = json.loads(self.ask("GET", "/v1/openapi.json")[1]), set()
        for path, methods in document["paths"].items():
            for method, operation in methods.items():
                found.add(route := f"{method.upper()} {path}")
                found |= {f"{route} {each['in']} {each['name']}" for each in operation.get("parameters", [])}
                for label, body in {"request": operation.get("requestBody", {}), **operation["responses"]}.items():
                    schema = body.get("content", {}).get("application/json", {}).get("schema", {})
                    # Every route fails in the same shape.
                    prefix = "failure" if label == "default" else f"{route} {label}"
                    found |= {f"{prefix} {field}" for field in _fields(schema, document)}
        return sorted(found)

    def metrics(self):
        """Each metric with its type, and each sample with the names of its labels."""
        text = self.ask("GET", "/metrics")[1]
        samples = re.findall(r"(?m)^(\w+)\{(.*)\}", text)
        labelled = {f"{name} by {label}" for name, labels in samples for label in re.findall(r'(\w+)="', labels)}
        return sorted({*re.findall(r"(?m)^# TYPE (.*)", text), *labelled})

    def node_states(self):
        return sorted(re.findall(r'(?m)^envfleet_nodes\{state="(\w+)"', self.ask("GET", "/metrics")[1]))

    def status_keys(self):
        return keys(printed("status", self.name))

    def cost_keys(self):
        return keys(printed("cost", self.name))

    def record_keys(self):
        found = keys(printed("logs", self.name, "--rollout", self.rollout))
        return [key for key in found if not key.startswith(("rewards.", "calls[].args."))]  # The environment's own.
