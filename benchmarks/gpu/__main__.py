"""The GPU tests and benchmark, with no download and no web server: python -m benchmarks.gpu"""

import argparse
import gc
import os
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import torch
import triton

from benchmarks.gpu import cells
from benchmarks.gpu.limits import Limits, measure_limits
from benchmarks.gpu.models import CONFIGS, shape_named
from benchmarks.gpu.rig import Rig

TESTS = Path(__file__).parents[2] / "tests/engine_bridge/native/runtime/cuda"
PARTS = ("tests", "decode", "prefill", "share", "pacing", "peer")
# Streams, prompt tokens and output tokens. The first is the target's.
BATCHES = [(32, 128, 128), (32, 512, 128)]
# The model that the targets are for, the % of the bandwidth limit, and the ratio to `generate`.
TARGET_MODEL, BANDWIDTH_TARGET, PEER_TARGET = "llama-3.1-8b", 70, 3


def show(title: str, rows: list[cells.Row]) -> None:
    def text(value: str | float) -> str:
        if isinstance(value, str | int):
            return str(value)
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    lines = [list(rows[0]), ["---"] * len(rows[0]), *([*map(text, row.values())] for row in rows)]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def tests_pass() -> bool:
    # The suite's own conftest starts web servers, which this machine need not have installed.
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--confcutdir={TESTS}", TESTS]
    workers = ["-n", "12"] if find_spec("xdist") else []  # most of the time goes into compiling
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run([*command, *workers], env=environment, check=False).returncode == 0


def time_batches(seconds: Callable[[int, int, int], float]) -> list[float]:
    """The median of three runs, after one that warms up."""
    return [median([seconds(*batch) for _ in range(4)][1:]) for batch in BATCHES]


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def measure(name: str, parts: list[str], limits: Limits) -> list[str]:
    """Print the model's tables, and return the targets that it misses."""
    release()
    rig, misses = Rig(shape_named(name)), []
    print(f"\n## {name}: start-up check {rig.check_s:.1f} s, graphs {rig.capture_s:.1f} s")
    if "decode" in parts:
        show("Decode", rows := cells.decode(rig, limits))
        if float(rows[0]["% of limit, off"]) < BANDWIDTH_TARGET:
            misses.append(f"{BANDWIDTH_TARGET}% of the bandwidth limit for one stream")
    if "prefill" in parts:
        show("Prefill", cells.prefill(rig))
    if "share" in parts:
        show("Compute share", cells.compute_share(rig))
    if "pacing" in parts:
        show("Pacing", cells.pacing(rig))
    used, planned = rig.workspace_used() / 2**30, rig.plan.workspace_bytes / 2**30
    print(f"\nWorkspace: {used:.2f} GiB used, {planned:.2f} GiB set aside")
    if "peer" in parts:
        from benchmarks.gpu.peer import Peer

        ours = time_batches(lambda *batch: cells.batch_seconds(rig, *batch))
        del rig  # its pool fills the card
        release()
        theirs = time_batches(Peer(CONFIGS[name]).batch_seconds)
        rows = [
            {
                "streams": streams,
                "in": prompt,
                "out": output,
                "tok/s": streams * output / our,
                "generate tok/s": streams * output / their,
                "ratio": their / our,
            }
            for (streams, prompt, output), our, their in zip(BATCHES, ours, theirs, strict=True)
        ]
        show("Against transformers, prefill included", rows)
        if theirs[0] / ours[0] < PEER_TARGET:
            misses.append(f"{PEER_TARGET} times transformers' generate")
    return misses if name == TARGET_MODEL else []


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=[TARGET_MODEL])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no CUDA device")
    misses = ["the tests"] if "tests" in arguments.only and not tests_pass() else []
    if arguments.only != ["tests"]:
        limits = measure_limits()
        print(
            f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton "
            f"{triton.__version__}: {limits.bytes_per_s / 1e12:.2f} TB/s, "
            f"{limits.flops / 1e12:.0f} TFLOP/s"
        )
        for name in arguments.models:
            misses += measure(name, arguments.only, limits)
    print("\nMissed: " + "; ".join(misses) if misses else "\nNothing missed")
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
