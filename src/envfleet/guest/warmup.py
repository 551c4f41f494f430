"""Pure work that libraries would repeat in every server, done once in the fork server. No result changes."""

import contextlib
import re
import sys
from typing import Any

_MAX_SCHEMAS = 10_000


def compiled_patterns() -> list[tuple[str, int]]:
    """The regular expressions that this process has used. `re` has no public view of its cache."""
    keys = list(getattr(re, "_cache", ()))
    return [(key[1], int(key[2])) for key in keys if len(key) == 3 and type(key[1]) is str]


def warm_up(patterns: list[tuple[str, int]], schemas: list[Any]) -> None:
    """Compile these patterns, and do the start-up work of the libraries that are loaded."""
    for pattern, flags in patterns:
        re.compile(pattern, flags)
    for package, step in (("pydantic", _pydantic), ("mcp", _own_version), ("jsonschema", lambda: _schemas(schemas))):
        if package in sys.modules:
            with contextlib.suppress(Exception):  # Another version of the library merely stays cold.
                step()


def _pydantic() -> None:
    def sample(text: str, number: int = 0, items: list[float] | None = None) -> None: ...

    adapter = sys.modules["pydantic"].TypeAdapter(sample)
    adapter.json_schema()
    adapter.validate_python({"text": ""})


def _own_version() -> None:
    """The MCP SDK parses its own package's metadata at each start."""
    from importlib import metadata

    lookup, known = metadata.version, metadata.version("mcp")
    metadata.version = lambda distribution_name: known if distribution_name == "mcp" else lookup(distribution_name)


def _schemas(schemas: list[Any]) -> None:
    """The MCP SDK checks a tool's schemas against the metaschema at each call, which costs more than the call."""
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
