"""Runs a recipe: every trial in turn, each stored as it ends."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import msgspec

from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.errors import BadInput, StepdeckError, Unavailable
from engine_bridge.protocol.events import PolicyEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel, load_cost
from recipes.analysis.result import differences
from recipes.analysis.trial import measure
from recipes.results.runs import RunResult, Trial
from recipes.runner.loads import Loads, with_runs_pinned
from recipes.runner.progress import Cancelled, OnProgress, Reporter
from recipes.runner.stored import RunContext, load_result, result_of, store_trial, stored_trials
from recipes.runner.testbed import Identity, Reports, Setup, Testbed
from recipes.runner.testbeds import Testbeds
from recipes.schema import Cell, Recipe
from recipes.workloads.load import Load
from storage.db.records import Run, RunState
from storage.history import History


def run_recipe(
    recipe: Recipe,
    history: History,
    setup: Setup,
    on_progress: OnProgress | None = None,
    cancel: threading.Event | None = None,
    baseline: RunResult | None = None,
) -> RunResult:
    """A cancelled run has the status "interrupted". `baseline` takes the first arm's place."""
    cells = [with_runs_pinned(cell, history) for cell in recipe.cells]
    cost = load_cost(setup.simulate) if setup.simulate else None
    context = RunContext(
        url=setup.url,
        simulate=setup.simulate,
        cost=cost.model_dump() if cost else None,
        engine=setup.engine.model_dump(mode="json", exclude_unset=True),
        flags=setup.flags,
    )
    recipe = recipe.model_copy(update={"cells": cells})
    run = _Run(recipe, history, setup, context, Reporter(on_progress, cancel))
    return run.execute(baseline)


def resume_run(
    run: int | str,
    history: History,
    setup: Setup,
    on_progress: OnProgress | None = None,
    cancel: threading.Event | None = None,
) -> RunResult:
    """Runs the trials that are missing or were invalid, where the run began.

    Only the keys are taken from `setup`, and its `url` if the server has moved.
    """
    stored = history.runs.get(run)
    if stored.kind != "recipe":
        raise BadInput(f"run {stored.run_id} is a {stored.kind}; only a recipe's can be resumed")
    context = msgspec.convert(stored.context, RunContext)
    if setup.url and not context.url:
        raise BadInput(f"run {stored.run_id} did not use --url, so it cannot be resumed with one")
    context.url = setup.url or context.url
    setup = replace(
        setup,
        url=context.url,
        simulate=context.simulate,
        engine=EngineOptions.parse(context.engine),
        flags=context.flags,
        policy=Policy.parse(stored.policy or {}),
    )
    recipe = Recipe.parse(stored.recipe, f"run {stored.run_id}")
    resumed = _Run(recipe, history, setup, context, Reporter(on_progress, cancel))
    if not resumed.take_over(stored):
        return load_result(history, stored.run_id)
    return resumed.execute(None)


def trial_order(recipe: Recipe, repeats: int) -> Iterator[tuple[Cell, str, int]]:
    """A cell's arms run back to back, in reverse every other repeat, so that drift cancels."""
    for repeat in range(repeats):
        for cell in recipe.cells:
            for arm in reversed(recipe.arms) if repeat % 2 else recipe.arms:
                yield cell, arm, repeat


