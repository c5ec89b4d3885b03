"""Many busy servers at little cost: each plays one simulated engine's events into a real ring.

Sixty-four real engines would take all the CPU that the recorder is to be measured on.
"""

import asyncio
import multiprocessing
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from multiprocessing.connection import Connection
from urllib.parse import parse_qsl, urlsplit

import msgspec
from msgspec.structs import replace
from pydantic import SecretStr

from benchmarks.loopback import simulated
from engine_bridge.client.engine import EngineClient
from engine_bridge.control.ring import Ring
from engine_bridge.core.engine import Engine
from engine_bridge.protocol.events import Event, PrefillSpan, RequestEvent, StepEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.status import Status
from engine_bridge.simulator.cost import load_cost
from engine_bridge.simulator.executor import SimulatedExecutor
from engine_bridge.step.request import NewRequest
from engine_bridge.support.clocks import VirtualClock
from engine_bridge.support.hash_key import HashKey

STEPS_PER_S, REQUESTS_PER_S = 150, 20
_LAP_S = 60
_TENANTS = 50


def busy_lap() -> list[Event]:
    """A minute of a simulated engine from idle to idle, on a clock scaled to STEPS_PER_S."""
    clock, policy, draw = VirtualClock(), Policy(max_num_seqs=64), random.Random(0)
    executor = SimulatedExecutor(load_cost("rtx5090-qwen35"), EngineOptions(), policy, clock)
    engine, requests = Engine(executor, policy, clock), _LAP_S * REQUESTS_PER_S
    busy_steps = _LAP_S * STEPS_PER_S - 200
    for number in range(requests):
        prompt = [number] * int(draw.lognormvariate(5.0, 1.0) + 1)
        engine.add(NewRequest(f"{number:04}", prompt, draw.randrange(50, 200)))
        for _ in range((number + 1) * busy_steps // requests - number * busy_steps // requests):
            engine.step()
    while not engine.idle:
        engine.step()
    events = engine.take_events()
    scale = sum(isinstance(e, StepEvent) for e in events) / STEPS_PER_S / events[-1].time
    for event in events:
        event.time *= scale
        if isinstance(event, StepEvent):
            event.started_at *= scale
            event.execute_ms = event.duration_ms = event.duration_ms * scale
        elif isinstance(event, RequestEvent):
            event.user = f"tenant-{int(event.request_id) % _TENANTS}"
    return events


def endless(lap: list[Event], seed: int) -> Iterator[Event]:
    """The lap over and over, with ids as scattered as real ones."""
    steps, draw = sum(isinstance(event, StepEvent) for event in lap), random.Random(seed)
    for number in count():
        names = [f"cmpl-{draw.getrandbits(96):024x}" for _ in range(_LAP_S * REQUESTS_PER_S)]
        later_s, more = number * lap[-1].time, number * steps
        for event in lap:
            assert isinstance(event, StepEvent | RequestEvent)
            event = replace(event, time=event.time + later_s, step=event.step + more)
            if isinstance(event, RequestEvent):
                event.request_id = names[int(event.request_id)]
            else:
                event.started_at += later_s
                event.passed_id = None
                event.prefills = [
                    PrefillSpan(names[int(span.request_id)], span.start, span.tokens)
                    for span in event.prefills
                ]
            yield event


class _StandIn:
    def __init__(self, number: int, lap: list[Event], status: Status, head_start_s: float) -> None:
        self._status = replace(status, boot_id=f"boot-{number}", idle=False)
        self._ring = Ring(self._status.boot_id, HashKey(SecretStr("benchmark")))
        self._events, self._head_start_s = endless(lap, number), head_start_s
        self._next = next(self._events)
        self._began: float | None = None  # at its first call

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                target = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
                body = await self._reply(target)
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
        writer.close()

    async def _reply(self, target: str) -> bytes:
        self._began = self._began or time.time() - self._head_start_s
        now, due = time.time() - self._began, []
        while self._next.time <= now:
            due.append(self._next)
            self._next = next(self._events)
        self._ring.extend(due)
        route = urlsplit(target)
        if route.path == "/status":
            present = {"time": now, "last_seq": self._ring.last_seq, "started_unix": self._began}
            return msgspec.json.encode(replace(self._status, **present))
        query = dict(parse_qsl(route.query))
        return await self._ring.read(int(query["after"]), int(query["limit"]), 0)


def _serve(servers: int, status: Status, head_start_s: float, parent: Connection) -> None:
    async def serve() -> None:
        lap = busy_lap()
        listening = [
            await asyncio.start_server(_StandIn(n, lap, status, head_start_s).serve, "127.0.0.1")
            for n in range(servers)
        ]
        parent.send([f"http://127.0.0.1:{each.sockets[0].getsockname()[1]}" for each in listening])
        await asyncio.to_thread(parent.poll, None)

    asyncio.run(serve())


@contextmanager
def stand_in_fleet(servers: int, head_start_s: float = 0.0) -> Iterator[list[str]]:
    """The servers' URLs. Each has run for `head_start_s` when it is first called."""
    with simulated(1.0, Policy(max_num_seqs=64)) as engine, EngineClient(engine.url) as client:
        status = client.status()
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(servers, status, head_start_s, theirs))
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()
