"""From a type hint, a JSON Schema and the function that checks a value against it."""

import collections.abc
import dataclasses
import enum
import inspect
import re
import types
import typing
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, NamedTuple

_MAX_DEPTH = 8  # Where a type that holds itself is cut off.
_SIMPLE = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_SEQUENCES = (list, set, frozenset, tuple, collections.abc.Sequence, collections.abc.Iterable)


class BadArguments(Exception):
    """A value does not fit its type hint. The text is for the model to read."""


class Shape(NamedTuple):
    """A JSON Schema, and the function that checks a value against it and gives it its Python type."""

    schema: dict[str, Any]
    convert: Callable[[Any], Any]


_ANY = Shape({}, lambda value: value)


def of_call(function: Callable[..., Any], depth: int = 0) -> Shape:
    """The shape of a function's or dataclass's keyword arguments."""
    hints, notes = _hints(function), _argument_notes(inspect.getdoc(function) or "")
    fields, required, rest = {}, [], None
    for name, parameter in inspect.signature(function).parameters.items():
        shape = of(hints.get(name, Any), depth + 1)
        if parameter.kind is parameter.VAR_KEYWORD:
            rest = shape
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            more: dict[str, Any] = {"description": notes[name]} if name in notes else {}
            if parameter.default is parameter.empty:
                required.append(name)
            elif type(parameter.default) in _SIMPLE:
                more["default"] = parameter.default
            fields[name] = Shape(more | shape.schema, shape.convert)
    return _object(fields, required, rest)


def of(hint: Any, depth: int = 0) -> Shape:
    """The shape of a type hint. One that is not understood admits any value."""
    origin, args = typing.get_origin(hint) or hint, typing.get_args(hint)
    if depth > _MAX_DEPTH:
        return _ANY
    if origin is typing.Annotated:
        shape = of(args[0], depth)
        texts = [note if isinstance(note, str) else getattr(note, "description", None) for note in args[1:]]
        text = next(filter(None, texts), None)
        return Shape(shape.schema | {"description": text}, shape.convert) if text else shape
    if origin in (typing.Union, types.UnionType):
        return _union([of(arg, depth + 1) for arg in args])
    if origin is typing.Literal:
        return _choice([(arg, arg) for arg in args])
    if hint is None or origin in _SIMPLE:
        return _simple(type(None) if hint is None else origin)
    if origin in _SEQUENCES:
        return _sequence(origin, [of(arg, depth + 1) for arg in args if arg is not ...], ... in args)
    if origin in (dict, collections.abc.Mapping):
        return _object({}, [], of(args[1], depth + 1) if args else _ANY)
    return _class(hint, depth) if isinstance(hint, type) else _ANY


def _class(hint: Any, depth: int) -> Shape:
    if issubclass(hint, enum.Enum):
        return _choice([(member.value, member) for member in hint])
    if issubclass(hint, PurePath):
        return _then(_simple(str), hint)
    if hasattr(hint, "model_validate"):
        schema = hint.model_json_schema()
        return _then(Shape(_inline(schema, schema.pop("$defs", {}), depth), _ANY.convert), hint.model_validate)
    if dataclasses.is_dataclass(hint):
        build: Any = hint
        return _then(of_call(build, depth), lambda fields: build(**fields))
    if hasattr(hint, "__required_keys__"):
        fields = {name: of(inner, depth + 1) for name, inner in typing.get_type_hints(hint).items()}
        return _object(fields, [name for name in fields if name in hint.__required_keys__], None)
    return _ANY


