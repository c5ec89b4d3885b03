"""Rules that diagnose current problems, each with a policy change that might fix it."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from math import ceil, inf
from statistics import median_high
from typing import Any, Literal

from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.policy import spell_assignments
from engine_bridge.protocol.reasons import Reason
from engine_bridge.protocol.status import StepInProgress
from engine_bridge.step.work import StepWork
from engine_bridge.support.display import NO_USER, milliseconds, number
from engine_bridge.telemetry.limits import NO_PROGRESS_MS, Limit
from recipes.monitor.buckets import TimeBucket
from recipes.monitor.queue_time import Flood
from recipes.monitor.remedies import (
    Adviser,
    Change,
    Remedy,
    fair_shares,
    gap_limit,
    pacing_off,
    smaller_chunk,
    step_ms_of,
)
from recipes.monitor.state import State
from recipes.monitor.view import LATENCY_WINDOW_S

WINDOW_S = 15.0
_SLICES = 3
_ENOUGH_STALLS = 20  # to call one of them unusual

STARVED_STALL_SHARE = 0.1  # of the time in which requests were decoding
STARVED_GAP_MS = 50  # unless a limit says what is too long
LONG_GAP_RATIO = 4.0  # a long wait for a token, against the usual one
AS_ASKED = 1.5  # a step within this many times `step_ms` is what the operator chose
STARVED_PREFILL_SHARE = 0.15
THRASHING_PREEMPTIONS = 2
FULL_POOL = 0.85
GROWING_BY = 3  # waiting requests, over the window
BEHIND_LONG_MS = 1000
NOTICEABLE_GAP_MS = 100
LONG_STEP_MS = 1000
SLOW_MASKS_STEP_MS = 50
UNMET_SHARE = 0.25  # of the contended time
UNMET_BY = 1.1
HITS_FALL_BY = 0.2
HITS_BEFORE_S = 45.0  # a recorder's windows reach back a minute
_ENOUGH_ADMISSIONS = 10

LONG_STALL = "Long stall"
BEHIND_LONG_PROMPT = "Short prompts wait behind a long one"
FLOOD = "One tenant floods the queue"


@dataclass(frozen=True)
class Finding:
    title: str
    evidence: str
    remedy: dict[str, Any] = field(default_factory=dict)
    severity: Literal["pressure", "failure"] = "pressure"
    time: float | None = None  # of the one step that it is about, if it is about one
    note: str = ""  # the remedy's price, or why there is none

    @property
    def assignments(self) -> str:
        return spell_assignments(self.remedy)

    def with_remedy(self, remedy: Remedy) -> "Finding":
        return replace(self, remedy=remedy.change, note=remedy.note)


@dataclass(frozen=True)
class _Recent:
    """What each rule looks at: the last WINDOW_S seconds, whole and in slices."""

    state: State
    moment: float
    replica: int | None
    policy: dict[str, Any]
    whole: TimeBucket
    slices: list[TimeBucket]  # oldest first
    slots: int | None
    limits: Collection[Limit]

    @property
    def queued(self) -> bool:
        return all(part.occupancy.waiting for part in self.slices[1:])

    @property
    def slots_full(self) -> bool:
        return bool(self.slots) and (self.slices[-1].occupancy.running or 0) >= (self.slots or 0)

    def adviser(self) -> Adviser | None:
        return adviser_at(self.state, self.moment, self.replica, self.limits)

    def checked(self, change: Change) -> Remedy:
        """A change that lengthens steps, if the costs and the limits allow it."""
        adviser = self.adviser() if change else None
        return adviser.checked(change) if adviser else Remedy(change)

    def doubled(self, key: str, ceiling: str) -> dict[str, Any]:
        policy, status = self.policy, self.state.status
        if status is None or key not in policy or ceiling not in status.ceilings:
            return {}
        larger = min(policy[key] * 2, status.ceilings[ceiling])
        return {key: larger} if larger > policy[key] else {}

    def switched(self, key: str, before: str, after: str) -> dict[str, Any]:
        return {key: after} if self.policy.get(key) == before else {}


def findings(
    state: State, moment: float, replica: int | None = None, limits: Collection[Limit] = ()
) -> list[Finding]:
    """The findings over the seconds before `moment`, the gravest first. `limits` are the user's."""
    series, length = state.series(replica), WINDOW_S / _SLICES
    slices = [series.window(moment - length * back, length) for back in reversed(range(_SLICES))]
    policy, slots = state.policy_at(moment), state.slots(moment, replica)
    recent = _Recent(state, moment, replica, policy, TimeBucket.of(slices), slices, slots, limits)
    return [finding for rule in _RULES for finding in rule(recent)]


