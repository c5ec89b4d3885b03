"""Canaries of `step_ms` 50 against the default in virtual time, on servers that differ by 20%.

    python -m benchmarks.lab.canary [SEEDS [COINS]]

Eight servers, whose steps take from 0.8 to 1.2 times the cost model's, share one stream of arrivals
through a balancer. The stream comes in bursts, which hit all of them together. The server that is
tested alone has the same load and bursts.

An arm against itself changes no step, so there each seed's slices are judged under COINS coins.

Goals: on eight servers the intervals are no wider than on one in four times as long, and an arm
against itself is called different at most 5% of the time.
"""

import math
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

from msgspec.structs import replace

from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import load_cost
from recipes.judge.load_shift import load_shift, sure_shift
from recipes.judge.switchback import pairing_of, switchback_result
from recipes.load.schema import TraceCell
from recipes.load.workloads.load import Load
from recipes.results.runs import Comparison, RunResult
from recipes.results.switchback import Switchback
from recipes.runner.loads import Loads
from tests.recipes.kinds.switchback.virtual import (
    Balancer,
    SimulatedFleet,
    at_random,
    least_loaded,
    simulate_switchback,
)

COST = load_cost("rtx5090-qwen35")
FOUND = Policy(max_num_seqs=64, prefix_caching=False)
CHANGE, NO_CHANGE = {"step_ms": 50}, {"chunk": FOUND.chunk}
METRICS = ("itl_p99_ms", "ttft_p50_ms")
SERVERS, SLICE_S, PAIRS = 8, 10, 8  # one server alone gets four times the pairs
RATE = 2.0  # requests a second, for each server
BURST_S, BURST_SPREAD = 15, 0.4  # the mean time at one rate, and the deviation of its logarithm


def traffic(seed: int, servers: int, seconds: float) -> Load:
    draw, rows, now, level_ends = random.Random(seed), [], 0.0, 0.0
    while now < seconds:
        if now >= level_ends:
            level = draw.lognormvariate(-(BURST_SPREAD**2) / 2, BURST_SPREAD)
            level_ends = now + draw.expovariate(1 / BURST_S)
        now += draw.expovariate(RATE * servers * level)
        prompt, output = (min(draw.lognormvariate(math.log(n), 0.7), 6 * n) for n in (1000, 60))
        rows.append(f"{now},{math.ceil(prompt)},{math.ceil(output)}\n")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "bursts.csv").write_text("time,prompt,output\n" + "".join(rows))
        columns = {name: name for name in ("time", "prompt", "output")}
        return Loads(None, None).of(TraceCell(name="bursts", path=str(path), columns=columns), 0)


def run(plan: Switchback, servers: int, balancer: Balancer) -> RunResult:
    load = traffic(plan.seed, servers, (2 * plan.pairs + 2) * SLICE_S)
    return simulate_switchback(plan, SimulatedFleet.of([FOUND] * servers, load, balancer, COST))


def plan_of(change: dict[str, int], seed: int, pairs: int = PAIRS) -> Switchback:
    return Switchback(change=change, pairs=pairs, slice_s=SLICE_S, seed=seed)


def found(result: RunResult, metric: str) -> Comparison:
    return next(each for each in result.comparisons if each.metric == metric)


def half_width(each: Comparison) -> float:
    """On the scale of log ratios, so that it does not depend on the estimate."""
    return (math.log1p(each.high) - math.log1p(each.low)) / 2


def under_another_coin(plan: Switchback, result: RunResult, coin: int) -> RunResult:
    """The same slices, with the arms that this coin would have given them."""

    def first_arms(seed: int) -> dict[tuple[int, str], str]:
        other = replace(plan, seed=seed)
        turns = list(other.order())
        return {
            (pair, server): arm
            for pair in range(plan.pairs)
            for group, (_, arm) in zip(other.groups(pair, [*plan.servers]), turns[2 * pair :])  # noqa: B905
            for server in group
        }

    was, now = first_arms(plan.seed), first_arms(coin)
    swapped = dict(zip(plan.arms, reversed(plan.arms), strict=True))
    trials = [
        t if was[t.period, t.server] == now[t.period, t.server] else replace(t, arm=swapped[t.arm])
        for t in result.trials
    ]
    return switchback_result(plan, trials)


def is_as_sure(seeds: int) -> bool:
    fleet = [run(plan_of(CHANGE, seed), SERVERS, at_random()) for seed in range(seeds)]
    alone = [run(plan_of(CHANGE, seed, 4 * PAIRS), 1, at_random()) for seed in range(seeds)]
    met = True
    for metric in METRICS:
        widths = []
        for name, results in (("8 servers", fleet), ("1 server, 4 times as long", alone)):
            own = [found(result, metric) for result in results]
            widths.append(median(map(half_width, own)))
            sure = fmean(each.outcome in ("better", "worse") for each in own)
            print(
                f"{metric}, {name}: estimated {fmean(each.change for each in own):+.1%}, "
                f"median half-width {widths[-1]:.1%}, found {sure:.0%}",
                flush=True,
            )
        met &= widths[0] <= widths[1]
    return met


def is_seldom_wrong(seeds: int, coins: int) -> bool:
    nulls = []
    for seed in range(seeds):
        result = run(plan := plan_of(NO_CHANGE, seed), SERVERS, at_random())
        nulls += [under_another_coin(plan, result, seed * coins + coin) for coin in range(coins)]
    called = fmean(
        any(e.outcome in ("better", "worse") for a in each.advice.values() for e in a.evidence)
        for each in nulls
    )
    moved = fmean(sure_shift(pairing_of(plan, each.trials)) is not None for each in nulls)
    print(f"against itself, {len(nulls)} runs: called different {called:.1%}, moved {moved:.1%}")
    for metric in METRICS:
        alarms = fmean(found(each, metric).outcome in ("better", "worse") for each in nulls)
        print(f"  the 95% interval of {metric} alone excludes zero in {alarms:.1%}", flush=True)
    return called <= 0.05


def report_least_loaded(seeds: int) -> None:
    """Switched together, the servers show what a rollout would bring."""
    for together in (False, True):
        plans = [replace(plan_of(CHANGE, seed), together=together) for seed in range(seeds)]
        results = [run(plan, SERVERS, least_loaded()) for plan in plans]
        pairings = [pairing_of(plans[0], result.trials) for result in results]
        changes = (f"{m} {fmean(found(each, m).change for each in results):+.1%}" for m in METRICS)
        print(
            f"least loaded, {'together' if together else 'by halves'}: {', '.join(changes)}, "
            f"load {fmean(load_shift(each).value for each in pairings):+.1%}, "
            f"sure in {sum(sure_shift(each) is not None for each in pairings)} of {seeds}",
            flush=True,
        )


def main(seeds: str = "40", coins: str = "25") -> bool:
    print("Simulated.")
    met = [is_as_sure(int(seeds)), is_seldom_wrong(int(seeds), int(coins))]
    report_least_loaded(math.ceil(int(seeds) / 4))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
