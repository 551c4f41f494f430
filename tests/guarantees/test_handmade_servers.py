"""MCP servers that were written by hand, and that do not keep to the protocol."""

import pytest

from envfleet import FleetError
from guarantees.helpers import HANDMADE, reply_line, serving

UNREADABLE = {
    "cut short": '{"jsonrpc": "2.0", "id": "ID", "result": {"content": [',
    "bad escape": '{"jsonrpc": "2.0", "result": {"content": [{"type": "text", "text": "C:\\dir"}]}, "id": "ID"}',
    "no result and no error": reply_line(),
    "null result": reply_line(result=None),
    "result is text": reply_line(result="done"),
    "content is text": reply_line(result={"content": "done"}),
    "content is one block": reply_line(result={"content": {"type": "text", "text": "done"}}),
    "block is text": reply_line(result={"content": ["done"]}),
    "text is a number": reply_line(result={"content": [{"type": "text", "text": 5}]}),
    "far too deep": reply_line(result={"structuredContent": {"a": "X"}}).replace('"X"', "[" * 10**5 + "]" * 10**5),
}


@pytest.mark.parametrize("line", UNREADABLE.values(), ids=UNREADABLE)
async def test_a_reply_that_cannot_be_read_fails_its_call_and_no_other(mcp_fleet, line):
    async with mcp_fleet.rollout() as rollout:
        with pytest.raises(FleetError) as caught:
            await rollout.call("reply_with", {"line": line}, timeout=30)
        assert caught.value.reason == "bad_reply"
        assert (await rollout.call("show", {"value": 1})).text == "1"


async def test_a_server_that_dies_on_an_unknown_tool_launches(mcp_fleet):
    async with mcp_fleet.rollout() as rollout:
        assert (await rollout.call("show", {"value": 1})).text == "1"
        with pytest.raises(FleetError, match="KeyError: 'unknown'"):
            await rollout.call("unknown")


@pytest.mark.parametrize("code", [-32601, pytest.param(-32700, marks=pytest.mark.slow)])
async def test_a_server_that_answers_notifications_with_an_error_launches(tmp_path, code):
    with serving(tmp_path, HANDMADE, servers_per_node=1, envs={"REFUSE_NOTIFICATIONS": str(code)}) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            assert (await rollout.call("show", {"value": 1})).text == "1"
