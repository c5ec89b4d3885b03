"""Steady load for the console to watch: decodes, with a prompt of several chunks now and then."""

import asyncio
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.loopback import Connection, simulated
from engine_bridge.client import EngineClient
from engine_bridge.protocol.policy import Policy


@contextmanager
def busy_engine(
    step_ms: float, clients: int = 4, *, live_switch: bool = False, policy: Policy | None = None
) -> Iterator[EngineClient]:
    done = threading.Event()

    async def client(url: str, seed: int) -> None:
        connection, draw = Connection(url), random.Random(seed)
        while not done.is_set():
            prompt = [draw.randrange(1, 30_000)] * draw.choice((40, 200, 3000))
            await connection.complete(prompt, draw.randrange(100, 400))
        connection.close()

    async def load(url: str) -> None:
        await asyncio.gather(*(client(url, seed) for seed in range(clients)))

    with (
        simulated(step_ms, policy or Policy(), live_switch=live_switch) as engine,
        EngineClient(engine.url) as watcher,
    ):
        thread = threading.Thread(target=lambda: asyncio.run(load(engine.url)))
        thread.start()
        try:
            yield watcher
        finally:
            done.set()
            thread.join()


def steps_so_far(engine: EngineClient) -> int:
    page = engine.telemetry(max(engine.status().last_seq - 20, 0))
    return max((getattr(event, "step", 0) for event in page.events), default=0)