def adviser_at(
    state: State,
    moment: float,
    replica: int | None,
    limits: Collection[Limit],
    stall: StepEvent | None = None,
) -> Adviser | None:
    """The adviser for the traffic before `moment`, under the policy of `stall` if one is given.
    None until a prompt step has been timed."""
    window = state.series(replica).window(moment, LATENCY_WINDOW_S)
    step = stall or window.longest_stall or window.longest
    if not (step and step.replica < len(state.replicas)):
        return None
    if (curve := state.replicas[step.replica].costs.curve) is None:
        return None
    since = moment - LATENCY_WINDOW_S
    # Only what has been computed counts, since the costs of a longer prompt would be a guess.
    prompts = [
        max(1, life.prompt_tokens - life.cached_tokens)
        if life.first_token is not None
        else sum(chunk.tokens for chunk in life.chunks)
        for life in (*state.requests.ended, *state.requests.live.values())
        if (life.first_token or life.ended or moment) > since
        if life.first_seen <= moment and (life.first_token is not None or life.chunks)
    ]
    seconds = min(LATENCY_WINDOW_S, max(moment - (state.earliest or 0), WINDOW_S))
    replicas = len(state.replicas) if replica is None else 1
    usual_ms = window.itl.percentile(0.1) or 0.0
    decodes = max(step.decode_reqs, (window.occupancy.running or 0) // replicas - step.prefill_reqs)
    more = decodes / step.decode_reqs if step.decode_reqs else 0.0  # at the busiest, than in `step`
    return Adviser(
        curve,
        _policy_of(state, stall, moment) if stall else state.policy_at(moment),
        limits,
        StepWork(
            decodes, more * step.decode_context_tokens, draft_tokens=round(more * step.draft_tokens)
        ),
        sorted(prompts) or [max(1, step.prefill_tokens)],
        max((span.start for span in step.prefills), default=0),
        window.sums.prefill_tokens / seconds / replicas,
        usual_ms if usual_ms < step.duration_ms * 0.9 else 0.0,  # it may be the only gap known
        (window.sums.stall_steps >= _ENOUGH_STALLS and window.percentile("stall", 0.9)) or inf,
        {
            limit: ms
            for limit in limits
            if limit.definition.family == "ttft" and (ms := limit.definition.of(window))
        },
    )


def stall_at(
    state: State,
    step: StepEvent,
    moment: float,
    replica: int | None,
    limits: Collection[Limit] = (),
) -> Finding:
    """The finding for one stall step, however short, compared with the recent token gaps."""
    around = state.series(replica).window(moment, WINDOW_S)
    evidence = f"{_gap_words(step.duration_ms, around)}, for {step.prefill_tokens:,} prompt tokens"
    if is_recomputing(state, step):
        evidence += " of a recomputed prefix"
    found = Finding(LONG_STALL, evidence, time=min(state.time_of(step), moment))
    adviser = adviser_at(state, moment, replica, limits, step)
    return found.with_remedy(adviser.for_stall(step)) if adviser else found


def long_stall(
    state: State, step: StepEvent, moment: float, replica: int | None, limits: Collection[Limit]
) -> Finding | None:
    if step.duration_ms < NOTICEABLE_GAP_MS or _is_accepted(state, step, moment, limits):
        return None
    around = state.series(replica).window(moment, WINDOW_S)
    is_long = _is_long(step.duration_ms, around)
    return stall_at(state, step, moment, replica, limits) if is_long else None


def is_recomputing(state: State, step: StepEvent) -> bool:
    """Whether most of the step's largest prompt is a prefix that the server had computed before."""
    span = step.largest_prefill
    life = state.requests.find(span.request_id) if span else None
    return bool(span and life and 2 * ((life.reusable_tokens or 0) - span.start) >= span.tokens)


def is_before_switch(state: State, step: StepEvent, moment: float) -> bool:
    return _policy_of(state, step, moment) != state.policy_at(moment)


def step_load(step: StepEvent | StepInProgress) -> list[str]:
    prompt = [f"{step.prefill_tokens:,} prompt tokens"] if step.prefill_tokens else []
    return prompt + ([f"{step.decode_reqs} decoding"] if step.decode_reqs else [])


def _policy_of(state: State, step: StepEvent, moment: float) -> dict[str, Any]:
    return state.policy_at(min(state.time_of(step) + step.duration_ms / 2000, moment))


def _is_accepted(state: State, step: StepEvent, moment: float, limits: Collection[Limit]) -> bool:
    """Whether the stall is within the user's limit, or about the step time that they set. If that
    step time meets their limit, a rare longer stall is accepted too."""
    limit, asked_ms = gap_limit(limits), step_ms_of(_policy_of(state, step, moment))
    if limit and step.duration_ms <= limit.value:
        return True
    if not asked_ms or (limit and asked_ms > limit.value):
        return False
    if step.duration_ms <= AS_ASKED * asked_ms:
        return True
    return bool(limit and limit.standing(state.total.window(moment, WINDOW_S)).met)


def _is_long(gap_ms: float, around: TimeBucket) -> bool:
    return gap_ms >= max(NOTICEABLE_GAP_MS, LONG_GAP_RATIO * (around.itl.percentile(0.1) or 0))


def _gap_words(gap_ms: float, around: TimeBucket) -> str:
    usual = around.itl.percentile(0.5) or gap_ms
    if usual >= gap_ms * 0.9:
        return milliseconds(gap_ms)
    return f"{milliseconds(gap_ms)} among gaps of {milliseconds(usual)}"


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
        remedy = (
            smaller_chunk(recent.policy, recent.policy.get("chunk")) if "oom" in outcomes else {}
        )
        evidence = f"{', '.join(bad)} in {WINDOW_S:.0f} s"
        yield Finding("Requests are failing", evidence, remedy, "failure")


def _thrashing(recent: _Recent) -> Iterator[Finding]:
    if (count := recent.whole.sums.retractions) >= THRASHING_PREEMPTIONS:
        remedy = recent.switched("admission", "estimate", "reserve")
        yield Finding("KV pool thrashing", f"{count} preemptions in {WINDOW_S:.0f} s", remedy)


def _hit_rate_falling(recent: _Recent) -> Iterator[Finding]:
    before = recent.state.series(recent.replica).admissions(recent.moment - WINDOW_S, HITS_BEFORE_S)
    now = recent.whole.admissions
    if min(now.requests, before.requests) < _ENOUGH_ADMISSIONS:
        return
    rate, was = (each.cached_tokens / max(1, each.prompt_tokens) for each in (now, before))
    # By requests too, or one long new prompt would be a fall.
    by_requests = before.hit_shares / before.requests - now.hit_shares / now.requests
    if min(was - rate, by_requests) >= HITS_FALL_BY:
        evidence = f"{was:.0%} → {rate:.0%}"
        if now.recomputed_tokens:
            evidence += f", {now.recomputed_tokens / now.prompt_tokens:.0%} recomputed"
        remedy = {"prefix_caching": True} if recent.policy.get("prefix_caching") is False else {}
        yield Finding("Hit rate falling", evidence, remedy, note="`stepdeck cache` says why")


def _no_progress(recent: _Recent) -> Iterator[Finding]:
    state = recent.state
    step, occupancy = state.step_in_progress(recent.replica), state.occupancy(recent.replica)
    if step and step.elapsed_ms >= LONG_STEP_MS and state.time_of(step) <= recent.moment:
        evidence = f"{milliseconds(step.elapsed_ms)} so far, with {' + '.join(step_load(step))}"
        remedy = Remedy(
            smaller_chunk(recent.policy, step.prefill_tokens) if step.decode_reqs else {}
        )
        if remedy.change and gap_limit(recent.limits):
            adviser = recent.adviser()
            remedy = adviser.for_stall(None) if adviser else Remedy({})
        yield Finding("A step is still running", evidence).with_remedy(remedy)
    hung_ms = state.window(recent.moment, 1).no_progress_ms if state.sampled else 0
    if hung_ms >= NO_PROGRESS_MS:
        evidence = f"no token for {milliseconds(hung_ms)}, with {occupancy.running} running"
        yield Finding("No progress", evidence, severity="failure")
    if not (state.is_live and state.status and recent.moment >= state.now):
        return
    open_requests = (occupancy.running or 0) + (occupancy.waiting or 0)
    waited = all(part.occupancy.running or part.occupancy.waiting for part in recent.slices[1:])
    if open_requests and waited and not (step or any(part.class_ms for part in recent.slices[1:])):
        evidence = f"none in {WINDOW_S * 2 / _SLICES:.0f} s, with {open_requests} open requests"
        yield Finding("No step is running", evidence, severity="failure")
    if held := state.status.held:
        yield Finding("Requests are held", f"{held} are held until a drain ends")


def _stalls(recent: _Recent) -> Iterator[Finding]:
    state, whole, moment, limits = recent.state, recent.whole, recent.moment, recent.limits
    if (worst := whole.longest_stall) is None or _is_accepted(state, worst, moment, limits):
        return
    share = whole.sums.stall_total_ms / (whole.sums.decode_ms or 1)
    usual = whole.itl.percentile(0.1) or worst.duration_ms
    too_long_ms = max(LONG_GAP_RATIO * usual, 0 if gap_limit(limits) else STARVED_GAP_MS)
    starved = share >= STARVED_STALL_SHARE and worst.duration_ms >= too_long_ms
    if not (starved or _is_long(worst.duration_ms, whole)):
        return
    found = stall_at(state, worst, moment, recent.replica, limits)
    if starved:
        evidence = f"stalled {share:.0%} of the time, up to {milliseconds(worst.duration_ms)}"
        found = replace(found, title="Decodes starved by prefill", evidence=evidence)
    if is_before_switch(state, worst, moment):
        found = replace(found, evidence=f"{found.evidence}, before the switch", remedy={}, note="")
    yield found


def _step_time_unmet(recent: _Recent) -> Iterator[Finding]:
    state, whole, target = recent.state, recent.whole, recent.policy.get("step_ms")
    unmet_ms = whole.reason_ms.get(Reason.NO_TIME_LEFT, 0)
    if not isinstance(target, int | float) or unmet_ms <= UNMET_SHARE * whole.sums.contended_ms:
        return
    # Each second's longest, so that neither one pause nor a prompt's short last step decides.
    series = state.series(recent.replica)
    seconds = (series.window(recent.moment - back, 1) for back in range(int(WINDOW_S)))
    times = [
        step.duration_ms
        for second in seconds
        if (step := second.longest_stall) and step.reason == Reason.NO_TIME_LEFT
        if state.policy_at(state.time_of(step) + step.duration_ms / 2000) == recent.policy
    ]
    if times and (shortest := ceil(median_high(times))) > UNMET_BY * target:
        evidence = f"{shortest:,} ms can be had, not {target:g}: shorter steps would starve prompts"
        limit = gap_limit(recent.limits)
        remedy = {} if limit and shortest >= limit.value else {"step_ms": shortest}
        yield Finding("step_ms cannot be met", evidence, remedy)


def _slow_masks(recent: _Recent) -> Iterator[Finding]:
    state, step = recent.state, recent.whole.longest_masked
    if step and step.duration_ms >= SLOW_MASKS_STEP_MS:
        life = state.requests.find(step.slowest_mask_id or "")
        whose = life.name if life else step.slowest_mask_id
        evidence = f"masks took {milliseconds(step.mask_ms)} of a step, most for {whose}"
        time = min(state.time_of(step), recent.moment)
        yield Finding("Slow grammar stalls steps", evidence, time=time)


def _long_gap(recent: _Recent) -> Iterator[Finding]:
    whole = recent.whole
    longest, causes = whole.itl.longest or 0, (whole.longest_stall, whole.longest_masked)
    explained = any(step and longest <= 2 * step.duration_ms for step in causes)
    if not (explained or recent.state.sampled) and _is_long(longest, whole):
        yield Finding("Long token gap", f"{_gap_words(longest, whole)}, and no prompt explains it")


def _short_prompts_wait(recent: _Recent) -> Iterator[Finding]:
    policy, waited_ms = recent.policy, recent.whole.behind_long_ms
    if waited_ms >= BEHIND_LONG_MS and not policy.get("short_first") and not recent.slots_full:
        evidence = f"for {milliseconds(waited_ms)} in all, with a batch slot free"
        remedy = {"short_first": 3} if "short_first" in policy else {}
        yield Finding(BEHIND_LONG_PROMPT, evidence, remedy)


def _prompts_starved(recent: _Recent) -> Iterator[Finding]:
    share, pacing = recent.whole.sums.prefill_share, pacing_off(recent.policy)
    if pacing and recent.queued and share is not None and share < STARVED_PREFILL_SHARE:
        evidence = f"requests wait while prefill gets {share:.0%} of the time"
        yield Finding("Prompts starved by pacing", evidence).with_remedy(recent.checked(pacing))


def flood_at(state: State, moment: float, replica: int | None = None) -> Flood | None:
    lives = chain(state.requests.ended, state.requests.live.values())
    return state.queue_times.flood(lives, moment, WINDOW_S, replica)


def _flood(recent: _Recent) -> Iterator[Finding]:
    # Under fair shares, others may still wait for a slot to come free, but not for the flood.
    if recent.policy.get("fair_share"):
        return
    if flood := flood_at(recent.state, recent.moment, recent.replica):
        evidence = (
            f"{flood.tenant or NO_USER} caused {flood.share:.0%} of the queue time; "
            f"{flood.victim.user or NO_USER} waited {milliseconds(flood.waited_ms)}"
        )
        status = recent.state.status
        fixed = status.capabilities.why_fixed if status else {}
        yield Finding(FLOOD, evidence).with_remedy(fair_shares(recent.policy, fixed))


def _queue(recent: _Recent) -> Iterator[Finding]:
    if not recent.queued:
        return
    occupancy = recent.slices[-1].occupancy
    waiting = [part.occupancy.waiting or 0 for part in recent.slices]
    remedy = None
    if recent.slots_full:
        remedy = recent.checked(recent.doubled("max_num_seqs", "max_seats"))
        evidence = f"all {recent.slots} taken, {waiting[-1]} waiting"
        yield Finding("Batch slots full", evidence).with_remedy(remedy)
    elif (occupancy.kv_use or 0) >= FULL_POOL:
        remedy = Remedy(recent.switched("admission", "reserve", "estimate"))
        evidence = f"{occupancy.kv_use:.0%} held, {waiting[-1]} waiting"
        yield Finding("KV pool full", evidence).with_remedy(remedy)
    if waiting[0] < waiting[1] < waiting[2] and waiting[2] - waiting[0] >= GROWING_BY:
        rate = number(recent.whole.completed / WINDOW_S)
        served = f", {rate} req/s served" if recent.whole.completed else ""
        found = Finding("Queue growing", f"{waiting[0]} → {waiting[2]} waiting{served}")
        yield found.with_remedy(remedy or recent.checked(recent.doubled("chunk", "max_chunk")))


_RULES: tuple[Callable[[_Recent], Iterator[Finding]], ...] = (
    _replicas_down,
    _failures,
    _no_progress,
    _thrashing,
    _flood,
    _queue,
    _short_prompts_wait,
    _step_time_unmet,
    _stalls,
    _slow_masks,
    _prompts_starved,
    _hit_rate_falling,
    _long_gap,
)
