"""What is wrong now, in plain words, each with the policy change that might mend it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import ceil
from typing import Any, Literal

from engine_bridge.protocol.policy import PACING_OFF, spell_assignments
from engine_bridge.support.display import milliseconds, number
from recipes.monitor.buckets import TimeBucket
from recipes.monitor.state import State

WINDOW_S = 15.0
_SLICES = 3

STARVED_STALL_SHARE = 0.1  # of the time in which requests were decoding
STARVED_GAP_RATIO = 4.0  # the longest stall step against the usual token gap
STARVED_PREFILL_SHARE = 0.15
THRASHING_RETRACTIONS = 2
FULL_POOL = 0.85
GROWING_BY = 3  # waiting requests, over the window
SMALLEST_CHUNK = 64
USUAL_GAPS_A_STEP = 3
BEHIND_LONG_MS = 1000


@dataclass(frozen=True)
class Finding:
    title: str
    evidence: str
    remedy: dict[str, Any] = field(default_factory=dict)
    severity: Literal["pressure", "failure"] = "pressure"

    @property
    def assignments(self) -> str:
        return spell_assignments(self.remedy)


@dataclass(frozen=True)
class _Recent:
    """What each rule looks at: the last WINDOW_S seconds, whole and in slices."""

    state: State
    policy: dict[str, Any]
    whole: TimeBucket
    slices: list[TimeBucket]  # oldest first
    seats: int | None

    @property
    def queued(self) -> bool:
        return all(part.occupancy.waiting for part in self.slices[1:])

    @property
    def seats_full(self) -> bool:
        return bool(self.seats) and (self.slices[-1].occupancy.running or 0) >= (self.seats or 0)

    def doubled(self, key: str, ceiling: str) -> dict[str, Any]:
        policy, status = self.policy, self.state.status
        if status is None or key not in policy or ceiling not in status.ceilings:
            return {}
        larger = min(policy[key] * 2, status.ceilings[ceiling])
        return {key: larger} if larger > policy[key] else {}

    def switched(self, key: str, before: str, after: str) -> dict[str, Any]:
        return {key: after} if self.policy.get(key) == before else {}


def findings(state: State, moment: float, replica: int | None = None) -> list[Finding]:
    """The findings over the seconds before `moment`, the gravest first."""
    series, length = state.series(replica), WINDOW_S / _SLICES
    slices = [series.window(moment - length * back, length) for back in reversed(range(_SLICES))]
    recent = _Recent(
        state, state.policy_at(moment), TimeBucket.of(slices), slices, state.seats(moment, replica)
    )
    return [finding for rule in _RULES for finding in rule(recent)]


def _replicas_down(recent: _Recent) -> Iterator[Finding]:
    for index, replica in enumerate(recent.state.replicas):
        if replica.error:
            yield Finding(f"Replica {index} is down", replica.error, severity="failure")


def _failures(recent: _Recent) -> Iterator[Finding]:
    outcomes = recent.whole.outcomes
    bad = [
        f"{outcomes[name]:.0f} {name}" for name in ("failed", "oom", "rejected") if name in outcomes
    ]
    if bad:
        remedy = _smaller_chunk(recent, recent.policy.get("chunk")) if "oom" in outcomes else {}
        evidence = f"{', '.join(bad)} in {WINDOW_S:.0f} s"
        yield Finding("Requests are failing", evidence, remedy, "failure")


def _thrashing(recent: _Recent) -> Iterator[Finding]:
    if (count := recent.whole.sums.retractions) >= THRASHING_RETRACTIONS:
        remedy = recent.switched("admission", "estimate", "reserve")
        yield Finding("KV pool thrashing", f"{count} retractions in {WINDOW_S:.0f} s", remedy)


def _decodes_starved(recent: _Recent) -> Iterator[Finding]:
    whole, policy = recent.whole, recent.policy
    if (worst := whole.longest_stall) is None:
        return
    share = whole.sums.stall_total_ms / (whole.sums.decode_ms or 1)
    usual = whole.itl.percentile(0.1) or worst.duration_ms
    if share < STARVED_STALL_SHARE or worst.duration_ms < STARVED_GAP_RATIO * usual:
        return
    # paced helps only a prompt of several chunks, and only while nothing waits behind it.
    several_chunks = worst.prefill_reqs == 1 and worst.prefill_tokens == policy.get("chunk")
    spanning = (recent.state.requests.find(span.request_id) for span in worst.prefills)
    long_prompt = any(r and r.prompt_tokens > worst.prefill_tokens for r in spanning)
    if several_chunks and long_prompt and not worst.waiting and not _pacing(policy):
        remedy: dict[str, Any] = {"decode_priority": "paced"}
    elif "step_ms" in policy and _pacing(policy).keys() <= {"decode_priority"}:
        # Unlike a smaller chunk, it does not slow a prompt that runs alone.
        step_ms = max(USUAL_GAPS_A_STEP * usual, worst.duration_ms / STARVED_GAP_RATIO)
        remedy = {"step_ms": ceil(step_ms)}
    else:
        remedy = _smaller_chunk(recent, worst.prefill_tokens)
    evidence = f"stalled {share:.0%} of the time, up to {milliseconds(worst.duration_ms)}"
    yield Finding("Decodes starved by prefill", evidence, remedy)


def _short_prompts_wait(recent: _Recent) -> Iterator[Finding]:
    policy, waited_ms = recent.policy, recent.whole.behind_long_ms
    if waited_ms >= BEHIND_LONG_MS and not policy.get("short_first") and not recent.seats_full:
        evidence = f"for {milliseconds(waited_ms)} in all, with a seat free"
        remedy = {"short_first": 3} if "short_first" in policy else {}
        yield Finding("Short prompts wait behind a long one", evidence, remedy)


def _prompts_starved(recent: _Recent) -> Iterator[Finding]:
    share, pacing = recent.whole.sums.prefill_share, _pacing(recent.policy)
    if pacing and recent.queued and share is not None and share < STARVED_PREFILL_SHARE:
        evidence = f"requests wait while prefill gets {share:.0%} of the time"
        yield Finding("Prompts starved by pacing", evidence, pacing)


def _queue(recent: _Recent) -> Iterator[Finding]:
    if not recent.queued:
        return
    occupancy = recent.slices[-1].occupancy
    waiting = [part.occupancy.waiting or 0 for part in recent.slices]
    remedy = recent.doubled("chunk", "max_chunk")
    if recent.seats_full:
        remedy = recent.doubled("max_num_seqs", "max_seats")
        yield Finding("Seats full", f"all {recent.seats} taken, {waiting[-1]} waiting", remedy)
    elif (occupancy.kv_use or 0) >= FULL_POOL:
        remedy = recent.switched("admission", "reserve", "estimate")
        yield Finding("KV pool full", f"{occupancy.kv_use:.0%} held, {waiting[-1]} waiting", remedy)
    if waiting[0] < waiting[1] < waiting[2] and waiting[2] - waiting[0] >= GROWING_BY:
        rate = number(sum(recent.whole.outcomes.values()) / WINDOW_S)
        served = f", {rate} req/s served" if recent.whole.outcomes else ""
        yield Finding("Queue growing", f"{waiting[0]} → {waiting[2]} waiting{served}", remedy)


def _pacing(policy: dict[str, Any]) -> dict[str, Any]:
    """The change that would turn pacing off; empty if it is off."""
    return {key: off for key, off in PACING_OFF.items() if policy.get(key, off) != off}


def _smaller_chunk(recent: _Recent, tokens: int | None) -> dict[str, Any]:
    chunk = recent.policy.get("chunk")
    if chunk is None or tokens is None:
        return {}
    smaller = max(2 ** (tokens.bit_length() - 1) // 4, SMALLEST_CHUNK)
    return {"chunk": smaller} if smaller < min(chunk, tokens) else {}


_RULES: tuple[Callable[[_Recent], Iterator[Finding]], ...] = (
    _replicas_down,
    _failures,
    _thrashing,
    _queue,
    _short_prompts_wait,
    _decodes_starved,
    _prompts_starved,
)
