"""Tool results, as `Episode.call` gives them."""

from typing import Any

from envfleet.guest import values


def of(value: Any, **fields: Any) -> dict[str, Any]:
    return values.tool_result(value) | fields


def unknown_tool(tool: str, known: list[str]) -> dict[str, Any]:
    return values.tool_error(f"Unknown tool {tool[:100]!r}. The tools are: {', '.join(known)}.")
