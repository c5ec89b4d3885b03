"""The histories that the commands are timed on."""

import gzip
import random
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks.history.fleet_hour import copy_server
from benchmarks.history.long_run import later
from engine_bridge.core.engine import Engine
from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.events import Event, RequestEvent, StepEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import load_cost
from engine_bridge.simulator.executor import SimulatedExecutor
from engine_bridge.step.request import NewRequest
from engine_bridge.support.clocks import VirtualClock
from engine_bridge.support.hash_key import HashKey
from engine_bridge.telemetry.prefix_index import PrefixIndex
from engine_bridge.telemetry.prefix_records import BLOCK_TOKENS
from storage.history import History

_LAP_REQUESTS, _TENANTS, _SESSIONS = 1000, 500, 100
_SYSTEM_TOKENS, _LONGEST_SESSION, _KV_TOKENS = 512, 6000, 65_536
_POLICY = Policy(max_num_seqs=64, chunk=2048, admission="estimate")


@cache
def _chat_lap() -> list[Event]:
    """Chats behind one system prompt, in bursts that queue, on a pool so small that it preempts."""
    clock, draw = VirtualClock(), random.Random(0)
    options = EngineOptions(kv_tokens=_KV_TOKENS, max_model_len=16_384)
    engine = Engine(
        SimulatedExecutor(load_cost("h100-dense"), options, _POLICY, clock), _POLICY, clock
    )
    engine.record_prefixes()
    sessions = [[1] * _SYSTEM_TOKENS for _ in range(_SESSIONS)]
    for number in range(_LAP_REQUESTS):
        tokens = draw.choice(sessions)
        if len(tokens) > _LONGEST_SESSION:
            del tokens[_SYSTEM_TOKENS:]
        tokens += [number + 2] * min(int(draw.lognormvariate(5.3, 1.1)) + 1, _LONGEST_SESSION)
        engine.add(NewRequest(f"{number:03}", list(tokens), draw.randrange(20, 400)))
        while number % 50 == 49 and engine.status().waiting:
            engine.step()
    while not engine.idle:
        engine.step()
    return engine.take_events()


def _laps(lap: list[Event], count: int) -> Iterator[Event]:
    """The lap over and over. Only the system prompt is common to two laps."""
    draw, index = random.Random(0), PrefixIndex(HashKey())
    steps = sum(isinstance(event, StepEvent) for event in lap)
    for number in range(count):
        salt = np.uint64(draw.getrandbits(64))
        tenants = [f"user-{int(_TENANTS ** draw.random())}" for _ in range(_LAP_REQUESTS)]
        for original in lap:
            event = later(original, number, number * lap[-1].time, number * steps, draw)
            if isinstance(event, RequestEvent):
                event.user = tenants[int(event.request_id[-3:])]
                if event.prefix:
                    hashes = np.frombuffer(event.prefix, np.uint64).copy()
                    hashes[_SYSTEM_TOKENS // BLOCK_TOKENS * (event.phase != "end") :] ^= salt
                    event.prefix = hashes.tobytes()
                index.add(event)
            yield event


def record_chats(path: Path, requests: int, *, speed: float = 1, servers: int = 1) -> None:
    """A recording as a recorder stores it, with so many requests on each server, at about ten a
    second times `speed`."""
    lap: list[Event] = [
        replace(event, time=event.time / speed, duration_ms=event.duration_ms / speed)
        if isinstance(event, StepEvent)
        else replace(event, time=event.time / speed)
        for event in _chat_lap()
    ]
    boot = Boot(
        boot_id="b0",
        pod="pod-0",
        url="http://pod-0",
        started_unix=1.7e9,
        simulated=True,
        policy=_POLICY.model_dump(),
        kv_total_blocks=_KV_TOKENS // BLOCK_TOKENS,
        kv_block_tokens=BLOCK_TOKENS,
    )
    with History(path) as history:
        run_id = history.runs.create("recording", "chats", simulated=True)
        writer = history.events.writer(run_id, boot)
        writer.add(_laps(lap, requests // _LAP_REQUESTS))
        history.digests.keep(span := writer.flush())
        for n in range(1, servers):
            copy = replace(boot, boot_id=f"b{n}", pod=f"pod-{n}", url=f"http://pod-{n}")
            copy_server(history, run_id, span, copy)
        history.runs.update_context(run_id, watched=True)
        history.runs.finish(run_id)


def write_vllm_log(path: Path, steps: int) -> None:
    """A log with iteration details, at 100 steps a second."""
    draw = random.Random(0)
    with path.open("w") as log:
        for step in range(steps):
            prompts, decodes = int(draw.random() < 0.1), draw.randrange(1, 64)
            log.write(
                f"INFO {time.strftime('%m-%d %H:%M:%S', time.gmtime(step // 100))} "
                f"Iteration({step}): {prompts} context requests, {prompts * 900} context tokens, "
                f"{decodes} generation requests, {decodes} generation tokens, "
                f"iteration elapsed time: {draw.uniform(8, 12):.2f} ms\n"
            )


def unpacked(recording: Path, path: Path) -> None:
    with gzip.open(recording) as packed, path.open("wb") as plain:
        shutil.copyfileobj(packed, plain)


def without_digests(source: Path, path: Path) -> None:
    """A copy of the history as a migration leaves it."""
    shutil.copy(source, path)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE step_blocks SET digest = NULL")
