"""Frames, stdio and MCP configs: what is well formed survives, and the rest is refused in so many words."""

import contextlib
import json
import math
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from core.test_properties import seeded
from envfleet import SpecError
from envfleet.runtimes import stdio
from envfleet.runtimes.mcp import config
from envfleet.wire import protocol
from envfleet.wire.link import MAX_FRAME, Inbox, Outbox
from envfleet.wire.messages import Call
from envfleet.wire.protocol import PIECE, Envelope
from envfleet.wire.values import check_value

texts = st.text('a \n\0"\\é😀\u2028', max_size=8) | st.just("\ud800")
leaves = (
    st.none() | st.booleans() | st.integers() | st.just(-(10**40)) | st.floats(allow_nan=False, allow_infinity=False)
)
values = st.recursive(
    leaves | texts, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3), max_leaves=10
)


def framed(envelopes):
    outbox, frames = Outbox(), []
    for envelope in envelopes:
        outbox.add(envelope)
    while outbox.size:
        frames.append(protocol.encode(outbox.next_frame()))
    return frames


def received(frames):
    inbox = Inbox()
    return [envelope for frame in frames for envelope in inbox.feed(frame)]


@seeded
@given(values | st.sampled_from([math.inf, -math.inf, math.nan]))
def test_any_json_value_round_trips_on_a_link_and_on_a_pipe(value):
    check_value(value, "args")
    assert json.dumps(protocol.unpack(protocol.pack(Call("t", value)), Call).args) == json.dumps(value)
    (line,) = stdio.Lines(stdio.Tail()).feed(stdio.encode({"id": 1, "x": value}))
    assert json.dumps(line["x"]) == json.dumps(value)


SIZES = [0, 1, PIECE // 2, PIECE, PIECE + 1, 3 * PIECE]


@seeded
@given(st.lists(st.tuples(st.sampled_from(["a", "b", ""]), st.sampled_from(SIZES), st.booleans()), max_size=14))
@example([("a", PIECE, False)] * 3 + [("a", PIECE + 1, False), ("a", 1, False)])
def test_each_rollouts_messages_arrive_whole_and_in_order_in_bounded_frames(steps):
    outbox, sent, frames = Outbox(), [], []
    for number, (target, size, then_write) in enumerate(steps, 1):
        sent.append(Envelope(number, "call", target, "k", bytes([number]) * size))
        outbox.add(sent[-1])
        if then_write:
            frames.append(protocol.encode(outbox.next_frame()))
    while outbox.size:
        frames.append(protocol.encode(outbox.next_frame()))
    arrived = received(frames)
    assert sorted(arrived, key=lambda envelope: envelope.number) == sent
    for target in "ab":
        assert [each for each in arrived if each.target == target] == [each for each in sent if each.target == target]
    assert all(len(frame) <= MAX_FRAME for frame in frames)


@pytest.mark.parametrize(("target", "order"), [("other", [2, 1]), ("same", [1, 2])])
def test_a_small_message_overtakes_only_another_rollouts_large_one(target, order):
    frames = framed([Envelope(1, "call", "same", "", bytes(20 * PIECE)), Envelope(2, "call", target, "", b"small")])
    assert [envelope.number for envelope in received(frames)] == order


@seeded
@given(st.integers(0, 60), st.binary(max_size=6), st.integers(0, 6))
def test_a_damaged_frame_ends_the_link_or_gives_typed_messages(at, junk, cut):
    good = protocol.encode([Envelope(1, "call", "rollout", "key", protocol.pack(Call("add", {"n": [1.5, None]})))])
    with contextlib.suppress(ValueError, SpecError):
        for envelope in received([good[:at] + junk + good[at + cut :]]):
            assert isinstance(protocol.unpack(envelope.body, Call).tool, str)


@seeded
@given(st.lists(st.tuples(st.binary(max_size=30), values), max_size=6), st.integers(1, 50))
def test_replies_are_found_among_junk_however_the_stream_is_cut(pairs, step):
    replies = [{"jsonrpc": "2.0", "id": number, "result": value} for number, (_, value) in enumerate(pairs)]
    stream = b"".join(junk + b"\n" + stdio.encode(reply) for (junk, _), reply in zip(pairs, replies, strict=True))
    lines = stdio.Lines(stdio.Tail())
    assert [found for at in range(0, len(stream), step) for found in lines.feed(stream[at : at + step])] == replies


@pytest.mark.parametrize(
    "line", ['{"jsonrpc": "2.0", "id": 7, "result": "%s"}', '{"result":"%s","jsonrpc":"2.0","id":7}']
)
def test_an_overlong_line_is_named_and_the_next_still_arrives(line):
    stream, lines = (line % ("x" * 5000) + '\n{"id":8}\n').encode(), stdio.Lines(stdio.Tail(), limit=1000)
    found = [message for at in range(0, len(stream), 300) for message in lines.feed(stream[at : at + 300])]
    assert found == [stdio.Overlong(7), {"id": 8}]


CONFIG = 'mcpServers:\n  one:\n    command: python\n    args: [${{ sync_workdir }}/s.py, 010, no]\n    env: {A: "1"}\n'


@seeded
@given(st.integers(0, len(CONFIG)), st.text("{}[]:,-&*!|>'\"#\n\t \0ax", max_size=5), st.integers(0, 9))
def test_a_damaged_config_is_read_or_refused(at, junk, cut):
    with contextlib.suppress(SpecError):
        for entry in config.parse(CONFIG[:at] + junk + CONFIG[at + cut :], "mcp_config.yaml"):
            assert all(isinstance(word, str) for word in (*entry.command, *entry.env, *entry.env.values()))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_save_it_with_words_and_paths_unchanged(tmp_path, encoding):
    (tmp_path / "MCP_config.YAML").write_bytes(f"\n{CONFIG}\n".replace("\n", "\r\n").encode(encoding))
    (entry,) = config.read(config.find(tmp_path))
    assert entry.placed(Path("/a: b #c, d"), {}).command == ["python", "/a: b #c, d/s.py", "010", "no"]


def test_json_from_an_editor():
    text = '// mine\n{\n\t"servers": {\n\t\t"a": {"command": "x", "args": [1.10],},\n\t"b": {"disabled": true}}}'
    assert config.parse(text, "mcp.json") == [config.Entry("a", ["x", "1.10"], {})]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no `mcpServers`"),
        ("mcpServers: {a: {url: 'http://localhost'}}", "remote"),
        ("mcpServers: {a: {command: x, arg: [1]}}", "Did you mean 'args'"),
        ("mcpServers:\n  a: [", "config:2"),
        ("mcpServers:\n  a:\n    command:\xa0x\n    args: []", "no-break"),
    ],
)
def test_a_wrong_config_names_its_mistake(text, words):
    with pytest.raises(SpecError, match=words):
        config.parse(text, "config")
