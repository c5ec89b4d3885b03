"""Which JSON a schema's grammar takes, for what zod and pydantic emit."""

import decimal
import enum
import json
import uuid
from typing import Annotated

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from engine_bridge.native.grammar.constraints import BadConstraint, Constraint, grammar_of

BYTES = LLTokenizer("byte")
TEXT, COUNT = {"type": "string"}, {"type": "integer"}
A, B = ({"type": "object", "properties": {key: COUNT}, "required": [key]} for key in "ab")
DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
ID = "123e4567-e89b-42d3-a456-426614174000"


class Colour(enum.Enum):
    RED = "red"


def of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


def record(**names):
    return {"type": "object", "propertyNames": TEXT | names, "additionalProperties": COUNT}


def takes(schema, value, lenient=False):
    matcher = LLMatcher(BYTES, grammar_of(Constraint.json_schema(schema, lenient)), log_level=0)
    return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()


# A schema, a value that it takes, and values that it does not.
CASES = {
    "two fields": ({"properties": {"a": COUNT, "b": COUNT}}, {"a": 1, "b": 2}, {"a": 1, "c": 2}),
    "nested": ({"items": {"$ref": "#/$defs/a"}, "$defs": {"a": A}}, [{"a": 1}], [{"a": 1, "c": 2}]),
    "open": (A | {"additionalProperties": True}, {"a": 1, "c": 2}, {"c": 2}),
    "unevaluated": (A | {"unevaluatedProperties": TEXT}, {"a": 1, "c": ""}, {"a": 1, "c": 2}),
    "an unlisted key": (A | {"required": ["c"]}, {"c": 2}, {"a": 1}),
    "allOf": (
        {"allOf": [{"$ref": "#/$defs/a"}, B], "$defs": {"a": A}},
        {"a": 1, "b": 2},
        {"a": 1, "b": 2, "c": 3},
    ),
    "anyOf": ({"anyOf": [A, B]}, {"b": 1}, {"b": 1, "c": 2}),
    "anyOf beside properties": (A | {"anyOf": [B]}, {"a": 1, "b": 2}, {"a": 1, "b": 2, "c": 3}),
    "keys like keywords": (
        {"properties": {"title": {"const": {"title": 1}}, "format": TEXT}},
        {"title": {"title": 1}, "format": ""},
        {"title": {}},
    ),
    "a record": (record(), {"x": 1}, {"x": ""}),
    "a record of an enum": (record(enum=["a", "b"]), {"b": 1}, {"c": 1}),
    "a record of a pattern": (record(pattern="^[a-z]+$"), {"ab": 1}, {"A": 1}),
    "a record of a length": (record(minLength=1), {"a": 1}, {"": 1}),
    "a dict of an enum": (of(dict[Colour, int]), {"red": 1}, {"blue": 1}),
    "a dict of ids": (of(dict[uuid.UUID, int]), {ID: 1}, {"a": 1}),
    "a dict of short keys": (
        of(dict[Annotated[str, pydantic.Field(max_length=2)], int]),
        {"ab": 1},
        {"abc": 1},
    ),
    "a path": (of(pydantic.FilePath), "/a", 1),
    "a uuid4": (of(pydantic.UUID4), ID, ID.replace("-4", "-1")),
    "a decimal": (of(decimal.Decimal), "-1.5", []),
    "a look-ahead": (TEXT | {"pattern": r"^(?=.*\d)(?=.*[A-Z]).{3,}$"}, "a1B", "a1b", "1B"),
    "zod's email": (TEXT | {"pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+$"}, "a.b", ".a", "a..b"),
    "zod's duration": (TEXT | {"format": "duration", "pattern": DURATION}, "PT1H", "P", "P1W1D"),
    "never": ({"anyOf": [{"not": {}}, TEXT]}, "", 1),
    "an int64": (COUNT | {"minimum": -(2**63), "maximum": 2**63 - 1}, -5, 2**63),
    "a float32": ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, -1.5, 1e39),
    "no uniqueness": ({"items": COUNT, "uniqueItems": False}, [1, 1], [""]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_schema_is_enforced(name):
    schema, good, *bad = CASES[name]
    jsonschema.validate(good, schema)
    assert takes(schema, good)
    assert not any(takes(schema, value) for value in bad)


BEYOND = {
    "look-around": (TEXT | {"pattern": "^(?!x)a"}, "a"),
    "oneOf": ({"oneOf": [A, B]}, {"a": 1}),
    "maxProperties": ({"properties": {"a": COUNT, "b": COUNT}, "minProperties": 1}, {"a": 1}),
    "lookarounds": (
        {"patternProperties": {r"\ba": COUNT}, "additionalProperties": False},
        {"a": 1},
    ),
    "uniqueItems": (of(set[int]), [1]),
}


@pytest.mark.parametrize("cause", BEYOND)
def test_what_cannot_be_enforced_is_refused_unless_it_is_lenient(cause):
    schema, good = BEYOND[cause]
    assert takes(schema, good, lenient=True)
    with pytest.raises(BadConstraint, match=cause):
        takes(schema, good)
