"""Soak a simulated engine: a tenth of the requests hang up, and the policy keeps switching.

    python -m benchmarks.soak [--requests 100000] [--replicas 1]

Every request must have one recorded ending, every page must come back, and memory must be flat.
"""

import argparse
import asyncio
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle

import psutil
import uvloop

from benchmarks.loopback import Connection, simulated
from engine_bridge.client import EngineClient
from engine_bridge.control.ring import RING_EVENTS
from engine_bridge.protocol.events import RequestEvent, StepEvent
from engine_bridge.protocol.policy import Policy

CLIENTS = 96
SWITCH_EVERY_S = 0.5
FLAT = 0.05
POLICIES = (
    {"admission": "estimate", "overlap": True, "prefill_schedule_interval": 4},
    {"admission": "reserve", "overlap": False, "prefill_compute_share": "auto", "chunk": 128},
    {"admission": "estimate", "overlap": False, "decode_priority": "paced"},
    {"admission": "reserve", "overlap": True, "decode_priority": "off", "chunk": 1024},
)


@dataclass
class Result:
    requests: int
    seconds: float = 0.0
    switches: int = 0
    endings: Counter[str | None] = field(default_factory=Counter)  # by the client's id
    outcomes: Counter[str | None] = field(default_factory=Counter)
    unaccounted_tokens: int = 0  # the steps' less the endings'
    short_replies: int = 0
    dropped_events: int = 0
    used_blocks: int = 0
    memory_mib: list[float] = field(default_factory=list)  # all processes, once the ring is full

    def problems(self) -> list[str]:
        once = sum(self.endings[str(number)] == 1 for number in range(self.requests))
        counts = {
            "requests without exactly one ending": self.requests - once,
            "failures": self.requests - self.outcomes["length"] - self.outcomes["cancelled"],
            "short replies": self.short_replies,
            "tokens unaccounted for": self.unaccounted_tokens,
            "events dropped": self.dropped_events,
            "blocks still used": self.used_blocks,
        }
        problems = [f"{count} {name}" for name, count in counts.items() if count]
        if self.memory_mib and self.memory_mib[-1] > self.memory_mib[0] * (1 + FLAT):
            problems.append("memory grew")
        return problems


class _Soak:
    def __init__(self, client: EngineClient, api_server: psutil.Process, result: Result) -> None:
        self._client = client
        self._processes = [api_server, *api_server.children()]
        self._result = result
        self._after = 0

    async def run(self) -> None:
        numbers = iter(range(self._result.requests))
        load = asyncio.gather(*(self._send(numbers) for _ in range(CLIENTS)))
        for change in cycle(POLICIES):
            if (await asyncio.wait([load], timeout=SWITCH_EVERY_S))[0]:
                break
            await asyncio.to_thread(self._client.set_policy, change, drain=60)
            self._result.switches += 1
            await asyncio.to_thread(self._read_events)
        await load
        await asyncio.to_thread(self._client.set_policy, {}, drain=60)  # until the last hang-up
        self._read_events()
        self._result.used_blocks = self._client.status().kv_used_blocks

    async def _send(self, numbers: Iterator[int]) -> None:
        connection = Connection(self._client.url)
        for number in numbers:
            draw = random.Random(number)
            prompt = [draw.randrange(200)] * draw.randrange(1, 40) + [number % 30_000] * 20
            if draw.random() < 0.1:
                await connection.complete(prompt, 1000, str(number), draw.randrange(4))
            else:
                tokens = draw.randrange(1, 16)
                came = await connection.complete(prompt, tokens, str(number))
                self._result.short_replies += came != tokens
        connection.close()

    def _read_events(self) -> None:
        result, last = self._result, self._client.status().last_seq
        while self._after < last:
            page = self._client.telemetry(self._after)
            self._after = page.next
            result.dropped_events += page.dropped
            for event in page.events:
                if isinstance(event, StepEvent):
                    result.unaccounted_tokens += event.output_tokens
                elif isinstance(event, RequestEvent) and event.phase == "end":
                    result.unaccounted_tokens -= event.output_tokens
                    result.endings[event.client_id] += 1
                    result.outcomes[event.outcome] += 1
        if self._after > RING_EVENTS:
            result.memory_mib.append(sum(p.memory_info().rss for p in self._processes) / 2**20)


def soak(requests: int, replicas: int) -> Result:
    result = Result(requests)
    with (
        simulated(0.1, Policy(max_num_seqs=64), replicas=replicas, kv_tokens=8192) as engine,
        EngineClient(engine.url) as client,
    ):
        began = time.monotonic()
        uvloop.run(_Soak(client, psutil.Process(engine.pid), result).run())
        result.seconds = time.monotonic() - began
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--replicas", type=int, default=1)
    result = soak(**vars(parser.parse_args()))
    print(f"{result.requests} requests in {result.seconds:.1f} s, amid {result.switches} switches")
    print("endings:", dict(result.outcomes))
    if memory := result.memory_mib:
        print(f"memory: {memory[0]:.1f} MiB when the ring had filled, {memory[-1]:.1f} at the end")
    print("\n".join(problems := result.problems()) or "nothing lost")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
