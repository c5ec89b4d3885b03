"""What `stepdeck record` costs for a fleet of busy servers, with limits watched, on one core.

    python -m benchmarks.history.fleet [--servers 64] [--seconds 300]

The goal is under one CPU second for each second recorded, no gap, and memory that levels off.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.history.stand_in_fleet import stand_in_fleet
from storage.history import History

_SLO = "TTFT p99 under 2 s and ITL p99 under 100 ms"
_PERIODS = 6
_CATCH_UP_S = 20


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--servers", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument(
        "--head-start", type=float, default=0, help="seconds that rings hold already"
    )
    given, more_flags = parser.parse_known_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        stand_in_fleet(given.servers, given.head_start) as urls,
    ):
        db = Path(folder) / "history.db"
        flags = ["--db", str(db), "--slo", _SLO, *(f"--url={url}" for url in urls), *more_flags]
        others_cpu_s = _cpu_of_ended_children()
        with (Path(folder) / "said.txt").open("w") as said:
            recorder = subprocess.Popen(
                [sys.executable, "-m", "console", "record", *flags], stdout=said, stderr=said
            )
        try:
            _watch(psutil.Process(recorder.pid), given.seconds)
        finally:
            recorder.send_signal(signal.SIGTERM)
            try:
                print(f"it caught up, and ended with code {recorder.wait(_CATCH_UP_S)}")
            except subprocess.TimeoutExpired:
                print("it had fallen behind; was its core busy with other work?")
                recorder.kill()
                recorder.wait()
        cpu_s = _cpu_of_ended_children() - others_cpu_s
        with History(db, create=False) as history:
            _report(history, cpu_s)


def _cpu_of_ended_children() -> float:
    return os.times().children_user + os.times().children_system


def _watch(recorder: psutil.Process, seconds: float) -> None:
    recorder.cpu_affinity([max(os.sched_getaffinity(0))])
    print("after s   CPU s per s   memory MiB")
    began = time.monotonic()
    for _ in range(_PERIODS):
        cpu_s, at = sum(recorder.cpu_times()[:2]), time.monotonic()
        time.sleep(seconds / _PERIODS)
        load = (sum(recorder.cpu_times()[:2]) - cpu_s) / (time.monotonic() - at)
        memory = recorder.memory_info().rss / 2**20
        print(f"{time.monotonic() - began:7.0f} {load:13.2f} {memory:12.0f}", flush=True)


def _report(history: History, cpu_s: float) -> None:
    value = history.database.value
    servers = value("SELECT count(*) FROM servers WHERE boots")
    server_seconds = value("SELECT sum(s) FROM (SELECT max(time) AS s FROM steps GROUP BY server)")
    steps = value("SELECT count(*) FROM step_events") / server_seconds
    requests = value("SELECT count(*) FROM request_events WHERE phase = 'end'") / server_seconds
    print(f"{servers} servers, each at {steps:.0f} steps and {requests:.1f} requests a second")
    print(f"gaps: {value('SELECT count(*) FROM gaps')}")
    print(f"CPU seconds per recorded second, with start-up: {cpu_s * servers / server_seconds:.2f}")
    print(f"a server writes {history.size_bytes() / server_seconds * 86_400 / 1e9:.1f} GB a day")


if __name__ == "__main__":
    main()
