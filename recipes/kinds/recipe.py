"""Runs a recipe: each trial is stored as it ends."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from engine_bridge.protocol.errors import BadInput, Busy
from engine_bridge.protocol.gpus import is_gpu
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel, load_cost
from recipes.judge.result import differences
from recipes.judge.trial import check_lengths
from recipes.load.schema import Cell, PromptsCell, Recipe, TraceCell
from recipes.load.workloads.calls import OnFraction
from recipes.load.workloads.limits import check_run_size
from recipes.load.workloads.load import synthetic_requests
from recipes.results.notes import Note
from recipes.results.runs import RunResult
from recipes.runner.lifecycle import ActiveRun
from recipes.runner.loads import Loads, with_runs_pinned
from recipes.runner.progress import ProgressReporter
from recipes.runner.storing import TrialRecord
from recipes.runner.suiting import adapted
from recipes.runner.testbed import RunConfig, ServerInfo, Testbed
from recipes.runner.testbeds import Testbeds, with_recipes_terms
from recipes.runner.traits import Traits, changed_traits, engine_traits
from recipes.runner.trials import MOST_REQUESTS_IN_PARALLEL, PlannedTrial, run_trials, trial_order
from recipes.stored import RESUMABLE_KINDS, RunContext, StoredRun
from storage.db.records import RunKind
from storage.history import History

_REMEDY = "put that back, or start a new run"
_BASELINE_IS_FIXED = (
    "--until-settled does not apply with --baseline, whose repeats are fixed; run both with more"
)


def run_recipe(
    recipe: Recipe,
    history: History,
    config: RunConfig,
    progress: ProgressReporter | None = None,
    baseline: RunResult | None = None,
    only: Sequence[str] = (),
    kind: RunKind = "recipe",
    also_measure: Sequence[str] = (),
) -> RunResult:
    """Run a recipe and store it. With a `baseline`, each arm is compared with that result and not
    with the first arm. `only` has globs that pick cells. `tune` and `capacity` give their
    `kind`."""
    if baseline and config.until_settled:
        raise BadInput(_BASELINE_IS_FIXED)
    whole, notes = len(recipe.cells), []
    if only and len((recipe := recipe.only(only)).cells) < whole:
        notes.append(f"--cell picked {len(recipe.cells)} of {whole} cells; no other is judged")
    cells = [with_runs_pinned(cell, history) for cell in recipe.cells]
    cost = config.cost  # a GPU's costs depend on each arm's model, so its testbed works them out
    if config.simulate and not (cost or is_gpu(config.simulate)):
        cost = with_recipes_terms(load_cost(config.simulate), recipe, notes)
    context = RunContext(
        url=config.url,
        simulate=config.simulate,
        cost=cost.model_dump() if cost else None,
        engine=config.engine.model_dump(mode="json", exclude_unset=True),
        flags=config.flags,
        notes=list(map(Note, notes)),
        also_measure=[*also_measure, *recipe.named_metrics],
    )
    recipe = recipe.model_copy(update={"cells": cells})
    run = ActiveRun(kind, history, context, progress or ProgressReporter())
    return run.carry_out(partial(_RecipeWork(recipe, run, config).do, baseline))


def resume_run(
    run: int | str,
    history: History,
    config: RunConfig,
    progress: ProgressReporter | None = None,
) -> RunResult:
    """Runs the trials that are missing or were invalid, on the run's own engine and policy.

    Only the keys are taken from `config`, `until_settled`, and its `url` if the server has moved.
    """
    stored = StoredRun(history, run)
    kind, context = stored.record.kind, stored.context
    if not stored.has_trials:
        raise BadInput(f"run {stored.run_id} is a {kind}; only a recipe's can be resumed")
    if kind not in RESUMABLE_KINDS:
        raise BadInput(f"run {stored.run_id} cannot be resumed; run `{stored.record.name}` again")
    if config.until_settled and not stored.can_add_repeats:
        fixed = f"a run of `{kind}` cannot run on; run `{kind}` again, with more --repeats or load"
        raise BadInput(_BASELINE_IS_FIXED if context.earlier else fixed)
    if config.url and not context.url:
        raise BadInput(f"run {stored.run_id} did not use --url, so it cannot be resumed with one")
    context.url = config.url or context.url
    config = replace(
        config,
        url=context.url,
        simulate=context.simulate,
        engine=EngineOptions.parse(context.engine),
        flags=context.flags,
        policy=Policy.reported(stored.record.policy or {}),
    )
    active = ActiveRun(kind, history, context, progress or ProgressReporter())
    work = _RecipeWork(stored.recipe, active, config)
    return active.carry_out(work.do) if work.take_over(stored) else stored.result()


class _RecipeWork:
    def __init__(self, recipe: Recipe, run: ActiveRun, config: RunConfig) -> None:
        self._recipe = recipe
        self._run = run
        self._context = run.context
        self._progress = run.progress
        self._until_settled = config.until_settled
        cost = None if run.context.cost is None else CostModel.parse(run.context.cost)
        self._testbeds = Testbeds(recipe, config, cost, run.progress, run.store_switch)
        self._resumed: StoredRun | None = None
        self._loads = Loads(None, run.history)
        self._largest_load = 0  # in requests
        self._warm: list[Testbed] = []

    def take_over(self, run: StoredRun) -> bool:
        """Continue a stored run. False if there is nothing left to do."""
        self._run.trials = {
            (trial.cell, trial.arm, trial.repeat): trial
            for trial in run.trials()
            if trial.valid or trial.expected_invalid
        }
        runs_on = self._until_settled and run.result().run_on_repeats
        if run.record.state == "finished" and not (self._trials_left() or runs_on):
            return False
        if run.record.state == "running":
            raise Busy(f"run {run.run_id} is still being run by another process")
        self._resumed = run
        return True

    def do(self, baseline: RunResult | None = None) -> None:
        with self._testbeds:
            self._prepare(baseline)
            self._run_trials()
            while self._until_settled and self._run.add_round():
                self._run_trials()

    def _prepare(self, baseline: RunResult | None) -> None:
        """Check every policy and read every file, so that a mistake shows before any trial."""
        if self._recipe.depends_on_engine:
            first = self._testbed(self._recipe.baseline_arm)
            self._recipe, notes = adapted(self._recipe, first, self._progress)
            self._run.note(notes)
        recipe, context = self._recipe, self._context
        identities: list[ServerInfo] = []
        for arm in reversed(recipe.arms):  # so that the first arm's engine is the one left running
            testbed = self._testbed(arm)
            for cell in recipe.cells:
                testbed.check(self._policy(cell, arm), recipe.changes(cell, arm))
            identities.insert(0, testbed.identity)
        limit = min((i.max_model_len for i in identities if i.max_model_len), default=None)
        self._loads = Loads(limit, self._run.history)
        if not self._resumed:
            context.repeats = recipe.repeats_for(all(each.deterministic for each in identities))
        digests = self._check_loads()
        traits = {arm: each.traits for arm, each in zip(recipe.arms, identities, strict=True)}
        if self._resumed:
            self._resume(self._resumed, traits, digests, identities[0].model)
        else:
            context.traits, context.digests = traits, digests
            self._create(identities, baseline)

    def _check_loads(self) -> dict[str, str]:
        """Check each cell's load, and return a digest of each input file. The loads are not kept,
        since together they might not fit in memory."""
        recipe, digests, requests = self._recipe, {}, 0
        trials = len(recipe.arms) * self._context.repeats
        for place, cell in enumerate(recipe.cells, 1):
            self._progress.announce("Preparing the requests")
            if isinstance(cell, TraceCell | PromptsCell):
                load = self._loads.of(cell, recipe.seed)
                self._run.note([load.reading, *(f"{cell.name}: {note}" for note in load.notes)])
                digests[cell.name] = load.source.digest() if load.source else ""
                own = load.requests
            else:
                own = synthetic_requests(cell, recipe.seed)
            requests, self._largest_load = requests + own, max(self._largest_load, own)
            check_run_size(requests * trials, place * trials)
        return digests

    def _resume(
        self, run: StoredRun, traits: dict[str, Traits], digests: dict[str, str], model: str | None
    ) -> None:
        """Take the run over if its servers and files are as they were, or else change nothing."""
        kept = {cell: digests.get(cell) for cell, _, _ in self._run.trials}
        _check_unchanged(run, traits, model, kept)
        self._context.digests = digests
        self._run.resume(run.run_id)

    def _create(self, identities: list[ServerInfo], baseline: RunResult | None) -> None:
        recipe, first = self._recipe, identities[0]
        simulated = any(identity.simulated for identity in identities)
        if baseline:
            if missing := [cell.name for cell in recipe.cells if cell.name not in baseline.cells]:
                raise BadInput(f"the baseline has no cell {missing[0]!r}; run this recipe for one")
            if baseline.simulated != simulated:
                raise BadInput("a simulated run and a real one cannot be each other's baseline")
            self._run.note(differences(baseline, first))
            self._context.earlier = baseline.trials
        self._run.create(recipe, replace(first, simulated=simulated))

    def _trials_left(self) -> list[PlannedTrial]:
        order = trial_order(self._recipe, self._context.repeats)
        return [planned for planned in order if planned.key not in self._run.trials]

    def _run_trials(self) -> None:
        left, progress = self._trials_left(), self._progress
        progress.plan_trials(len(self._run.trials), [planned.cell.name for planned in left])
        small = self._largest_load <= MOST_REQUESTS_IN_PARALLEL
        in_parallel = bool(self._context.simulate) and small
        records = run_trials(left, self._run_trial, progress.advance_trial, in_parallel=in_parallel)
        with closing(records):
            for planned in left:
                testbed = self._begin_trial(planned)
                self._store(next(records))
                self._run.note(testbed.identity.notes)
                progress.end_trial(self._run.result_so_far)

    def _begin_trial(self, planned: PlannedTrial) -> Testbed:
        (cell, arm, repeat), repeats = planned, self._context.repeats
        testbed = self._testbed(arm)
        if self._recipe.warmup and testbed not in self._warm:
            load = self._loads.of(cell, self._recipe.seed)
            testbed.warm_up(load, lambda _: self._progress.announce("Warming up"))
            self._warm.append(testbed)
        count = f", repeat {repeat + 1} of {repeats}" if repeats > 1 else ""
        self._progress.begin_trial(f"{cell.name}, {arm}{count}")
        return testbed

    def _run_trial(self, planned: PlannedTrial, on_fraction: OnFraction) -> TrialRecord:
        """Run one trial. This may be a worker process, so it must not touch the history."""
        cell, arm, _ = planned
        testbed, load = self._testbeds.of(arm), self._loads.of(cell, self._recipe.seed)
        policy, also = self._policy(cell, arm), self._context.also_measure
        return TrialRecord.of(*planned.run(testbed, load, policy, on_fraction, also))

    def _store(self, record: TrialRecord) -> None:
        trial = record.trial
        peers = (self._run.trials.get((trial.cell, arm, trial.repeat)) for arm in self._recipe.arms)
        check_lengths(trial, filter(None, peers))
        self._run.store(record)

    def _testbed(self, arm: str) -> Testbed:
        testbed = self._testbeds.of(arm)
        # A resumed run starts from the policy that the run first found.
        testbed.identity.policy = self._context.found.setdefault(arm, testbed.identity.policy)
        self._run.note(self._testbeds.notes + testbed.identity.notes)
        return testbed

    def _policy(self, cell: Cell, arm: str) -> Policy:
        return self._recipe.policy_for(Policy.reported(self._context.found[arm] or {}), cell, arm)


def _check_unchanged(
    run: StoredRun, traits: dict[str, Traits], model: str | None, digests: dict[str, str | None]
) -> None:
    """Raise BadInput if a server or an input file has changed since the run began. `traits` are by
    arm, and `digests` by cell, for cells with trials to keep."""
    for arm, then in (run.context.traits or _traits_of_first_boot(run)).items():
        if changes := changed_traits(then, traits[arm]):
            raise BadInput(f"run {run.run_id} began on another engine: {changes}; {_REMEDY}")
    if run.record.model != model:
        raise BadInput(f"run {run.run_id} began on {run.record.model}, not {model}; {_REMEDY}")
    for cell, digest in digests.items():
        if run.context.digests.get(cell, digest) != digest:
            raise BadInput(
                f"the file of cell {cell!r} has changed since run {run.run_id} began; {_REMEDY}"
            )


def _traits_of_first_boot(run: StoredRun) -> dict[str, Traits]:
    """Each arm's traits for a run stored without any, provided that all arms ran on one engine."""
    status = next((boot.status for boot in run.boots.values() if boot.status), None)
    if status is None or any(arm.url or arm.engine for arm in run.recipe.arms.values()):
        return {}
    return dict.fromkeys(run.recipe.arms, engine_traits(status))
