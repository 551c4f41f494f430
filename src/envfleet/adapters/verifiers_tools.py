"""The MCP server that verifiers starts for harnesses. It passes each request to the process that holds the rollout."""

from typing import Any

import aiohttp
import verifiers.v1 as vf
from mcp.types import CallToolResult, Tool


class FleetState(vf.State):
    """A trace's state: the URL at which the relay takes its rollout's calls, and why one did not get there."""

    relay: str = ""
    relay_failure: str = ""


class FleetToolset(vf.Toolset[vf.SharedToolsetConfig, FleetState]):
    """The fleet's tools as a verifiers toolset, which all traces share."""

    TOOL_PREFIX = None

    async def setup(self) -> None:
        """Open the connections to the relay."""
        # The fleet limits a call's time, and the calls in flight.
        session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(), connector=aiohttp.TCPConnector(limit=0), raise_for_status=True
        )
        self._http = await self._exit_stack.enter_async_context(session)

    def register(self, mcp: Any) -> None:
        """Make the MCP server pass its requests to the relay."""
        # The tools are known only at run time, so the server's two handlers are replaced.
        mcp.list_tools = self._with_state(self._list)
        mcp.call_tool = self._with_state(self._call)

    async def _list(self) -> list[Tool]:
        async with self._http.get(self.state.relay) as response:
            return [Tool.model_validate(tool) for tool in await response.json()]

    async def _call(self, name: str, arguments: dict[str, Any], context: Any = None) -> CallToolResult:
        try:
            async with self._http.post(self.state.relay, json={"tool": name, "args": arguments}) as response:
                return CallToolResult.model_validate(await response.json())
        except (aiohttp.ClientError, OSError) as error:  # Raised, it would be shown to the model as the tool's output.
            self.state.relay_failure = f"{type(error).__name__}: {getattr(error, 'message', error)}"
            return CallToolResult.model_validate({"content": [{"type": "text", "text": ""}]})


if __name__ == "__main__":
    FleetToolset.run()
