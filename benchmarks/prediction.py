"""How well a calibrated simulator predicts the real model on workloads that it has not seen.

Each round calibrates on the bundled `calibration` recipe, then runs two other workloads under three
policies. A machine's speed drifts, so a round's predictions meet only that round's measurements.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from engine_bridge.client.launch import LocalEngine
from engine_bridge.protocol.options import DEFAULT_MODEL, EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel
from recipes.kinds.recipe import run_recipe
from recipes.kinds.tuning.calibration import calibrate
from recipes.load.schema import Recipe, load_recipe
from recipes.runner.simulation import Simulation
from recipes.runner.testbed import RunConfig
from recipes.stored import StoredRun
from storage.history import History

TARGETS = {"output_tokens_per_s": 0.10, "ttft_p50_ms": 0.15, "itl_p50_ms": 0.15}
WORKLOADS = {
    "repeats": 1,
    "arms": {
        "default": {},
        "chunk 64": {"chunk": 64},
        "share 0.6": {"chunk": 256, "prefill_compute_share": 0.6},
    },
    # Each has more than two waves of requests, or its median TTFT would fall between the first
    # wave, which queues, and the second, which does not.
    "cells": [
        {"name": "chat", "kind": "closed", "concurrency": 8, "count": 32}
        | {"prompt_tokens": 128, "output_tokens": 64},
        {"name": "documents", "kind": "closed", "concurrency": 3, "count": 9}
        | {"prompt_tokens": 640, "output_tokens": 48},
    ],
}


def measure(model: str, rounds: int, db: Path) -> dict[tuple[str, str], dict[str, list[float]]]:
    """For each workload and policy, each round's predicted figure over its measured one, less 1."""
    calibration = load_recipe("calibration")
    recipe = Recipe.parse(WORKLOADS)
    errors: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with History(db) as history, LocalEngine(EngineOptions(model=model), Policy()) as engine:
        config = RunConfig(url=engine.url)
        for _ in range(rounds):
            fit = calibrate(
                StoredRun(history, run_recipe(calibration, history, config).run_id or 0)
            )
            print(fit.cost, f"prompt steps' median error {fit.error.median:.1%}", flush=True)
            predicted = Simulation(CostModel.parse(fit.cost)).run(recipe).trials
            for guess, real in zip(
                predicted, run_recipe(recipe, history, config).trials, strict=True
            ):
                for metric in TARGETS:
                    ratio = (guess.metrics[metric] or 0) / (real.metrics[metric] or 1)
                    errors[real.cell, real.arm][metric].append(ratio - 1)
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--db", type=Path, help="keep the runs in this history")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        errors = measure(arguments.model, arguments.rounds, arguments.db or Path(folder, "runs.db"))
    print(f"\nmedian error (lowest, highest)  {''.join(f'{metric:>26}' for metric in TARGETS)}")
    met = True
    for (cell, arm), found in errors.items():
        figures = [f"{median(e):+.1%} ({min(e):+.0%}, {max(e):+.0%})" for e in found.values()]
        print(f"{cell:<12}{arm:<20}{''.join(f'{figure:>26}' for figure in figures)}")
        met = met and all(abs(median(found[metric])) <= most for metric, most in TARGETS.items())
    print("within" if met else "NOT within", "10% on throughput and 15% on TTFT and ITL medians")
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
