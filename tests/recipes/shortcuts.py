"""Short ways to write and run a recipe."""

from engine_bridge.simulator.cost import load_cost
from recipes.kinds.recipe import run_recipe
from recipes.load.schema import Recipe
from recipes.runner.progress import ProgressReporter
from recipes.runner.simulation import Simulation
from recipes.runner.testbed import RunConfig
from storage.history import History

COST = "rtx5090-qwen35"


def closed(prompt=32, output=4, count=2, **more):
    return {
        "kind": "closed",
        "prompt_tokens": prompt,
        "output_tokens": output,
        "count": count,
    } | more


def rate(qps, count, prompt=32, output=4, **more):
    return closed(prompt, output, count, kind="rate", qps=qps, arrivals="uniform") | more


def inject(background, prompt, **more):
    return {"kind": "inject", "background": background, "prompt_tokens": prompt} | more


def recipe(*cells, **keys):
    return Recipe.parse({"cells": list(cells)} | keys)


def simulate(*cells, cost=None, **keys):
    """In memory. `cost` changes the bundled cost model."""
    return Simulation(load_cost(COST).model_copy(update=cost or {})).run(recipe(*cells, **keys))


def run(folder, chosen, on_progress=None, baseline=None, **config):
    """Through the history in `folder`."""
    with History(folder / "history.db") as history:
        return run_recipe(
            chosen, history, RunConfig(**config), ProgressReporter(on_progress), baseline
        )


def trial_of(result, arm, cell=None):
    return next(t for t in result.trials if t.arm == arm and cell in (None, t.cell))


def compared(result, metric, arm=None, cell=None):
    [found] = [
        c
        for c in result.comparisons
        if c.metric == metric and arm in (None, c.arm) and cell in (None, c.cell)
    ]
    return found


def gates(trial):
    return [problem.gate for problem in trial.problems]
