"""A sample MCP server, which the fork server builds, calls in memory and drops.

Libraries fill caches on first use, and Python rewrites bytecode that has run a few times. A server that did so itself
would also have to copy every page that this touches.
"""

import asyncio
import json
import logging
import os
import sys
import time
from collections.abc import AsyncIterator
from typing import Any

from envfleet.guest.mcp_warmup import is_fastmcp_2_12

_SESSIONS = 9  # Python 3.11 rewrites a function at its eighth call.
_TIMEOUT = 10
_HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "sample", "version": "1"}}
_MESSAGES = (
    {"id": 1, "method": "initialize", "params": _HELLO},
    {"method": "notifications/initialized"},
    {"id": 2, "method": "tools/call", "params": {"name": "count", "arguments": {"text": "a", "start": 1}}},
    {"id": 3, "method": "tools/call", "params": {"name": "echo", "arguments": {"text": "a"}}},
)


def run_sessions() -> None:
    """Play some sessions on version 1 of the SDK, and leave no thread, event loop or log handler behind."""
    from importlib import metadata

    if not metadata.version("mcp").startswith("1."):
        return
    threads = _threads()
    # Without a handler, the SDK's `logging.debug` would configure logging before the environment can.
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        for _ in range(_SESSIONS):
            server = _fastmcp_server() if is_fastmcp_2_12() else _sdk_server()
            # Without a factory, `asyncio.get_event_loop` would refuse to make the environment's first loop.
            sys.modules["anyio"].run(_session, server, backend_options={"loop_factory": asyncio.new_event_loop})
    finally:
        logging.root.removeHandler(handler)
        deadline = time.monotonic() + _TIMEOUT
        while _threads() - threads and time.monotonic() < deadline:  # A thread is still listed just after `join`.
            time.sleep(0.001)


class _Client:
    """The server's input and output. It sends each request when the last has been answered."""

    def __init__(self) -> None:
        self._replies: asyncio.Queue[str] = asyncio.Queue()

    async def __aiter__(self) -> AsyncIterator[str]:
        for message in _MESSAGES:
            # On a thread, as a real server reads its input.
            yield await sys.modules["anyio"].to_thread.run_sync(json.dumps, {"jsonrpc": "2.0", **message})
            if "id" in message:
                await self._replies.get()

    async def write(self, line: str) -> None:
        """Take a reply."""
        self._replies.put_nowait(line)

    async def flush(self) -> None:
        """Nothing is held back."""


async def _session(server: Any) -> None:
    client = _Client()
    async with asyncio.timeout(_TIMEOUT), sys.modules["mcp.server.stdio"].stdio_server(client, client) as streams:
        await server.run(*streams, server.create_initialization_options())


def _fastmcp_server() -> Any:
    def count(text: str, start: int = 0) -> int:
        """Count the characters."""
        return start + len(text)

    async def echo(text: str) -> str:
        """Give the text back."""
        return text

    server = sys.modules["fastmcp"].FastMCP("sample", auth=None)
    server.tool(count)
    server.tool(echo)
    return server._mcp_server


def _sdk_server() -> Any:
    types, server = sys.modules["mcp.types"], sys.modules["mcp.server"].Server("sample")
    schema = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}

    async def tools() -> list[Any]:
        return [types.Tool(name=name, inputSchema=schema) for name in ("count", "echo")]

    async def call(name: str, arguments: dict[str, Any]) -> list[Any]:
        return [types.TextContent(type="text", text=arguments["text"])]

    server.list_tools()(tools)
    server.call_tool()(call)
    return server


def _threads() -> set[str]:
    return set(os.listdir("/proc/self/task"))
