"""Strict pydantic models whose complaints read as one plain sentence."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    SecretStr,
    ValidationError,
    WrapValidator,
    model_validator,
)

from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.protocol.other_names import our_name_for

# No number reaches this, so each fits our wire and SQLite, and no product of a few overflows.
_TOO_LARGE = 2**63
MAX_BATCH_SLOTS = 2**20
MAX_SECONDS = 10**9


def _number(value: object, convert: Callable[[object], float]) -> float:
    if isinstance(value, bool):  # pydantic would read `true` as 1
        raise ValueError(f"must be a number, not {str(value).lower()}")
    with suppress(OverflowError):
        if abs(number := convert(value)) < _TOO_LARGE:
            return number
    raise ValueError("is far too large; the limit for any number is 2^63")


Integer = Annotated[int, WrapValidator(_number)]
Number = Annotated[float, WrapValidator(_number)]
Size = Annotated[ByteSize, WrapValidator(_number)]


def plain_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """The same values under lower-case keys, with `_` for `-`."""
    plain: dict[str, Any] = {}
    for key, value in values.items():
        name = str(key).strip().lower().replace("-", "_")
        if name in plain:
            raise ValueError(f"{name} is given twice")
        plain[name] = value
    return plain


def describe(error: ValidationError) -> str:
    """Each complaint as `key: cause`, on one line."""
    lines = []
    for problem in error.errors(include_url=False):
        place = "".join(f"[{p + 1}]" if isinstance(p, int) else f".{p}" for p in problem["loc"])
        cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
        is_secret = place.endswith("_key")
        if problem["type"] not in ("value_error", "missing") and not is_secret:
            cause += f", not {problem['input']!r:.60}"
        lines.append(f"{place.lstrip('.')}: {cause}" if place else cause)
    return "; ".join(lines)


class Strict(BaseModel):
    """Frozen and finite. Keys may be in any letter case; a misspelt one suggests the right one."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: object) -> object:
        if not isinstance(values, Mapping):
            return values
        plain = plain_keys(values)
        for key in plain:
            if key not in cls.model_fields:
                raise ValueError(cls.refusal(key))
        return plain

    @classmethod
    def refusal(cls, key: str) -> str:
        return our_name_for(key) or unknown("key", key, cls.model_fields)

    @classmethod
    def parse(cls, values: object, source: str | None = None) -> Self:
        """Validate, or raise BadInput. `source` names where the values came from."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise BadInput(f"{source}: {describe(error)}" if source else describe(error)) from None

    @classmethod
    def reported(cls, values: Mapping[str, Any]) -> Self:
        """What an engine reported, less the keys and values that only a newer stepdeck knows."""
        known = cls.model_fields.keys() - set(cls.unreadable(values))
        return cls.parse({key: value for key, value in values.items() if key in known})

    @classmethod
    def unreadable(cls, values: Mapping[str, Any]) -> list[str]:
        """The known keys whose values this stepdeck would refuse."""
        try:
            cls.model_validate({key: values[key] for key in values if key in cls.model_fields})
        except ValidationError as error:
            refused = {place for problem in error.errors() for place in problem["loc"][:1]}
            return [key for key in values if key in refused]
        return []


def to_wire(model: Strict) -> dict[str, Any]:
    """msgspec's `enc_hook` between our own processes: the keys that were given, secrets too."""
    secrets = {
        key: value.get_secret_value() for key, value in model if isinstance(value, SecretStr)
    }
    return model.model_dump(mode="json", exclude_unset=True) | secrets


def from_wire(kind: type[Strict], values: object) -> Strict:
    """msgspec's `dec_hook`, the inverse of `to_wire`."""
    return kind.parse(values)
