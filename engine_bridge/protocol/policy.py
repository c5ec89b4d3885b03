"""The policy, defined once for flags, environment, HTTP, recipes and the console's form."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from engine_bridge.protocol.errors import BadInput, Busy, unknown
from engine_bridge.protocol.other_names import our_name_for
from engine_bridge.protocol.tenants import read_weights, spell_weights
from engine_bridge.protocol.validation import MAX_BATCH_SLOTS, Integer, Number, Strict, plain_keys

# Each pacing key with the value that turns it off.
PACING_OFF: dict[str, object] = {
    "prefill_compute_share": None,
    "prefill_schedule_interval": 1,
    "decode_priority": "off",
    "step_ms": None,
}
_OFF = PACING_OFF | {
    "short_first": 0,
    "fair_share": False,
    "overlap": False,
    "prefix_caching": False,
}
SHARE_KEYS = ("fair_share", "tenant_weights")
# The keys that may change between two steps of a busy engine.
LIVE_KEYS = ("chunk", "max_num_seqs", "short_first", "stretch", *SHARE_KEYS, *PACING_OFF)

_LARGEST = 10**9


class Policy(Strict):
    """Everything that can be switched without a restart.

    The defaults are a CPU's. A key that is not set takes the device's when an engine starts.
    """

    chunk: Integer = Field(1024, ge=1)
    """Most prompt tokens in one step."""
    max_num_seqs: Integer = Field(16, ge=1, le=MAX_BATCH_SLOTS)
    """Batch slots: how many requests run at once."""
    prefill_compute_share: float | Literal["auto"] | None = None
    """Prefill's share of contended step time: between 0 and 1, auto or off."""
    prefill_schedule_interval: Integer = Field(1, ge=1)
    """Beside decodes, prefill only on every Nth step; 1 is off."""
    decode_priority: str = "off"
    """A rule that sizes prompt chunks for the decodes' sake: off, auto, paced or a plug-in."""
    stretch: Number = Field(1.25, ge=1)
    """How many times its normal time to first token `paced` may cost a prompt."""
    step_ms: int | float | Literal["auto"] | None = None
    """Beside decodes, size prompt chunks so that a step takes this many ms; or auto, or off."""
    short_first: int | float = 0
    """Let shorter prompts pass: 0 is the order of arrival, and 3 suits most traffic."""
    fair_share: bool = False
    """Give batch slots and prompt tokens first to the tenant that has been served least."""
    tenant_weights: dict[str, int | float] = {}  # noqa: RUF012 (pydantic copies it)
    """Under fair_share, tenants' shares, such as gold:3,free:0.5; any other tenant has 1."""
    admission: Literal["reserve", "estimate"] = "reserve"
    """Hold each request's whole max_tokens, or estimate it and preempt when wrong."""
    overlap: bool = False
    """Plan the next step while this one runs."""
    prefix_caching: bool = True
    """Reuse the pages of prompt prefixes seen before."""

    def __hash__(self) -> int:
        return hash(tuple(tuple(v) if isinstance(v, dict) else v for v in vars(self).values()))

    @classmethod
    def refusal(cls, key: str) -> str:
        return our_name_for(key) or unknown("policy key", key, cls.model_fields)

    @field_validator("*", mode="before")
    @classmethod
    def _spelling(cls, value: object, info: ValidationInfo) -> object:
        if info.field_name == "tenant_weights":
            return read_weights(value)
        if isinstance(value, str):
            value = value.strip().lower()
        if info.field_name in _OFF and value in (None, "off", "null", "none"):
            return _OFF[info.field_name]
        if info.field_name == "prefill_compute_share" and value != "auto":
            return _share(value)
        if info.field_name == "step_ms" and value != "auto":
            return _step_ms(value)
        if info.field_name == "short_first":
            return _short_first(value)
        return value

    @model_validator(mode="after")
    def _one_pacing_rule(self) -> Self:
        if len(on := self.pacing_keys) > 1:
            raise ValueError(f"{' and '.join(on)} cannot be on together; keep one pacing key")
        return self

    @property
    def pacing_keys(self) -> list[str]:
        """The pacing keys that are on."""
        return [key for key, off in PACING_OFF.items() if getattr(self, key) != off]

    def merged(self, change: Mapping[str, Any], source: str | None = None) -> "Policy":
        """This policy with `change` applied. Naming a pacing key turns the others off."""
        try:
            change = plain_keys(change)
        except ValueError as error:
            raise BadInput(str(error)) from None
        cleared = PACING_OFF if change.keys() & PACING_OFF.keys() else {}
        return Policy.parse(self.model_dump(exclude_unset=True) | cleared | change, source)

    def over(self, defaults: "Policy") -> "Policy":
        """This policy, with `defaults` for the keys that are not set."""
        return defaults.merged(self.model_dump(exclude_unset=True))

    def changes_from(self, before: "Policy") -> dict[str, tuple[Any, Any]]:
        """Each key that differs, with its value before and here."""
        pairs = {key: (getattr(before, key), value) for key, value in self}
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _number(value: object) -> float:
    """NaN for what is no number. A whole one is an int, and so is spelt without `.0`."""
    try:
        number = float(str(value))
    except ValueError:
        return math.nan
    return int(number) if number.is_integer() else number


