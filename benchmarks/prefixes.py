"""The cost of recording prefixes and of explaining them. Goal: 1 ms a 100,000-token request.

With the environment of `make test-vllm`, it also runs itself in that Python, for the plug-in.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from engine_bridge.protocol.events import RequestEvent, RequestPhase
from engine_bridge.step.hashes import token_array
from engine_bridge.support.hash_key import HashKey
from engine_bridge.telemetry.prefix_hashes import PrefixHasher
from engine_bridge.telemetry.prefix_index import INDEX_BYTES, PrefixIndex
from tests.vllm.environment import ROOT, STAND_IN, VARIABLES, VLLM_ENV

GOAL_MS = 1.0
PROMPT, REPLY, ROUNDS = 100_000, 500, 21
REQUESTS, TURNS = 100_000, 20
_draw = random.Random(0)


def text(count: int) -> list[int]:
    return _draw.choices(range(40_000), k=count)


def cpu_ms(call: Callable[..., object], *arguments: object) -> float:
    began = time.thread_time()
    call(*arguments)
    return (time.thread_time() - began) * 1000


def on_our_engine() -> float:
    from engine_bridge.core.requests import OpenRequests
    from engine_bridge.step.request import NewRequest, Request, interned

    requests, times = OpenRequests(0), []
    requests.records_prefixes = True
    for _ in range(ROUNDS):
        request = Request(NewRequest("r", interned(text(PROMPT)), REPLY), 0.0, 16)
        admission_ms = cpu_ms(requests.record, "admission", request, 0.0, 0)
        request.tokens += text(REPLY)
        times.append(admission_ms + cpu_ms(requests.record, "end", request, 0.0, 0))
    return median(times)


def in_vllm() -> float:
    """With the event's encoding, which the engine core does between two steps."""
    import msgspec
    from vllm import SamplingParams
    from vllm.v1.request import Request

    from engine_bridge.vllm_plugin.requests import TrackedRequest, TrackedRequests
    from tests.vllm.in_process import Core

    requests, times = TrackedRequests(Core(True, max_model_len=1024).scheduler), []

    def record(tracked: TrackedRequest) -> None:
        msgspec.json.encode(requests.admission(tracked, 0.0, 0)).decode()
        assert tracked.hasher
        tracked.hasher.reply(tracked.request._all_token_ids, PROMPT, REPLY)

    for _ in range(ROUNDS):
        request: Any = Request("r", text(PROMPT), SamplingParams(max_tokens=REPLY), None)
        request.append_output_token_ids(text(REPLY))
        times.append(cpu_ms(record, TrackedRequest(request, "r", PROMPT, REPLY, 0.0, 0)))
    return median(times)


def served(name: int, tokens: Any, prompt: int, at: float) -> Iterator[RequestEvent]:
    hasher, output = PrefixHasher(), len(tokens) - prompt
    phases: list[tuple[RequestPhase, int, bytes | None]] = [
        ("admission", 0, hasher.prompt(tokens, prompt)),
        ("first_token", 1, None),
        ("end", output, hasher.reply(tokens, prompt, output)),
    ]
    for place, (phase, generated, hashes) in enumerate(phases):
        yield RequestEvent(
            time=at + place / 100,
            phase=phase,
            request_id=str(name),
            step=0,
            prompt_tokens=prompt,
            output_tokens=generated,
            max_tokens=output,
            prefix=hashes,
        )


def index_cost() -> tuple[float, float]:
    """The API server's time for a new prompt, and the index's MiB after 200 million tokens."""
    index, tokens, times = PrefixIndex(HashKey()), token_array(text(PROMPT + REPLY)), []
    for number in range(2000 + ROUNDS):
        if number == ROUNDS:
            tracemalloc.start()
        tokens[0] = number
        times.append(sum(cpu_ms(index.add, each) for each in served(number, tokens, PROMPT, 0)))
    held = tracemalloc.get_traced_memory()[0] / 2**20
    tracemalloc.stop()
    return median(times[:ROUNDS]), held


def analysis_s() -> float:
    """Of sessions that take turns, 200 at a time, behind one system prompt."""
    from engine_bridge.protocol.boot import Boot
    from recipes.kinds.cache import cache_analysis
    from recipes.stored import StoredRun
    from storage.history import History

    index, system, turn = PrefixIndex(HashKey()), token_array(text(2000)), token_array(text(400))
    boot = Boot(boot_id="b", started_unix=1.7e9, kv_total_blocks=40_000, kv_block_tokens=16)
    sessions = [system[:] for _ in range(200)]
    with tempfile.TemporaryDirectory() as folder, History(Path(folder, "history.db")) as history:
        writer = history.events.writer(run_id := history.runs.create("recording", "test"), boot)
        for number in range(REQUESTS):
            tokens, turn[0] = _draw.choice(sessions), number
            if len(tokens) >= len(system) + TURNS * len(turn):
                del tokens[len(system) :]
            tokens += turn
            writer.add(events := list(served(number, tokens, len(tokens) - 100, number / 25)))
            for event in events:
                index.add(event)
            if number % 1000 == 0:
                writer.flush()
        writer.flush()
        return cpu_ms(cache_analysis, StoredRun(history, run_id)) / 1000


def main() -> int:
    if sys.prefix == str(VLLM_ENV):
        print(f"\n{in_vllm()}")
        return 0
    times = {"our engine": on_our_engine()}
    if VLLM_ENV.exists():
        printed = subprocess.check_output(
            [VLLM_ENV / "bin" / "python", "-P", "-m", "benchmarks.prefixes"],
            env=os.environ | VARIABLES | {"PYTHONPATH": f"{ROOT}{os.pathsep}{STAND_IN}"},
            stderr=subprocess.DEVNULL,
        )
        times["vLLM"] = float(printed.split()[-1])
    for engine, ms in times.items():
        print(f"{engine}: {ms:.2f} ms of the scheduler's time; the goal is {GOAL_MS:g} ms")
    index_ms, index_mib = index_cost()
    print(f"the API server: {index_ms:.2f} ms; its index holds {index_mib:.0f} MiB when full")
    print(f"stepdeck cache on {REQUESTS:,} requests: {analysis_s():.1f} s")
    return int(max(times.values()) > GOAL_MS or index_mib > 1.25 * INDEX_BYTES / 2**20)


if __name__ == "__main__":
    sys.exit(main())
