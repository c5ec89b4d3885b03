"""`capacity` on whole traces, and a plain `run` on its count and on one replica fewer.

python -m benchmarks.capacity FOLDER

It takes each timed trace of the folder, and three that it makes: 2,000 and 20,000 rows of steady
chat, and 10,000 with a short heavy burst.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

from recipes.load.datasets.traces import read_trace

LIMITS_MS = {"ttft_p99_ms": 2000, "itl_p99_ms": 100}
LONG_PROMPT_TOKENS, LONG_PROMPT_TTFT_MS = 32_768, 10_000  # such a prompt alone takes about 2 s
MOST_SECONDS = {2000: 12, 20_000: 60}  # by rows, on two free cores
MADE = {"steady-2000": (2000, 0), "burst-10000": (10_000, 300), "steady-20000": (20_000, 0)}


class Measured(NamedTuple):
    output: Any
    seconds: float
    cpu_seconds: float
    peak_mib: float  # of the largest process


def write_trace(path: Path, rows: int, burst: int) -> Path:
    """Chat at 12 requests a second. The burst's prompts are long, and come at 30 a second."""
    draw, at_s, lines = random.Random(0), 0.0, ["timestamp_s,input_tokens,output_tokens"]
    for row in range(rows):
        in_burst = 0 <= row - rows * 2 // 3 < burst
        prompt = draw.randint(4000, 8000) if in_burst else draw.randint(100, 2100)
        lines.append(f"{at_s:.4f},{prompt},{draw.randint(30, 500)}")
        at_s += draw.expovariate(30 if in_burst else 12)
    path.write_text("\n".join(lines))
    return path


def _stepdeck(folder: Path, *words: str) -> Measured:
    flags = ["--simulate", "h100-dense", "--db", str(folder / "history.db"), "--json"]
    began = time.monotonic()
    with (output := folder / "output.json").open("w") as file:
        command = [sys.executable, "-m", "console", *words, *flags]
        child = subprocess.Popen(command, stdout=file, stderr=subprocess.DEVNULL)
        _, _, usage = os.wait4(child.pid, 0)
    seconds, cpu_seconds = time.monotonic() - began, usage.ru_utime + usage.ru_stime
    return Measured(json.loads(output.read_text()), seconds, cpu_seconds, usage.ru_maxrss / 1024)


def _holds(trace: Path, folder: Path) -> bool:
    limits = dict(LIMITS_MS)
    if read_trace(trace).prompt_tokens.max() > LONG_PROMPT_TOKENS:
        limits["ttft_p99_ms"] = LONG_PROMPT_TTFT_MS
    slo = " and ".join(f"{name} under {limit} ms" for name, limit in limits.items())
    plan, seconds, cpu_seconds, peak_mib = _stepdeck(folder, "capacity", str(trace), "--slo", slo)
    count, rows = plan["replicas"], plan["requests"]
    print(
        f"{trace.name}: {rows:,} rows in {seconds:.0f} s, {cpu_seconds:.0f} s of CPU and "
        f"{peak_mib:.0f} MiB: {count} replicas with {plan['change']}",
        flush=True,
    )
    cell = {"kind": "trace", "path": str(trace), "too_long": "clip"}
    policy = {key: value for key, value in plan["policy"].items() if value is not None}
    (recipe := folder / "check.toml").write_text(tomlkit.dumps({"policy": policy, "cells": [cell]}))
    right = count is not None
    for replicas in range(max(1, count - 1), count + 1) if count else ():
        run = _stepdeck(folder, "run", str(recipe), "--replicas", str(replicas)).output
        metrics = run["trials"][0]["metrics"]
        met = all(metrics[name] <= limit for name, limit in limits.items())
        right &= met == (replicas == count)
        figures = ", ".join(f"{name} {metrics[name]:.0f}" for name in LIMITS_MS)
        print(f"  `run` on {replicas}: {figures}", flush=True)
    return right and seconds <= MOST_SECONDS.get(rows, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="of trace files")
    parser.add_argument("--made", choices=MADE, nargs="*", default=list(MADE))
    arguments = parser.parse_args()
    files = sorted(arguments.folder.absolute().iterdir()) if arguments.folder else []
    traces = [path for path in files if read_trace(path).timed]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        traces += [write_trace(folder / f"{made}.csv", *MADE[made]) for made in arguments.made]
        held = [_holds(trace, folder) for trace in traces]
    raise SystemExit(not all(held))


if __name__ == "__main__":
    main()
