"""Orders a recipe's trials and runs them: one at a time, or in parallel if simulated."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from multiprocessing import RawArray
from typing import NamedTuple

from engine_bridge.protocol.policy import Policy
from engine_bridge.support.garbage import no_full_collections
from recipes.judge.observation import Observation
from recipes.judge.trial import measure
from recipes.load.schema import Cell, Recipe
from recipes.load.workloads.calls import OnFraction
from recipes.load.workloads.load import Load
from recipes.results.runs import Trial
from recipes.runner.parallel import in_worker, parallel_map
from recipes.runner.storing import TrialRecord
from recipes.runner.testbed import Testbed

_MOST_WORKERS = 3  # the one process that stores their trials keeps up with no more
MOST_REQUESTS_IN_PARALLEL = 50_000  # of one trial: several larger ones may not fit in memory


class PlannedTrial(NamedTuple):
    cell: Cell
    arm: str
    repeat: int

    @property
    def key(self) -> tuple[str, str, int]:
        return self.cell.name, self.arm, self.repeat

    def run(
        self,
        testbed: Testbed,
        load: Load,
        policy: Policy,
        on_fraction: OnFraction,
        also_measure: Sequence[str] = (),
    ) -> tuple[Trial, Observation]:
        observed = testbed.run_trial(load, policy, " ".join(map(str, self.key)), on_fraction)
        exact = testbed.identity.deterministic
        trial = measure(
            observed,
            arm=self.arm,
            repeat=self.repeat,
            seed=load.seed,
            deterministic=exact,
            also=also_measure,
        )
        return trial, observed


def trial_order(recipe: Recipe, repeats: int) -> Iterator[PlannedTrial]:
    """A cell's arms run back to back, in reverse every other repeat, so that drift cancels."""
    for repeat in range(repeats):
        for cell in recipe.cells:
            for arm in reversed(recipe.arms) if repeat % 2 else recipe.arms:
                yield PlannedTrial(cell, arm, repeat)


def run_trials(
    planned: Sequence[PlannedTrial],
    run: Callable[[PlannedTrial, OnFraction], TrialRecord],
    on_fraction: OnFraction,
    *,
    in_parallel: bool,
) -> Generator[TrialRecord, None, None]:
    """Each trial's record, in order. `on_fraction` hears of the trial that is next to come."""
    fractions, done = RawArray("d", len(planned)), 0  # shared with the workers

    def work(place: int) -> TrialRecord:
        note = partial(fractions.__setitem__, place) if in_worker() else on_fraction
        with no_full_collections():
            return run(planned[place], note)

    def report() -> None:
        on_fraction(fractions[done])

    workers = _MOST_WORKERS if in_parallel else 1
    with closing(parallel_map(work, range(len(planned)), report, workers)) as records:
        while done < len(planned):
            yield next(records)
            done += 1
