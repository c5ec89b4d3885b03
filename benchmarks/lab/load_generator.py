"""The load generator against a simulated engine on loopback.

Goals: 1,000 streams open at once, and 200 requests a second with no lateness building up.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.loopback import simulated
from engine_bridge.protocol.policy import Policy
from recipes.kinds.recipe import run_recipe
from recipes.load.schema import Recipe
from recipes.runner.testbed import RunConfig
from storage.history import History

STREAMS = 1000


def measure(url: str, **cell: Any) -> tuple[dict[str, Any], float]:
    """One trial's metrics, and the CPU seconds that this process spent on it."""
    recipe = Recipe.parse({"cells": [cell | {"prompt_tokens": 32}]})
    with tempfile.TemporaryDirectory() as folder, History(Path(folder) / "h.db") as history:
        began = time.process_time()
        [trial] = run_recipe(recipe, history, RunConfig(url=url)).trials
        return trial.metrics, time.process_time() - began


def main() -> bool:
    policy = Policy(max_num_seqs=STREAMS, chunk=8192)
    with simulated(1, policy) as engine:
        even, _ = measure(
            engine.url, kind="rate", output_tokens=1, qps=200, count=1000, arrivals="uniform"
        )
    print(
        f"{even['asked_qps']:.1f} requests a second asked, {even['achieved_qps']:.1f} achieved; "
        f"send delay p50 {even['send_delay_p50_ms']:.2f} ms, max {even['send_delay_max_ms']:.1f} ms"
    )
    with simulated(50, policy) as engine:
        wide, cpu_s = measure(
            engine.url, kind="closed", output_tokens=200, concurrency=STREAMS, count=STREAMS
        )
    print(
        f"{wide['peak_running']} streams running at once, {wide['completed']} completed; ITL p50 "
        f"{wide['itl_p50_ms']:.1f} ms for steps of 50 ms; "
        f"{cpu_s / wide['output_tokens'] * 1e6:.0f} µs of CPU a token, storing included"
    )
    return bool(wide["peak_running"] == wide["completed"] == STREAMS and even["achieved_qps"] > 198)


if __name__ == "__main__":
    sys.exit(not main())
