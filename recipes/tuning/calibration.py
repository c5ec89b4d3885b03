"""A cost model from a run's stored steps."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.status import Status
from engine_bridge.simulator.cost import CostModel
from engine_bridge.step.work import StepWork
from engine_bridge.support.arithmetic import ceil_div
from engine_bridge.support.display import percent
from engine_bridge.telemetry.percentiles import percentile
from recipes.results.tuning import Calibration
from recipes.runner.traits import replica_pool_tokens
from recipes.stored import StoredRun
from recipes.tuning.fitting import FITTED, StepSamples, fit_acceptance, fit_steps
from storage.db.records import Range
from storage.history import History
from storage.inspect.requests import transit_times_ms

FEWEST_STEPS = 10
MOST_EVENTS = 120_000  # a longer run is sampled evenly
_PAGE_EVENTS = 500
_TRANSIT_REQUESTS = 2000
_POOR_FIT = 0.15
_NEGLIGIBLE_MS = 1e-6
_SIMULATED_PAGE_TOKENS = 16


def calibrate(run: StoredRun) -> Calibration:
    samples, host_ms, drafted = _measurements(run.history, run.spans)
    if len(samples) < FEWEST_STEPS:
        raise BadInput(
            f"{run.name} has {len(samples)} timed steps, and a fit needs at least "
            f"{FEWEST_STEPS}; make a run that has them with `stepdeck run calibration`"
        )
    fit = fit_steps(samples)
    terms, unidentified = fit.terms | {"gap_ms": _usual_host_ms(host_ms)}, dict(fit.unidentified)
    if not host_ms:
        unidentified["gap_ms"] = "no two steps ran back to back with overlap off"
    if (transit_ms := _transit_ms(run)) is None:
        unidentified["transit_ms"] = "the run has no client's timings"
    terms["transit_ms"] = max(0.0, transit_ms or 0.0)
    largest = dict(zip(FITTED, samples.amounts.max(axis=0), strict=True))
    cost = {
        name: float(f"{value:.5g}") if value * largest.get(name, 1) > _NEGLIGIBLE_MS else 0.0
        for name, value in terms.items()
    }
    if not cost["base_ms"] and not (cost["decode_ms"] and cost["prefill_token_ms"]):
        cost["base_ms"] = _NEGLIGIBLE_MS  # the simulator needs every step to take some time
    if drafted:
        decodes = samples.amounts[:, FITTED.index("decode_ms")].sum()
        cost["draft_acceptance"] = round(fit_acceptance(drafted), 4)
        cost["draft_share"] = round(sum(step.draft_reqs for step in drafted) / decodes, 4)
    else:
        del cost["draft_token_ms"]
    knee = {"decode_knee": fit.decode_knee}
    notes = []
    if len({(boot.model, boot.device) for boot in run.boots.values()}) > 1:
        notes.append("the run used more than one model or device, and the fit is a blend of them")
    if (miss := fit.errors["all"].median) > _POOR_FIT:
        notes.append(
            f"half of the steps are off by more than {percent(miss)}: other work may have shared "
            "the machine, so calibrate again while it is quiet"
        )
    model = CostModel.parse(cost | knee | _sizes(run))
    return Calibration(
        run_id=run.run_id,
        simulated=run.record.simulated,
        model=run.record.model,
        device=run.record.device,
        cost=model.model_dump(exclude_unset=True),
        steps=len(samples),
        unidentified=unidentified,
        errors=fit.errors,
        notes=notes,
        draft_tokens=max((ceil_div(s.draft_tokens, s.draft_reqs) for s in drafted), default=0),
    )


def _pages(history: History, spans: list[Range]) -> Iterator[tuple[str, list[StepEvent]]]:
    """Stretches of consecutive steps, each with its boot's id."""
    starts = [
        (span, first)
        for span in spans
        for first in range(span.first_seq, span.last_seq + 1, _PAGE_EVENTS)
    ]
    for span, first in starts[:: max(1, math.ceil(len(starts) * _PAGE_EVENTS / MOST_EVENTS))]:
        page = Range(span.boot_id, first, min(span.last_seq, first + _PAGE_EVENTS - 1))
        yield span.boot_id, list(history.events.steps([page]))


def _measurements(
    history: History, spans: list[Range]
) -> tuple[StepSamples, list[float], list[StepEvent]]:
    """Each step's work and time, the host's time between steps that ran back to back, and the steps
    that had drafts."""
    policies: dict[tuple[str, int], dict[str, Any] | None] = {}
    amounts, times_ms, host_ms, drafted = [], [], [], []
    for boot_id, steps in _pages(history, spans):
        previous: dict[int, StepEvent] = {}
        for step in steps:
            before, previous[step.replica] = previous.get(step.replica), step
            time_ms = step.execute_ms or step.duration_ms  # an imported log has only the second
            # Without execute_ms, the step's duration is only an estimate.
            if (
                step.execute_ms is None
                or time_ms <= 0
                or not (step.decode_reqs or step.prefill_tokens)
            ):
                continue
            amounts.append(StepWork.of_event(step))
            times_ms.append(time_ms)
            if step.draft_reqs:
                drafted.append(step)
            if (key := (boot_id, step.policy_version)) not in policies:
                policies[key] = history.events.policy_at(boot_id, step.seq)
            hidden = (policies[key] or {}).get("overlap", True)
            # A step with decodes had work waiting when the one before it ended.
            if before and before.step + 1 == step.step and step.decode_reqs and not hidden:
                host_ms.append((step.time - before.time) * 1000 - time_ms)
    return StepSamples.of(amounts, times_ms), host_ms, drafted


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
