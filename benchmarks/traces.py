"""`short_first` and `step_ms` on public traces, simulated: `python -m benchmarks.traces FOLDER`.

The folder holds the first 2,000 requests of Azure's 2023 conversation and code traces, and the
first 300 of Mooncake's conversation trace, under the names in EXPECTED.

Goals: each figure within 5% of an independent model's, and on Mooncake's lengths 1.7 times the
request rate of arrival order at its best fixed chunk.
"""

import sys
from pathlib import Path
from statistics import fmean
from typing import Any

from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import load_cost
from recipes.load.schema.cells import Slo, TraceCell
from recipes.runner.simulation import Simulation

BASE = Policy(max_num_seqs=64, prefix_caching=False)
ARMS: dict[str, dict[str, Any]] = {
    "default": {},
    "short_first 3": {"short_first": 3},
    "and step_ms auto": {"short_first": 3, "step_ms": "auto"},
    "and step_ms 50": {"short_first": 3, "step_ms": 50},
}
METRICS = ("ttft_p50_ms", "ttft_p99_ms", "ttft_max_ms", "itl_p99_ms")
MOONCAKE = "mooncake_conversation.jsonl"
# For each file and speed, the METRICS of each of ARMS.
EXPECTED = {
    ("azure_2023_conv.csv", 0.75): [
        (122, 665, 1016, 88.3),
        (120, 663, 1186, 88.3),
        (144, 924, 1899, 58.5),
        (150, 1057, 2384, 50.0),
    ],
    ("azure_2023_code.csv", 0.25): [
        (347, 8063, 9277, 81.6),
        (239, 7817, 10113, 81.6),
        (303, 11923, 14206, 78.9),
        (299, 12330, 14717, 50.0),
    ],
    (MOONCAKE, 0.2): [
        (6007, 22153, 22755, 82.6),
        (2203, 18732, 26410, 82.4),
        (3361, 29697, 34580, 51.0),
        (3092, 27765, 33628, 50.0),
    ],
}
GOAL_ERROR = 0.05

SLO = Slo(ttft_ms=500, ttft_ms_per_token=0.4, itl_ms=50)
MET_BY = 0.9
SEEDS = range(5)
FIXED_CHUNKS = (544, 560, 512)  # one of 576 takes over 50 ms beside two decodes
CANDIDATE = {"short_first": 3, "step_ms": 49.9}
LOWEST_QPS, HIGHEST_QPS, HALVINGS = 0.125, 1.0, 6
GOAL_RATIO = 1.7


def largest_error(simulation: Simulation, folder: Path) -> float:
    errors = []
    print(f"{'':<50}" + "".join(f"{metric:>20}" for metric in METRICS))
    for (name, speed), rows in EXPECTED.items():
        cell = TraceCell(name=name, path=str(folder / name), speed=speed)
        for (arm, change), row in zip(ARMS.items(), rows, strict=True):
            metrics = simulation.trial(cell, BASE.merged(change)).metrics
            print(f"{name:<32}{arm:<18}", end="")
            for metric, expected in zip(METRICS, row, strict=True):
                errors.append((found := metrics[metric] or 0) / expected - 1)
                print(f"{found:>12,.1f} {errors[-1]:>+7.1%}", end="")
            print(flush=True)
    return max(map(abs, errors))


def highest_qps(simulation: Simulation, path: Path, policies: list[Policy], seed: int) -> float:
    """The highest rate at which any of the policies meets the limits, by bisection."""
    low, high = LOWEST_QPS, HIGHEST_QPS
    for _ in range(HALVINGS):
        cell = TraceCell(name="poisson", path=str(path), qps=(qps := (low * high) ** 0.5), slo=SLO)
        trials = (simulation.trial(cell, policy, seed) for policy in policies)
        met = any((trial.metrics["goodput_share"] or 0) >= MET_BY for trial in trials)
        low, high = (qps, high) if met else (low, qps)
    return low


def mean_qps(simulation: Simulation, path: Path, changes: list[dict[str, Any]]) -> float:
    print(f"{changes}:", end=" ")
    rates = []
    for seed in SEEDS:
        rates.append(highest_qps(simulation, path, [*map(BASE.merged, changes)], seed))
        print(f"{rates[-1]:.3f}", end=" ", flush=True)
    print(f"req/s; mean {fmean(rates):.3f}")
    return fmean(rates)


def main(folder: Path) -> bool:
    simulation = Simulation(load_cost("rtx5090-qwen35"))
    print(f"largest error: {(error := largest_error(simulation, folder)):.1%}")
    ordered = mean_qps(simulation, folder / MOONCAKE, [CANDIDATE])
    fixed = mean_qps(simulation, folder / MOONCAKE, [{"chunk": chunk} for chunk in FIXED_CHUNKS])
    print(f"ratio: {(ratio := ordered / fixed):.2f}")
    return error <= GOAL_ERROR and ratio >= GOAL_RATIO


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
