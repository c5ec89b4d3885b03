"""Validity checks ("gates") on a trial: each problem invalidates it or warns its reader."""

from collections import Counter
from collections.abc import Iterator
from statistics import median

from engine_bridge.protocol.events import PolicyEvent
from engine_bridge.support.display import counted, milliseconds, number
from engine_bridge.telemetry.window import Metrics
from recipes.judge.client import injection_times, scheduled, ttft_ms
from recipes.judge.observation import Observation
from recipes.load.schema.cells import InjectCell, RateCell
from recipes.load.workloads.calls import Call
from recipes.results.notes import Gate, Problem
from recipes.results.runs import BATCHED_CHUNK_TOKENS, Trial

_LATE_MS = 50.0  # a load generator this late on a tenth of its sends is flagged
_LATE_SHARE_OF_TTFT = 0.5  # and is invalid if its usual lateness is also this much of TTFT
_FEWEST_FOR_A_TREND = 8
_QUEUE_GROWTH = 0.1  # seconds of wait added for each second of arrivals
_ERRORS_SHOWN = 3
_COUNTER_SLACK = 1.25  # another server may count this many times our tokens before it is flagged
_TOKENS_IN_FLIGHT = 32  # a few steps with drafts, until a server sees that its client has left


def problems(observed: Observation, metrics: Metrics) -> list[Problem]:
    return [
        *_disturbances(observed),
        *_server_counters(observed),
        *_failures(observed, metrics),
        *_overlap(observed),
        *_saturation(observed, metrics),
        *_lateness(observed, metrics),
        *_uncounted(observed),
        *_lengths(metrics),
        *(
            [Problem.of(Gate.EXTRAPOLATION, observed.extrapolation)]
            if observed.extrapolation
            else []
        ),
    ]


def unequal_lengths(trial: Trial, other: Trial) -> Problem | None:
    """Two arms cannot be compared if a request's output had a different length in each."""
    ours, theirs = trial.output_lengths, other.output_lengths
    differing = [name for name in ours if theirs.get(name, ours[name]) != ours[name]]
    if not differing:
        return None
    first = differing[0]
    return Problem.of(
        Gate.UNEQUAL_LENGTHS,
        f"{len(differing)} requests differ from arm {other.arm}, such as {first} with "
        f"{ours[first] or 'uncounted'} tokens against {theirs[first] or 'uncounted'}",
        invalidates=True,
    )


def _disturbances(observed: Observation) -> Iterator[Problem]:
    own = {observed.tag + call.name for call in observed.calls}
    foreign = {event.request_id for event in observed.request_events if event.client_id not in own}
    if foreign:
        cause = f"{counted(len(foreign), 'request')} from other clients reached the engine"
        yield Problem.of(Gate.FOREIGN_TRAFFIC, cause, invalidates=True)
    if observed.policy_changed or any(type(event) is PolicyEvent for event in observed.events):
        yield Problem.of(
            Gate.POLICY_CHANGE, "the policy was switched during the trial", invalidates=True
        )
    if observed.restarted:
        yield Problem.of(
            Gate.RESTART, "the server stopped or restarted during the trial", invalidates=True
        )
    if observed.dropped_events:
        cause = f"{observed.dropped_events} events left the engine's ring before they were read"
        yield Problem.of(Gate.TELEMETRY_GAP, cause, invalidates=True)


def _server_counters(observed: Observation) -> Iterator[Problem]:
    """Another server's counters lag, so they can flag foreign traffic but not prove it."""
    if observed.samples is None:
        return
    before, after = observed.samples
    if others := (before.running or 0) + (before.waiting or 0):
        cause = f"the server had {counted(others, 'request')} when the trial began"
        yield Problem.of(Gate.FOREIGN_TRAFFIC, cause)
    if before.output_tokens_total is not None and after.output_tokens_total is not None:
        written = after.output_tokens_total - before.output_tokens_total
        ours = sum(call.output_tokens for call in observed.calls)
        if written > _COUNTER_SLACK * sum(map(_most_written, observed.calls)):
            cause = f"the server counted {written} output tokens, and {ours} were ours"
            yield Problem.of(Gate.FOREIGN_TRAFFIC, cause)


def _most_written(call: Call) -> int:
    """What a server may have generated for a call, read or not."""
    if not call.counted:
        return call.spec.max_tokens
    left_early = call.hung_up or call.ending in ("cancelled", "timeout")
    return call.output_tokens + (_TOKENS_IN_FLIGHT if left_early else 1)


def _failures(observed: Observation, metrics: Metrics) -> Iterator[Problem]:
    lost = [call for call in observed.calls if not call.served]
    causes = Counter((call.ending, call.error) for call in lost)
    for (ending, error), count in causes.most_common(_ERRORS_SHOWN):
        yield Problem.of(str(ending), f"{count} of {len(observed.calls)} requests: {error}")
    if not metrics["completed"]:
        yield Problem.of(Gate.NO_RESULT, "no request completed", invalidates=True)


