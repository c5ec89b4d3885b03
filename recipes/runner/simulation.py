"""Simulated trials in memory, for searches that try many policies."""

from collections.abc import Sequence

from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.scheduling.routing import Routing
from engine_bridge.simulator.cost import CostModel
from engine_bridge.support.garbage import no_full_collections
from engine_bridge.telemetry.limits import Limit
from recipes.judge.observation import Observation
from recipes.judge.result import build_result
from recipes.load.schema import Cell, Recipe
from recipes.load.workloads.calls import OnFraction
from recipes.results.runs import CURRENT_ARM, RunResult, Trial
from recipes.runner.early_stop import WatchedLoad
from recipes.runner.loads import Loads
from recipes.runner.progress import ProgressReporter
from recipes.runner.suiting import adapted
from recipes.runner.trials import PlannedTrial, trial_order
from recipes.runner.virtual_testbed import VirtualTestbed


class Simulation:
    """Runs trials and stores nothing. Simulations may share `loads`."""

    def __init__(
        self,
        cost: CostModel,
        options: EngineOptions | None = None,
        loads: Loads | None = None,
        also_measure: Sequence[str] = (),
        routing: Routing = "prefix",
    ) -> None:
        self._also_measure = also_measure
        self._testbed = VirtualTestbed(cost, options or EngineOptions(), Policy(), routing)
        self._loads = loads or Loads(self._testbed.identity.max_model_len, None)

    def trial(
        self,
        cell: Cell,
        policy: Policy,
        seed: int = 0,
        arm: str = CURRENT_ARM,
        repeat: int = 0,
        stop_beyond: Sequence[Limit] | None = None,
    ) -> Trial:
        """Simulate one trial under `policy`; the cell's own policy table is not merged into it.

        Given `stop_beyond`, the trial raises LimitOutOfReach once it cannot meet those limits.
        """
        return self.observe(PlannedTrial(cell, arm, repeat), policy, seed, stop_beyond)[0]

    def observe(
        self,
        planned: PlannedTrial,
        policy: Policy,
        seed: int,
        stop_beyond: Sequence[Limit] | None = None,
        leniency: float = 1.0,
        on_fraction: OnFraction = lambda _: None,
    ) -> tuple[Trial, Observation]:
        """As `trial`, with all that its clients and engines recorded."""
        load = self._loads.of(planned.cell, seed)
        if stop_beyond is not None:
            load = WatchedLoad.of(load, stop_beyond, leniency)
        with no_full_collections():
            return planned.run(self._testbed, load, policy, on_fraction, self._also_measure)

    def run(self, recipe: Recipe, found: Policy | None = None) -> RunResult:
        """Run every trial, on this simulation's engine options and not the recipe's."""
        if recipe.depends_on_engine:
            recipe, _ = adapted(recipe, self._testbed, ProgressReporter())
        self._also_measure = recipe.named_metrics
        repeats = recipe.repeats_for(self._testbed.identity.deterministic)
        found = found or Policy.parse(self._testbed.identity.policy or {})
        trials = [
            self.trial(cell, recipe.policy_for(found, cell, arm), recipe.seed, arm, n)
            for cell, arm, n in trial_order(recipe, repeats)
        ]
        return build_result(recipe, trials, simulated=True)
