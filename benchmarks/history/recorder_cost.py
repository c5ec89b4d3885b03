"""What a recorder costs a real model's throughput.

    python -m benchmarks.history.recorder_cost [--pairs 40] [--streams 8]

One recorder process is stopped and continued by signal, so short rounds with and without it can
alternate. It catches up between rounds, untimed, on what it missed while stopped.
"""

import argparse
import asyncio
import math
import os
import signal
import tempfile
import time
from pathlib import Path
from statistics import fmean, median, stdev

import psutil
from scipy.stats import t as student

from benchmarks.loopback import Connection
from engine_bridge.client.engine import EngineClient
from engine_bridge.client.launch import LocalEngine
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from recipes.monitor.recorder_process import RecorderProcess
from storage.history import History

_OUTPUT_TOKENS = 48


async def _tokens_per_s(url: str, streams: int) -> float:
    connections = [Connection(url) for _ in range(streams)]
    began = time.perf_counter()
    tokens = await asyncio.gather(*(c.complete([9] * 8, _OUTPUT_TOKENS) for c in connections))
    seconds = time.perf_counter() - began
    for connection in connections:
        connection.close()
    return sum(tokens) / seconds


def _catch_up(client: EngineClient, history: History) -> None:
    held = "SELECT max(last_seq) FROM stored_ranges"
    while (history.database.value(held) or 0) < client.status().last_seq:
        time.sleep(0.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=40)
    parser.add_argument("--streams", type=int, default=8)
    arguments = parser.parse_args()
    rates: dict[bool, list[float]] = {False: [], True: []}
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalEngine(EngineOptions(), Policy()) as engine,
        EngineClient(engine.url) as client,
        History(Path(folder) / "history.db") as history,
        RecorderProcess(history.path, engine.url) as recorder,
    ):
        asyncio.run(_tokens_per_s(engine.url, arguments.streams))
        _catch_up(client, history)
        process = psutil.Process(recorder.pid)
        process.cpu_percent()
        for pair in range(arguments.pairs):
            for recording in (pair % 2 == 0, pair % 2 == 1):
                os.kill(recorder.pid, signal.SIGCONT if recording else signal.SIGSTOP)
                try:
                    rates[recording].append(
                        asyncio.run(_tokens_per_s(engine.url, arguments.streams))
                    )
                finally:
                    os.kill(recorder.pid, signal.SIGCONT)
                _catch_up(client, history)
        cpu_percent = process.cpu_percent()
    ratios = [math.log(on / off) for on, off in zip(rates[True], rates[False], strict=True)]
    reach = student.ppf(0.975, len(ratios) - 1) * stdev(ratios) / math.sqrt(len(ratios))
    low, change, high = (math.expm1(fmean(ratios) + side * reach) for side in (-1, 0, 1))
    print(f"without: {median(rates[False]):.1f} tok/s, with: {median(rates[True]):.1f} tok/s")
    print(f"change: {change:+.2%} (95% interval {low:+.2%} to {high:+.2%}, {len(ratios)} pairs)")
    print(f"the recorder used {cpu_percent:.1f}% of a core")


if __name__ == "__main__":
    main()
