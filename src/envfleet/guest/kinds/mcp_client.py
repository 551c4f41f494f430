"""The `mcp_client` of a reward function: fastmcp's client in shape, on the rollout's own servers."""

import json
import sys
from functools import partial
from types import SimpleNamespace
from typing import Any

from envfleet.guest import serve


class McpClient:
    """One rollout's MCP servers, with the methods of fastmcp's client, which its documentation describes.

    Results are the real `mcp.types` where those are in use, since rewards test them with `isinstance`.
    """

    def __init__(self, rollout: str) -> None:
        self._ask = partial(serve.ask_mcp, rollout)

    def is_connected(self) -> bool:
        return True

    async def __aenter__(self) -> "McpClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        return None

    async def ping(self) -> bool:
        return True

    async def call_tool_mcp(self, name: str, arguments: dict[str, Any] | None = None, **_: Any) -> Any:
        return _typed("CallToolResult", await self._call(name, arguments))

    async def call_tool(
        self, name: str, arguments: dict[str, Any] | None = None, *_: Any, raise_on_error: bool = True, **__: Any
    ) -> Any:
        raw = await self._call(name, arguments)
        content, structured = _typed("CallToolResult", raw).content, raw.get("structuredContent")
        if raw["isError"] and raise_on_error:
            kind = getattr(sys.modules.get("fastmcp.exceptions"), "ToolError", RuntimeError)
            raise kind("\n".join(block.get("text", "") for block in raw["content"]))
        wrapped = isinstance(structured, dict) and structured.keys() == {"result"}
        data = raw["structuredContent"]["result"] if wrapped else structured
        return SimpleNamespace(content=content, structured_content=structured, data=data, is_error=raw["isError"])

    async def list_tools(self) -> Any:
        return _typed("ListToolsResult", await self._ask("tools/list", {})).tools

    async def list_resources(self) -> Any:
        return _typed("ListResourcesResult", await self._ask("resources/list", {})).resources

    async def read_resource(self, uri: object) -> Any:
        return _typed("ReadResourceResult", await self._ask("resources/read", {"uri": str(uri)})).contents

    async def list_prompts(self) -> Any:
        return _typed("ListPromptsResult", await self._ask("prompts/list", {})).prompts

    async def get_prompt(self, name: str, arguments: dict[str, Any] | None = None) -> Any:
        params = {"name": name, "arguments": arguments or {}}
        return _typed("GetPromptResult", await self._ask("prompts/get", params))

    async def _call(self, name: str, arguments: dict[str, Any] | None) -> dict[str, Any]:
        return {"isError": False} | await self._ask("tools/call", {"name": name, "arguments": arguments or {}})


def _typed(name: str, raw: dict[str, Any]) -> Any:
    if "mcp.types" in sys.modules:
        return getattr(sys.modules["mcp.types"], name).model_validate(raw)
    return json.loads(json.dumps(raw), object_hook=lambda fields: SimpleNamespace(**fields))
