"""Switchbacks of `step_ms` 50 against the default in virtual time, where the truth is known.

    python benchmarks/lab/switchback.py FOLDER [SEEDS [NULL_SEEDS]]

FOLDER holds the first 2,000 requests of Azure's two 2023 traces, as azure_2023_conv.csv and
azure_2023_code.csv. Each is looped, and a seed picks the coin and the place in the loop. The truth
is the change between the same slices of two whole runs, one under each policy.

Goals: the mean estimate is within 5 points of the truth, and an arm against itself is called
different at most 7% of the time.
"""

import math
import random
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import load_cost
from recipes.judge.comparisons import Pairing
from recipes.load.schema import TraceCell
from recipes.load.workloads.load import Load
from recipes.results.runs import Comparison, RunResult
from recipes.results.switchback import Switchback
from recipes.runner.loads import Loads
from recipes.runner.virtual_testbed import VirtualTestbed
from tests.recipes.kinds.switchback.virtual import (
    Playback,
    SimulatedFleet,
    Tape,
    simulate_switchback,
    taped,
)

TRAFFIC = {"azure_2023_conv": (0.75, 10), "azure_2023_code": (0.25, 30)}  # speed and minutes
METRICS = ("itl_p99_ms", "ttft_p50_ms")
FOUND = Policy(max_num_seqs=64, prefix_caching=False)
CHANGE = {"step_ms": 50}
SLICE_S = 10
TESTBED = VirtualTestbed(load_cost("rtx5090-qwen35"), EngineOptions(), FOUND)


def looped(load: Load, start: float, seconds: float) -> Load:
    times = [each.at_s or 0.0 for each in load.conversations]
    period = times[-1] * len(times) / (len(times) - 1)
    conversations = [
        replace(each, at_s=at)
        for loop in range(math.ceil((start + seconds) / period))
        for each, time in zip(load.conversations, times, strict=True)
        if 0 <= (at := loop * period + time - start) < seconds
    ]
    return replace(load, conversations=conversations)


def server(load: Load, policy: Policy) -> SimulatedFleet:
    return SimulatedFleet([TESTBED.replicas(policy)], load)


def changes(result: RunResult) -> dict[str, Comparison]:
    return {each.metric: each for each in result.comparisons}


def measure(name: str, load: Load, minutes: int, seeds: int, null_seeds: int) -> bool:
    period, seconds = load.conversations[-1].at_s or 0.0, 60 * minutes + 2 * SLICE_S
    whole = looped(load, 0, period + seconds)
    before, after = (
        taped(server(whole, policy), period + seconds) for policy in (FOUND, FOUND.merged(CHANGE))
    )

    def start_of(seed: int) -> float:
        return random.Random(f"{name} {seed}").uniform(0, period)

    def plan(seed: int, change: dict[str, int]) -> Switchback:
        return Switchback(change=change, pairs=minutes * 30 // SLICE_S, slice_s=SLICE_S, seed=seed)

    def unswitched(run: dict[str, Tape], seed: int) -> RunResult:
        same = {"chunk": FOUND.chunk}
        return simulate_switchback(plan(seed, same), Playback(run, start_of(seed)))

    truths, estimates = [], []
    for seed in range(seeds):
        old, new = (unswitched(run, seed).trials for run in (before, after))
        for trials in (old, new):
            for place, trial in enumerate(trials):
                trial.repeat = trial.period = place
        truths.append({c.metric: c.change for c in Pairing("", "", "", old, new).comparisons()})
        engine = server(looped(load, start_of(seed), seconds), FOUND)
        estimates.append(changes(simulate_switchback(plan(seed, CHANGE), engine)))
    nulls = [changes(unswitched(before, seed)) for seed in range(null_seeds)]
    met = True
    for metric in METRICS:
        truth = fmean(each[metric] for each in truths)
        found = [each[metric] for each in estimates]
        estimate = fmean(each.change for each in found)
        right = fmean(each.outcome == ("worse" if truth > 0 else "better") for each in found)
        held = fmean(c.low <= true[metric] <= c.high for c, true in zip(found, truths, strict=True))
        alarms = fmean(each[metric].outcome in ("better", "worse") for each in nulls)
        print(
            f"{name}, {minutes} min, {metric}: true {truth:+.1%}, estimated {estimate:+.1%}, "
            f"found {right:.0%}, interval held the truth {held:.0%}, false alarms {alarms:.1%}",
            flush=True,
        )
        met &= abs(estimate - truth) <= 0.05 and alarms <= 0.07
    return met


def main(folder: str, seeds: str = "25", null_seeds: str = "400") -> bool:
    met = True
    for name, (speed, minutes) in TRAFFIC.items():
        cell = TraceCell(name=name, path=str(Path(folder) / f"{name}.csv"), speed=speed)
        met &= measure(name, Loads(None, None).of(cell, 0), minutes, int(seeds), int(null_seeds))
    return met


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
