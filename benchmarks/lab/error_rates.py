"""1,000 seeded simulated comparisons of each kind, with 1% noise and the default repeats.

Goals: an arm against itself is called different at most 7% of the time, and a true change of 5% is
found at least 95% of the time.
"""

import sys

from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel
from recipes.analysis.result import build_result
from recipes.runner.simulation import Simulation
from recipes.schema import Recipe

COMPARISONS = 1000
METRIC = "output_tokens_per_s"
STEP_MS = {"first": 10.0, "again": 10.0, "slower": 10.5}
CELL = {"kind": "closed", "prompt_tokens": 8, "output_tokens": 4, "count": 1}


def main() -> bool:
    recipe = Recipe.parse({"arms": {arm: {} for arm in STEP_MS}, "cells": [CELL]})
    rest = {"decode_ms": 0, "prefill_base_ms": 0, "prefill_token_ms": 0, "kv_tokens": 16}
    simulations = {
        arm: Simulation(CostModel.parse(rest | {"base_ms": step_ms, "noise": 0.01}))
        for arm, step_ms in STEP_MS.items()
    }
    false_alarms = finds = 0
    for seed in range(COMPARISONS):
        trials = [
            simulation.trial(recipe.cells[0], Policy(), seed, arm, repeat)
            for arm, simulation in simulations.items()
            for repeat in range(recipe.repeats_for(deterministic=False))
        ]
        result = build_result(recipe, trials, run_id=None, simulated=True)
        outcomes = {c.arm: c.outcome for c in result.comparisons if c.metric == METRIC}
        false_alarms += outcomes["again"] in ("better", "worse")
        finds += outcomes["slower"] == "worse"
    print(f"an arm against itself called different: {false_alarms / COMPARISONS:.1%}")
    print(f"a true 5% change found: {finds / COMPARISONS:.1%}")
    return false_alarms <= 0.07 * COMPARISONS and finds >= 0.95 * COMPARISONS


if __name__ == "__main__":
    sys.exit(not main())
