"""Runs a recipe: each trial is stored as it ends."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import msgspec

from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.errors import BadInput, Busy, StepdeckError, Unavailable
from engine_bridge.protocol.events import PolicyEvent
from engine_bridge.protocol.gpus import is_gpu
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel, load_cost
from recipes.analysis.result import differences
from recipes.analysis.trial import check_lengths
from recipes.results.runs import RunResult, Trial
from recipes.runner.loads import Loads, with_runs_pinned
from recipes.runner.progress import Cancelled, ProgressReporter
from recipes.runner.resuming import check_unchanged
from recipes.runner.storing import TrialRecord, finish_run, store_trial
from recipes.runner.suiting import suited
from recipes.runner.testbed import Identity, RunConfig, Testbed
from recipes.runner.testbeds import Testbeds, with_recipes_terms
from recipes.runner.traits import Traits
from recipes.runner.trials import MOST_REQUESTS_SIDE_BY_SIDE, PlannedTrial, run_trials, trial_order
from recipes.schema import Cell, PromptsCell, Recipe, TraceCell
from recipes.stored import RunContext, StoredRun
from recipes.workloads.calls import OnFraction
from recipes.workloads.limits import check_run_size
from recipes.workloads.load import synthetic_requests
from storage.db.records import RunState
from storage.history import History

_NO_PARTNERS = (
    "--until-settled does not apply with --baseline, whose repeats are fixed; run both with more"
)


def run_recipe(
    recipe: Recipe,
    history: History,
    config: RunConfig,
    progress: ProgressReporter | None = None,
    baseline: RunResult | None = None,
    only: Sequence[str] = (),
) -> RunResult:
    """With a `baseline`, each arm is compared with that result and not with the first arm. With
    `only`, the cells that those globs pick are run.

    A cancelled run has the status "interrupted", or raises Cancelled if it was not yet stored.
    """
    if baseline and config.until_settled:
        raise BadInput(_NO_PARTNERS)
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
        notes=notes,
    )
    recipe = recipe.model_copy(update={"cells": cells})
    run = _Run(recipe, history, config, context, progress or ProgressReporter())
    return run.execute(baseline)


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
    if (kind := stored.record.kind) != "recipe":
        raise BadInput(f"run {stored.run_id} is a {kind}; only a recipe's can be resumed")
    context = stored.context
    if not context.resumable:
        raise BadInput(f"run {stored.run_id} cannot be resumed; run `{stored.record.name}` again")
    if config.until_settled and not stored.can_run_on:
        raise BadInput(
            _NO_PARTNERS
            if context.earlier
            else "a tuning cannot run on; give `tune` more --repeats"
        )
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
    resumed = _Run(stored.recipe, history, config, context, progress or ProgressReporter())
    return resumed.execute(None) if resumed.take_over(stored) else stored.result()


class _Run:
    def __init__(
        self,
        recipe: Recipe,
        history: History,
        config: RunConfig,
        context: RunContext,
        progress: ProgressReporter,
    ) -> None:
        self._recipe = recipe
        self._history = history
        self._context = context
        self._until_settled = config.until_settled
        self._progress = progress
        cost = None if context.cost is None else CostModel.parse(context.cost)
        self._testbeds = Testbeds(recipe, config, cost, progress, self._store_switch)
        self._run_id = 0  # until it is stored
        self._trials: dict[tuple[str, str, int], Trial] = {}
        self._resumed: StoredRun | None = None
        self._loads = Loads(None, history)
        self._largest_load = 0  # in requests
        self._warm: list[Testbed] = []

    def take_over(self, run: StoredRun) -> bool:
        """Continue a stored run. False if there is nothing left to do."""
        self._trials = {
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

    def execute(self, baseline: RunResult | None) -> RunResult:
        try:
            with self._testbeds:
                self._prepare(baseline)
                self._run_trials()
                while self._until_settled and self._begin_round():
                    self._run_trials()
        except Cancelled:
            if not self._run_id:
                raise
            return self._finish("interrupted", "it was cancelled")
        except BaseException as error:
            if not self._run_id:
                raise
            resumable = isinstance(error, Unavailable | KeyboardInterrupt)
            cause = str(error).partition("\n")[0] or type(error).__name__
            self._finish("interrupted" if resumable else "failed", cause)
            if isinstance(error, StepdeckError):
                hint = f"Its trials so far are kept: `stepdeck run --resume {self._run_id}`"
                raise type(error)(f"{error}\n{hint}") from None
            raise
        return self._finish("finished", None)

    def _prepare(self, baseline: RunResult | None) -> None:
        """Check every policy and read every file, so that a mistake shows before any trial."""
        if self._recipe.depends_on_engine:
            first = self._testbed(self._recipe.baseline_arm)
            self._recipe, notes = suited(self._recipe, first, self._progress)
            self._note(notes)
        recipe, context = self._recipe, self._context
        identities: list[Identity] = []
        for arm in reversed(recipe.arms):  # so that the first arm's engine is the one left running
            testbed = self._testbed(arm)
            for cell in recipe.cells:
                testbed.check(self._policy(cell, arm), recipe.changes(cell, arm))
            identities.insert(0, testbed.identity)
        limit = min((i.max_model_len for i in identities if i.max_model_len), default=None)
        self._loads = Loads(limit, self._history)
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
        """Gives a digest of what each cell reads. No load is kept: all at once might not fit."""
        recipe, digests, requests = self._recipe, {}, 0
        trials = len(recipe.arms) * self._context.repeats
        for place, cell in enumerate(recipe.cells, 1):
            self._progress.announce("Preparing the requests")
            if isinstance(cell, TraceCell | PromptsCell):
                load = self._loads.of(cell, recipe.seed)
                self._note([load.reading, *(f"{cell.name}: {note}" for note in load.notes)])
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
        context = self._context
        check_unchanged(
            run, traits, model, {cell: digests.get(cell) for cell, _, _ in self._trials}
        )
        self._history.runs.resume(run.run_id)
        self._run_id = self._progress.run_id = run.run_id
        self._history.runs.update_context(run.run_id, notes=context.notes, digests=digests)

    def _create(self, identities: list[Identity], baseline: RunResult | None) -> None:
        recipe, first = self._recipe, identities[0]
        simulated = any(identity.simulated for identity in identities)
        if baseline:
            if missing := [cell.name for cell in recipe.cells if cell.name not in baseline.cells]:
                raise BadInput(f"the baseline has no cell {missing[0]!r}; run this recipe for one")
            if baseline.simulated != simulated:
                raise BadInput("a simulated run and a real one cannot be each other's baseline")
            self._note(differences(baseline, first))
            self._context.earlier = baseline.trials
        self._run_id = self._progress.run_id = self._history.runs.create(
            "recipe",
            recipe.name,
            model=first.model,
            device=first.device,
            simulated=simulated,
            url=first.url,
            seed=recipe.seed,
            recipe=recipe.dump(),
            policy=first.policy,
            versions=first.versions,
            context=msgspec.to_builtins(self._context),
        )

    def _trials_left(self) -> list[PlannedTrial]:
        order = trial_order(self._recipe, self._context.repeats)
        return [planned for planned in order if planned.key not in self._trials]

    def _begin_round(self) -> bool:
        """Raise the repeats to the next round's. False if it is settled, or can go no further."""
        context, trials = self._context, list(self._trials.values())
        result = StoredRun(self._history, self._run_id).result_of(trials, round_ended=True)
        if (repeats := result.run_on_repeats) is None:
            return False
        context.planned_repeats = context.planned_repeats or context.repeats
        context.repeats = repeats
        self._history.runs.update_context(
            self._run_id, repeats=repeats, planned_repeats=context.planned_repeats
        )
        return True

    def _run_trials(self) -> None:
        left, progress = self._trials_left(), self._progress
        progress.plan_trials(len(self._trials), [planned.cell.name for planned in left])
        small = self._largest_load <= MOST_REQUESTS_SIDE_BY_SIDE
        side_by_side = bool(self._context.simulate) and small
        records = run_trials(
            left, self._run_trial, progress.advance_trial, side_by_side=side_by_side
        )
        with closing(records):
            for planned in left:
                testbed = self._begin_trial(planned)
                self._store(next(records))
                self._note(testbed.identity.notes)
                progress.end_trial(self._partial_result)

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
        """It may run in another process, so it leaves the history alone."""
        cell, arm, _ = planned
        testbed, load = self._testbeds.of(arm), self._loads.of(cell, self._recipe.seed)
        return TrialRecord.of(*planned.run(testbed, load, self._policy(cell, arm), on_fraction))

    def _store(self, record: TrialRecord) -> None:
        trial = record.trial
        peers = (self._trials.get((trial.cell, arm, trial.repeat)) for arm in self._recipe.arms)
        check_lengths(trial, filter(None, peers))
        store_trial(self._history, self._run_id, record)
        self._trials[trial.cell, trial.arm, trial.repeat] = trial

    def _testbed(self, arm: str) -> Testbed:
        testbed = self._testbeds.of(arm)
        # A resumed run starts from the policy that the run first found.
        testbed.identity.policy = self._context.found.setdefault(arm, testbed.identity.policy)
        self._note(self._testbeds.notes + testbed.identity.notes)
        return testbed

    def _policy(self, cell: Cell, arm: str) -> Policy:
        return self._recipe.policy_for(Policy.reported(self._context.found[arm] or {}), cell, arm)

    def _store_switch(self, boot: Boot, event: PolicyEvent) -> None:
        if self._run_id:
            self._history.events.store(self._run_id, boot, [event], event.seq - 1)

    def _note(self, notes: list[str]) -> None:
        known = self._context.notes
        if new := [note for note in dict.fromkeys(notes) if note not in known]:
            known += new
            if self._run_id:
                self._history.runs.update_context(self._run_id, notes=known)

    def _partial_result(self) -> RunResult:
        return StoredRun(self._history, self._run_id).result_of(list(self._trials.values()))

    def _finish(self, state: RunState, cause: str | None) -> RunResult:
        return finish_run(self._history, self._run_id, state, cause, self._progress)
