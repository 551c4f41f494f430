"""Only its node ends a rollout, and every balancer finds it there."""

import asyncio
import signal
import uuid
from types import SimpleNamespace

import pytest

from envfleet.wire.messages import Configure, NodeAddress
from fronts.helpers import ready
from guarantees.helpers import AWKWARD, OPEN, RefusingRelay, api_of, call, node_is, serving
from rig import ask
from support import eventually, until


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("balancers"), AWKWARD, nodes=2, servers_per_node=2) as rig:
        yield rig


@pytest.fixture
def mine(api):
    """A rollout on the first node, opened through the first balancer."""
    opened = [api.ok("POST", OPEN, {}) for _ in range(3)]
    kept = next(each for each in opened if each["node"] == "n0")
    for each in opened:
        if each is not kept:
            api.ok("DELETE", f"{OPEN}/{each['id']}")
    until(lambda: api.busy() == 1)
    return kept["id"]


@pytest.fixture
async def second(rig, mine):
    """Another balancer, which reaches the first node through a relay, and has already served `mine`."""
    async with RefusingRelay(rig.node_urls[0]) as relay:
        process, url = await asyncio.to_thread(rig.start_balancer, nodes=[relay.url])
        try:
            api = api_of(rig, url)
            await node_is(api, "ready")
            assert await append(api, mine, "a") == "a"
            yield SimpleNamespace(api=api, relay=relay)
        finally:
            process.kill()
            process.wait()


async def append(api, rollout, item):
    """The items so far, or the reason of the refusal."""
    status, body = await asyncio.to_thread(call, api, rollout, "append", item=item)
    return body["text"] if status == 200 else (status, body["error"]["reason"])


async def lose_node(second, how):
    """Returns when the second balancer has given the node up, with no request for a rollout having failed."""
    if how == "refused":
        second.relay.refuse()
    else:
        second.relay.muted = True
    # An unknown id is answered only when every node has spoken or is lost.
    assert (await append(second.api, "nobody", "x"))[0] == 410
    await node_is(second.api, "unreachable")


async def regain_node(second, how):
    if how == "refused":
        await second.relay.accept()
    else:
        second.relay.cut()
    await node_is(second.api, "ready")


@pytest.mark.parametrize("how", ["refused", pytest.param("silent", marks=pytest.mark.slow)])
async def test_a_balancer_that_loses_a_node_ends_no_rollout(api, mine, second, how):
    await lose_node(second, how)
    assert await append(api, mine, "b") == "ab"
    await regain_node(second, how)
    assert await append(second.api, mine, "c") == "abc"
    assert await append(api, mine, "d") == "abcd"


async def test_a_balancer_that_failed_a_request_keeps_refusing_that_rollout_and_others_do_not(api, mine, second):
    await lose_node(second, "refused")
    assert await append(second.api, mine, "x") == (410, "node_lost")
    await regain_node(second, "refused")
    assert await append(second.api, mine, "y") == (410, "node_lost")
    assert (await asyncio.to_thread(second.api, "POST", f"{OPEN}/{mine}/reward", {}))[0] == 410
    assert await append(api, mine, "b") == "ab"


async def test_a_close_made_during_an_outage_frees_the_slot_when_the_node_is_back(api, mine, second):
    await lose_node(second, "refused")
    await asyncio.to_thread(second.api.ok, "DELETE", f"{OPEN}/{mine}")
    assert api.busy() == 1
    await regain_node(second, "refused")
    await eventually(lambda: api.busy() == 0)


def keyed_open(api):
    assert api.ok("POST", OPEN, {}, Idempotency_Key="beside a frozen node")["node"] == "n1"


def openreward_create(api):
    session = uuid.uuid4().hex
    api.ok("POST", "/create", {"task_spec": {}}, X_Session_ID=session)
    api.ok("POST", "/ping", X_Session_ID=session)


@pytest.mark.parametrize(
    ("open_one", "balancer"), [(keyed_open, "used"), (openreward_create, "used"), (openreward_create, "new")]
)
async def test_an_open_under_a_key_does_not_wait_for_a_frozen_node(rig, api, open_one, balancer):
    if balancer == "new":
        rig.restart_balancer()
    else:
        api.ok("GET", "/tools")  # From now on it knows the environment's description.
    ready(rig)
    opened = [api.ok("POST", OPEN, {}) for _ in range(4)]
    for each in opened:
        if each["node"] == "n1":
            api.ok("DELETE", f"{OPEN}/{each['id']}")
    frozen = next(each["id"] for each in opened if each["node"] == "n0")
    rig.nodes[0].send_signal(signal.SIGSTOP)
    try:
        waiting = asyncio.create_task(append(api, frozen, "a"))
        await asyncio.to_thread(open_one, api)
    finally:
        rig.nodes[0].send_signal(signal.SIGCONT)
        await asyncio.to_thread(ready, rig)  # Only a node that answers lists its rollouts, for closing.
    # Had the open waited until the node was given up, this call would have failed.
    assert await waiting == "a"


@pytest.fixture(scope="module")
def other(rig):
    api = api_of(rig, rig.start_balancer()[1])
    until(lambda: api.ok("GET", "/v1/status")["slots"] == 4)
    return api


def test_an_id_works_through_any_balancer(api, other):
    for opener, caller in [(api, other), (other, api)] * 2:
        rollout = opener.ok("POST", OPEN, {})["id"]
        assert call(caller, rollout, "append", item="a")[1]["text"] == "a"
        assert call(opener, rollout, "append", item="b")[1]["text"] == "ab"


def test_an_open_repeated_through_another_balancer_gives_the_same_rollout(api, other):
    first = api.ok("POST", OPEN, {}, Idempotency_Key="two balancers")
    until(lambda: other.busy() == 1)
    assert other.ok("POST", OPEN, {}, Idempotency_Key="two balancers")["id"] == first["id"]
    assert other.busy() == 1


def test_an_open_repeated_after_a_restart_gives_the_same_rollout(rig, api):
    first = api.ok("POST", OPEN, {}, Idempotency_Key="restart")
    rig.restart_balancer()
    assert api.ok("POST", OPEN, {}, Idempotency_Key="restart")["id"] == first["id"]
    ready(rig)
    assert api.busy() == 1


async def test_status_lists_the_nodes_in_the_controllers_order_whichever_came_up_first(tmp_path):
    with serving(tmp_path, AWKWARD, nodes=2, servers_per_node=1) as rig:
        nodes = [NodeAddress(f"node{number}", url) for number, url in enumerate(rig.node_urls)]
        async with rig.connect() as fleet:
            await ask(fleet, Configure(nodes[1:]))
            await ask(fleet, Configure(nodes))
            assert [node["url"] for node in (await fleet.status())["nodes"]] == rig.node_urls
