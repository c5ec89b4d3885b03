"""Simulated trials in memory, for searches that try many policies."""

from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel
from recipes.analysis.result import build_result
from recipes.analysis.trial import measure
from recipes.results.runs import RunResult, Trial
from recipes.runner.loads import Loads
from recipes.runner.run import trial_order
from recipes.runner.virtual_testbed import VirtualTestbed
from recipes.schema import Cell, Recipe
from recipes.schema.recipe import CURRENT_ARM
from recipes.workloads.load import Load
from storage.history import History


class Simulation:
    """Nothing is stored. `history` is only read, for cells that replay a run."""

    def __init__(
        self, cost: CostModel, options: EngineOptions | None = None, history: History | None = None
    ) -> None:
        self._bench = VirtualTestbed(cost, options or EngineOptions(), Policy())
        self._loads = Loads(self._bench.identity.max_model_len, history)
        self._latest: Load | None = None  # a search tries many policies on one cell

    def trial(
        self, cell: Cell, policy: Policy, seed: int = 0, arm: str = CURRENT_ARM, repeat: int = 0
    ) -> Trial:
        """`policy` is used as it is: the cell's own policy table is not merged into it."""
        if self._latest is None or (self._latest.cell, self._latest.seed) != (cell, seed):
            self._latest = self._loads.of(cell, seed)
        noise_key = f"{cell.name} {arm} {repeat}"
        played = self._bench.play(self._latest, [dict(policy)], noise_key, lambda _: None)
        exact = self._bench.identity.deterministic
        return measure(played.seen, arm=arm, repeat=repeat, seed=seed, deterministic=exact)

    def run(self, recipe: Recipe, found: Policy | None = None) -> RunResult:
        """On this simulation's engine options, whatever the recipe's are."""
        repeats = recipe.repeats_for(self._bench.identity.deterministic)
        trials = [
            self.trial(cell, recipe.policy_for(found or Policy(), cell, arm), recipe.seed, arm, n)
            for cell, arm, n in trial_order(recipe, repeats)
        ]
        return build_result(recipe, trials, run_id=None, simulated=True)
