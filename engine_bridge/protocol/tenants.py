"""Tenants' weights, as users write them and as a policy holds them."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote, unquote

from engine_bridge.protocol.events import MAX_USER_CHARACTERS

_MOST_WEIGHTS = 10_000
_LEAST_WEIGHT, _GREATEST_WEIGHT = 1e-6, 1e6
_FORM = "must be names with weights, such as gold:3,free:0.5, or off"


def read_weights(given: object) -> dict[str, int | float]:
    """From a table, its JSON, or `NAME:WEIGHT,...` in which `%XX` may stand for any character."""
    if isinstance(given, str):
        given = given.strip()
        if given.lower() in ("", "off", "null", "none"):
            return {}
    if given is None:
        return {}
    weights: dict[str, int | float] = {}
    for name, weight in _pairs(given):
        if not isinstance(name, str) or not 0 < len(name) <= MAX_USER_CHARACTERS:
            raise ValueError(f"a name has 1 to {MAX_USER_CHARACTERS} characters, not {name!r:.40}")
        if re.search("[\ud800-\udfff]", name):
            raise ValueError(f"the name {name!r:.40} is not valid Unicode")
        if name in weights:
            raise ValueError(f"{name!r:.40} is given twice")
        weights[name] = _weight(name, weight)
    if len(weights) > _MOST_WEIGHTS:
        raise ValueError(f"may name at most {_MOST_WEIGHTS:,} tenants")
    return dict(sorted(weights.items()))


def spell_weights(weights: Mapping[str, object]) -> str:
    """One word that `read_weights` takes, with nothing that a shell or a terminal would act on."""
    words = (
        f"{re.sub(r'[^-.@/_0-9A-Za-z]+', lambda odd: _escaped(odd[0]), name)}:{weight}"
        for name, weight in weights.items()
    )
    return ",".join(words) or "off"


def _escaped(text: str) -> str:
    return text if text.isalnum() else quote(text, safe="").replace("~", "%7E")


def _pairs(given: object) -> Iterable[tuple[object, object]]:
    if isinstance(given, Mapping):
        return given.items()
    if isinstance(given, str) and given.startswith("{"):
        try:
            return list(json.loads(given, object_pairs_hook=list))
        except (ValueError, RecursionError):
            raise ValueError(f"{_FORM}; this is no valid JSON: {given!r:.40}") from None
    if isinstance(given, str):
        parts = [re.fullmatch(r"(.*)[:=]([^:=]*)", part.strip()) for part in given.split(",")]
        if all(parts):
            return [(unquote(part[1].strip()), part[2]) for part in parts if part]
    raise ValueError(f"{_FORM}, not {given!r:.40}")


def _weight(name: str, given: object) -> int | float:
    try:
        weight = float(str(given))
    except ValueError:
        weight = math.nan
    if not _LEAST_WEIGHT <= weight <= _GREATEST_WEIGHT:
        raise ValueError(f"the weight of {name!r:.40} must be from 1e-6 to 1e6, not {given!r:.40}")
    return int(weight) if weight.is_integer() else weight
