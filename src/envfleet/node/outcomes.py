"""Checks what a server gave, and makes it fit to hand to a trainer. Pure.

Values stay as they are. Text that a trainer will encode or tokenize has its lone surrogates escaped.
"""

from typing import Any

from envfleet.errors import printable
from envfleet.runtimes.rpc import bad_reply
from envfleet.runtimes.server import checked
from envfleet.wire import messages
from envfleet.wire.status import Scores
from envfleet.wire.values import printable_all

Reply = (
    messages.Opened
    | messages.CallResult
    | messages.Scored
    | messages.GroupScored
    | messages.Answer
    | messages.Forked
    | messages.Executed
    | messages.Saved
    | messages.Chunks
    | messages.Done
)


def observation(result: Any) -> Any:
    """What `setup` returned."""
    return printable(result) if isinstance(result, str) else result


def call_result(result: Any, queued: float, running: float, hosted: bool, logs: list[str]) -> messages.CallResult:
    """What a tool gave, which should be a `contract.ToolResult`."""
    if not isinstance(result, dict) or not isinstance(blocks := result.get("content"), list):
        raise bad_reply("its content is not a list")
    content = [_block(block) for block in blocks]
    is_error, done = bool(result.get("is_error")), bool(result.get("done"))
    return messages.CallResult(content, is_error, done, queued, running, result.get("structured"), hosted, logs)


def first_text(content: list[messages.ContentBlock]) -> str:
    """The first text block of a result, which is what its record keeps."""
    for block in content:
        if block.get("type") == "text":
            return str(block["text"])
    return ""


def scores(result: Any) -> Scores:
    """What a reward gave."""
    return {printable(name): score for name, score in checked(result, Scores).items()}


def group_scores(result: Any) -> list[Scores]:
    """What a group reward gave."""
    return [scores(row) for row in checked(result, list[Any])]


def _block(block: Any) -> messages.ContentBlock:
    if not isinstance(block, dict):
        raise bad_reply("a block of its content is not an object")
    if block.get("type") == "text":
        if not isinstance(text := block.get("text"), str):
            raise bad_reply("a text block has no text")
        if len(block) == 2 and text.isascii():  # Nearly every block.
            return block
    try:
        escaped: messages.ContentBlock = printable_all(block)
    except RecursionError:
        raise bad_reply("a block is nested too deeply") from None
    return escaped
