"""The client side of the Model Context Protocol over stdio, in its revisions with a handshake and without."""

from envfleet import __version__
from envfleet.errors import RolloutLost
from envfleet.runtimes.rpc import Done, Message, Process

HANDSHAKE_REVISION = "2025-11-25"
STATELESS_REVISION = "2026-07-28"
MAX_PAGES = 1000
_CLIENT = {"name": "envfleet", "version": __version__}
_META = {
    "io.modelcontextprotocol/protocolVersion": STATELESS_REVISION,
    "io.modelcontextprotocol/clientCapabilities": {},
    "io.modelcontextprotocol/clientInfo": _CLIENT,
}
_NO_SUCH_METHOD = -32601


class Connection:
    def __init__(self, name: str, process: Process) -> None:
        self.name, self.process = name, process
        self._extra: Message = {}
        process.on_request = self._answer

    async def open(self) -> None:
        # The server answers with the revision it speaks, and tools are listed and called alike in all of them.
        hello = {"protocolVersion": HANDSHAKE_REVISION, "capabilities": {}, "clientInfo": _CLIENT}
        reply = await self.process.ask("initialize", hello)
        if "result" in reply:
            self.process.send({"jsonrpc": "2.0", "method": "notifications/initialized"})
            return
        self._extra = {"_meta": _META}
        if "result" not in await self.ask("server/discover", {}):
            raise RolloutLost(f"MCP server {self.name!r} refused to start: {reply.get('error')}.", reason="server_died")

    def request(self, method: str, params: Message, done: Done) -> int:
        return self.process.request(method, params | self._extra, done)

    async def ask(self, method: str, params: Message) -> Message:
        return await self.process.ask(method, params | self._extra)

    async def listing(self, what: str) -> list[Message]:
        """Every page of `tools`, `resources` or `prompts`."""
        items: list[Message] = []
        params: Message = {}
        for _ in range(MAX_PAGES):
            reply = await self.ask(f"{what}/list", params)
            if _error(reply).get("code") == _NO_SUCH_METHOD:
                return items
            if not isinstance(page := reply.get("result"), dict):
                raise RolloutLost(
                    f"MCP server {self.name!r} could not list its {what}: {_error(reply)}.", reason="setup"
                )
            items += page.get(what) or []
            if not page.get("nextCursor"):
                return items
            params = {"cursor": page["nextCursor"]}
        raise RolloutLost(f"MCP server {self.name!r} lists over {MAX_PAGES} pages of {what}.", reason="setup")

    def cancel(self, number: int) -> None:
        """A cancelled request gets no reply, so any later one shows that the server is listening again."""
        if done := self.process.forget(number):
            params = {"requestId": number, "reason": "timed out"}
            self.process.send({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params})
            self.request("server/discover" if self._extra else "ping", {}, done)

    def _answer(self, message: Message) -> None:
        if message["method"] == "notifications/message":
            self.process.tail.add(f"{message.get('params')}\n".encode(errors="replace"))
        elif "id" in message:
            refusal = {"error": {"code": _NO_SUCH_METHOD, "message": "This client offers no such capability."}}
            reply = {"result": {}} if message["method"] == "ping" else refusal
            self.process.send({"jsonrpc": "2.0", "id": message["id"], **reply})


def tool_result(reply: Message) -> Message:
    """A reply to `tools/call` in our own form. A server's refusal, as of bad arguments, is the model's to read."""
    result = reply.get("result")
    if not isinstance(result, dict):
        return _refusal(str(_error(reply).get("message", "The server gave no result.")))
    if result.get("resultType") == "input_required":
        return _refusal("The tool asked for input from a user, and there is none.")
    content = result.get("content")
    return {"content": content or [], "is_error": result.get("isError"), "structured": result.get("structuredContent")}


def _refusal(text: str) -> Message:
    return {"content": [{"type": "text", "text": text}], "is_error": True}


def _error(reply: Message) -> Message:
    error = reply.get("error")
    return error if isinstance(error, dict) else {}
