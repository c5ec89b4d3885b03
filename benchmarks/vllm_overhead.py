"""The plug-in's time a step against vLLM's own scheduling. Goal: 10% at 64 and 256 decodes.

It needs the environment of `make test-vllm`, and runs itself again in that environment's Python.
"""

import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from statistics import median
from typing import Any

from tests.vllm.environment import ROOT, STAND_IN, VARIABLES, VLLM_ENV

GOAL = 0.10
STEPS, ROUNDS = 200, 7
STEPS_PER_POLL = 10  # the API server asks ten times a second
HOOKS = ("added", "finished", "before_schedule", "after_schedule", "before_update", "after_update")
CASES: dict[str, dict[str, Any]] = {
    "no policy": {},
    "paced, a prompt in every step": {"decode_priority": "paced", "chunk": 16},
    "auto share, a prompt waiting": {"prefill_compute_share": "auto", "chunk": 16},
}


def timed(call: Callable[..., Any], spent: Counter[str], name: str) -> Callable[..., Any]:
    def run(*arguments: Any, **options: Any) -> Any:
        began = time.thread_time_ns()
        result = call(*arguments, **options)
        spent[name] += time.thread_time_ns() - began
        return result

    return run


def measure(decodes: int, change: dict[str, Any]) -> tuple[float, float]:
    """The plug-in's and vLLM's own microseconds a step, as medians over rounds."""
    from engine_bridge.vllm_plugin.wire import UTILITY, Poll, as_text
    from tests.vllm.in_process import Core

    core = Core(True, max_num_seqs=300, max_model_len=8192, num_gpu_blocks_override=50_000)
    for number in range(decodes):
        core.add(f"d{number}", [number + 1] * 32, 8000)
    for _ in range(20):
        core.step()
    if change:
        core.switch(**change)
        for number in range(4):
            core.add(f"p{number}", [number + 2000] * 8000, 1)
    spent: Counter[str] = Counter()
    for hook in HOOKS:
        rank = core.scheduler.stepdeck
        setattr(rank, hook, timed(getattr(rank, hook), spent, "ours"))
    for call in ("schedule", "update_from_output"):
        setattr(core.scheduler, call, timed(getattr(core.scheduler, call), spent, "both"))
    poll, rounds = timed(getattr(core.core, UTILITY), spent, "polls"), []
    for _ in range(ROUNDS):
        spent.clear()
        for step in range(STEPS):
            core.step()
            if not step % STEPS_PER_POLL:
                poll(as_text(Poll()))
        rounds.append((spent["ours"] + spent["polls"], spent["both"] - spent["ours"]))
    ours, theirs = (median(side) / STEPS / 1000 for side in zip(*rounds, strict=True))
    return ours, theirs


def main() -> bool:
    rows = [(n, name, *measure(n, change)) for n in (16, 64, 256) for name, change in CASES.items()]
    print(f"{'decodes':>7}  {'policy':<32}{'plug-in us':>11}{'vLLM us':>9}{'share':>7}")
    for decodes, name, ours, theirs in rows:
        print(f"{decodes:>7}  {name:<32}{ours:>11.0f}{theirs:>9.0f}{ours / theirs:>7.1%}")
    return all(ours <= GOAL * theirs for decodes, _, ours, theirs in rows if decodes >= 64)


if __name__ == "__main__":
    if sys.prefix == str(VLLM_ENV):
        sys.exit(not main())
    variables = os.environ | VARIABLES | {"PYTHONPATH": f"{ROOT}{os.pathsep}{STAND_IN}"}
    variables["VLLM_LOGGING_LEVEL"] = "ERROR"
    sys.exit(subprocess.call([VLLM_ENV / "bin" / "python", "-P", __file__], env=variables))
