"""A tool's JSON Schema as the signature and docstring from which Transformers builds it again."""

import inspect
import json
import keyword
import re
from collections.abc import Awaitable, Callable
from typing import Any, Literal, Union

from envfleet.chat import DescribedTool
from envfleet.errors import printable

_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}
_SECTIONS = {"Args:": "Arguments:", "Returns:": "Result:", "Raises:": "Errors:"}
_SAID_BY_HINTS = {"type", "description", "title", "enum"}
_MAX_DEPTH = 8


def method_for(tool: DescribedTool, call: Callable[[Any, str, dict[str, Any]], Awaitable[str]]) -> Callable[..., Any]:
    """An async method that describes a tool, and that runs it through `call(self, name, arguments)`."""
    properties = tool.input_schema.get("properties") or {}
    required = tool.input_schema.get("required") or []
    names: dict[str, str] = {}
    for name in properties:
        alias = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
        while keyword.iskeyword(alias) or alias in ("self", *names) or (alias != name and alias in properties):
            alias += "_"
        names[alias] = name

    async def method(self: Any, /, **arguments: Any) -> str:
        return await call(self, tool.name, {names.get(alias, alias): value for alias, value in arguments.items()})

    parameters = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)]
    lines = []
    method.__annotations__ = {}
    for alias, name in names.items():
        schema = _inlined(properties[name], tool.input_schema, 0)
        schema = schema if isinstance(schema, dict) else {}
        method.__annotations__[alias] = hint = _hint(schema)
        default = inspect.Parameter.empty if name in required else None
        parameters.append(inspect.Parameter(alias, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint))
        lines.append(f"    {alias}: {_describe(name, schema)}")
    method.__name__ = method.__qualname__ = tool.name
    method.__doc__ = "\n".join(
        [_prose(tool.description.strip() or tool.name), "", *(["Args:", *lines] if lines else [])]
    )
    method.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return method


def _inlined(schema: Any, root: dict[str, Any], depth: int) -> Any:
    """A schema with its local references replaced, since only the parameter's own schema is shown."""
    if isinstance(schema, list):
        return [_inlined(item, root, depth) for item in schema]
    if not isinstance(schema, dict):
        return schema
    found = {key: _inlined(value, root, depth) for key, value in schema.items()}
    if isinstance(reference := found.get("$ref"), str) and reference.startswith("#/"):
        target: Any = root
        for part in reference.split("/")[1:]:
            target = target.get(part) if isinstance(target, dict) else None
        del found["$ref"]
        if isinstance(target, dict):
            # A definition is spelled out once along a path, which ends a recursive one.
            section, name = reference.split("/")[1], reference.split("/")[-1]
            rest = {**root, section: {key: value for key, value in root[section].items() if key != name}}
            return {**(_inlined(target, rest, depth + 1) if depth < _MAX_DEPTH else {}), **found}
    return found


def _hint(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return Any
    if (values := schema.get("enum")) and all(isinstance(value, str | int | float) for value in values):
        return Literal[tuple(values)]
    kind = schema.get("type")
    if (
        options := schema.get("anyOf")
        or schema.get("oneOf")
        or (isinstance(kind, list) and [{"type": k} for k in kind])
    ):
        hints = tuple(_hint(option) for option in options if option != {"type": "null"})
        return Union[hints] if hints and Any not in hints else Any  # noqa: UP007
    if kind == "array" and (item := _hint(schema.get("items"))) is not Any:
        return list[item]  # type: ignore[valid-type]
    return _TYPES.get(str(kind), Any)


def _describe(name: str, schema: dict[str, Any]) -> str:
    """What a type hint cannot say, such as an object's fields, bounds or a default, follows as JSON."""
    text = str(schema.get("description") or name)
    if rest := {key: value for key, value in schema.items() if key not in _SAID_BY_HINTS}:
        text += f" {json.dumps(rest, ensure_ascii=False)}"
    # Transformers reads a closing "(choices: ...)" as JSON.
    if text.rstrip().endswith(")"):
        text = f"{text.rstrip()}."
    return _prose(" ".join(text.split()))


def _prose(text: str) -> str:
    """Transformers cuts a docstring at its section headings, wherever they stand."""
    return re.sub("|".join(_SECTIONS), lambda found: _SECTIONS[found[0]], printable(text))
