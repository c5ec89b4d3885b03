"""Explains an SLO breach or a finding in words, naming the requests and users involved."""

from collections import Counter
from collections.abc import Collection

from engine_bridge.support.display import NO_USER, counted, milliseconds
from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.lives import RequestLife
from engine_bridge.telemetry.metrics import metrics_of
from engine_bridge.telemetry.window import LOSSES, WAITS_FROM_ARRIVAL
from recipes.monitor.findings import (
    BEHIND_LONG_PROMPT,
    WINDOW_S,
    Finding,
    adviser_at,
    findings,
    flood_at,
    is_before_switch,
    is_recomputing,
    stall_at,
)
from recipes.monitor.remedies import Remedy, gap_limit, pacing_off
from recipes.monitor.state import State
from recipes.monitor.view import LATENCY_WINDOW_S

_USERS_NAMED = 3
_SILENT_S = 1.0
_FAR_SHORTER = 4  # `short_first` speeds up a prompt this many times shorter than the one ahead


def cause_of_breach(limit: Limit, state: State, moment: float) -> str:
    if state.sampled:
        return _load(state, moment)
    if silence := _silence(state, moment):
        return silence
    window = state.total.window(moment, LATENCY_WINDOW_S)
    if limit.metric in LOSSES or limit.is_broken_by_losses(metrics_of(window)):
        return _last_error(state, moment)
    if (latency := limit.definition.family) in WAITS_FROM_ARRIVAL:
        behind = _flood(state, moment) or _long_prompt(state, moment, LATENCY_WINDOW_S)
        behind = behind or _load(state, moment)
        return f"{_slowest(latency, state, moment)}; {behind}"
    if _is_of_token_gaps(limit):
        return _longest_gap(state, moment, LATENCY_WINDOW_S)
    return _load(state, moment)


def remedy_of_breach(
    limit: Limit, state: State, moment: float, limits: Collection[Limit]
) -> Remedy:
    """The remedy for a breach of `limit`, which must also suit the user's other `limits`."""
    if gap_limit([limit]):
        if limit.definition.family == "tpot":  # a looser limit on gaps must not stand in for it
            limits = [each for each in limits if each.value <= limit.value or not gap_limit([each])]
        return _remedy_for_gaps(state, moment, limits)
    if _is_of_token_gaps(limit):  # shorter steps would make more stalls, and no quicker decodes
        return Remedy({})
    found = [f for f in findings(state, moment, None, limits) if f.time is None]
    remedies = [Remedy(each.remedy, each.note) for each in found]
    shorts_gain = False
    if limit.metric == "retractions":
        remedies = [each for each in remedies if each.change == {"admission": "reserve"}]
    elif limit.definition.family == "ttft" and (adviser := adviser_at(state, moment, None, limits)):
        if why := adviser.beyond_reach(limit):
            return Remedy({}, why)
        shorts_gain = _FAR_SHORTER * adviser.prompt_at(limit) <= adviser.prompts[-1]
        if adviser.pacing_breaks(limit) and (change := pacing_off(adviser.policy)):
            remedies.append(adviser.checked(change))
    remedies = [each for each in remedies if shorts_gain or "short_first" not in each.change]
    return max(remedies, key=lambda each: (bool(each.change), bool(each.note)), default=Remedy({}))


def _remedy_for_gaps(state: State, moment: float, limits: Collection[Limit]) -> Remedy:
    window = state.total.window(moment, LATENCY_WINDOW_S)
    stall, limit = window.longest_stall, gap_limit(limits)
    assert limit
    usual_ms = window.percentile("decode_step", 0.5) or 0
    if usual_ms > limit.value:
        took = f"a step with no prompt takes {milliseconds(usual_ms)}"
        return Remedy({}, f"No pacing can meet the limit: at this load, {took}")
    if stall is None or is_before_switch(state, stall, moment):
        return Remedy({})
    if limit.definition.quantile == 1 and (window.itl.longest or 0) > 2 * stall.duration_ms:
        return Remedy({})  # no prompt made that gap
    found = stall_at(state, stall, moment, None, limits)
    return Remedy(found.remedy, found.note)


def cause_of_finding(finding: Finding, state: State, moment: float) -> str:
    if state.sampled:
        return _load(state, moment)
    if silence := _silence(state, moment):
        return silence
    if finding.severity == "failure":
        return _last_error(state, moment)
    if finding.time is not None:
        return _longest_gap(state, moment, WINDOW_S)
    if finding.title == BEHIND_LONG_PROMPT:
        return _long_prompt(state, moment, WINDOW_S) or _load(state, moment)
    return _load(state, moment)


