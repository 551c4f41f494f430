import dataclasses
import enum
from typing import Annotated, Literal, NotRequired, TypedDict

import jsonschema
import pydantic
from hypothesis import given
from hypothesis import strategies as st

from core.test_properties import seeded
from envfleet import schemas


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: int
    y: float = 0.0


class Options(TypedDict):
    x: bool
    y: NotRequired[str]


class Inner(pydantic.BaseModel):
    x: int


class Outer(pydantic.BaseModel):
    inner: Inner


HINTS = [
    int,
    float,
    str | None,
    list[int],
    tuple[int, str],
    dict[str, list[bool]],
    Literal[1, "red"],
    Colour,
    Point,
    Options,
]
leaves = st.sampled_from([None, True, 1, 1.0, 2.5, "red", "x"])
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("xy"), inner))


@seeded
@given(values)
def test_a_value_is_accepted_exactly_when_the_schema_allows_it(value):
    for shape in map(schemas.of, HINTS):
        try:
            shape.convert(value)
        except schemas.BadArguments:
            accepted = False
        else:
            accepted = True
        assert accepted == jsonschema.Draft202012Validator(shape.schema).is_valid(value), shape.schema


def test_arguments_become_the_hinted_types():
    def tool(at: list[Point], colour: Colour, model: Outer, size: Annotated[int, "In cells."] = 2, later=None):
        pass

    tool.__annotations__["later"] = "ImportedOnlyForTypeCheckers"
    shape, args = schemas.of_call(tool), {"at": [{"x": 1}], "colour": "red", "model": {"inner": {"x": 2}}}
    jsonschema.validate(args, shape.schema)
    assert shape.convert(args) == {"at": [Point(1)], "colour": Colour.RED, "model": Outer(inner=Inner(x=2))}
    assert shape.schema["properties"]["size"] == {"type": "integer", "default": 2, "description": "In cells."}
    assert shape.schema["required"] == ["at", "colour", "model"]
