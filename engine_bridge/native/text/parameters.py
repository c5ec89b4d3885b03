"""Converts tool call arguments written as plain text to JSON, typed by the function's schema."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print them


def parameter_types(function: Mapping[str, Any], name: str) -> set[str]:
    """The JSON types that the schema allows for a parameter. Empty if it does not say."""
    types: set[str] = set()
    schemas, followed = [_member(function, "properties", name)], set()
    while schemas:
        if not isinstance(schema := schemas.pop(), dict):
            continue
        types.update(map(str, _listed(schema.get("type"))))
        values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
        types.update(_TYPE_NAMES[type(value)] for value in values)
        for key in ("anyOf", "oneOf", "allOf"):
            schemas += _listed(schema.get(key))
        if (reference := str(schema.get("$ref"))).startswith("#/") and reference not in followed:
            followed.add(reference)
            schemas.append(_member(function, *reference.split("/")[1:]))
    return types


def value_as_json(text: str, types: set[str]) -> str:
    written = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        name = _TYPE_NAMES[type(msgspec.json.decode(written))]
    except (msgspec.DecodeError, RecursionError):
        name = "string"
    allowed = "string" not in types or name in types or (name == "integer" and "number" in types)
    return written if allowed and name != "string" else json.dumps(text, ensure_ascii=False)


def _member(value: object, *path: str) -> object:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
