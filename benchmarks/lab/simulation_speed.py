"""`run --simulate` as a whole command, history included.

Goals: 20,000 steps a second with 16 seats, and the acceptance matrix in under 2 minutes.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

GOAL_STEPS_PER_S = 20_000
GOAL_ACCEPTANCE_S = 120

# All 16 seats are taken in every step. With short outputs, more time goes into the prompts.
FULL_SEATS = """
[[cells]]
kind = "rate"
prompt_tokens = 1024
output_tokens = {output_tokens}
qps = 16
count = {count}
"""
COUNT_BY_OUTPUT = {512: 4000, 4096: 1500}


def timed_run(recipe: str, folder: Path) -> tuple[dict[str, Any], int, float]:
    command = [sys.executable, "-m", "console", "run", recipe, "--simulate", "rtx5090-qwen35"]
    began = time.perf_counter()
    done = subprocess.run([*command, "--json", "--db", folder / "h.db"], capture_output=True)
    seconds = time.perf_counter() - began
    result = json.loads(done.stdout)
    return result, sum(trial["metrics"]["steps"] for trial in result["trials"]), seconds


def main() -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        recipe, rates = folder / "full.toml", []
        for output, count in COUNT_BY_OUTPUT.items():
            recipe.write_text(FULL_SEATS.format(output_tokens=output, count=count))
            _, steps, seconds = timed_run(str(recipe), folder)
            rates.append(steps / seconds)
            print(f"1024/{output}: {steps:,} steps in {seconds:.1f} s, {rates[-1]:,.0f} a second")
        result, _, acceptance_s = timed_run("acceptance", folder)
        print(f"acceptance: {acceptance_s:.1f} s, {result['verdicts']}")
    return min(rates) >= GOAL_STEPS_PER_S and acceptance_s < GOAL_ACCEPTANCE_S


if __name__ == "__main__":
    sys.exit(not main())
