"""`run --simulate` as a whole command, history included, and trials as a search runs them.

Goals, with 16 batch slots: 20,000 steps a second stored, and 100,000 in a search on two cores. The
acceptance matrix in under 2 minutes. Rates are by CPU time too, for a machine that is shared.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import load_cost
from recipes.kinds.tuning.prediction import Predictor
from recipes.load.schema import RateCell
from recipes.runner.loads import Loads

GOAL_STEPS_PER_S = 20_000
GOAL_SEARCH_STEPS_PER_S = 100_000
GOAL_ACCEPTANCE_S = 120

# All 16 batch slots are taken in every step. With short outputs, more time goes into the prompts.
FULL_SLOTS = """
[[cells]]
kind = "rate"
prompt_tokens = 1024
output_tokens = {output_tokens}
qps = 16
count = {count}
"""
COUNT_BY_OUTPUT = {512: 4000, 4096: 1500}


ARMS = "".join(f"[arms.chunk-{chunk}]\nchunk = {chunk}\n" for chunk in (1024, 2048, 4096, 8192))
CANDIDATES = range(1024, 51 * 1024, 1024)  # chunks: as many policies as a small search tries
COST = "rtx5090-qwen35"


def timed(work: Callable[[], int]) -> tuple[int, float, float]:
    """The steps that `work` ran, its seconds, and those of CPU time, child processes included."""
    before = os.times()
    steps = work()
    *cpu_s, seconds = (after - then for after, then in zip(os.times(), before, strict=True))
    return steps, seconds, sum(cpu_s)


def stored(recipe: str, folder: Path) -> int:
    command = [sys.executable, "-m", "console", "run", recipe, "--simulate", COST]
    done = subprocess.run([*command, "--json", "--db", folder / "h.db"], capture_output=True)
    return sum(trial["metrics"]["steps"] for trial in json.loads(done.stdout)["trials"])


def searched(output_tokens: int, count: int, admission: str) -> int:
    """Under `estimate` a search must keep the prefix cache, though these prompts share nothing."""
    cell = RateCell(name="a", prompt_tokens=1024, output_tokens=output_tokens, qps=16, count=count)
    cost = load_cost(COST)
    predictor = Predictor(cost, EngineOptions(), Loads(cost.max_model_len, None), 0, lambda: None)
    policies = [Policy().merged({"chunk": chunk, "admission": admission}) for chunk in CANDIDATES]
    return sum(int(each.metrics["steps"] or 0) for (each,) in predictor.on_cells([cell], policies))


def report(name: str, work: Callable[[], int]) -> tuple[float, float]:
    steps, seconds, cpu_s = timed(work)
    print(
        f"{name}: {steps:,} steps in {seconds:.1f} s and {cpu_s:.1f} s of CPU; "
        f"{steps / seconds:,.0f} a second, {steps / cpu_s:,.0f} a second of CPU",
        flush=True,
    )
    return steps / seconds, seconds


def main() -> bool:
    met = True
    with tempfile.TemporaryDirectory() as name:
        recipe = (folder := Path(name)) / "full.toml"
        for output, count in COUNT_BY_OUTPUT.items():
            recipe.write_text(FULL_SLOTS.format(output_tokens=output, count=count))
            rate, _ = report(f"1024/{output}, stored", partial(stored, str(recipe), folder))
            met &= rate >= GOAL_STEPS_PER_S
            recipe.write_text(ARMS + FULL_SLOTS.format(output_tokens=output, count=count // 4))
            rate, _ = report(
                f"1024/{output}, four arms stored", partial(stored, str(recipe), folder)
            )
            met &= rate >= GOAL_STEPS_PER_S
            for admission in ("reserve", "estimate"):
                search = partial(searched, output, count // 4, admission)
                rate, _ = report(f"1024/{output}, searched under {admission}", search)
                met &= rate >= GOAL_SEARCH_STEPS_PER_S
        _, seconds = report("acceptance", partial(stored, "acceptance", folder))
    return met and seconds < GOAL_ACCEPTANCE_S


if __name__ == "__main__":
    sys.exit(not main())
