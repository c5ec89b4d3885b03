"""Telemetry events. `(boot_id, seq)` identifies one; times are monotonic seconds since the boot."""

import json
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import fields

RequestPhase = Literal["arrival", "admission", "first_token", "retraction", "end"]
# No engine sends "unknown": a client puts it in place of an outcome of a newer engine.
Outcome = Literal["stop", "length", "cancelled", "rejected", "failed", "oom", "unknown"]
COMPLETED: tuple[Outcome, ...] = ("stop", "length")
StepClass = Literal["decode", "prefill", "stall"]


def step_class(prefill_tokens: float, decode_reqs: float) -> StepClass:
    """A stall step is one in which decodes ran beside prompt tokens."""
    if not prefill_tokens:
        return "decode"
    return "stall" if decode_reqs else "prefill"


class PrefillSpan(Struct, gc=False):
    """One prompt's part in a step."""

    request_id: str
    start: int
    tokens: int


class StepEvent(Struct, kw_only=True, tag_field="type", tag="step", gc=False):
    """One step. Over whole requests, `prefill_tokens + cached_tokens - recomputed_tokens` adds up
    to their prompt tokens and `output_tokens` to their completion tokens."""

    seq: int = 0
    time: float  # when the step ended
    step: int  # the replica's count of steps before this one
    replica: int = 0
    started_at: float  # under async scheduling, not before the previous step ended
    duration_ms: float
    schedule_ms: float  # wall clock, even when simulated
    # The executor's own measure: device time on a GPU. None where it could not be told apart from
    # a neighbour's, and `duration_ms` is then an estimated share of their time together.
    execute_ms: float | None
    decode_reqs: int
    decode_context_tokens: int
    prefill_reqs: int
    prefill_tokens: int
    output_tokens: int
    cached_tokens: int
    recomputed_tokens: int  # the part of prefill_tokens owed to preemptions
    waiting: int
    running: int
    kv_used_blocks: int
    kv_group_blocks: list[int]  # kv_used_blocks by cache group
    retracted: int
    contended: bool
    prefill_budget: int
    reason: str
    policy_version: int
    prefills: list[PrefillSpan]
    target_share: float | None = None  # what a compute-share rule aimed at
    memory_bytes: int | None = None  # the executor's peak during the step
    decode_tokens: int = 0  # what the decodes yielded, with any that async scheduling dropped
    draft_reqs: int = 0  # the decodes that carried drafts
    draft_tokens: int = 0
    accepted_tokens: int = 0  # the drafts that were kept, which decode_tokens includes
    # Under pipeline parallelism, where a request decodes only in some steps: the longest time
    # since one of these decodes' last token.
    decode_wait_ms: float | None = None
    passed_id: str | None = None  # the oldest prompt left unfinished while a later one got tokens
    mask_ms: float | None = None  # spent on the masks of structured output, if the step had any
    slowest_mask_id: str | None = None  # the request whose masks took longest
    # Under async scheduling a prompt step's launch can hold up the step before it.
    # `telemetry/launches.py` books that time, unless the engine has set `launch_ms`.
    launch_ms: float | None = None  # this step's work within the token gap of the step before
    lent_ms: float | None = None  # the part of duration_ms that went to the next step's launch

    @property
    def step_class(self) -> StepClass:
        return step_class(self.prefill_tokens, self.decode_reqs)

    @property
    def work_ms(self) -> float:
        """The time that this step's own work took."""
        return self.duration_ms + (self.launch_ms or 0) - (self.lent_ms or 0)

    @property
    def largest_prefill(self) -> PrefillSpan | None:
        """The prompt to blame for a stall. A short one may be ahead of it in the step."""
        return max(self.prefills, key=lambda span: span.tokens, default=None)


# Empty values for the fields of a step that are not known, or not yet.
STEP_PLACEHOLDERS: dict[str, Any] = {
    each.name: 0.0 if each.name == "execute_ms" else each.type()
    for each in fields(StepEvent)
    if each.default is not None
}


class RequestEvent(Struct, kw_only=True, tag_field="type", tag="request", gc=False):
    """A request's new phase. Between `first_token` (or the last chunk after a preemption) and
    `end` or `retraction`, the request gets a token, and its accepted drafts, in every step of its
    replica."""

    seq: int = 0
    time: float
    phase: RequestPhase
    request_id: str
    client_id: str | None = None  # the client's X-Request-Id
    replica: int = 0
    step: int
    prompt_tokens: int
    output_tokens: int = 0
    cached_tokens: int = 0
    max_tokens: int
    outcome: Outcome | None = None  # this and the rest only at the end
    error: str | None = None
    prompt_hash: str | None = None
    output_hash: str | None = None
    user: str | None = None  # this and the rest on every phase
    priority: int = 0
    open_ended: bool = False  # a chat with no max_tokens
    # From admission on: its longest prefix that the server had computed before, cached or not.
    reusable_tokens: int | None = None
    # At the first admission and the end: see `telemetry/prefix_records.py`. Until `PrefixIndex`
    # has seen the event, this holds plain hashes that must be neither served nor stored.
    prefix: bytes | None = None


MAX_USER_CHARACTERS = 200


def recorded_user(given: object) -> str | None:
    """A request body's `user` as events hold it. No reply depends on it, so none is refused."""
    text = given if given is None or isinstance(given, str) else json.dumps(given)
    return text[:MAX_USER_CHARACTERS] if text else None


class PolicyEvent(Struct, kw_only=True, tag_field="type", tag="policy"):
    seq: int = 0
    time: float
    before: dict[str, Any]
    after: dict[str, Any]
    policy_version: int


def policy_changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """The new value of each key that differs."""
    return {key: value for key, value in after.items() if before.get(key) != value}


Event = StepEvent | RequestEvent | PolicyEvent


class UnknownEvent(Struct, kw_only=True, tag_field="type", tag="unknown"):
    """Stands for a newer engine's type of event or request phase, so that no seq seems lost."""

    seq: int
    time: float


class TelemetryPage(Struct):
    """A reply of `GET /telemetry`."""

    boot_id: str
    events: list[Event | UnknownEvent]
    next: int  # the `after` of the next poll
    dropped: int  # events after the one asked for that had left the ring
