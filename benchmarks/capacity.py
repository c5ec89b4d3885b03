"""`capacity` on the first rows of a trace, and a plain `run` at the rate that it names.

python -m benchmarks.capacity azure_2023_conv.csv
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

import tomlkit

LIMITS_MS = {"ttft_p99_ms": 2000, "tpot_p99_ms": 50}
SLO = "TTFT p99 under 2 s and TPOT p99 under 50 ms"
MOST_SECONDS = {300: 30, 2000: 180}  # by rows
LEAST_QPS = {300: 3.5}


def _stepdeck(folder: Path, *words: str) -> Any:
    flags = ["--simulate", "rtx5090-qwen35", "--db", str(folder / "history.db"), "--json"]
    command = [sys.executable, "-m", "console", *words, *flags]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))


def _holds(trace: Path, rows: int, folder: Path) -> bool:
    with trace.open() as lines:
        (part := folder / trace.name).write_text("".join(islice(lines, rows + 1)))
    began = time.monotonic()
    plan = _stepdeck(folder, "capacity", str(part), "--slo", SLO)
    seconds = time.monotonic() - began
    cell = {"kind": "trace", "path": str(part), "speed": plan["max_qps"] / plan["offered_qps"]}
    (recipe := folder / "check.toml").write_text(
        tomlkit.dumps({"policy": plan["change"], "cells": [cell]})
    )
    metrics = _stepdeck(folder, "run", str(recipe))["trials"][0]["metrics"]
    print(
        f"{rows:,} rows in {seconds:.0f} s: {plan['max_qps']} req/s with {plan['change']} "
        f"({plan['current_max_qps']} without), {plan['replicas']} replicas for "
        f"{plan['offered_qps']:.2f} req/s; `run` gives "
        + ", ".join(f"{name} {metrics[name]:.1f}" for name in LIMITS_MS)
    )
    met = all(metrics[name] <= limit for name, limit in LIMITS_MS.items())
    return met and seconds <= MOST_SECONDS[rows] and plan["max_qps"] >= LEAST_QPS.get(rows, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a table with one line of headings")
    parser.add_argument("--rows", type=int, choices=MOST_SECONDS, action="append")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        held = [_holds(arguments.trace, n, Path(folder)) for n in arguments.rows or MOST_SECONDS]
    raise SystemExit(not all(held))


if __name__ == "__main__":
    main()