@contextmanager
def _no_full_collections() -> Iterator[None]:
    """A trial keeps nearly all that it allocates. Walking it all slows a simulation by a tenth,
    and in real time shows as a gap in every stream."""
    usual = gc.get_threshold()
    gc.set_threshold(*usual[:2], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


class _Run:
    def __init__(
        self, recipe: Recipe, history: History, setup: Setup, context: RunContext, told: Reporter
    ) -> None:
        self._recipe = recipe
        self._history = history
        self._context = context
        self._told = told
        cost = None if context.cost is None else CostModel.parse(context.cost)
        self._benches = Testbeds(recipe, setup, cost, Reports(told.say, self._store_switch))
        self._run_id = 0  # until it is stored
        self._trials: dict[tuple[str, str, int], Trial] = {}
        self._loads: dict[str, Load] = {}
        self._warm: list[Testbed] = []

    def take_over(self, run: Run) -> bool:
        """False if there is nothing left to do."""
        self._trials = {
            (trial.cell, trial.arm, trial.repeat): trial
            for trial in stored_trials(self._history, run.run_id)
            if trial.valid or trial.expected_invalid
        }
        if run.state == "finished" and not self._trials_left():
            return False
        self._history.runs.resume(run.run_id)
        self._run_id = self._told.run_id = run.run_id
        return True

    def execute(self, baseline: RunResult | None) -> RunResult:
        try:
            with self._benches:
                self._prepare(baseline)
                self._run_trials()
        except Cancelled:
            if not self._run_id:
                raise KeyboardInterrupt from None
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
        """Whatever can be refused is refused here, before the first trial."""
        recipe, context = self._recipe, self._context
        identities: list[Identity] = []
        for arm in reversed(recipe.arms):  # so that the first arm's engine is the one left running
            bench = self._bench(arm)
            for cell in recipe.cells:
                bench.check(recipe.changes(cell, arm))
            identities.insert(0, bench.identity)
        limit = min((i.max_model_len for i in identities if i.max_model_len), default=None)
        loads = Loads(limit, self._history)
        for cell in recipe.cells:
            self._told.say("Preparing the requests")
            load = self._loads[cell.name] = loads.of(cell, recipe.seed)
            self._note([f"{cell.name}: {note}" for note in load.notes])
        if self._run_id:
            if (was := self._history.runs.get(self._run_id).model) != identities[0].model:
                raise BadInput(f"run {self._run_id} began on {was}, not {identities[0].model}")
            return
        context.repeats = recipe.repeats_for(all(each.deterministic for each in identities))
        self._create(identities, baseline)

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
        self._run_id = self._told.run_id = self._history.runs.create(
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

    def _run_trials(self) -> None:
        left = self._trials_left()
        self._told.plan(len(self._trials), [cell.name for cell, _, _ in left])
        for cell, arm, repeat in left:
            with _no_full_collections():
                self._run_trial(cell, arm, repeat)
            self._told.end_trial(self._partial_result)

    def _run_trial(self, cell: Cell, arm: str, repeat: int) -> None:
        repeats = self._context.repeats
        bench, load = self._bench(arm), self._loads[cell.name]
        if self._recipe.warmup and bench not in self._warm:
            bench.warm_up(load, lambda _: self._told.say("Warming up"))
            self._warm.append(bench)
        count = f", repeat {repeat + 1} of {repeats}" if repeats > 1 else ""
        self._told.begin_trial(f"{cell.name}, {arm}{count}")
        changes, key = self._recipe.changes(cell, arm), f"{cell.name} {arm} {repeat}"
        played = bench.play(load, changes, key, self._told.watch)
        trial = measure(
            played.seen,
            arm=arm,
            repeat=repeat,
            seed=load.seed,
            deterministic=bench.identity.deterministic,
            others=self._trials.values(),
        )
        store_trial(self._history, self._run_id, trial, played)
        self._trials[cell.name, arm, repeat] = trial
        self._note(bench.identity.notes)

    def _bench(self, arm: str) -> Testbed:
        """A resumed run's trials start from the policy that the run first found."""
        bench = self._benches.of(arm)
        bench.identity.policy = self._context.found.setdefault(arm, bench.identity.policy)
        self._note(self._benches.notes + bench.identity.notes)
        return bench

    def _store_switch(self, boot: Boot, event: PolicyEvent) -> None:
        if self._run_id:
            self._history.events.store(self._run_id, boot, [event], event.seq - 1)

    def _note(self, notes: list[str]) -> None:
        known = self._context.notes
        if new := [note for note in dict.fromkeys(notes) if note not in known]:
            known += new
            if self._run_id:
                kept = self._history.runs.get(self._run_id).context
                self._history.runs.update(self._run_id, context=kept | {"notes": known})

    def _partial_result(self) -> RunResult:
        return result_of(self._history.runs.get(self._run_id), list(self._trials.values()))

    def _finish(self, state: RunState, cause: str | None) -> RunResult:
        self._history.runs.finish(self._run_id, state=state, note=cause)
        result = load_result(self._history, self._run_id)
        self._history.runs.set_result(self._run_id, {"verdict": result.verdict})
        self._told.finish(result)
        return result
