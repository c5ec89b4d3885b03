"""`short_first` and `step_ms` on the real model, in process.

Goals: at `chunk` 256, a 100-token prompt just behind one of 4,096 gets its first token 6 times
sooner; and with `step_ms`, 95% of stall steps are within 1.2 times it.
"""

import argparse
import random
import sys
import time
from itertools import count

import numpy as np

from benchmarks.cpu_time import parse_with_threads
from engine_bridge.core.engine import Engine
from engine_bridge.native.runtime.loading import load_executor
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.step.request import NewRequest

GOAL_SOONER, GOAL_SHARE, WITHIN = 6, 0.95, 1.2
STEP_MS = (250, 600)
DECODES = 4
PROMPTS = (2048, 300, 4096, 100, 1024)

_draw, _numbers = random.Random(0), count()


def send(engine: Engine, length: int, output: int = 1, arrived_at: float | None = None) -> str:
    name, prompt = str(next(_numbers)), _draw.choices(range(1000, 30_000), k=length)
    engine.add(NewRequest(name, prompt, output, ignore_eos=True, arrived_at=arrived_at))
    return name


def finish(engine: Engine, name: str) -> None:
    while name not in (ending.request_id for ending in engine.step().endings):
        pass


def cancel(engine: Engine, *names: str) -> None:
    for name in names:
        engine.cancel(name)
    while not engine.idle:
        engine.step()


def ttft_behind_s(engine: Engine, short_first: float) -> float:
    """The short prompt arrives as the long one's first step begins, and so misses that step."""
    engine.switch(Policy(chunk=256, short_first=short_first), engine.policy_version + 1)
    long, began = send(engine, 4096), engine.clock()
    engine.step()
    finish(engine, send(engine, 100, arrived_at=began))
    waited = engine.clock() - began
    cancel(engine, long)
    return waited


def stall_steps_ms(engine: Engine, step_ms: float) -> list[float]:
    engine.switch(Policy(step_ms=step_ms), engine.policy_version + 1)
    decodes = [send(engine, 64, 2000) for _ in range(DECODES)]
    for length in PROMPTS:
        for _ in range(8):
            engine.step()
        finish(engine, send(engine, length))
    cancel(engine, *decodes)
    steps = (event for event in engine.take_events() if isinstance(event, StepEvent))
    return [step.duration_ms for step in steps if step.step_class == "stall"]


def main() -> bool:
    options = EngineOptions(threads=parse_with_threads(argparse.ArgumentParser()).threads)
    engine = Engine(load_executor(options, Policy()), Policy(), time.perf_counter)
    shares = []
    for step_ms in STEP_MS:  # first, while the costs are only the start-up profile's
        times = np.array(stall_steps_ms(engine, step_ms))
        shares.append(np.mean(times <= WITHIN * step_ms))
        median, tail, longest = np.percentile(times, [50, 95, 100])
        print(
            f"step_ms {step_ms}: {shares[-1]:.1%} of {len(times)} stall steps within {WITHIN}x; "
            f"p50 {median:.0f}, p95 {tail:.0f}, max {longest:.0f} ms",
            flush=True,
        )
    arrival, passing = (ttft_behind_s(engine, weight) for weight in (0, 3))
    print(f"TTFT behind a long prompt: {arrival:.2f} s, {passing:.2f} s, {arrival / passing:.1f}x")
    return min(shares) >= GOAL_SHARE and arrival / passing >= GOAL_SOONER


if __name__ == "__main__":
    sys.exit(not main())
