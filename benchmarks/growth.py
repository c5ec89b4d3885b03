"""CPU time and memory at a usual size and at ten times that size. Both should grow in step.

python -m benchmarks.growth [CASE...]
"""

import sys
from collections.abc import Callable
from pathlib import Path

import httpx
import psutil

from benchmarks.lab.growth import Cost, cells, chats, file_turns, tuned, turns
from benchmarks.loopback import simulated
from engine_bridge.protocol.policy import Policy


def _cost_so_far(processes: list[psutil.Process]) -> Cost:
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    peak_kib = sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses)
    return sum(sum(process.cpu_times()[:2]) for process in processes), peak_kib / 1024


def choices(n: int) -> Cost:
    """One streamed request of 20,000 prompt tokens and 3,000 output tokens for each choice."""
    body = {"prompt": list(range(1000, 21_000)), "max_tokens": 3000, "n": n, "stream": True}
    with simulated(0.01, Policy(max_num_seqs=128)) as engine:
        api_server = psutil.Process(engine.pid)
        before = _cost_so_far(family := [api_server, *api_server.children()])
        reply = httpx.post(f"{engine.url}/v1/completions", json=body, timeout=600)
        assert reply.text.count('"finish_reason":"length"') == n
        after = _cost_so_far(family)
    return after[0] - before[0], after[1] - before[1]


# Each case with its usual size.
CASES: dict[str, tuple[Callable[[int], Cost], int]] = {
    "n": (choices, 12),
    "chats": (chats, 1000),
    "file_turns": (file_turns, 2000),
    "turns": (turns, 10),
    "cells": (cells, 50),
    "tune": (tuned, 100),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        case, size = CASES[name]
        (seconds, mib), (more_seconds, more_mib) = case(size), case(10 * size)
        print(
            f"{name} {size:,} to {10 * size:,}: "
            f"{seconds:.2f} to {more_seconds:.2f} s of CPU ({more_seconds / seconds:.1f} times), "
            f"{mib:.1f} to {more_mib:.1f} MiB ({more_mib / mib:.1f} times)"
        )
