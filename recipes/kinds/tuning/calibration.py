"""A cost model from a run's stored steps."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec.structs import asdict

from engine_bridge.protocol.boot import AnyEvent
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.status import Status
from engine_bridge.simulator.cost import CostModel
from engine_bridge.step.curve import Points, StepCurve
from engine_bridge.step.timings import StepGrouper, TimedGroup, Timings
from engine_bridge.step.work import TERMS, StepWork
from engine_bridge.support.arithmetic import ceil_div
from engine_bridge.support.display import percent
from engine_bridge.telemetry.percentiles import percentile
from recipes.kinds.tuning.fitting import fit_acceptance, fit_steps
from recipes.kinds.tuning.intake import IntakeSample, fit_intake, intakes
from recipes.results.tuning import Calibration
from recipes.runner.traits import replica_pool_tokens
from recipes.stored import StoredRun
from storage.db.records import Range
from storage.history import History
from storage.inspect.requests import transit_times_ms

FEWEST_STEPS = 10
MOST_EVENTS = 120_000  # a longer run is sampled evenly
# vLLM's API server sends a step's tokens one stream after another, which a recording cannot see.
# An outside client of 0.26 and of 0.35 saw first tokens this much later for each stream.
VLLM_STREAM_MS = 0.08
_PAGE_EVENTS = 500
_TRANSIT_REQUESTS = 2000
_FEWEST_CUTS = 3
_POOR_FIT = 0.15
_NEGLIGIBLE_MS = 1e-6
_SIMULATED_PAGE_TOKENS = 16


@dataclass
class Measurements:
    """The timings taken from a run's steps, which the cost model is fitted to."""

    groups: list[TimedGroup] = field(default_factory=list)
    host_ms: list[float] = field(default_factory=list)  # between steps that ran back to back
    drafted: list[StepEvent] = field(default_factory=list)
    intakes: list[IntakeSample] = field(default_factory=list)
    early_ends: list[int] = field(default_factory=list)  # of chunks that had room for more


def calibrate(run: StoredRun, *, device_times: bool = False) -> Calibration:
    """Fit a cost model to a run. Under async scheduling it fits the host's clock, which is what
    clients wait for, unless `device_times` is set."""
    measured = _measurements(run.history, run.spans, device_times)
    timings = Timings.of(measured.groups)
    if (steps := len(timings.amounts)) < FEWEST_STEPS:
        raise BadInput(
            f"{run.name} has {steps} timed steps, and a fit needs at least "
            f"{FEWEST_STEPS}; make a run that has them with `stepdeck run calibration`"
        )
    fit = fit_steps(timings)
    cost, unidentified = _curve_keys(fit.curve, timings), dict(fit.unidentified)
    if not measured.host_ms:
        unidentified["gap_ms"] = "no two steps ran back to back with overlap off"
    if (transit_ms := _transit_ms(run)) is None:
        unidentified["transit_ms"] = "the run has no client's timings"
        if run.boots[run.spans[-1].boot_id].engine == "vllm":
            cost["transit_stream_ms"] = VLLM_STREAM_MS
    cost["gap_ms"] = _rounded(_usual_host_ms(measured.host_ms))
    cost["transit_ms"] = _rounded(transit_ms or 0.0)
    cost |= {key: _rounded(ms) for key, ms in fit_intake(measured.intakes).items() if _rounded(ms)}
    if block := _chunk_block(run, measured.early_ends):
        cost["chunk_block_tokens"] = block
    if drafted := measured.drafted:
        decodes = timings.amount("decode_ms").sum()
        cost["draft_acceptance"] = round(fit_acceptance(drafted), 4)
        cost["draft_share"] = round(sum(step.draft_reqs for step in drafted) / decodes, 4)
    else:
        del cost["draft_token_ms"]
    calibration = Calibration(
        run_id=run.run_id,
        simulated=run.record.simulated,
        model=run.record.model,
        device=run.record.device,
        cost=CostModel.parse(cost | _sizes(run)).model_dump(mode="json", exclude_unset=True),
        steps=steps,
        unidentified=unidentified,
        errors=fit.errors,
        draft_tokens=max((ceil_div(s.draft_tokens, s.draft_reqs) for s in drafted), default=0),
    )
    if len({(boot.model, boot.device) for boot in run.boots.values()}) > 1:
        calibration.notes.append(
            "the run used more than one model or device, and the fit is a blend of them"
        )
    if (miss := calibration.error.median) > _POOR_FIT:
        calibration.notes.append(
            f"half of the prompt steps are off by more than {percent(miss)}: other work may have "
            "shared the machine, so calibrate again while it is quiet"
        )
    return calibration


def _curve_keys(curve: StepCurve, timings: Timings) -> dict[str, Any]:
    """The curve as a cost file has it, without the digits that are only the fit's rounding."""
    largest = dict(zip(TERMS, timings.amounts.max(axis=0).tolist(), strict=True))
    keys: dict[str, Any] = {term: _rounded(getattr(curve, term), largest[term]) for term in TERMS}
    keys["base_ms"] = keys["base_ms"] or _NEGLIGIBLE_MS  # every step must take some time
    keys["decode_knee"], keys["decode_knee_ms"] = curve.decode_knee, _rounded(curve.decode_knee_ms)
    shapes: dict[str, Points] = {"tokens_ms": curve.tokens_ms, "launch_ms": curve.launch_ms}
    for name, points in shapes.items():
        if points:
            keys[name] = [(tokens, _rounded(ms)) for tokens, ms in points]
    if curve.launch_ms:
        keys["launch_decode_ms"] = _rounded(curve.launch_decode_ms)
    return keys | {"seen": curve.seen and asdict(curve.seen)}


