"""The time to schedule a step with 256 requests running and 10,000 waiting. Goal: under 1 ms.

And that of the pacer's refit, which falls in the planning of about one contended step in 16.
"""

import sys
import time
from collections.abc import Iterator

import numpy as np

from engine_bridge.core import engine as core
from engine_bridge.core.engine import Engine
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.scheduling.pacing.costs import MeasuredCosts
from engine_bridge.simulator.cost import load_cost
from engine_bridge.simulator.executor import SimulatedExecutor
from engine_bridge.step.request import NewRequest
from engine_bridge.step.work import StepWork
from engine_bridge.support.clocks import VirtualClock

SLOTS = 256
WAITING = 10_000
STEPS = 3000
GOAL_MS = 1.0

CHANGES: list[dict[str, object]] = [
    {},
    {"prefill_schedule_interval": 8},
    {"prefill_compute_share": "auto"},
    {"decode_priority": "auto"},
    {"decode_priority": "paced"},
    {"short_first": 3},
    {"short_first": 3, "step_ms": "auto"},
    {"short_first": 3, "step_ms": 120},
    {"admission": "estimate", "overlap": True},
]


def schedule_times(policy: Policy, cost: str = "rtx5090-qwen35") -> list[float]:
    """Requests of unlike lengths, so that batch slots are given up and taken all the while."""
    clock, rng = VirtualClock(), np.random.default_rng(0)
    executor = SimulatedExecutor(load_cost(cost), EngineOptions(kv_tokens=2**22), policy, clock)
    engine = Engine(executor, policy, clock)
    for number in range(SLOTS + WAITING + STEPS):
        engine.add(
            NewRequest(
                str(number), [number] * int(rng.integers(16, 500)), int(rng.integers(200, 2000))
            )
        )
    for _ in range(STEPS):
        engine.step()
    steps = [event for event in engine.take_events() if isinstance(event, StepEvent)]
    return [s.schedule_ms for s in steps if s.running >= SLOTS - 8 and s.waiting >= WAITING]


def refit_times() -> list[float]:
    """On the expert model's curve, with scatter, once every size of step has been timed."""
    curve, rng, costs = load_cost("h100-experts").curve(), np.random.default_rng(0), MeasuredCosts()
    times = []
    for number in range(16 * 600):
        decodes, tokens = int(2 ** rng.uniform(0, 8)), int(2 ** rng.uniform(1, 13))
        work = StepWork(decodes, decodes * int(rng.integers(100, 2000)))
        if number % 2:
            work = work.with_prompt(int(rng.integers(8000)), tokens)
        costs.add(work, curve.step_ms(work) * rng.lognormal(0, 0.05))
        if number % 16 == 15:
            began = time.thread_time()
            costs.prompt_cost(decodes, 0)
            times.append((time.thread_time() - began) * 1000)
    return times[100:]


def cases() -> Iterator[tuple[str, list[float]]]:
    for change in CHANGES:
        name = " ".join(f"{key}={value}" for key, value in change.items()) or "default"
        yield name, schedule_times(Policy(max_num_seqs=SLOTS).merged(change))
    gpu = Policy(max_num_seqs=SLOTS, chunk=8192, overlap=True, step_ms=20)
    yield "step_ms=20 on h100-experts", schedule_times(gpu, "h100-experts")
    yield "a refit alone", refit_times()


def main() -> int:
    vars(core)["perf_counter"] = time.thread_time  # other work on the core must not count
    worst = 0.0
    print(f"{'policy':<46}{'steps':>6}{'p50 ms':>8}{'p99 ms':>8}{'max ms':>8}")
    for name, times in cases():
        median, tail = np.percentile(times, [50, 99])
        print(f"{name:<46}{len(times):>6}{median:>8.3f}{tail:>8.3f}{max(times):>8.3f}")
        worst = max(worst, tail)
    return int(worst >= GOAL_MS)


if __name__ == "__main__":
    sys.exit(main())
