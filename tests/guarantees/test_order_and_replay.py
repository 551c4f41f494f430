"""A rollout's calls keep their order, and a replay gives the true reward or none."""

import asyncio
import contextlib

import pytest

from core.helpers import Relay, appears
from envfleet import LimitExceeded, RewardError, RolloutLost, SpecError, WorkspaceError
from guarantees.helpers import OPEN, api_of, kill_server, node_is

LARGE = 4 * 2**20
first_is_large = pytest.mark.parametrize(
    "first", [{"ballast": "x" * LARGE}, {"reply_size": LARGE}], ids=["large call", "large result"]
)


async def send_together(rollout, first):
    calls = [{"item": "a", **first}, {"item": "b"}, {"item": "c", "ballast": "x" * 300_000}, {"item": "d"}]
    results = await asyncio.gather(*(rollout.call("append", args) for args in calls))
    return [result.text.strip() for result in results]


IN_ORDER = ["a", "ab", "abc", "abcd"]


@first_is_large
async def test_calls_sent_together_keep_their_order(fleet, first):
    async with fleet.rollout() as rollout:
        assert await send_together(rollout, first) == IN_ORDER


@first_is_large
@pytest.mark.parametrize("hop", ["client", pytest.param("node", marks=pytest.mark.slow)])
async def test_calls_sent_together_keep_their_order_across_a_cut_connection(rig, hop, first):
    async with Relay(rig.url if hop == "client" else rig.node_urls[0]) as relay:
        url = relay.url
        if hop == "node":
            _, url = await asyncio.to_thread(rig.start_balancer, nodes=[relay.url])
            await node_is(api_of(rig, url), "ready")
        async with rig.connect(url) as fleet, fleet.rollout() as rollout:
            relay.muted, before = True, relay.sent
            sending = asyncio.create_task(send_together(rollout, first))
            while relay.sent < before + 100_000:
                await asyncio.sleep(0)
            relay.cut()
            assert await sending == IN_ORDER and not rollout.recoveries


@first_is_large
async def test_calls_sent_together_are_replayed_in_their_order(rig, fleet, first):
    async with fleet.rollout() as rollout:
        await send_together(rollout, first)
        kill_server(rig, rollout.id)
        assert await rollout.reward("", "abcd") == {"match": 1.0} and rollout.recoveries == 1


@first_is_large
async def test_calls_that_meet_a_loss_together_keep_their_order(rig, fleet, first):
    async with fleet.rollout() as rollout:
        kill_server(rig, rollout.id)
        assert await send_together(rollout, first) == IN_ORDER and rollout.recoveries == 1


async def oversized_result(rollout):
    with pytest.raises(LimitExceeded):
        await rollout.call("append", {"item": "r", "reply_size": 65 * 2**20})


async def reward_that_raised(rollout):
    with pytest.raises(RewardError):
        await rollout.reward("append and raise")


async def cancelled_call(rollout):
    call = asyncio.create_task(rollout.call("append_and_wait", {"item": "r"}))
    await appears(rollout, "started")
    call.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await call
    await rollout.write("go", b"")


ran_and_failed = pytest.mark.parametrize("mishap", [oversized_result, reward_that_raised, cancelled_call])


@ran_and_failed
async def test_a_request_that_ran_and_failed_rules_out_replay(rig, fleet, mishap):
    async with fleet.rollout() as rollout:
        await mishap(rollout)
        kill_server(rig, rollout.id)
        with pytest.raises(RolloutLost) as caught:
            await rollout.reward("", "r")
    assert caught.value.reason == "not_replayable"


@ran_and_failed
async def test_a_request_that_ran_and_failed_rules_out_a_fork_by_replay(fleet, mishap):
    async with fleet.rollout() as rollout:
        await rollout.call("start_daemon")
        await mishap(rollout)
        with pytest.raises(RolloutLost) as caught:
            await rollout.fork()
        assert caught.value.reason == "not_replayable"
        assert await rollout.reward("", "r") == {"match": 1.0}


async def test_a_group_reward_that_changes_state_is_replayed(rig, fleet):
    async with fleet.rollout() as first, fleet.rollout() as second:
        await fleet.group_reward([first, second], ["a", "bb"], [None, None])
        await second.close()
        kill_server(rig, first.id)
        assert await first.reward("", "g") == {"match": 1.0} and first.recoveries == 1


@pytest.mark.parametrize(
    ("refused", "kind"),
    [
        pytest.param(lambda rollout: rollout.write("../outside", b"x"), WorkspaceError, id="path"),
        pytest.param(lambda rollout: rollout.read("missing"), WorkspaceError, id="missing file"),
        pytest.param(lambda rollout: rollout.call("show", {"value": object()}), SpecError, id="argument"),
        pytest.param(lambda rollout: rollout.reward("", object()), SpecError, id="ground truth"),
        pytest.param(lambda rollout: rollout.call("show", {"value": "x" * 2**26}), LimitExceeded, id="oversized call"),
    ],
)
async def test_a_request_that_never_ran_does_not_rule_out_replay(rig, fleet, refused, kind):
    async with fleet.rollout() as rollout:
        await rollout.call("append", {"item": "a"})
        with pytest.raises(kind):
            await refused(rollout)
        kill_server(rig, rollout.id)
        assert await rollout.reward("", "a") == {"match": 1.0} and rollout.recoveries == 1


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("fate", ["lost", "closed", "unknown"])
def test_a_group_reward_over_http_refuses_a_member_that_is_not_open(rig, api, fate, place):
    members = [api.ok("POST", OPEN, {})["id"] for _ in range(2)]
    body = {"rollouts": members, "completions": ["a", "bb"], "ground_truths": [None, None]}
    assert api.ok("POST", "/v1/group-reward", body)["scores"] == [{"length": 1}, {"length": 2}]
    if fate == "lost":
        kill_server(rig, members[place])
    elif fate == "closed":
        api.ok("DELETE", f"{OPEN}/{members[place]}")
    else:
        members[place] = "nobody"
    status, reply = api("POST", "/v1/group-reward", body)
    assert status == 410 and reply["error"]["type"] == "RolloutLost"


@pytest.mark.parametrize("place", [0, 1])
async def test_the_python_client_rebuilds_a_lost_member_and_scores_the_group(rig, fleet, place):
    async with fleet.rollout() as first, fleet.rollout() as second:
        members = [first, second]
        kill_server(rig, members[place].id)
        assert await fleet.group_reward(members, ["a", "bb"], [None, None]) == [{"length": 1}, {"length": 2}]
        assert [member.recoveries for member in members] == [place == 0, place == 1]
