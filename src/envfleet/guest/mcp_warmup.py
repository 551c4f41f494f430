"""Takes out of the MCP SDK and fastmcp the work that every server would repeat. Each step runs in the fork server."""

import contextlib
import os
import sys
from typing import Any

_MAX_SCHEMAS = 10_000


def remember_version() -> None:
    """The SDK parses its own package's metadata at each start."""
    from importlib import metadata

    lookup, known = metadata.version, metadata.version("mcp")
    metadata.version = lambda distribution_name: known if distribution_name == "mcp" else lookup(distribution_name)


def check_schemas_once(schemas: list[Any]) -> None:
    """The SDK checks a tool's schemas against the metaschema at each call, which costs more than the call."""
    validator = sys.modules["jsonschema"].Draft202012Validator
    check, passed = validator.check_schema.__func__, set[str]()

    def check_once(cls: type, schema: Any, *args: Any, **options: Any) -> None:
        if args or options or cls is not validator:
            check(cls, schema, *args, **options)
        elif (text := repr(schema)) not in passed:
            check(cls, schema)
            if len(passed) < _MAX_SCHEMAS:
                passed.add(text)

    validator.check_schema = classmethod(check_once)
    for schema in schemas:
        with contextlib.suppress(Exception):
            validator.check_schema(schema)


def write_replies_directly() -> None:
    """The SDK goes to a thread and back to write each reply, and again to flush it. The agent is always reading."""
    stdio: Any = sys.modules["mcp.server.stdio"]
    anyio = stdio.anyio

    class DirectFile(anyio.AsyncFile):  # type: ignore[name-defined]
        """A file that is written on the event loop's own thread."""

        async def write(self, text: str) -> Any:
            """Write at once."""
            return self.wrapped.write(text)

        async def flush(self) -> None:
            """Flush at once."""
            self.wrapped.flush()

    class AnyioForStdio:
        """anyio as that one module sees it. The environment's own files keep their threads."""

        wrap_file = DirectFile

        def __getattr__(self, name: str) -> Any:
            return getattr(anyio, name)

    stdio.anyio = AnyioForStdio()


def copy_settings_ahead() -> None:
    """fastmcp 2.12 validates a copy of its settings for each `FastMCP`, which takes a quarter of a server's start."""
    if not is_fastmcp_2_12() or os.path.exists(".env"):
        return
    fastmcp = sys.modules["fastmcp"]
    make_copy = fastmcp.FastMCP._handle_deprecated_settings

    def sources() -> object:
        variables = {name: os.environ[name] for name in os.environ if name.upper().startswith("FASTMCP_")}
        return fastmcp.settings.model_dump(), variables, os.path.exists(".env")

    known, unused = sources(), [fastmcp.FastMCP("sample", auth=None)._deprecated_settings]

    def take_copy(server: Any, **overrides: Any) -> None:
        if unused and all(value is None for value in overrides.values()) and sources() == known:
            server._deprecated_settings = unused.pop()
        else:
            make_copy(server, **overrides)

    fastmcp.FastMCP._handle_deprecated_settings = take_copy


def log_start_plainly() -> None:
    """fastmcp lays out its "Starting MCP server" line as a table, which takes a sixth of a server's start."""

    def unless_start(record: Any) -> bool:
        if starting := str(record.msg).startswith("Starting MCP server "):
            print(record.levelname, record.getMessage(), file=sys.stderr, flush=True)
        return not starting

    for handler in sys.modules["logging"].getLogger("fastmcp").handlers:
        if type(handler).__name__ == "RichHandler":
            handler.addFilter(unless_start)


def is_fastmcp_2_12() -> bool:
    """Whether benchmax's fastmcp is loaded. Steps that know its private names are for that version alone."""
    return str(getattr(sys.modules.get("fastmcp"), "__version__", "")).startswith("2.12.")
