"""1,000 seeded simulated runs of each kind, through the real scheduler and the real analysis.

Goals for one metric's outcome, at 1% noise and the default repeats: an arm against itself is called
different at most 7% of the time, and a true change of 5% is found at least 95% of the time.

Goals for the advice, running on until it is settled: an arm against itself gets `apply` or
`trade_off` at most 5% of the time. A true gain of 10%, in TTFT alone, gets `apply` at least 90% of
the time within 12 repeats. Each step has 3% noise, and so has TTFT, which is one step.
"""

import random
import sys
from collections import Counter
from collections.abc import Iterator
from statistics import fmean

from msgspec.structs import astuple

from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel
from engine_bridge.step.curve import StepCurve
from engine_bridge.step.work import StepWork
from recipes.judge.result import build_result
from recipes.judge.rounds import next_round
from recipes.load.schema import Recipe
from recipes.results.runs import RunResult, Trial
from recipes.runner.simulation import Simulation

RUNS = 1000
NOISE = 0.03
CELL = {"kind": "closed", "prompt_tokens": 8, "output_tokens": 6, "count": 2, "concurrency": 2}
RECIPE = Recipe.parse({"arms": {"first": {}, "second": {}}, "cells": [CELL]})
PLANNED = RECIPE.repeats_for(deterministic=False)
COST = {"base_ms": 0, "decode_ms": 5, "prefill_base_ms": 10, "prefill_token_ms": 0, "kv_tokens": 64}

_STEP_NOISE = random.Random(0)


class NoisyCurve(StepCurve, frozen=True):
    def device_ms(self, work: StepWork) -> float:
        return super().device_ms(work) * _STEP_NOISE.lognormvariate(0, NOISE)

    def decoding_ms(self, work: StepWork) -> Iterator[float]:
        return (self.device_ms(work) for _ in super().decoding_ms(work))


class NoisySteps(CostModel):
    def curve(self) -> StepCurve:
        return NoisyCurve(*astuple(super().curve()))


def rounds(first: Simulation, second: Simulation, seed: int, most_repeats: int) -> list[RunResult]:
    """The result after each round, as `run --until-settled` takes them."""
    trials: list[Trial] = []
    results: list[RunResult] = []
    repeats: int | None = PLANNED
    while repeats and repeats <= most_repeats:
        for repeat in range(len(trials) // 2, repeats):
            for arm, simulation in zip(RECIPE.arms, (first, second), strict=True):
                trials.append(simulation.trial(RECIPE.cells[0], Policy(), seed, arm, repeat))
                trials[-1].deterministic = False
        results.append(build_result(RECIPE, trials, simulated=True, ran_on=bool(results)))
        repeats = next_round(results[-1], PLANNED, repeats)
    return results


def outcomes() -> bool:
    usual = COST | {"noise": 0.01}
    slower = usual | {"decode_ms": 5.25, "prefill_base_ms": 10.5}
    first, second = (Simulation(CostModel.parse(cost)) for cost in (usual, slower))

    def share(other: Simulation, wanted: tuple[str, ...]) -> float:
        return fmean(
            each.outcome in wanted
            for seed in range(RUNS)
            for each in rounds(first, other, seed, PLANNED)[0].comparisons
            if each.metric == "output_tokens_per_s"
        )

    false_alarms, finds = share(first, ("better", "worse")), share(second, ("worse",))
    print(f"one metric: an arm against itself is called different in {false_alarms:.1%}")
    print(f"one metric: a true 5% change is found in {finds:.1%}")
    return false_alarms <= 0.07 and finds >= 0.95


def advice() -> bool:
    first, faster = (Simulation(NoisySteps.parse(COST | {"prefill_base_ms": ms})) for ms in (10, 9))

    def shares(title: str, other: Simulation, most_repeats: int) -> dict[str, float]:
        planned, last, repeats = Counter[str](), Counter[str](), 0
        for seed in range(RUNS):
            results = rounds(first, other, seed, most_repeats)
            planned[results[0].advice["second"].action] += 1
            last[results[-1].advice["second"].action] += 1
            repeats += len(results[-1].trials) // 2
        print(f"  {title}, after {PLANNED} repeats: {dict(planned)}")
        print(f"  {title}, run on to {repeats / RUNS:.1f} on average: {dict(last)}", flush=True)
        return {action: last[action] / RUNS for action in ("apply", "trade_off")}

    print(f"advice, with {NOISE:.0%} noise on each step")
    alike, gained = shares("an arm against itself", first, 48), shares("a 10% gain", faster, 12)
    return sum(alike.values()) <= 0.05 and gained["apply"] >= 0.9


if __name__ == "__main__":
    sys.exit(not all([advice(), outcomes()]))
