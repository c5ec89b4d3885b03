"""Speed and peak memory for each chunk size. Goal: the peak within 10% of plan-memory's total.

Each chunk gets a fresh process whose ceilings and pool are just what its one request needs, so
that spare room in the plan cannot hide an error in it.
"""

import argparse
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median

from engine_bridge.core.engine import Engine
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.options import DEFAULT_MODEL, EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.sizing.needs import memory_needs
from engine_bridge.step.request import NewRequest

OUTPUT_TOKENS = 128
TOLERANCE = 0.10


def run_one(options: EngineOptions, policy: Policy) -> list[StepEvent]:
    from engine_bridge.native.runtime.loading import load_executor

    engine = Engine(load_executor(options, policy), policy, time.monotonic)
    info = engine.executor.info
    prompt = [place * 7919 % info.vocab_size for place in range(info.max_model_len - OUTPUT_TOKENS)]
    engine.add(NewRequest("sweep", prompt, OUTPUT_TOKENS))
    while not engine.idle:
        for ending in engine.step().endings:
            if ending.error:
                raise RuntimeError(ending.error)
    return [event for event in engine.take_events() if isinstance(event, StepEvent)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--chunks", type=int, nargs="+", default=[512, 1024, 2048, 4096])
    given = parser.parse_args()
    print("chunk  prefill tok/s  decode ms  planned MiB  peak MiB    error")
    worst = 0.0
    for chunk in given.chunks:
        policy = Policy(chunk=chunk, max_num_seqs=1)
        options = EngineOptions(
            model=given.model,
            dtype=given.dtype,
            max_model_len=given.context,
            kv_tokens=given.context,
            max_chunk=chunk,
            max_seats=1,
        )
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
            steps = fresh.submit(run_one, options, policy).result()
        planned = memory_needs(options, policy).weighted.total_bytes
        peak = max(step.memory_bytes or 0 for step in steps)
        prefill_s = sum(step.duration_ms for step in steps if step.prefill_tokens) / 1000
        prefill_rate = sum(step.prefill_tokens for step in steps) / prefill_s
        decode_ms = median(step.duration_ms for step in steps if step.decode_reqs)
        error = peak / planned - 1
        worst = max(worst, abs(error))
        print(
            f"{chunk:5} {prefill_rate:14.0f} {decode_ms:10.1f} {planned / 2**20:12.0f} "
            f"{peak / 2**20:9.0f} {error:+8.1%}",
            flush=True,
        )
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