def _inline(schema: Any, definitions: dict[str, Any], depth: int) -> Any:
    """References are to the root of a schema, and this one is about to become part of another."""
    if isinstance(schema, list):
        return [_inline(item, definitions, depth) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if isinstance(reference := schema.get("$ref"), str):
        return {} if depth > _MAX_DEPTH else _inline(definitions[reference.split("/")[-1]], definitions, depth + 2)
    return {name: _inline(value, definitions, depth) for name, value in schema.items()}


def _then(shape: Shape, build: Callable[[Any], Any]) -> Shape:
    def convert(value: Any) -> Any:
        try:
            return build(shape.convert(value))
        except (ValueError, TypeError) as error:
            raise BadArguments(str(error)) from None

    return Shape(shape.schema, convert)


def _simple(kind: type) -> Shape:
    def convert(value: Any) -> Any:
        if type(value) is kind or (kind is float and type(value) is int):
            return value
        if kind is int and type(value) is float and value.is_integer():
            return int(value)
        raise _wrong(_SIMPLE[kind], value)

    return Shape({"type": _SIMPLE[kind]}, convert)


def _choice(options: list[tuple[Any, Any]]) -> Shape:
    def convert(value: Any) -> Any:
        for written, meant in options:
            if written == value and isinstance(written, bool) == isinstance(value, bool):
                return meant
        raise _wrong(f"one of {[written for written, _ in options]}", value)

    kinds = {_SIMPLE.get(type(written)) for written, _ in options}
    typed = {"type": kinds.pop()} if len(kinds) == 1 and None not in kinds else {}
    return Shape(typed | {"enum": [written for written, _ in options]}, convert)


def _union(shapes: list[Shape]) -> Shape:
    def convert(value: Any) -> Any:
        complaints = []
        for shape in shapes:
            try:
                return shape.convert(value)
            except BadArguments as error:
                complaints.append(str(error))
        raise BadArguments(", or ".join(complaints))

    return Shape({"anyOf": [shape.schema for shape in shapes]}, convert)


def _sequence(origin: Any, items: list[Shape], open_ended: bool) -> Shape:
    fixed = origin is tuple and items and not open_ended
    each = items[0] if items else _ANY

    def convert(value: Any) -> Any:
        if not isinstance(value, list) or (fixed and len(value) != len(items)):
            raise _wrong(f"array of {len(items)}" if fixed else "array", value)
        return [_at(index, items[index] if fixed else each, item) for index, item in enumerate(value)]

    sized = {"prefixItems": [item.schema for item in items], "minItems": len(items), "maxItems": len(items)}
    shape = Shape({"type": "array"} | (sized if fixed else {"items": each.schema}), convert)
    return _then(shape, origin) if origin in (set, frozenset, tuple) else shape


def _object(fields: dict[str, Shape], required: list[str], rest: Shape | None) -> Shape:
    def convert(value: Any) -> Any:
        if not isinstance(value, dict):
            raise _wrong("object", value)
        if missing := [name for name in required if name not in value]:
            raise BadArguments(f"missing {', '.join(missing)}")
        converted = {}
        for name, item in value.items():
            if (shape := fields.get(name, rest)) is None:
                raise BadArguments(f"unexpected {name[:100]!r}; the names are {', '.join(fields) or 'none'}")
            converted[name] = _at(name, shape, item)
        return converted

    schema = {"type": "object", "properties": {name: shape.schema for name, shape in fields.items()}}
    others = False if rest is None else rest.schema or True
    return Shape(schema | {"required": required, "additionalProperties": others}, convert)


def _at(place: object, shape: Shape, value: Any) -> Any:
    try:
        return shape.convert(value)
    except BadArguments as error:
        raise BadArguments(f"{place}: {error}") from None


def _wrong(wanted: str, value: Any) -> BadArguments:
    return BadArguments(f"expected {wanted}, got {value!r:.100}")


def _hints(function: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(function, include_extras=True)
    except NameError:  # A name imported only for type checkers spoils that hint, not the others.
        hints, scope = {}, getattr(inspect.unwrap(function), "__globals__", {})
        for name, hint in function.__annotations__.items():
            try:
                hints[name] = eval(hint, scope) if isinstance(hint, str) else hint
            except NameError:
                continue
        return hints


def _argument_notes(doc: str) -> dict[str, str]:
    """From a docstring's `Args:` section."""
    if "Args:\n" not in doc:
        return {}
    section = re.split(r"\n(?=\S)", doc.partition("Args:\n")[2])[0]
    entries = re.findall(r"^( +)(\w+)(?: \(.*?\))?: *(.*(?:\n\1 +.*)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for _, name, text in entries}
