"""What the balancer checks and changes on a request's way to its node, as a node that records requests sees it."""

import contextlib

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from envfleet import Unauthorized, auth
from envfleet.balancer.app import mounted
from envfleet.client.connection import Connection
from envfleet.wire import ids, messages
from envfleet.wire.access import application
from envfleet.wire.endpoint import Endpoint
from envfleet.wire.protocol import DONE, pack, unpack
from envfleet.wire.serving import Address, listening, serve_link

SECRET, TAG = auth.new_secret(), ids.new_tag()
ROLLOUT, LOOPBACK = ids.rollout_id("one", TAG), Address("127.0.0.1", 0, None, [])


class Recorder:
    def join(self, link):
        facts = messages.NodeFacts(id="n", tag=TAG, pid=1, state="ready")
        link.push(pack(messages.NodeHello(facts, messages.NodeLoad(), [ROLLOUT])))

    def part(self, link):
        pass

    def submit(self, link, grant, envelope, respond):
        if envelope.op == messages.Exec.op:
            respond(True, pack(messages.Executed(str(unpack(envelope.body, messages.Exec).by_admin), "", 0)))
        else:
            respond(True, DONE)


@pytest.fixture
async def url():
    async def link(request):
        return await serve_link(request, Recorder())

    async def query(request):
        return web.json_response(dict(request.query))

    node, balancer = application(SECRET), application(SECRET)
    node.add_routes([web.get("/node/link", link), web.put("/node/files/{rollout}", query)])
    async with (
        listening(node, LOOPBACK, SECRET) as node_url,
        mounted(balancer, "fleet", SECRET) as router,
        listening(balancer, LOOPBACK, SECRET) as url,
    ):
        router.start(url, [node_url])
        yield url


def token(scope):
    return auth.mint(SECRET, scope, 60, rollout=ROLLOUT if scope == "rollout" else "")


async def ask(url, scope, request):
    connection = await Connection.to(Endpoint(url, token=token(scope)))
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(connection.close)
        return await connection.request(request, ROLLOUT)


async def put(url, scope, rest):
    address = URL(f"{url}/v1/rollouts/{ROLLOUT}/files/{rest}", encoded=True)
    async with (
        aiohttp.ClientSession(headers={"Authorization": f"Bearer {token(scope)}"}) as http,
        http.put(address, data=b"") as response,
    ):
        return response.status, await response.json()


@pytest.mark.parametrize("claimed", [False, True])
@pytest.mark.parametrize("scope", ["trainer", "admin"])
async def test_only_the_token_says_whether_a_command_is_an_admins(url, scope, claimed):
    assert (await ask(url, scope, messages.Exec("id", by_admin=claimed))).stdout == str(scope == "admin")


async def test_a_rollouts_token_writes_nothing_for_the_reward(url):
    await ask(url, "rollout", messages.Write("a", b"", "", False))
    await ask(url, "trainer", messages.Write("a", b"", "", False, for_reward=True))
    with pytest.raises(Unauthorized):
        await ask(url, "rollout", messages.Write("a", b"", "", False, for_reward=True))
    assert (await put(url, "rollout", "a?for_reward=1"))[0] == 403
    assert "for_reward" not in (await put(url, "rollout", "a"))[1]
    assert (await put(url, "trainer", "a?for_reward=1"))[1]["for_reward"] == "1"


@pytest.mark.parametrize("written", ["/etc/a%20b", "%2Fetc%2Fa%20b"])
async def test_an_absolute_path_reaches_the_node(url, written):
    assert (await put(url, "trainer", written))[1]["path"] == "/etc/a b"
