"""What the API server costs: CPU for each streamed token, and time and memory as a request grows.

python -m benchmarks.api_server
"""

import asyncio
import json
import time
from collections.abc import Callable
from functools import partial

import httpx
import psutil
import uvloop

from benchmarks.loopback import Connection, simulated
from engine_bridge.checkpoint.locate import locate
from engine_bridge.native.api_server.prompts import Prompts, TooLong
from engine_bridge.native.text.loading import load_tokenizer
from engine_bridge.native.text.stream import TextStream
from engine_bridge.protocol.options import DEFAULT_MODEL
from engine_bridge.protocol.policy import Policy
from engine_bridge.step.request import NewRequest

SENTENCE = "The quick brown fox jumps over the lazy dog, again and again. "


def _best_ms(work: Callable[[], object], times: int = 3) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        return (time.perf_counter() - began) * 1000

    return min(once() for _ in range(times))


def streaming(streams: int, tokens: int, step_ms: float) -> None:
    async def load(url: str) -> int:
        requests = (Connection(url).complete([n], tokens) for n in range(streams))
        return sum(await asyncio.gather(*requests))

    with simulated(step_ms, Policy(max_num_seqs=streams)) as engine:
        api_server = psutil.Process(engine.pid)
        before = sum(api_server.cpu_times()[:2])
        received = uvloop.run(load(engine.url))
        each_us = (sum(api_server.cpu_times()[:2]) - before) / received * 1e6
        print(f"{streams:>5} streams: {each_us:5.1f} us of the API server's CPU for each token")


def growth() -> None:
    """Each kind of input at a size and at ten times that size, and two that must be refused."""
    chat, completions = "/v1/chat/completions", "/v1/completions"
    turn = {"role": "user", "content": SENTENCE}
    cases = [
        *((f"{n:,} token ids", completions, {"prompt": [7] * n}) for n in (10_000, 100_000)),
        *((f"{n:,} sentences", completions, {"prompt": SENTENCE * n}) for n in (400, 4000)),
        *((f"{n:,} messages", chat, {"messages": [turn] * n}) for n in (400, 4000)),
        ("15 MB of text", completions, {"prompt": SENTENCE * 240_000}),
        ("15 MB of token ids", completions, {"prompt": [7] * 5_000_000}),
    ]
    with (
        simulated(0.01, Policy(chunk=131_072, prefix_caching=False)) as engine,
        httpx.Client(base_url=engine.url, headers={"Content-Type": "application/json"}) as client,
    ):
        api_server = psutil.Process(engine.pid)
        for name, path, body in cases:
            post = partial(client.post, path, content=json.dumps(body | {"max_tokens": 1}))
            status, elapsed = post().status_code, _best_ms(post, 2)
            held = api_server.memory_info().rss / 2**20
            print(f"{name:>20}: {status} in {elapsed:6.1f} ms; the API server holds {held:.0f} MiB")


def real_tokenizer() -> None:
    tokenizer = load_tokenizer(str(locate(DEFAULT_MODEL, weights=False)), 0)
    tokens = tokenizer.encode(SENTENCE * 500)
    for count in (0, 6, 60):
        stop = tuple(f"end {n}" for n in range(count))
        stream = TextStream(tokenizer, NewRequest("", tokens, 1, stop=stop))
        each_us = _best_ms(partial(lambda s: list(map(s.push, tokens)), stream)) / len(tokens) * 1e3
        print(f"{DEFAULT_MODEL}, {count} stop strings: {each_us:.1f} us to decode a token")
    prompts = Prompts(tokenizer, vocab_size=2**31, max_model_len=131_072)

    def read(text: str) -> None:
        try:
            asyncio.run(prompts.of_text(text))
        except TooLong as refusal:
            print(f"  {refusal}")

    for count in (400, 4000, 240_000):
        print(f"{count:,} sentences: {_best_ms(partial(read, SENTENCE * count), 1):.0f} ms to read")


if __name__ == "__main__":
    streaming(16, 400, step_ms=10)
    streaming(1000, 60, step_ms=60)
    growth()
    real_tokenizer()
