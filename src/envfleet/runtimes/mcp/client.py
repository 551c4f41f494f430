"""The client side of the Model Context Protocol over stdio, in its revisions with a handshake and without."""

import json
from collections.abc import Callable
from typing import Any

from envfleet.errors import FleetError, RolloutLost, SpecError
from envfleet.guest.contract import ToolResult, tool_error
from envfleet.runtimes.rpc import JsonLine, OnReply, RpcProcess, bad_reply, error_in
from envfleet.runtimes.server import Outcome, Work
from envfleet.wire import mcp
from envfleet.wire.values import check_value

MAX_PAGES = 1000
# The Python SDK drops a message that is nested about 200 deep, and never answers it.
MAX_ARGUMENT_DEPTH = 190
# In the `_meta` of a result or of one of its blocks, or in an error's `data`. Its value is the message.
FAULT_KEY = "envfleet/fault"
_strict_json = json.JSONEncoder(allow_nan=False, ensure_ascii=False).encode
_STATELESS_META = {
    f"{mcp.META_PREFIX}protocolVersion": mcp.STATELESS_REVISIONS[-1],
    f"{mcp.META_PREFIX}clientCapabilities": {},
    f"{mcp.META_PREFIX}clientInfo": mcp.IMPLEMENTATION,
}


class McpSession:
    """The agent's session with one MCP server."""

    def __init__(self, name: str, process: RpcProcess) -> None:
        self.name, self.process = name, process
        self._stateless = False
        process.on_request = self._answer

    async def open(self) -> None:
        """Shake hands, or else find that the server speaks the revision that has no handshake."""
        # The server answers with the revision it speaks, and tools are listed and called alike in all of them.
        hello = {"protocolVersion": mcp.HANDSHAKE_REVISIONS[-1], "capabilities": {}, "clientInfo": mcp.IMPLEMENTATION}
        reply = await self.ask("initialize", hello)
        if "result" in reply:
            self.process.send({"jsonrpc": "2.0", "method": "notifications/initialized"})
            return
        self._stateless = True
        if "result" not in await self.ask("server/discover", {}):
            raise RolloutLost(f"MCP server {self.name!r} refused to start: {reply.get('error')}.", reason="server_died")

    def request(self, method: str, params: dict[str, Any], on_reply: OnReply) -> int:
        """Send a request, and give its id."""
        return self.process.request(self._message(method, params), on_reply)

    async def ask(self, method: str, params: dict[str, Any]) -> JsonLine:
        """The reply to a request, which holds a `result` or an `error`."""
        return await self.process.ask(self._message(method, params))

    async def listing(self, what: str) -> list[dict[str, Any]]:
        """Every page of `tools`, `resources` or `prompts`."""
        items: list[dict[str, Any]] = []
        params: dict[str, Any] = {}
        for _ in range(MAX_PAGES):
            reply = await self.ask(f"{what}/list", params)
            if error_in(reply).get("code") == mcp.NO_SUCH_METHOD:
                return items
            if not isinstance(page := reply.get("result"), dict):
                message = f"MCP server {self.name!r} could not list its {what}: {error_in(reply)}."
                raise RolloutLost(message, reason="setup")
            items += page.get(what) or []
            if not page.get("nextCursor"):
                return items
            params = {"cursor": page["nextCursor"]}
        raise RolloutLost(f"MCP server {self.name!r} lists over {MAX_PAGES} pages of {what}.", reason="setup")

    def cancel(self, number: int) -> None:
        """Cancel a request. It then gets no reply, so that of a later one stands in: the server is listening again."""
        if on_reply := self.process.forget(number):
            params = {"requestId": number, "reason": "timed out"}
            self.process.send({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params})
            self.request("server/discover" if self._stateless else "ping", {}, on_reply)

    def _message(self, method: str, params: dict[str, Any]) -> JsonLine:
        if self._stateless:
            params = params | {"_meta": _STATELESS_META}
        return {"jsonrpc": "2.0", "method": method, "params": params}

    def _answer(self, message: JsonLine) -> None:
        if message["method"] == "notifications/message":
            self.process.tail.add(f"{message.get('params')}\n".encode(errors="replace"))
        elif "id" in message:
            refusal = {"error": {"code": mcp.NO_SUCH_METHOD, "message": "This client offers no such capability."}}
            reply = {"result": {}} if message["method"] == "ping" else refusal
            self.process.send({"jsonrpc": "2.0", "id": message["id"], **reply})


class McpWork(Work):
    """A call of an MCP server's tool."""

    __slots__ = ("_number", "_session")

    def __init__(self, session: McpSession, params: dict[str, Any], on_reply: OnReply) -> None:
        self._session = session
        session.process.heeds_parse_errors = True
        self._number = session.request("tools/call", params, on_reply)

    def cancel(self) -> None:
        self._session.cancel(self._number)

    def interrupt(self, since: float, done: Callable[[], None]) -> None:
        self._session.process.interrupt(since, signal_it=False, done=done)


def refuse_unsendable(params: dict[str, Any]) -> ToolResult | None:
    """The result of a call that MCP's JSON cannot carry, as with half an emoji. Servers never answer those."""
    try:
        check_value(params["arguments"], "arguments", MAX_ARGUMENT_DEPTH)
        _strict_json(params).encode()
    except UnicodeError:
        return tool_error("The call holds a lone surrogate, which is not valid Unicode.")
    except ValueError:
        return tool_error("The arguments hold a number that is not finite.")
    except SpecError as error:
        return tool_error(error.message)
    return None


def call_outcome(reply: JsonLine | FleetError) -> Outcome:
    """What the reply to `tools/call` means. A server's refusal, as of bad arguments, is the model's to read."""
    if isinstance(reply, FleetError):
        return Outcome(fault=reply)
    result, error = reply.get("result"), error_in(reply)
    if (message := _reported_fault(result, error)) is not None:
        return Outcome(fault=FleetError(message), reported=True)
    if isinstance(result, dict):
        return Outcome(_tool_result(result))
    if "message" not in error:
        return Outcome(fault=bad_reply("it has neither a result that is an object nor an error"))
    refusal = tool_error(str(error["message"]))
    # Many servers give this code to a tool's every exception, bad arguments included, so it cannot count as a fault.
    refusal["internal_error"] = error.get("code") == mcp.INTERNAL_ERROR
    return Outcome(refusal)


def _tool_result(result: dict[str, Any]) -> ToolResult:
    if result.get("resultType") == "input_required":
        return tool_error("The tool asked for input from a user, and there is none.")
    content = result.get("content") or []
    return {"content": content, "is_error": bool(result.get("isError")), "structured": result.get("structuredContent")}


def _reported_fault(result: Any, error: dict[str, Any]) -> str | None:
    """The message of a fault that the server marked. Text cannot mark one, since a model can have it echoed."""
    places = [error.get("data")]
    if isinstance(result, dict):
        blocks = result["content"] if isinstance(result.get("content"), list) else []
        places += [part.get("_meta") for part in (result, *blocks) if isinstance(part, dict)]
    for place in places:
        if isinstance(place, dict) and (message := place.get(FAULT_KEY)) is not None and message is not False:
            return str(message) or "The MCP server reported a fault, with no message."
    return None
