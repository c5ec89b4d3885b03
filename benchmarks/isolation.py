"""One client's costly requests beside another's stream, on the real model, under a memory cap.

Goals: the engine survives, no request gets a 500, the stream never waits over a second for a
token, and a plain `json_object` request is answered within 5 s beside each of them.
"""

import argparse
import asyncio
import json
import resource
import sys
import time
from collections import Counter
from typing import Any

import httpx
import psutil

from engine_bridge.client.launch import LocalEngine
from engine_bridge.protocol.options import DEFAULT_MODEL, EngineOptions
from engine_bridge.protocol.policy import Policy
from tests.engine_bridge.native.costly import AMBIGUOUS, CRASHING, rules, wide

LONGEST_GAP_S, LONGEST_REPLY_S = 1.0, 5.0
GROWTH_BYTES = 2**30  # the cap on the API server and the engine core, over what they start with
CASE_SECONDS = 60
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
Case = tuple[str, dict[str, Any], int]  # a route, a body, and how many are sent at once


def guided(constraint: dict[str, Any], count: int = 1, **body: Any) -> Case:
    return (
        COMPLETIONS,
        {"prompt": "a", "max_tokens": 2, "structured_outputs": constraint} | body,
        count,
    )


def cases() -> dict[str, Case]:
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    message = {"role": "user", "content": "a"}
    long_keys = {"json": {"properties": {f"{number:x<90}": {} for number in range(2000)}}}
    heavy = {
        "prompt": "a",
        "n": 128,
        "max_tokens": 2,
        "stop": [f"{number:x<1024}" for number in range(64)],
        "logit_bias": dict.fromkeys(map(str, range(1024)), 1),
    }
    made = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * 100_000}
    return {f"a chain of {name}": guided(each) for name, each in CRASHING.items()} | {
        "a regex that doubles 40 times": guided(rules(40, "T{0}: T{1} T{1}")),
        "an ambiguous grammar, n 15": guided(AMBIGUOUS, n=15, max_tokens=300, ignore_eos=True),
        "9,000 properties, n 128": guided(wide(9000), n=128),
        "30 with 190 kB of schema, n 128": guided(long_keys, 30, n=128, max_tokens=1),
        "the most stop strings and biases, n 128": (COMPLETIONS, heavy, 4),
        "a schema of 5 million numbers": guided({"json": {"enum": [1] * 5_000_000}}),
        "60,000 function calls": ("/v1/responses", {"input": [call] * 60_000}, 1),
        "100,000 messages": (CHAT, {"messages": [message] * 100_000}, 1),
        "100,000 calls in a message": (CHAT, {"messages": [message, made]}, 1),
        "5 million token ids": (COMPLETIONS, {"prompt": [1] * 5_000_000}, 1),
        "3 million stop strings": (COMPLETIONS, {"prompt": "a", "stop": [""] * 3_000_000}, 1),
        "500,000 unknown keys": (COMPLETIONS, dict.fromkeys(map(str, range(500_000)), 1), 1),
    }


async def stream(http: httpx.AsyncClient, times: list[float]) -> None:
    body = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    async with http.stream("POST", COMPLETIONS, json=body) as reply:
        async for _ in reply.aiter_raw():
            times.append(time.monotonic())


async def post(http: httpx.AsyncClient, path: str, content: bytes) -> str:
    try:
        return str((await http.post(path, content=content)).status_code)
    except httpx.TimeoutException:
        return "cut off"


async def measure(http: httpx.AsyncClient, name: str, case: Case) -> bool:
    path, body, count = case
    content, times = json.dumps(body, separators=(",", ":")).encode(), list[float]()
    other = asyncio.create_task(stream(http, times))
    while len(times) < 5 and not other.done():
        await asyncio.sleep(0.05)
    del times[:-1]
    began = time.monotonic()
    costly = asyncio.gather(*(post(http, path, content) for _ in range(count)))
    ended: list[float] = []
    costly.add_done_callback(lambda _: ended.append(time.monotonic()))
    await asyncio.sleep(0.2)
    plain = await post(http, COMPLETIONS, json.dumps(guided({"json_object": True})[1]).encode())
    waited = time.monotonic() - began - 0.2
    statuses = Counter(await costly)
    other.cancel()
    gaps = sorted(b - a for a, b in zip(times, [*times[1:], time.monotonic()], strict=True))
    print(
        f"{name}: {dict(statuses)} in {ended[0] - began:.1f} s; the other stream's gap is "
        f"{gaps[len(gaps) // 2] * 1000:.0f} ms at the median and {gaps[-1] * 1000:.0f} at most; "
        f"json_object got {plain} in {waited:.1f} s",
        flush=True,
    )
    served = plain == "200" and not any(status.startswith("5") for status in statuses)
    return served and gaps[-1] < LONGEST_GAP_S and waited < LONGEST_REPLY_S


async def measure_all(url: str, only: str) -> bool:
    headers = {"content-type": "application/json"}
    async with httpx.AsyncClient(
        base_url=url, headers=headers, timeout=CASE_SECONDS, trust_env=False
    ) as http:
        await http.post(COMPLETIONS, json=guided({"json_object": True})[1])
        chosen = {name: case for name, case in cases().items() if only in name}
        return all([await measure(http, name, case) for name, case in chosen.items()])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    given = parser.parse_args()
    options = EngineOptions(model=given.model, threads=1, kv_tokens=16_384)
    with LocalEngine(options, Policy()) as engine:
        api_server = psutil.Process(engine.pid)
        for process in (api_server, *api_server.children()):
            cap = process.memory_info().data + GROWTH_BYTES
            process.rlimit(resource.RLIMIT_DATA, (cap, cap))
        return int(not asyncio.run(measure_all(engine.url, given.only)))


if __name__ == "__main__":
    sys.exit(main())
