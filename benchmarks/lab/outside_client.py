"""Our TTFT and TPOT medians beside aiperf's, on one simulated engine. Goal: within 5%.

Give the path of `aiperf`, which needs an environment of its own.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from engine_bridge.checkpoint.locate import locate
from engine_bridge.client.engine import EngineClient
from engine_bridge.client.launch import LocalEngine
from engine_bridge.protocol.options import DEFAULT_MODEL, EngineOptions
from engine_bridge.protocol.policy import Policy
from recipes.kinds.recipe import run_recipe
from recipes.load.schema import Recipe
from recipes.runner.testbed import RunConfig
from storage.history import History

GOAL = 0.05
PROMPT, OUTPUT, CLIENTS, COUNT = 1024, 64, 4, 48
THEIR_NAMES = {"ttft_p50_ms": "time_to_first_token", "tpot_p50_ms": "inter_token_latency"}


def theirs(aiperf: str, url: str, folder: Path) -> tuple[dict[str, float], int]:
    """Its medians, and its prompts' mean length by the engine's count."""
    with EngineClient(url) as client:
        model = client.status().model
    options = {
        "--model": model,
        "--url": url,
        "--endpoint-type": "completions",
        "--tokenizer": locate(DEFAULT_MODEL, weights=False),
        "--isl": PROMPT,
        "--osl": OUTPUT,
        "--concurrency": CLIENTS,
        "--request-count": COUNT,
        "--extra-inputs": "ignore_eos:true",
        "--ui": "none",
        "--artifact-dir": folder,
    }
    switches = ["--streaming", "--use-server-token-count", "--no-gpu-telemetry"]
    words = [str(word) for pair in options.items() for word in pair]
    subprocess.run([aiperf, "profile", *words, *switches], check=True, stdout=subprocess.DEVNULL)
    report = json.loads((folder / "profile_export_aiperf.json").read_text())
    medians = {ours: report[name]["p50"] for ours, name in THEIR_NAMES.items()}
    return medians, round(report["input_sequence_length"]["avg"])


def main(aiperf: str) -> bool:
    policy = Policy(chunk=8192, prefix_caching=False)
    with (
        tempfile.TemporaryDirectory() as name,
        LocalEngine(EngineOptions(simulate="rtx5090-qwen35"), policy) as engine,
        History(Path(name) / "h.db") as history,
    ):
        outside, prompt = theirs(aiperf, engine.url, Path(name))
        cell = {"kind": "closed", "prompt_tokens": prompt, "output_tokens": OUTPUT}
        recipe = Recipe.parse({"cells": [cell | {"concurrency": CLIENTS, "count": COUNT}]})
        [trial] = run_recipe(recipe, history, RunConfig(url=engine.url)).trials
    print(f"{COUNT} requests of {prompt} and {OUTPUT} tokens, {CLIENTS} at a time")
    apart = {name: (trial.metrics[name] or 0) / value - 1 for name, value in outside.items()}
    for name, value in outside.items():
        print(f"{name}: ours {trial.metrics[name]:.2f}, aiperf {value:.2f} ({apart[name]:+.1%})")
    return max(map(abs, apart.values())) <= GOAL


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1]))
