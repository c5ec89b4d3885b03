"""Steps stored a second: by a recorder over HTTP, and straight from a simulation.

python -m benchmarks.history.recorder_rate
"""

import asyncio
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.history.long_run import busy_stretch
from benchmarks.loopback import Connection, simulated
from engine_bridge.client.engine import EngineClient
from engine_bridge.client.fleet import UrlFleet
from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.policy import Policy
from storage.capture.recorder import Recorder
from storage.history import History
from storage.inspect.windows import count_steps

_REPEATS = 5
_STEPS = 90_000  # they fit in the engine's ring


async def _fill_ring(url: str) -> None:
    connection = Connection(url)
    for number in range(_STEPS // 500):
        await connection.complete([number] * 100, 500)
    connection.close()


def over_http(client: EngineClient, history: History) -> float:
    began = time.perf_counter()
    with Recorder(history, UrlFleet([client.url]), client.keys) as recorder:
        recorder.flush()
        seconds = time.perf_counter() - began
    return count_steps(history, recorder.state.run_id) / seconds


def from_simulation(history: History) -> float:
    events, run_id = busy_stretch(), history.runs.create("recipe", "rate")
    began = time.perf_counter()
    writer = history.events.writer(run_id, Boot(boot_id="simulated", started_unix=0))
    writer.add(events)
    writer.flush()
    seconds = time.perf_counter() - began
    return count_steps(history, history.events.ranges(run_id)) / seconds


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        simulated(0.001, Policy()) as engine,
        EngineClient(engine.url) as client,
    ):
        asyncio.run(_fill_ring(engine.url))
        rates = []
        for repeat in range(_REPEATS):
            with History(Path(folder) / f"{repeat}.db") as history:
                rates.append((from_simulation(history), over_http(client, history)))
    direct, recorded = map(median, zip(*rates, strict=True))
    print(f"recorder, over HTTP: {recorded:9,.0f} steps/s (median of {_REPEATS})")
    print(f"from a simulation:   {direct:9,.0f} steps/s")


if __name__ == "__main__":
    main()
