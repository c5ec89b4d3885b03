"""Runs recorded traffic under its own policy and under a change, and stores both as a run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy, spell_assignments
from engine_bridge.protocol.status import Status
from engine_bridge.simulator.cost import CostModel
from engine_bridge.support.display import counted, listing, milliseconds, percent
from engine_bridge.telemetry.metrics import METRICS
from engine_bridge.telemetry.window import Metrics
from recipes.judge.trial import measure
from recipes.kinds.tuning.calibration import calibrate
from recipes.kinds.tuning.costing import VITAL_TERMS
from recipes.kinds.tuning.recorded import AS_THE_ENGINE_SEES, MOST_EVENTS, read_recorded, replayable
from recipes.load.schema import Recipe, TraceCell
from recipes.load.workloads.load import Load
from recipes.results.notes import Note, WarningNote, as_note
from recipes.results.runs import RunResult
from recipes.results.tuning import Calibration
from recipes.runner.lifecycle import ActiveRun
from recipes.runner.progress import ProgressReporter
from recipes.runner.storing import TrialRecord
from recipes.runner.virtual_testbed import VirtualTestbed
from recipes.stored import RunContext, StoredRun
from storage.history import History

_MATCHED = ("ttft_p50_ms", "ttft_p99_ms", "itl_p50_ms", "itl_p99_ms", "stall_max_ms")
_POOR_MATCH = 0.25
_CLEAR_S = 1e-3  # keeps a switch's own event out of the periods beside it
_POOR_MAXIMUM = 2  # times. One step sets a maximum, and the host may have paused in it


def run_replay(
    source: str,
    change: Mapping[str, Any],
    history: History,
    progress: ProgressReporter,
    decide_by: Sequence[str] = (),
) -> RunResult:
    """Simulate `source`, a recording or a range of one, with and without `change`. No engine is
    called."""
    run = replayable(asked := StoredRun.recorded(history, source))
    found = Policy.reported(run.current_policy() or {})
    _check_answerable(found, change, run)
    progress.announce(f"Reading {run.name}")
    recorded = read_recorded(run)
    progress.announce("Fitting a cost model")
    fit = _fit(run)
    status, cost = recorded.status, CostModel.parse(fit.cost | AS_THE_ENGINE_SEES)
    cell = TraceCell(name="replay", run=run.pinned, too_long="clip")
    recipe = Recipe.parse({"cells": [cell], "decide_by": list(decide_by)}).against(change)
    recipe = recipe.model_copy(update={"name": f"{recipe.name} --replay"})
    load = Load(cell, recipe.seed, recorded.conversations)
    options = EngineOptions(
        simulate=f"run {run.run_id}", replicas=len(status.replicas), draft_tokens=fit.draft_tokens
    )
    testbed = VirtualTestbed(cost, options, found)
    policies = {arm: recipe.policy_for(found, cell, arm) for arm in recipe.arms}
    for policy in policies.values():
        testbed.check(policy, [])
    notes = [
        f"simulated: the {counted(len(load.conversations), 'request')} of run {run.run_id} from "
        f"{run.when}, on costs fitted to {fit.steps:,} of its steps. Nothing was sent",
        *_caveats(asked, run, fit, status, found.merged(change)),
        *recorded.notes,
    ]
    context = RunContext(
        simulate=options.simulate,
        cost=cost.model_dump(),
        engine=options.model_dump(mode="json", exclude_unset=True),
        replayed=run.pinned,
        notes=list(map(as_note, notes)),
    )
    active = ActiveRun("replay", history, context, progress)

    def check_against(simulated: Metrics, truth: Metrics, subject: str) -> None:
        note, context.replay_miss = _match(simulated, truth)
        context.notes.insert(1, Note(f"{subject}, simulated against recorded: {note}"))
        active.save_context()

    def check_on_one_policy() -> None:
        """`current` did not serve all of this traffic, so a part that one policy did is checked."""
        part = _busiest_unswitched(run)
        truth, policy = read_recorded(part), Policy.reported(part.last_policy() or {})
        its_load = Load(cell, recipe.seed, truth.conversations)
        observed = testbed.run_trial(its_load, policy, recipe.baseline_arm, lambda *_: None)
        truth.leave_out_partial(observed.calls)
        trial = measure(observed, arm="", repeat=0, seed=load.seed, deterministic=True)
        check_against(trial.metrics, truth.metrics, f"{part.when}, under the policy of that time")

    def simulate_arms() -> None:
        active.create(recipe, replace(testbed.identity, model=run.record.model))
        if run.switches:
            check_on_one_policy()
        progress.plan_trials(0, [cell.name] * len(policies))
        for arm, policy in policies.items():
            progress.begin_trial(f"Simulating {arm}")
            observed = testbed.run_trial(load, policy, arm, progress.advance_trial)
            recorded.leave_out_partial(observed.calls)
            trial = measure(
                observed, arm=arm, repeat=0, seed=load.seed, deterministic=True, also=decide_by
            )
            active.store(TrialRecord.of(trial, observed))
            if arm == recipe.baseline_arm and not run.switches:
                check_against(trial.metrics, recorded.metrics, "the current policy")
            progress.end_trial(active.result_so_far)

    return active.carry_out(simulate_arms)


def _check_answerable(found: Policy, change: Mapping[str, Any], run: StoredRun) -> None:
    """Refuse a change that a replay would call no difference whatever it really does."""
    changed = found.merged(change).changes_from(found)
    instead = "test it with a recipe on an idle engine: `stepdeck ab` without --replay"
    if "prefix_caching" in changed:
        raise BadInput(
            "a replay cannot test prefix_caching, since it sends only the prompt tokens that were "
            f"computed, with no shared prefixes; {instead}"
        )
    if "overlap" in changed and found.overlap:
        raise BadInput(
            "a replay cannot test overlap=off, since async scheduling hid the host's time between "
            f"steps from the recording; {instead}"
        )
    if not changed:
        raise BadInput(
            f"{spell_assignments(change)} was already in force at the end of {run.name}; name "
            "another change, or a range that ends before it was set"
        )


def _busiest_unswitched(run: StoredRun) -> StoredRun:
    """The period between switches that has the most prompt tokens."""
    start, end = run.unix_times
    times = [start, *(switch.unix_time for switch in run.switches), end]
    periods = [run.enclosed((a + _CLEAR_S, b - _CLEAR_S)) for a, b in pairwise(times) if a < b]
    return max(
        (period for period in periods if period.part),
        key=lambda period: period.windows.of_steps.sums.prefill_tokens,
        default=run,
    )


def _fit(run: StoredRun) -> Calibration:
    """A cost model fitted to the range's steps, or to the whole run's if those are too few."""
    if run.is_period:
        with suppress(BadInput):
            if not (fit := calibrate(run)).unidentified.keys() & VITAL_TERMS:
                return fit
    return calibrate(run.at_any_time())


def _caveats(
    asked: StoredRun, run: StoredRun, fit: Calibration, status: Status, changed: Policy
) -> Iterator[str]:
    if run is not asked:
        yield (
            f"that is only the end of {asked.name}, as a replay takes at most {MOST_EVENTS:,} "
            "events in a row; name a range for another part"
        )
    for term in sorted(fit.unidentified.keys() & VITAL_TERMS):
        yield WarningNote.of(f"the steps cannot tell {term}: {fit.unidentified[term]}")
    yield from fit.notes
    if run.switches:
        yield "the policy was switched within the range, and `current` is the last one"
    try:
        status.check(changed)
    except BadInput as refusal:
        yield WarningNote.of(f"the recorded engine would refuse this change: {refusal}")


def _match(simulated: Metrics, recorded: Metrics) -> tuple[str, str]:
    """How near a simulation comes to what happened, and why that is too far for advice, if so."""
    parts, poor = [], []
    for metric in map(METRICS.__getitem__, _MATCHED):
        if not (real := recorded[metric.name]):
            continue
        ours = simulated[metric.name] or 0.0
        times = f"{milliseconds(ours)} against {milliseconds(real)}"
        parts.append(f"{metric.label} {times} ({percent(ours / real - 1, signed=True)})")
        # Where in a step a request arrives is chance, and moves its TTFT by up to that step.
        chance_ms = recorded["itl_p50_ms"] or 0 if metric.family == "ttft" else 0
        is_poor = abs(ours - real) > max(_POOR_MATCH * real, chance_ms)
        if metric.quantile == 1:
            is_poor = max(ours, real) > _POOR_MAXIMUM * min(ours, real)
        if is_poor:
            poor.append(f"{metric.label} {milliseconds(ours)} for a recorded {milliseconds(real)}")
    miss = (
        f"the simulation does not reproduce the recording. It gives {listing(poor)}. Test the "
        "change with --live, or replay another range"
    )
    return ", ".join(parts) or "no latency was recorded", miss if poor else ""