def _step_ms(value: object) -> float:
    if not 0 < (step_ms := _number(value)) <= _LARGEST:
        raise ValueError(
            f"must be milliseconds above 0, auto or off, and at most 1e9, not {value!r:.40}"
        )
    return step_ms


def _short_first(value: object) -> float:
    if not 0 <= (weight := _number(value)) <= _LARGEST:
        raise ValueError(f"must be at least 0 and at most 1e9, such as 3, not {value!r:.40}")
    return weight


def _share(value: object) -> float:
    if not 0 < (share := _number(value)) < 1:
        raise ValueError(f"must be strictly between 0 and 1, auto or off, not {value!r:.40}")
    return share


def live_refusal(before: Policy, after: Policy, *, allowed: bool) -> str | None:
    """Why this switch cannot be live. `allowed` is the engine's `live_switch`."""
    if not allowed:
        return "this engine switches only when idle; start it with --live-switch to allow more"
    if keys := [key for key in after.changes_from(before) if key not in LIVE_KEYS]:
        return f"{' and '.join(keys)} can change only on an idle engine, with no KV pages in use"
    return None


def check_live(before: Policy, after: Policy, *, allowed: bool) -> None:
    if refusal := live_refusal(before, after, allowed=allowed):
        raise Busy(refusal)


def spell(value: object) -> str:
    """A policy value as `policy set` takes it."""
    if value is None or isinstance(value, bool):
        return "on" if value else "off"
    return spell_weights(value) if isinstance(value, Mapping) else str(value)


def spell_assignments(change: Mapping[str, Any], separator: str = " ") -> str:
    """A change as the `KEY=VALUE` words that `policy set` takes."""
    return separator.join(f"{key}={spell(value)}" for key, value in change.items())


def policy_variables(change: Mapping[str, Any]) -> dict[str, str]:
    """A change as the variables that a new server reads."""
    return {f"STEPDECK_{key.upper()}": spell(value) for key, value in change.items()}


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` words as a checked change with typed values."""
    change: dict[str, str] = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise BadInput(f"expected KEY=VALUE, such as chunk=512, not {assignment!r}")
        if key in change:
            raise BadInput(f"{key} is given twice")
        change[key] = value
    policy = Policy().merged(change)
    return {key: getattr(policy, key) for key in plain_keys(change)}


_CEILING_FLAGS = {
    "stepdeck": {"chunk": "--max-chunk", "max_num_seqs": "--max-seats"},
    "vllm": {"chunk": "--max-num-batched-tokens", "max_num_seqs": "--max-num-seqs"},
}


class Ceilings(Strict):
    """What one engine, as it was started, lets a policy ask for."""

    max_chunk: int
    max_seats: int
    decode_priorities: tuple[str, ...]
    """Every value of decode_priority that this engine knows, plug-ins included."""
    counterless_scheduler: str | None = None
    """The name of a custom scheduler that has no step counter."""
    unshared_timings: bool = False
    """The replicas step together but each measures its own time."""

    def check(self, policy: Policy, engine: str = "stepdeck") -> None:
        """Raise BadInput unless the engine can run `policy`."""
        for key, largest in (("chunk", self.max_chunk), ("max_num_seqs", self.max_seats)):
            flag = _CEILING_FLAGS.get(engine, _CEILING_FLAGS["stepdeck"])[key]
            if (asked := getattr(policy, key)) > largest:
                raise BadInput(
                    f"{key} {asked} is beyond this engine's ceiling: the largest that fits is "
                    f"{largest}; start the engine with a higher {flag} for more"
                )
        if policy.decode_priority not in self.decode_priorities:
            raise BadInput(
                unknown("decode_priority", policy.decode_priority, self.decode_priorities)
            )
        if self.counterless_scheduler and policy.prefill_schedule_interval > 1:
            raise BadInput(
                f"prefill_schedule_interval above 1 needs a scheduler with a step_counter that "
                f"is a non-negative integer, and {self.counterless_scheduler} has none"
            )
        if self.unshared_timings and policy.prefill_compute_share is not None:
            raise BadInput(
                "prefill_compute_share cannot run on lockstep replicas that do not share their "
                "timings; start them with --share-timings"
            )
