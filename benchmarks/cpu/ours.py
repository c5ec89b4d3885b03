"""stepdeck's side: whole executor steps in process, sampling included, and a server over HTTP."""

import asyncio
import json
import time
from itertools import count

import httpx
from httpx_sse import aconnect_sse

from benchmarks.cpu.cells import Cell, random_prompt
from engine_bridge.protocol.policy import Policy
from engine_bridge.step.executor import Executor
from engine_bridge.step.plan import Plan, Span
from engine_bridge.step.request import Request, Sampling


class Ours:
    def __init__(self, executor: Executor, url: str) -> None:
        self._executor = executor
        self._url = url

    def tokens_per_s(self, cell: Cell) -> float:
        if cell.kind == "serve":
            return asyncio.run(self._serve(cell))
        requests = self._requests([random_prompt(cell.prompt)] * cell.streams, cell.output + 1)
        started = time.perf_counter()
        self._prefill(requests[0])
        if cell.kind == "decode":
            first = requests[0].tables[0]
            copies = [
                p for request in requests[1:] for p in zip(first, request.tables[0], strict=True)
            ]
            self._step(Plan([Span(r, cell.prompt) for r in requests], cell.streams, copies))
            started = time.perf_counter()
            for step in range(1, cell.output + 1):
                self._step(Plan([Span(r, cell.prompt + step) for r in requests], cell.streams))
        return cell.streams * (cell.output or cell.prompt) / (time.perf_counter() - started)

    def next_token(self, prompt: list[int]) -> int:
        return self._prefill(self._requests([prompt], 0)[0])

    def _requests(self, prompts: list[list[int]], output: int) -> list[Request]:
        layout, blocks = self._executor.info.layout, count(1)
        return [
            Request.in_slot(
                slot,
                prompt,
                len(prompt),
                Sampling(),
                layout.block_tables(len(prompt) + output, blocks),
            )
            for slot, prompt in enumerate(prompts)
        ]

    def _prefill(self, request: Request) -> int:
        chunk = Policy().chunk
        for start in range(0, request.prompt_tokens, chunk):
            left = request.prompt_tokens - start
            tokens = self._step(Plan([Span(request, start, min(chunk, left), left <= chunk)]))
        return tokens[0]

    def _step(self, plan: Plan) -> list[int]:
        self._executor.forward(plan)
        self._executor.sample()
        return [token.id for tokens in self._executor.collect().tokens for token in tokens]

    async def _serve(self, cell: Cell) -> float:
        async with httpx.AsyncClient(base_url=self._url, timeout=600, trust_env=False) as client:
            started = time.perf_counter()
            counts = await asyncio.gather(*(_stream(client, cell) for _ in range(cell.streams)))
            seconds = time.perf_counter() - started
        if counts != [cell.output] * cell.streams:
            raise SystemExit(f"expected {cell.output} tokens from each stream, but got {counts}")
        return sum(counts) / seconds


async def _stream(client: httpx.AsyncClient, cell: Cell) -> int:
    body = {
        "prompt": random_prompt(cell.prompt),
        "max_tokens": cell.output,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    async with aconnect_sse(client, "POST", "/v1/completions", json=body) as source:
        chunks = [json.loads(e.data) async for e in source.aiter_sse() if e.data != "[DONE]"]
    return int(chunks[-1]["usage"]["completion_tokens"])
