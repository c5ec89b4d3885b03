"""Runs a recipe: every trial in turn, each stored as it ends."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
from recipes.analysis.trial import measure
from recipes.results.runs import RunResult, Trial
from recipes.runner.loads import Loads, with_runs_pinned
from recipes.runner.progress import Cancelled, ProgressReporter
from recipes.runner.storing import finish_run, store_trial
from recipes.runner.testbed import Identity, RunConfig, Testbed
from recipes.runner.testbeds import Testbeds, with_recipes_terms
from recipes.runner.traits import Traits, changed_traits, engine_traits
from recipes.schema import Cell, PromptsCell, Recipe, TraceCell
from recipes.stored import RunContext, StoredRun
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
        policy=Policy.parse(stored.record.policy or {}),
    )
    resumed = _Run(stored.recipe, history, config, context, progress or ProgressReporter())
    return resumed.execute(None) if resumed.take_over(stored) else stored.result()


def trial_order(recipe: Recipe, repeats: int) -> Iterator[tuple[Cell, str, int]]:
    """A cell's arms run back to back, in reverse every other repeat, so that drift cancels."""
    for repeat in range(repeats):
        for cell in recipe.cells:
            for arm in reversed(recipe.arms) if repeat % 2 else recipe.arms:
                yield cell, arm, repeat


def _traits_of_first_boot(run: StoredRun) -> dict[str, Traits]:
    """For a run that was stored with no traits, if all of its arms ran on one engine."""
    status = next((boot.status for boot in run.boots.values() if boot.status), None)
    if status is None or any(arm.url or arm.engine for arm in run.recipe.arms.values()):
        return {}
    return dict.fromkeys(run.recipe.arms, engine_traits(status))


@contextmanager
def _no_full_collections() -> Iterator[None]:
    """A trial keeps nearly all that it allocates, so a full garbage collection frees little. Such
    collections slow a simulation by a tenth, and in real time show as a gap in every stream."""
    usual = gc.get_threshold()
    gc.set_threshold(*usual[:2], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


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
                requests += load.requests
            else:
                requests += synthetic_requests(cell, recipe.seed)
            check_run_size(requests * trials, place * trials)
        return digests

    def _resume(
        self, run: StoredRun, traits: dict[str, Traits], digests: dict[str, str], model: str | None
    ) -> None:
        """Take the run over if its servers and files are as they were, or else change nothing."""
        context, again = self._context, "put that back, or start a new run"
        for arm, then in (context.traits or _traits_of_first_boot(run)).items():
            if changes := changed_traits(then, traits[arm]):
                raise BadInput(f"run {run.run_id} began on another engine: {changes}; {again}")
        if run.record.model != model:
            raise BadInput(f"run {run.run_id} began on {run.record.model}, not {model}; {again}")
        for cell in {cell for cell, _, _ in self._trials}:
            if context.digests.get(cell, digests.get(cell)) != digests.get(cell):
                raise BadInput(
                    f"the file of cell {cell!r} has changed since run {run.run_id} began; {again}"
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

    def _trials_left(self) -> list[tuple[Cell, str, int]]:
        order = trial_order(self._recipe, self._context.repeats)
        return [(cell, arm, n) for cell, arm, n in order if (cell.name, arm, n) not in self._trials]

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
        left = self._trials_left()
        self._progress.plan_trials(len(self._trials), [cell.name for cell, _, _ in left])
        for cell, arm, repeat in left:
            with _no_full_collections():
                self._run_trial(cell, arm, repeat)
            self._progress.end_trial(self._partial_result)

    def _run_trial(self, cell: Cell, arm: str, repeat: int) -> None:
        recipe, repeats = self._recipe, self._context.repeats
        testbed, load = self._testbed(arm), self._loads.of(cell, recipe.seed)
        if recipe.warmup and testbed not in self._warm:
            testbed.warm_up(load, lambda _: self._progress.announce("Warming up"))
            self._warm.append(testbed)
        count = f", repeat {repeat + 1} of {repeats}" if repeats > 1 else ""
        self._progress.begin_trial(f"{cell.name}, {arm}{count}")
        policy, key = self._policy(cell, arm), f"{cell.name} {arm} {repeat}"
        observed = testbed.run_trial(load, policy, key, self._progress.advance_trial)
        trial = measure(
            observed,
            arm=arm,
            repeat=repeat,
            seed=load.seed,
            deterministic=testbed.identity.deterministic,
            others=filter(None, (self._trials.get((cell.name, a, repeat)) for a in recipe.arms)),
        )
        store_trial(self._history, self._run_id, trial, observed)
        self._trials[cell.name, arm, repeat] = trial
        self._note(testbed.identity.notes)

    def _testbed(self, arm: str) -> Testbed:
        testbed = self._testbeds.of(arm)
        # A resumed run starts from the policy that the run first found.
        testbed.identity.policy = self._context.found.setdefault(arm, testbed.identity.policy)
        self._note(self._testbeds.notes + testbed.identity.notes)
        return testbed

    def _policy(self, cell: Cell, arm: str) -> Policy:
        return self._recipe.policy_for(Policy.parse(self._context.found[arm] or {}), cell, arm)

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
