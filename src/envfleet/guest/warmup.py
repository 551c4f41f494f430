"""Work that libraries would repeat in every server, done once in the fork server. No result changes."""

import contextlib
import re
import sys
from collections.abc import Callable
from typing import Any

from envfleet.guest import mcp_warmup


def compiled_patterns() -> list[tuple[str, int]]:
    """The regular expressions that this process has used. `re` has no public view of its cache."""
    keys = list(getattr(re, "_cache", ()))
    return [(key[1], int(key[2])) for key in keys if len(key) == 3 and type(key[1]) is str]


def warm_up(patterns: list[tuple[str, int]], schemas: list[Any]) -> None:
    """Compile these patterns, and do the start-up work of the libraries that are loaded."""
    for pattern, flags in patterns:
        re.compile(pattern, flags)
    for module, step in _steps(schemas):
        if module in sys.modules:
            with contextlib.suppress(Exception):  # Another version of the library merely stays cold.
                step()


def _steps(schemas: list[Any]) -> list[tuple[str, Callable[[], None]]]:
    """Each step, after the module that it is for."""
    steps: list[tuple[str, Callable[[], None]]] = [
        ("pydantic", _pydantic),
        ("mcp", mcp_warmup.remember_version),
        ("jsonschema", lambda: mcp_warmup.check_schemas_once(schemas)),
    ]
    if "envfleet.guest.serve" in sys.modules:  # Rewards and classes may import the SDK, but never serve on stdio.
        return steps
    return [
        *steps,
        ("mcp.server.stdio", mcp_warmup.write_replies_directly),
        ("mcp.server.stdio", _sample_server),
        ("fastmcp", mcp_warmup.copy_settings_ahead),
        ("fastmcp", mcp_warmup.log_start_plainly),
    ]


def _sample_server() -> None:
    from envfleet.guest import mcp_sample  # It imports asyncio, which other programs may not need.

    mcp_sample.run_sessions()


def _pydantic() -> None:
    def sample(text: str, number: int = 0, items: list[float] | None = None) -> None: ...

    adapter = sys.modules["pydantic"].TypeAdapter(sample)
    adapter.json_schema()
    adapter.validate_python({"text": ""})
