"""Tool calls as plain text, in the Hermes format that Qwen's chat templates use."""

import json
import re
from collections.abc import Iterable
from typing import Any

from envfleet.chat import ChatMessage, DescribedTool, arguments_of, function_of, text_of

# Word for word what those templates put before and after the tools, since models were trained on it.
_BEFORE = """# Tools

You may call one or more functions to assist with the user query.

You are provided with function signatures within <tools></tools> XML tags:
<tools>"""
_AFTER = """</tools>

For each function call, return a json object with function name and arguments within <tool_call></tool_call> XML tags:
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call>"""
_OPENING = re.compile(r"<tool_call>\s*|<think>.*?(?:</think>|\Z)", re.DOTALL)
_SHAPE = 'A tool call is one JSON object: {"name": ..., "arguments": {...}}.'

ParsedCall = tuple[str, dict[str, Any]]


def tool_prompt(system: str, tools: Iterable[DescribedTool]) -> str:
    """The system prompt, followed by the tools and how to call them."""
    listed = []
    for tool in tools:
        entry = function_of(tool)
        entry["function"]["parameters"].setdefault("required", [])
        entry["function"]["strict"] = False
        listed.append(json.dumps(entry, separators=(",", ":")))
    return "\n".join([system, "", _BEFORE, *listed, _AFTER]) if listed else system


def with_tool_prompt(messages: list[ChatMessage], tools: Iterable[DescribedTool]) -> list[ChatMessage]:
    """The conversation with the tools listed in its system message, unless they already are."""
    has_system = bool(messages) and messages[0]["role"] == "system"
    system = text_of(messages[0].get("content")) if has_system else ""
    if "<tools>" in system or not (text := tool_prompt(system, tools).lstrip("\n")):
        return messages
    rest = messages[1:] if has_system else messages
    return [{"role": "system", "content": text}, *rest]


def parse_calls(text: str) -> list[ParsedCall | str]:
    """Each call outside <think>, or a sentence for the model on why it cannot be read.

    The JSON decides where a call ends: an argument may hold the closing tag, and a stop string may have cut it off.
    """
    found: list[ParsedCall | str] = []
    at = 0
    while opening := _OPENING.search(text, at):
        at = opening.end()
        if opening[0].startswith("<think>"):
            continue
        try:
            call, at = json.JSONDecoder(strict=False).raw_decode(text, at)
            if not isinstance(call, dict) or not isinstance(call.get("name"), str):
                raise ValueError("It names no tool")
            call["name"].encode()
            found.append((call["name"], arguments_of(call.get("arguments", call.get("parameters")))))
        except (ValueError, RecursionError) as error:
            found.append(f"The tool call cannot be read. {str(error).rstrip('.')}. {_SHAPE}")
    return found