def _rounded(ms: float, times_paid: float = 1) -> float:
    return float(f"{ms:.5g}") if ms * times_paid > _NEGLIGIBLE_MS else 0.0


def _pages(history: History, spans: list[Range]) -> Iterator[tuple[str, list[AnyEvent]]]:
    """Pages of consecutive events, each with its boot's id. A long run is sampled evenly."""
    starts = [
        (span, first)
        for span in spans
        for first in range(span.first_seq, span.last_seq + 1, _PAGE_EVENTS)
    ]
    for span, first in starts[:: max(1, math.ceil(len(starts) * _PAGE_EVENTS / MOST_EVENTS))]:
        page = Range(span.boot_id, first, min(span.last_seq, first + _PAGE_EVENTS - 1))
        yield span.boot_id, list(history.events.scan(page))


def _measurements(history: History, spans: list[Range], device_times: bool) -> Measurements:
    found = Measurements()
    policies: dict[tuple[str, int], dict[str, Any] | None] = {}
    for boot_id, events in _pages(history, spans):
        found.intakes += intakes(events)
        alike = defaultdict(list)
        for step in events:
            if isinstance(step, StepEvent):
                alike[step.replica, step.policy_version].append(step)
        for (_, version), own in alike.items():
            if (boot_id, version) not in policies:
                policies[boot_id, version] = history.events.policy_at(boot_id, own[0].seq)
            if policy := policies[boot_id, version]:
                _measure(found, own, overlap=policy["overlap"], device_times=device_times)
            else:  # an imported log, whose clock has only whole seconds
                _measure(found, own, overlap=True, device_times=True)
            found.early_ends += _early_ends(own)
    return found


def _measure(
    found: Measurements, steps: list[StepEvent], *, overlap: bool, device_times: bool
) -> None:
    """Add the timings of one replica's steps under one policy to `found`."""
    grouper, groups = StepGrouper(), []
    for before, step in zip([None, *steps], steps, strict=False):
        time_ms = step.execute_ms or step.duration_ms  # an imported log has only the second
        since_ms = (step.time - before.time) * 1000 if before and _follows(before, step) else None
        if overlap and not device_times:
            time_ms = step.duration_ms if since_ms is None else since_ms
        elif not overlap and since_ms is not None and step.decode_reqs:
            found.host_ms.append(since_ms - time_ms)
        if time_ms > 0 and (step.decode_reqs or step.prefill_tokens):
            follows = overlap and since_ms is not None
            groups.append(grouper.add(StepWork.of_event(step), time_ms, follows=follows))
            if step.draft_reqs:
                found.drafted.append(step)
    found.groups += filter(None, [*groups, grouper.flush()])


def _follows(before: StepEvent, step: StepEvent) -> bool:
    """Whether the step had work waiting when the one before it ended."""
    if before.step + 1 != step.step:
        return False
    return bool(step.decode_reqs) or step.started_at <= before.time


def _early_ends(steps: list[StepEvent]) -> Iterator[int]:
    for step, following in pairwise(steps):
        if step.prefill_tokens + step.decode_reqs < step.prefill_budget:
            unfinished = {span.request_id for span in following.prefills}
            yield from (s.start + s.tokens for s in step.prefills if s.request_id in unfinished)


def _chunk_block(run: StoredRun, early_ends: list[int]) -> int:
    """The size of vLLM's blocks, if it cut chunks short to end with them."""
    boot = run.boots[run.spans[-1].boot_id]
    if boot.engine != "vllm" or not boot.status or len(early_ends) < _FEWEST_CUTS:
        return 0
    block = boot.status.kv_block_tokens
    aligned = sum(end % block == 0 for end in early_ends)
    return block if aligned > len(early_ends) / 2 else 0


def _transit_ms(run: StoredRun) -> float | None:
    """The lower quartile of transit times: the requests of a burst also wait for one another."""
    if not run.history.trials.of(run.run_id):
        return None
    times = transit_times_ms(run.history, run.run_id, _TRANSIT_REQUESTS, run.part)
    return percentile(sorted(times), 0.25) if times else None


def _usual_host_ms(host_ms: list[float]) -> float:
    """The mean host time, with the rare long pause cut down."""
    if not host_ms:
        return 0.0
    return float(np.clip(host_ms, 0, max(0, percentile(sorted(host_ms), 0.95))).mean())


def _sizes(run: StoredRun) -> dict[str, int]:
    if status := run.boots[run.spans[-1].boot_id].status:
        return engine_sizes(status)
    # A run in virtual time has no status, but it keeps the cost model and flags that it ran with.
    stated = (run.context.cost or {}) | run.context.engine | run.context.flags
    return {key: stated[key] for key in ("kv_tokens", "max_model_len") if stated.get(key)}


def engine_sizes(status: Status) -> dict[str, int]:
    """One replica's context and pool. The simulator's pool has one cache group."""
    return {
        "kv_tokens": max(_SIMULATED_PAGE_TOKENS, replica_pool_tokens(status)),
        "max_model_len": status.max_model_len,
    }
