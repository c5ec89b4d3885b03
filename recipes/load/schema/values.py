"""Value types that several parts of a recipe share."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter, ValidationError

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.validation import Integer, Number, describe, plain_keys
from engine_bridge.simulator.cost import CostModel

MAX_TOKENS = 2**24
MAX_REQUESTS = 1_000_000  # in one trial, which holds them all in memory

Count = Annotated[Integer, Field(ge=1, le=MAX_REQUESTS)]
Tokens = Annotated[Integer, Field(ge=1, le=MAX_TOKENS)]
Positive = Annotated[Number, Field(ge=1e-6)]


def plain_word(value: object) -> object:
    """A choice such as "No-Worse", as the schema spells it."""
    return re.sub(r"[ -]", "_", value.strip().lower()) if isinstance(value, str) else value


Word = BeforeValidator(plain_word)

_FORMAT_SPELLINGS = {
    **dict.fromkeys(("csv", "tsv"), "table"),
    **dict.fromkeys(("jsonl", "json_lines", "ndjson"), "json"),
    **dict.fromkeys(("txt", "lines", "plain_text"), "text"),
}
_UNIT_SPELLINGS = {"second": "s", "sec": "s", "millisecond": "ms", "microsecond": "us", "µs": "us"}
_UNIT_SPELLINGS |= {"nanosecond": "ns", "minute": "min", "hour": "h"}


def _format(value: object) -> object:
    return _FORMAT_SPELLINGS.get(str(word := plain_word(value)), word)


def _unit(value: object) -> object:
    word = str(plain_word(value))
    return _UNIT_SPELLINGS.get(word) or _UNIT_SPELLINGS.get(word.removesuffix("s"), word)


Format = Annotated[str, BeforeValidator(_format)]
TimeUnit = Annotated[Literal["s", "ms", "us", "ns", "min", "h"], BeforeValidator(_unit)]


def table(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"must be a table, not {value!r:.40}")
    return plain_keys(value)


@cache
def _token_count() -> TypeAdapter[int]:
    return TypeAdapter(Tokens)


def _tokens(value: object) -> int:
    try:
        return _token_count().validate_python(value)
    except ValidationError as error:
        raise ValueError(describe(error)) from None


def percentile_level(key: str) -> float:
    """`p90` as 0.9. `min` and `max` are the two ends."""
    if key in ("min", "max"):
        return float(key == "max")
    if not re.fullmatch(r"p(100|\d{1,2}([._]\d+)?)", key):
        raise ValueError(f"{key!r} is not a percentile; write such keys as p50, p99_9, min, max")
    return float(key[1:].replace("_", ".")) / 100


def _length(value: object) -> int | dict[str, int]:
    if not isinstance(value, Mapping):
        return _tokens(value)
    points = sorted(table(value).items(), key=lambda point: percentile_level(point[0]))
    lengths = {key: _tokens(length) for key, length in points}
    if not lengths:
        raise ValueError("a table of percentiles needs an entry, such as {p50 = 200}")
    if len({percentile_level(key) for key in lengths}) < len(lengths):
        raise ValueError("a percentile is given twice")
    if list(lengths.values()) != sorted(lengths.values()):
        raise ValueError("a higher percentile cannot have a smaller length")
    return lengths


def _policy_change(value: object) -> dict[str, Any]:
    change = table(value)
    try:
        policy = Policy().merged(change)
    except BadInput as error:
        raise ValueError(str(error)) from None
    return {key: getattr(policy, key) for key in change}


def _engine_flags(value: object) -> dict[str, Any]:
    flags = table(value)
    for key in flags:
        if key in Policy.model_fields:
            raise ValueError(f"{key} is a policy key, so it belongs outside the engine table")
        if key == "vllm":  # a recipe from elsewhere must not choose what is run
            raise ValueError("a recipe cannot name an executable; give --vllm PATH when you run it")
        if key not in EngineOptions.model_fields:
            raise ValueError(EngineOptions.refusal(key))
    return flags


def _cost_terms(value: object) -> dict[str, Any]:
    terms = table(value)
    needed = {key: 1 for key, field in CostModel.model_fields.items() if field.is_required()}
    if always := terms.keys() & needed.keys():
        raise ValueError(f"every cost model has its own {min(always)}; change it in that file")
    try:
        return CostModel.parse(needed | terms).model_dump(include=set(terms))
    except BadInput as error:
        raise ValueError(str(error)) from None


# A number of tokens, or a table of percentiles in rising order.
Length = Annotated[int | dict[str, int], PlainValidator(_length)]
PolicyChange = Annotated[dict[str, Any], BeforeValidator(_policy_change)]
CostTerms = Annotated[dict[str, Any], BeforeValidator(_cost_terms)]
EngineFlags = Annotated[dict[str, Any], BeforeValidator(_engine_flags)]
