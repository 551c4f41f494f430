import re

import jsonschema
import openapi_spec_validator
import pytest

from fronts.helpers import served_routes
from support import ROOT

PRIVATE = ("/v1/link", "/v1/images/{key}")


@pytest.fixture
def document(api):
    return api.ok("GET", "/v1/openapi.json")


def operations(document):
    return {(method.upper(), path) for path, methods in document["paths"].items() for method in methods}


def test_the_document_is_valid(document):
    openapi_spec_validator.validate(document)


async def test_the_document_and_the_manual_list_the_routes_that_are_served(document):
    served = {route for route in await served_routes() if route[1].startswith("/v1/") and route[1] not in PRIVATE}
    assert operations(document) == served
    assert set(re.findall(r"(?m)^\| `(\w+) (/v1\S+)`", (ROOT / "docs" / "http.md").read_text())) == served


def test_real_requests_and_replies_fit_the_document(api, rig, document):
    tried = set()

    def check(content, value):
        if "application/json" in content:
            jsonschema.validate(value, content["application/json"]["schema"] | {"components": document["components"]})
        else:
            assert isinstance(value, bytes)

    def send(method, path, body=None, /, expect=None, **names):
        operation = document["paths"][path][method.lower()]
        status, reply = api(method, path.format(**names), body)
        assert status == expect if expect else str(status) in operation["responses"], reply
        if body is not None:
            check(operation["requestBody"]["content"], body)
        check(operation["responses"]["default" if expect else str(status)]["content"], reply)
        tried.add((method, path))
        return reply

    one = "/v1/rollouts/{rollout}"
    rollout = send("POST", "/v1/rollouts", {"task": {"start": 1}, "wait": 100, "memory": "1GB", "hold_setup": True})[
        "id"
    ]
    assert send("POST", f"{one}/setup", {}, rollout=rollout) == {"observation": {"task": {"start": 1}}}
    command = {"command": ["cat"], "cwd": ".", "env": {"A": "1"}, "stdin_base64": "aGk=", "timeout": 100}
    send("POST", f"{one}/exec", command, expect=403, rollout=rollout)
    api.token = rig.token("admin")
    assert send("POST", f"{one}/exec", command, rollout=rollout)["stdout"] == "hi"
    send("POST", f"{one}/call", {"tool": "add", "args": {"n": 1}, "timeout": 100}, rollout=rollout)
    send("POST", f"{one}/call", {"tool": "fail"}, rollout=rollout)
    send("PUT", one + "/files/{path}", b"{", rollout=rollout, path="in/a.json")
    assert send("GET", one + "/files/{path}", rollout=rollout, path="in/a.json") == b"{"
    send("GET", one + "/files/{path}", expect=404, rollout=rollout, path="absent")
    twin = send("POST", f"{one}/fork", {}, rollout=rollout)["id"]
    send("POST", "/v1/group-reward", {"rollouts": [rollout, twin], "completions": ["a", "b"], "ground_truths": [1, 1]})
    send("POST", f"{one}/reward", {"ground_truth": "raise"}, expect=422, rollout=twin)
    send("POST", f"{one}/reward", {"completion": "a", "ground_truth": 2}, rollout=rollout)
    send("POST", f"{one}/renew", {}, rollout=rollout)
    assert send("GET", f"{one}/listing", rollout=rollout)["entries"]
    send("DELETE", one, rollout=rollout)
    send("GET", one, rollout=rollout)
    send("POST", f"{one}/renew", {}, expect=410, rollout=rollout)
    send("POST", "/v1/images", b"no tar file", expect=400)  # tests/images posts a real one.
    for path in ("status", "tools", "openapi.json", "rollouts"):
        send("GET", f"/v1/{path}")
    assert tried == operations(document)
