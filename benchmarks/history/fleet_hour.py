"""How quickly commands answer on an hour of eight servers, each at 150 steps and 20 requests a
second.

    python -m benchmarks.history.fleet_hour [--db FILE]

One server's hour is stored as a recorder stores it, and its rows are copied for the other seven.
That takes 1.2 GB and a minute or two; `--db` keeps it for another time.
"""

import argparse
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from msgspec.structs import replace

from benchmarks.history.long_run import busy_stretch, later
from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.events import Event, StepEvent
from storage.db.records import Range
from storage.history import History

COMMANDS = ("servers", "stalls", "clients", "show")
_SERVERS, _SECONDS, _STEPS_PER_S, _REQUESTS_PER_S = 8, 3600, 150, 20
_LAP_REQUESTS = 2000
_REPEATS = 3
_TABLES_OF_A_BOOT = ("step_events", "request_events", "step_blocks", "stored_ranges")


def _lap() -> list[Event]:
    """A simulated stretch with 7.5 steps to a request, on a clock that gives it the wanted rate."""
    events = busy_stretch(_LAP_REQUESTS, slots=54)
    scale = _LAP_REQUESTS / _REQUESTS_PER_S / events[-1].time
    return [
        replace(event, time=event.time * scale, duration_ms=event.duration_ms * scale)
        if isinstance(event, StepEvent)
        else replace(event, time=event.time * scale)
        for event in events
    ]


def make_recording(history: History) -> None:
    lap, draw = _lap(), random.Random(0)
    steps = sum(isinstance(event, StepEvent) for event in lap)
    assert steps >= _STEPS_PER_S * lap[-1].time, steps
    run_id = history.runs.create("recording", "fleet", simulated=True)
    boots = [
        Boot(boot_id=f"b{n}", pod=f"pod-{n}", url=f"http://pod-{n}", started_unix=1.7e9)
        for n in range(_SERVERS)
    ]
    writer = history.events.writer(run_id, boots[0])
    for number in range(round(_SECONDS / lap[-1].time)):
        writer.add(later(e, number, number * lap[-1].time, number * steps, draw) for e in lap)
    history.digests.keep(span := writer.flush())
    for boot in boots[1:]:
        copy_server(history, run_id, span, boot)
    history.runs.finish(run_id)


def copy_server(history: History, run_id: int, source: Range, copy: Boot) -> None:
    """Add a server to the run that has the same events as `source`."""
    history.events.store(run_id, copy, [], after=0)
    old, new = (history.events.boot_key(each.boot_id) for each in (source, copy))
    with history.database.write() as connection:
        for table in _TABLES_OF_A_BOOT:
            names = [row[1] for row in connection.execute(f"PRAGMA table_info({table})")]
            values = ", ".join(str(new) if name == "boot" else name for name in names)
            connection.execute(f"INSERT INTO {table} SELECT {values} FROM {table} WHERE boot={old}")
        connection.execute(
            "UPDATE run_ranges SET last_seq = ? WHERE boot = ?", (source.last_seq, new)
        )


def _cpu_seconds(command: list[str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.check_output(command)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", type=Path)
    with tempfile.TemporaryDirectory() as folder:
        path = parser.parse_args().db or Path(folder) / "fleet.db"
        if not path.exists():
            with History(path) as history:
                make_recording(history)
        print(f"{path.stat().st_size / 1e9:.2f} GB; medians of {_REPEATS}, with start-up")
        for name in COMMANDS:
            command = [sys.executable, "-P", "-m", "console", name, "--db", str(path)]
            took = median(_cpu_seconds(command) for _ in range(_REPEATS))
            print(f"{took:6.2f} s of CPU  stepdeck {name}", flush=True)


if __name__ == "__main__":
    main()
