"""Frames, stdio and MCP configs: what is well formed survives, and the rest is refused in so many words."""

import asyncio
import contextlib
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiohttp import WSMsgType
from hypothesis import given
from hypothesis import strategies as st

from core.test_properties import seeded
from envfleet import SpecError
from envfleet.runtimes import stdio
from envfleet.runtimes.mcp import config
from envfleet.wire import protocol
from envfleet.wire.link import MAX_FRAME, Link

texts = st.text('a \n\0"\\é😀\u2028', max_size=8) | st.just("\ud800")
leaves = (
    st.none() | st.booleans() | st.integers() | st.just(-(10**40)) | st.floats(allow_nan=False, allow_infinity=False)
)
values = st.recursive(
    leaves | texts, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3), max_leaves=10
)


class Socket:
    def __init__(self, frames=()):
        self.frames = list(frames)

    async def send_bytes(self, data):
        self.frames.append(data)

    async def receive(self):
        if not self.frames:
            return SimpleNamespace(type=WSMsgType.CLOSED)
        return SimpleNamespace(type=WSMsgType.BINARY, data=self.frames.pop(0))


async def received(frames):
    messages = []
    await Link(Socket(frames))._read(lambda *message: messages.append(message))
    return messages


async def framed(messages):
    link = Link(socket := Socket())
    for message in messages:
        link.send(*message)
    writing = asyncio.create_task(link._write())
    while link._backlog:
        await asyncio.sleep(0)
    writing.cancel()
    return socket.frames


@seeded
@given(st.dictionaries(texts, values, max_size=3))
def test_any_json_body_round_trips(body):
    assert json.dumps(protocol.unpack(protocol.pack(body))) == json.dumps(body)
    assert list(stdio.Lines(stdio.Tail()).feed(stdio.encode({"id": 1, "x": body}))) == [{"id": 1, "x": body}]


@seeded
@given(st.lists(st.sampled_from([0, 1, protocol.PIECE, protocol.PIECE + 1, 3 * protocol.PIECE]), max_size=8))
def test_messages_of_any_size_arrive_whole_in_bounded_frames(sizes):
    messages = [(number + 1, "call", "r", "k", bytes([number]) * size) for number, size in enumerate(sizes)]
    frames = asyncio.run(framed(messages))
    assert sorted(asyncio.run(received(frames))) == messages
    assert all(len(frame) <= MAX_FRAME for frame in frames)


async def test_a_small_message_overtakes_a_large_one():
    frames = await framed([(1, "call", "a", "", bytes(20 * protocol.PIECE)), (2, "call", "b", "", b"small")])
    assert [message[0] for message in await received(frames[:1])] == [2]


@seeded
@given(st.integers(0, 60), st.binary(max_size=6), st.integers(0, 6))
def test_a_damaged_frame_ends_the_link_or_gives_typed_messages(at, junk, cut):
    good = protocol.encode([(1, "call", "rollout", "key", protocol.pack({"tool": "add", "args": {"n": [1.5, None]}}))])
    for message in asyncio.run(received([good[:at] + junk + good[at + cut :]])):
        assert [type(part) for part in message] == [int, str, str, str, bytes]
        with contextlib.suppress(SpecError):
            assert isinstance(protocol.unpack(message[4]), dict)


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
