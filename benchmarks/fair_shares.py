"""Fair shares at scale: 256 requests running, and 10,000 waiting among 1,000 tenants.

Goals: planning takes under 1 ms at p99, and a million tenants leave the memory bounded. With
`--vllm` it times the plug-in's part in planning, in the environment of `make test-vllm`.
"""

import os
import random
import subprocess
import sys
import time
import tracemalloc
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.policy import Policy
from engine_bridge.scheduling.order import RankedQueue
from tests.vllm.environment import ROOT, STAND_IN, VARIABLES, VLLM_ENV

SLOTS, WAITING, TENANTS, STEPS = 256, 10_000, 1000, 1500
GOAL_MS, GOAL_GROWTH = 1.0, 1.1
CHANGES: list[dict[str, object]] = [
    {},
    {"fair_share": True},
    {"fair_share": True, "short_first": 3, "step_ms": "auto"},
]


def requests() -> Iterator[tuple[str, list[int], int, str]]:
    """Each one's name, prompt, max_tokens and tenant."""
    draw = random.Random(0)
    for number in range(SLOTS + WAITING + STEPS):
        prompt, tenant = [number] * draw.randrange(16, 500), f"t{draw.randrange(TENANTS)}"
        yield str(number), prompt, draw.randrange(200, 2000), tenant


def our_times(change: dict[str, object], kv_tokens: int = 2**22) -> list[float]:
    from engine_bridge.core import engine as core
    from engine_bridge.protocol.options import EngineOptions
    from engine_bridge.simulator.cost import load_cost
    from engine_bridge.simulator.executor import SimulatedExecutor
    from engine_bridge.step.request import NewRequest
    from engine_bridge.support.clocks import VirtualClock

    vars(core)["perf_counter"] = time.thread_time  # other work on the core must not count
    clock, policy = VirtualClock(), Policy(max_num_seqs=SLOTS).merged(change)
    cost, options = load_cost("rtx5090-qwen35"), EngineOptions(kv_tokens=kv_tokens)
    engine = core.Engine(SimulatedExecutor(cost, options, policy, clock), policy, clock)
    for name, prompt, max_tokens, tenant in requests():
        engine.add(NewRequest(name, prompt, max_tokens, user=tenant))
    for _ in range(STEPS):
        engine.step()
    return [event.schedule_ms for event in engine.take_events() if isinstance(event, StepEvent)]


def plug_in_times(change: dict[str, object]) -> list[float]:
    from benchmarks.vllm_overhead import timed
    from engine_bridge.vllm_plugin import TENANT_FIELD
    from tests.vllm.in_process import Core

    core = Core(True, max_num_seqs=SLOTS, max_model_len=4096, num_gpu_blocks_override=50_000)
    core.switch(chunk=1024, **change)
    for name, prompt, max_tokens, tenant in requests():
        core.add(name, prompt, max_tokens, trace_headers={TENANT_FIELD: tenant})
    spent: Counter[str] = Counter()
    rank, times = core.scheduler.stepdeck, []
    for hook in ("before_schedule", "after_schedule"):
        setattr(rank, hook, timed(getattr(rank, hook), spent, "ours"))
    for _ in range(STEPS):
        core.step()
        times.append(spent.pop("ours", 0) / 1e6)
    assert rank.error is None, rank.error
    return times


@dataclass(eq=False, slots=True)
class Waiter:
    user: str | None
    priority: int = 0
    arrived_at: float = 0.0
    preemptions: int = 0
    uncached: int = 100
    ticket: int = 0
    number: int = 0
    generated: int = 0
    prompt_left: int = 0


def memory_bytes() -> list[int]:
    """What the queue holds after 100,000 tenants and after a million. Each sends one request, and
    others always wait, so that no lift reaches a counter and only the limit forgets tenants."""
    queue, found = RankedQueue[Waiter](), []
    queue.share_by(Policy(fair_share=True), ())
    shares = queue.shares
    assert shares
    tracemalloc.start()
    for number in range(1, 1_000_001):
        queue.add(Waiter(f"tenant-{number}", arrived_at=number))
        if number > 10:
            queue.remove(waiter := queue.first(1)[0])
            shares.started(waiter)
            shares.charge_prompt(waiter, waiter.uncached)
            shares.stopped(waiter)
        if number in (100_000, 1_000_000):
            found.append(tracemalloc.get_traced_memory()[0])
    return found


def main() -> bool:
    in_vllm, met = sys.prefix == str(VLLM_ENV), True
    cases = [(str(c), plug_in_times(c) if in_vllm else our_times(c)) for c in CHANGES]
    if not in_vllm:
        cases += [(f"{c}, pool full", our_times(c, 2**16)) for c in CHANGES[:2]]
    print(f"{'policy':<62}{'p50 ms':>8}{'p99 ms':>8}{'max ms':>8}")
    for name, times in cases:
        median, tail = np.percentile(times, [50, 99])
        print(f"{name:<62}{median:>8.3f}{tail:>8.3f}{max(times):>8.3f}", flush=True)
        met &= bool(tail < GOAL_MS)
    if in_vllm:
        return met
    early, late = memory_bytes()
    print(f"{early / 1e6:.1f} MB after 100,000 tenants, and {late / 1e6:.1f} MB after a million")
    return met and late <= GOAL_GROWTH * early


if __name__ == "__main__":
    if "--vllm" not in sys.argv:
        sys.exit(not main())
    variables = os.environ | VARIABLES | {"PYTHONPATH": f"{ROOT}{os.pathsep}{STAND_IN}"}
    variables["VLLM_LOGGING_LEVEL"] = "ERROR"
    sys.exit(subprocess.call([VLLM_ENV / "bin" / "python", "-P", __file__], env=variables))