def _overlap(observed: Observation) -> Iterator[Problem]:
    """An inject cell's prompts must really land on all of its background decodes."""
    window = injection_times(observed.calls)
    if not isinstance(observed.cell, InjectCell) or window is None:
        return
    background = [call for call in observed.calls if call.role == "background"]
    ends = [c.ended or 0.0 for c in background if c.ending != "cancelled"]
    early = [end for end in ends if end < window[1]]
    answered = any(
        call.role == "injected" and call.chunk_times and call.chunk_times[0] < min(early)
        for call in (observed.calls if early else ())
    )
    replicas = 1 + max((step.replica for step in observed.all_steps), default=0)
    slots = (observed.policy or {}).get("max_num_seqs", float("inf")) * replicas
    most = max((s.decode_reqs for s in observed.injection_steps if s.prefill_tokens), default=0)
    if slots <= len(background):
        cause = (
            f"{len(background)} background streams hold all {slots} slots, so the injected prompts "
            "starve until one ends; give more slots than streams"
        )
        yield Problem.of(Gate.STARVATION, cause, invalidates=True)
    elif early and not answered and min(early) > window[0]:
        cause = "no injected prompt was answered until a background stream had ended"
        yield Problem.of(Gate.STARVATION, cause, invalidates=True)
    if observed.all_steps and most < max(1, len(background) // replicas):
        cause = f"no stall step had all {len(background)} background decodes; the most was {most}"
        yield Problem.of(Gate.NO_TRUE_OVERLAP, cause, invalidates=True)
    elif early:
        cause = (
            f"{len(early)} of {len(background)} background streams ended before the last "
            "injection was answered; raise background_output_tokens"
        )
        yield Problem.of(Gate.NO_TRUE_OVERLAP, cause, invalidates=True)


def _saturation(observed: Observation, metrics: Metrics) -> Iterator[Problem]:
    """A server that cannot keep up makes each arrival wait longer than the one before."""
    answered = [call for call in scheduled(observed.cell, observed.calls) if call.chunk_times]
    if len(answered) < _FEWEST_FOR_A_TREND or not metrics["asked_qps"]:
        return
    if isinstance(observed.cell, RateCell) and observed.cell.flood:  # it is meant to saturate
        return
    quarter = len(answered) // 4
    first, last = answered[:quarter], answered[-quarter:]
    early, late = median(map(ttft_ms, first)), median(map(ttft_ms, last))
    apart_ms = (median(c.due for c in last) - median(c.due for c in first)) * 1000
    if late > 2 * early and late - early > _QUEUE_GROWTH * apart_ms:
        yield Problem.of(
            Gate.SATURATION,
            f"the server is saturated: {number(metrics['asked_qps'])} requests a second were "
            f"offered and {number(metrics['requests_per_s'])} served, and TTFT grew from "
            f"{milliseconds(early)} to {milliseconds(late)}",
        )


def _lateness(observed: Observation, metrics: Metrics) -> Iterator[Problem]:
    late = sorted((c.sent - c.send_at) * 1000 for c in observed.calls if c.sent is not None)
    if not late or late[len(late) * 9 // 10] < _LATE_MS:
        return
    usual, ttft = median(late), metrics["ttft_p50_ms"] or float("inf")
    yield Problem.of(
        Gate.LOAD_GENERATOR,
        f"it fell behind, by {milliseconds(usual)} at the median and {milliseconds(late[-1])} at "
        "worst, which counts as latency",
        invalidates=usual > max(_LATE_MS, _LATE_SHARE_OF_TTFT * ttft),
    )


def _uncounted(observed: Observation) -> Iterator[Problem]:
    if count := sum(call.served and not call.counted for call in observed.calls):
        yield Problem.of(
            Gate.UNCOUNTED_TOKENS,
            f"the server did not say how many tokens {count} of {len(observed.calls)} replies had, "
            "so throughput and TPOT are unknown, and ITL is the gap between chunks",
        )


def _lengths(metrics: Metrics) -> Iterator[Problem]:
    for part in ("prompt", "output"):
        asked, observed = metrics[f"asked_{part}_tokens"], metrics[f"{part}_tokens"]
        if asked is not None and observed is not None and asked != observed:
            yield Problem.of(
                Gate.LENGTHS, f"{asked} {part} tokens were asked for, {observed} observed"
            )
    if (per_chunk := metrics["tokens_per_chunk"] or 1) > BATCHED_CHUNK_TOKENS:
        cause = f"they carry {per_chunk:.3g} tokens each, so ITL is the gap between chunks"
        yield Problem.of(Gate.CHUNKS, cause)
