"""What a balancer and a node do with requests that are wrong, or that never end."""

import contextlib
import http.client
import json
import socket

import pytest

from guarantees.helpers import AWKWARD, OPEN, serving
from rig import port_of

both_servers = pytest.mark.parametrize("server", ["balancer", "node"])
REQUESTS = {
    "no token": ("GET /nowhere HTTP/1.1\r\nHost: x\r\n\r\n", 401),
    "unknown route": ("GET /v1/no/such/route HTTP/1.1\r\n{headers}\r\n", 404),
    "wrong method": ("DELETE /health HTTP/1.1\r\n{headers}\r\n", 405),
    "not HTTP": ("hello there\r\n\r\n", 400),
    "bad length": ("POST /health HTTP/1.1\r\n{headers}Content-Length: many\r\n\r\n", 400),
    "huge header": ("GET /health HTTP/1.1\r\n{headers}Cookie: " + "x" * 20_000 + "\r\n\r\n", 400),
    "huge path": ("GET /" + "x" * 20_000 + " HTTP/1.1\r\n{headers}\r\n", 400),
    "unknown expectation": ("GET /health HTTP/1.1\r\n{headers}Expect: miracles\r\n\r\n", 417),
}
UNFINISHED = {
    "silent": b"",
    "half a line": b"GET /hea",
    "half the headers": b"GET /health HTTP/1.1\r\nHost: x\r\n",
    "half a body": b"POST /v1/rollouts HTTP/1.1\r\nHost: x\r\nContent-Length: 100\r\n\r\n{",
    "idle with no token": b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n",
}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("http"), AWKWARD, servers_per_node=1, limits={"workspace": "1MB"}) as rig:
        yield rig


def connect(rig, server):
    return socket.create_connection(("127.0.0.1", port_of(rig.node_urls[0] if server == "node" else rig.url)), 120)


def exchange(rig, connection, request, body=b""):
    headers = f"Host: x\r\nAuthorization: Bearer {rig.token('admin')}\r\n"
    connection.sendall(request.format(headers=headers).encode() + body)
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.headers.get_content_type(), response.read()


def assert_documented_error(reply, status):
    assert reply[:2] == (status, "application/json"), reply
    error = json.loads(reply[2])["error"]
    assert {name: type(value) for name, value in error.items()} == dict.fromkeys(
        ["type", "reason", "message", "hint"], str
    )
    assert error["message"] and error["reason"] != "internal"


@both_servers
@pytest.mark.parametrize(("sent", "status"), REQUESTS.values(), ids=REQUESTS)
def test_a_wrong_request_gets_the_documented_json(rig, server, sent, status):
    with connect(rig, server) as connection:
        assert_documented_error(exchange(rig, connection, sent), status)


def test_an_oversized_body_gets_the_documented_json(rig):
    body = b" " * (64 * 2**20 + 1)
    request = f"POST {OPEN} HTTP/1.1\r\n{{headers}}Content-Length: {len(body)}\r\n\r\n"
    with connect(rig, "balancer") as connection:
        assert_documented_error(exchange(rig, connection, request, body), 413)


@both_servers
def test_an_oversized_file_gets_the_documented_json(rig, api, server):
    rollout, body = api.ok("POST", OPEN, {})["id"], b"x" * (2**20 + 1)
    path = f"/node/files/{rollout}?path=big" if server == "node" else f"{OPEN}/{rollout}/files/big"
    request = f"PUT {path} HTTP/1.1\r\n{{headers}}Content-Length: {len(body)}\r\n\r\n"
    with connect(rig, server) as connection:
        assert_documented_error(exchange(rig, connection, request, body), 413)


@pytest.fixture(scope="module")
def idlers(rig):
    """Connections by server and kind, all opened now so that the tests wait once. Those with a token are the oldest."""
    with contextlib.ExitStack() as stack:
        connections = {}
        for server in ("balancer", "node"):
            connections[server, "token"] = stack.enter_context(connect(rig, server))
            assert exchange(rig, connections[server, "token"], REQUESTS["unknown route"][0])[0] == 404
            for kind, sent in UNFINISHED.items():
                connections[server, kind] = stack.enter_context(connect(rig, server))
                connections[server, kind].sendall(sent)
        yield connections


def is_dropped(connection):
    try:
        while connection.recv(65536):
            pass
    except TimeoutError:
        return False
    except ConnectionResetError:
        pass
    return True


@pytest.mark.slow
@both_servers
@pytest.mark.parametrize("kind", UNFINISHED)
def test_a_strangers_connection_is_dropped(idlers, server, kind):
    assert is_dropped(idlers[server, kind])


@pytest.mark.slow
@both_servers
def test_a_connection_that_showed_a_token_may_idle_for_longer(rig, idlers, server):
    assert is_dropped(idlers[server, "idle with no token"])
    assert exchange(rig, idlers[server, "token"], "GET /health HTTP/1.1\r\n{headers}\r\n")[0] == 200