def _flood(state: State, moment: float) -> str | None:
    if not (flood := flood_at(state, moment)):
        return None
    blamed = f"{flood.tenant or NO_USER} caused {flood.share:.0%} of the queue time"
    return f"{blamed}; {_load(state, moment)}"


def _long_prompt(state: State, moment: float, seconds: float) -> str | None:
    if not (life := state.total.window(moment, seconds).long_prompt):
        return None
    return f"{_who(life)}, a prompt of {life.prompt_tokens:,} tokens, held shorter ones up"


def _is_of_token_gaps(limit: Limit) -> bool:
    of_stalls = limit.metric in ("stall_total_ms", "stall_steps")
    return of_stalls or limit.definition.family in ("itl", "tpot", "stall", "decode_step")


def _silence(state: State, moment: float) -> str | None:
    lives = state.requests
    for life in lives.live.values():
        step = lives.last_step(life.replica)
        silent_s = moment - max(lives.origin + step.time if step else 0, life.first_seen)
        if silent_s > _SILENT_S:
            return f"no step has ended for {milliseconds(1000 * silent_s)}; {_load(state, moment)}"
    return None


def _last_error(state: State, moment: float) -> str:
    errors = (
        f"{_who(life)}: {life.error}" for life in reversed(state.requests.ended) if life.error
    )
    return next(errors, _load(state, moment))


def _longest_gap(state: State, moment: float, seconds: float) -> str:
    window = state.total.window(moment, seconds)
    known = filter(None, (window.longest_stall, window.longest_masked))
    step = max(known, key=lambda each: each.duration_ms, default=window.longest)
    if step is None:
        return _load(state, moment)
    if (gap_ms := window.itl.longest or 0) > 2 * step.duration_ms:
        preemptions = window.sums.retractions
        why = counted(preemptions, "preemption") if preemptions else "a pause between steps"
        return f"{why} made a token gap of {milliseconds(gap_ms)}"
    took = milliseconds(step.duration_ms)
    if step is window.longest_masked:
        life = state.requests.find(step.slowest_mask_id or "")
        whose = _who(life) if life else step.slowest_mask_id
        return f"the grammar of {whose} held {counted(step.decode_reqs, 'decode')} up for {took}"
    if not (largest := step.largest_prefill):
        return f"a step of {counted(step.decode_reqs, 'decode')} took {took}"
    life = state.requests.find(largest.request_id)
    whose = f"{_who(life)}, a prompt of {life.prompt_tokens:,}," if life else largest.request_id
    tokens, decodes = counted(largest.tokens, "token"), counted(step.decode_reqs, "decode")
    why = ", recomputing a prefix" if is_recomputing(state, step) else ""
    return f"{tokens} of {whose} held {decodes} up for {took}{why}"


def _slowest(latency: str | None, state: State, moment: float) -> str:
    def waited_ms(life: RequestLife) -> float:
        until = life.ended if latency == "e2e" else life.first_token
        recent = (until or life.ended or moment) > moment - LATENCY_WINDOW_S
        return 1000 * ((until or life.ended or moment) - life.first_seen) * recent

    life = max((*state.requests.ended, *state.requests.live.values()), key=waited_ms, default=None)
    if life is None:
        return "no request is known"
    waited, queued = map(milliseconds, (waited_ms(life), life.queued_ms(moment)))
    return (
        f"{_who(life)}, with {life.prompt_tokens:,} prompt tokens, waited {waited}, "
        f"{queued} of it in the queue"
    )


def _load(state: State, moment: float) -> str:
    running, waiting, kv_use = state.total.window(moment, WINDOW_S).occupancy
    counts = {"running": running, "waiting": waiting}
    peaks = [f"{count:,} {what}" for what, count in counts.items() if count is not None]
    peaks += [] if kv_use is None else [f"{kv_use:.0%} of the KV pool"]
    lives = (*state.requests.ended, *state.requests.live.values())
    requests: Counter[str | None] = Counter()
    tokens: Counter[str | None] = Counter()
    for life in lives:
        if (life.ended or moment) > moment - WINDOW_S:
            requests[life.user] += 1
            tokens[life.user] += life.prompt_tokens - life.cached_tokens
    # By tokens, since the user who sends the most requests is often the one who suffers.
    most = [
        f"{requests[user]:,} of {user or NO_USER} ({counted(count, 'prompt token')})"
        for user, count in tokens.most_common(_USERS_NAMED)
    ]
    told = f"up to {', '.join(peaks)}" if peaks else "its load is not reported"
    return told + (f"; recent requests: {', '.join(most)}" if any(requests) else "")


def _who(life: RequestLife) -> str:
    return life.name + (f" ({life.user})" if life.user else "")
