"""Runs recorded traffic as it was served and with a change, and stores both as a run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import pairwise
from multiprocessing.sharedctypes import RawArray
from typing import Any, NamedTuple

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import SHARE_KEYS, Policy, spell_assignments
from engine_bridge.scheduling.routing import Routing
from engine_bridge.simulator.cost import CostModel
from engine_bridge.support.display import counted, elapsed, percent
from engine_bridge.support.garbage import no_full_collections
from recipes.judge.trial import measure
from recipes.kinds.replay.changes import Change, Deployment, check_answerable, policy_found
from recipes.kinds.replay.fidelity import fidelity
from recipes.kinds.replay.figures import hit_rate, largest_tenant, others_ttft
from recipes.kinds.tuning.calibration import calibrate
from recipes.kinds.tuning.costing import VITAL_TERMS
from recipes.kinds.tuning.recorded import (
    AS_THE_ENGINE_SEES,
    MOST_EVENTS,
    Recorded,
    read_recorded,
    replayable,
)
from recipes.load.schema import Recipe, TraceCell
from recipes.results.notes import Note, WarningNote, as_note
from recipes.results.replay import ReplayedArm, ReplaySummary
from recipes.results.runs import CURRENT_ARM, RunResult
from recipes.results.tuning import Calibration
from recipes.runner.lifecycle import ActiveRun
from recipes.runner.parallel import in_worker, parallel_map
from recipes.runner.progress import ProgressReporter
from recipes.runner.storing import TrialRecord
from recipes.runner.traits import replica_pool_tokens
from recipes.runner.virtual_testbed import VirtualTestbed
from recipes.stored import RunContext, StoredRun
from storage.history import History

_CLEAR_S = 1e-3  # keeps a switch's own event out of the periods beside it
_STICKY = 0.9  # of the hits that one cache for all would have had, if a balancer keeps sessions
# A flood's own requests set the overall TTFT, so fair shares are judged by the others' too.
_OF_FAIR_SHARES = (
    *("others_ttft_p50_ms", "others_ttft_p99_ms"),
    *("ttft_p99_ms", "itl_p99_ms", "output_tokens_per_s"),
)


class _Setup(NamedTuple):
    policy: Policy
    replicas: int
    kv_tokens: int
    routing: Routing | None


class _Job(NamedTuple):
    traffic: Recorded
    arm: str
    setup: _Setup


class _Simulated(NamedTuple):
    record: TrialRecord
    figures: ReplayedArm


@no_full_collections()
def run_replay(
    source: str,
    change: Mapping[str, Any],
    history: History,
    progress: ProgressReporter,
    decide_by: Sequence[str] = (),
) -> RunResult:
    """Simulate `source`, a recording or a range of one, with and without `change`. No engine is
    called."""
    tried = Change.of(change)
    run = replayable(asked := StoredRun.recorded(history, source))
    found = policy_found(run)
    progress.announce(f"Reading {run.name}")
    recorded = read_recorded(run)
    pool = replica_pool_tokens(recorded.status)
    was = Deployment.model_construct(kv_tokens=pool, replicas=recorded.replicas)
    check_answerable(tried, found, was, recorded, run)
    progress.announce("Fitting a cost model")
    fit = _fit(run)
    cost = CostModel.parse(fit.cost | AS_THE_ENGINE_SEES)
    baseline = _Setup(found, recorded.replicas, pool, None)
    changed = _changed(baseline, tried, recorded, run)
    setups = {CURRENT_ARM: baseline, spell_assignments(change, ","): changed}
    if not decide_by and tried.policy.keys() & SHARE_KEYS:
        decide_by = _OF_FAIR_SHARES
    cell = TraceCell(name="replay", run=run.pinned, too_long="clip")
    recipe = _recipe(cell, [*setups][1], tried, decide_by)
    options = EngineOptions(
        simulate=f"run {run.run_id}", replicas=recorded.replicas, draft_tokens=fit.draft_tokens
    )

    def testbed_of(setup: _Setup) -> VirtualTestbed:
        sized = options.model_copy(
            update={"replicas": setup.replicas, "kv_tokens": setup.kv_tokens}
        )
        return VirtualTestbed(cost, sized, setup.policy, setup.routing or "prefix")

    for setup in setups.values():
        testbed_of(setup).check(setup.policy, [])
    notes = [
        _coverage(asked, run, recorded, fit),
        *_caveats(run, fit, recorded, tried, changed),
        *recorded.notes,
    ]
    replay = ReplaySummary(
        requests=len(recorded.conversations), recorded_hit_rate=recorded.hit_rate
    )
    context = RunContext(
        simulate=options.simulate,
        cost=cost.model_dump(),
        engine=options.model_dump(mode="json", exclude_unset=True),
        replayed=run.pinned,
        replay=replay,
        notes=list(map(as_note, notes)),
    )
    active = ActiveRun("replay", history, context, progress)

    jobs = [_Job(recorded, arm, setup) for arm, setup in setups.items()]
    checked, subject = jobs[0], "the current policy"
    if run.switches:  # `current` did not serve all of this traffic, so check a part that one did
        part = _busiest_unswitched(run)
        truth, policy = read_recorded(part), Policy.reported(part.last_policy() or {})
        checked = _Job(truth, CURRENT_ARM, _Setup(policy, truth.replicas, pool, None))
        subject = f"{part.when}, under the policy of that time"
        jobs.insert(0, checked)
    fractions = RawArray("d", len(jobs))  # which the workers fill in

    def simulate(number: int) -> _Simulated:
        def on_fraction(fraction: float) -> None:
            fractions[number] = fraction
            if not in_worker():
                progress.advance_trial(fraction)

        traffic, arm, setup = jobs[number]
        load = traffic.load(cell, routed=setup.routing is not None)
        observed = testbed_of(setup).run_trial(load, setup.policy, arm, on_fraction)
        traffic.leave_out_partial(observed.calls)
        trial = measure(observed, arm=arm, repeat=0, seed=0, deterministic=True, also=decide_by)
        trial.output_hash = None  # a replay's tokens are made up, and anew for another routing
        if any(metric.startswith("others_ttft") for metric in decide_by):
            trial.metrics |= others_ttft(traffic, observed)
        figures = ReplayedArm(
            arm=arm,
            replicas=setup.replicas,
            kv_tokens=setup.kv_tokens,
            routing=setup.routing,
            hit_rate=hit_rate(traffic, observed),
        )
        return _Simulated(TrialRecord.of(trial, observed), figures)

    def simulate_arms() -> None:
        active.create(recipe, replace(testbed_of(baseline).identity, model=run.record.model))
        progress.plan_trials(0, [cell.name] * len(jobs))
        number = 0
        results = parallel_map(
            simulate, range(len(jobs)), lambda: progress.advance_trial(fractions[number])
        )
        with closing(results):
            for number, job in enumerate(jobs):  # noqa: B007
                is_arm = job.traffic is recorded
                progress.begin_trial(f"Simulating {job.arm if is_arm else subject}")
                record, figures = next(results)
                if job is checked:
                    note, context.replay_miss = fidelity(
                        record.trial.metrics, figures.hit_rate, job.traffic
                    )
                    context.notes.insert(1, Note(f"{subject}, simulated against recorded: {note}"))
                if is_arm:
                    active.store(record)
                    replay.arms.append(figures)
                active.save_context()
                progress.end_trial(active.result_so_far)

    return active.carry_out(simulate_arms)


def _changed(baseline: _Setup, change: Change, recorded: Recorded, run: StoredRun) -> _Setup:
    stated = change.deployment
    replicas, routing = stated.replicas or baseline.replicas, stated.routing
    if routing is None and replicas != baseline.replicas:
        routing = _likely_routing(recorded, run)
    policy = baseline.policy.merged(change.policy)
    return _Setup(policy, replicas, stated.kv_tokens or baseline.kv_tokens, routing)


def _likely_routing(recorded: Recorded, run: StoredRun) -> Routing:
    """The routing that is most like the recorded one. Cached tokens alone must stay hits."""
    if recorded.prefixes.is_guessed or recorded.replicas == 1:
        return "prefix"
    if not run.is_fleet:
        return "prefix" if recorded.status.engine == "stepdeck" else "least_loaded"
    nodes = recorded.prefixes.nodes
    is_sticky = sum(n.cached for n in nodes) > _STICKY * sum(n.shared for n in nodes)
    return "prefix" if is_sticky else "least_loaded"


def _recipe(cell: TraceCell, arm: str, change: Change, decide_by: Sequence[str]) -> Recipe:
    engine = change.deployment.model_dump(exclude={"routing"}, exclude_none=True)
    arms = {CURRENT_ARM: {}, arm: {"policy": change.policy, "engine": engine}}
    return Recipe.parse(
        {"name": f"ab {arm} --replay", "cells": [cell], "arms": arms, "decide_by": [*decide_by]}
    )


def _busiest_unswitched(run: StoredRun) -> StoredRun:
    """The period between switches that has the most prompt tokens."""
    start, end = run.unix_times
    times = [start, *sorted(switch.unix_time for switch in run.switches), end]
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


def _coverage(asked: StoredRun, run: StoredRun, recorded: Recorded, fit: Calibration) -> str:
    where = f" on {len(run.servers):,} servers" if run.is_fleet else ""
    covered = (
        f"the {counted(len(recorded.conversations), 'request')} of run {run.run_id}{where} from "
        f"{run.when}, on costs fitted to {fit.steps:,} of its steps. Nothing was sent"
    )
    if run is asked:
        return f"simulated: {covered}"
    part, whole = (end - start for start, end in (run.unix_times, asked.unix_times))
    return WarningNote.of(
        f"this covers only the end of {asked.name}, the last {elapsed(part)} of {elapsed(whole)} "
        f"({percent(part / whole)}); a range is replayed whole, up to {MOST_EVENTS:,} events. "
        f"Simulated: {covered}"
    )


def _caveats(
    run: StoredRun, fit: Calibration, recorded: Recorded, change: Change, changed: _Setup
) -> Iterator[str]:
    for term in sorted(fit.unidentified.keys() & VITAL_TERMS):
        yield WarningNote.of(f"the steps cannot tell {term}: {fit.unidentified[term]}")
    yield from fit.notes
    if run.switches:
        yield "the policy was switched within the range, and `current` is the last one"
    if recorded.prefixes.is_guessed and recorded.hit_rate:
        yield "the server recorded no prefixes, so each request shares just its cached tokens"
    if changed.routing and not change.deployment.routing and changed.replicas > 1:
        yield f"the {changed.replicas:,} replicas are taken to have routing={changed.routing}"
    if changed.kv_tokens > replica_pool_tokens(recorded.status):
        yield "a replay does not check that the device has memory for the larger pool"
    if change.policy.keys() & SHARE_KEYS:
        largest = largest_tenant(recorded) or "the one with no user"
        yield f"the flood is taken to be the tenant that had most tokens computed: {largest}"
    try:
        recorded.status.check(changed.policy)
    except BadInput as refusal:
        yield WarningNote.of(f"the recorded engine would refuse this change: {refusal}")
