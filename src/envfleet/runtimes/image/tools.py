"""The shell toolset in an image box."""

from typing import Any

from envfleet.guest import contract
from envfleet.runtimes.image.box import ImageBox

DESCRIPTIONS: list[dict[str, Any]] = []


class BoxTools:
    """The tools of one box."""

    def __init__(self, box: ImageBox) -> None:
        self._box = box

    async def call(self, tool: str, args: dict[str, Any]) -> contract.ToolResult:
        """Run one of the tools."""
        raise NotImplementedError

    def close(self) -> None:
        """Let go of what it holds in the box."""
