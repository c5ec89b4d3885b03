"""How quickly commands answer on one very long recording.

    python -m benchmarks.history.long_run [--steps 10000000] [--db FILE]

Ten million steps take 1.5 GB and a few minutes to make; `--db` keeps them for another time.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from msgspec.structs import replace

from engine_bridge.core.engine import Engine
from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.events import Event, RequestEvent, StepEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import load_cost
from engine_bridge.simulator.executor import SimulatedExecutor
from engine_bridge.step.request import NewRequest
from engine_bridge.support.clocks import VirtualClock
from storage.db.records import Range
from storage.history import History

COMMANDS = (
    ("runs",),
    ("show", "last"),
    ("stalls",),
    ("request", "call-3-200"),
    ("clients", "last"),
    ("show", "last@3600..7200"),
    ("stalls", "last@3600..7200"),
    ("clients", "last@3600..7200"),
    ("compare", "last@3600..7200", "last@7200..10800"),
    ("query", "SELECT sum(output_tokens) FROM steps WHERE run_id = 1"),
)
_REPEATS = 5
_USERS = 50


def busy_stretch(requests: int = 400, slots: int = 8) -> list[Event]:
    """A simulated engine's events under mixed load, from idle to idle."""
    clock, policy, draw = VirtualClock(), Policy(max_num_seqs=slots), random.Random(0)
    executor = SimulatedExecutor(load_cost("rtx5090-qwen35"), EngineOptions(), policy, clock)
    engine = Engine(executor, policy, clock)
    for number in range(requests):
        prompt = [number] * int(draw.lognormvariate(5.5, 1.2) + 1)
        engine.add(NewRequest(f"{number:03}", prompt, draw.randrange(100, 700)))
        while engine.status().waiting:
            engine.step()
    while not engine.idle:
        engine.step()
    return engine.take_events()


def make_recording(history: History, steps: int) -> None:
    """That stretch over and over, each step's time varied by up to a fifth."""
    stretch, draw = busy_stretch(), random.Random(0)
    length_s, count = stretch[-1].time, sum(isinstance(e, StepEvent) for e in stretch)
    run_id = history.runs.create("recording", "long", simulated=True)
    writer = history.events.writer(run_id, Boot(boot_id="long", started_unix=1.7e9, simulated=True))
    for lap in range(-(-steps // count)):
        writer.add(later(event, lap, lap * length_s, lap * count, draw) for event in stretch)
    history.digests.keep(writer.flush())  # as a recorder does
    history.runs.finish(run_id)


def later(event: Event, lap: int, seconds: float, steps: int, draw: random.Random) -> Event:
    if isinstance(event, RequestEvent):
        name = f"{lap}-{event.request_id}"
        return replace(
            event,
            time=event.time + seconds,
            step=event.step + steps,
            request_id=name,
            client_id=f"call-{name}",
            user=f"user-{int(event.request_id) % _USERS}",
        )
    assert isinstance(event, StepEvent)
    duration_ms = event.duration_ms * (1 - draw.random() / 5)
    return replace(
        event,
        time=event.time + seconds,
        step=event.step + steps,
        started_at=event.time + seconds - duration_ms / 1000,
        duration_ms=duration_ms,
        prefills=[replace(p, request_id=f"{lap}-{p.request_id}") for p in event.prefills],
    )


def open_for_replay(path: Path) -> None:
    """What a replay reads to show a moment near the end."""
    with History(path, create=False) as history:
        events = history.events
        span: Range = events.ranges(history.runs.get("last").run_id)[0]
        _, end = events.time_span(span) or (0, 0)
        after = events.seek_time(span, 0.9 * end)
        assert events.open_requests(span, after) and events.read(span, after)
        events.policy_at(span.boot_id, after)


def _seconds(job: Callable[[], object]) -> float:
    times = []
    for _ in range(_REPEATS):
        began = time.perf_counter()
        job()
        times.append(time.perf_counter() - began)
    return median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--db", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.db or Path(folder) / "long.db"
        if not path.exists():
            with History(path) as history:
                make_recording(history, arguments.steps)
        print(f"{path.stat().st_size / 1e9:.2f} GB; medians of {_REPEATS}, with start-up")
        for words in COMMANDS:
            command = [sys.executable, "-P", "-m", "console", *words, "--db", str(path)]
            took = _seconds(lambda c=command: subprocess.check_output(c))  # type: ignore[misc]
            print(f"{took:6.2f} s  stepdeck {' '.join(words)}")
        print(f"{_seconds(lambda: open_for_replay(path)):6.2f} s  open and seek, in process")


if __name__ == "__main__":
    main()
