"""Eight simulated replicas against one, through the one front door.

    python -m benchmarks.replicas

Each replica gets the same streamed load: 16 clients of 1,024 prompt and 256 output tokens.
"""

import asyncio
import sys
import time

import uvloop

from benchmarks.loopback import Connection
from engine_bridge.client.launch import LocalEngine
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy

GOAL = 7.0
SLOTS, ROUNDS, PROMPT_TOKENS, OUTPUT_TOKENS = 16, 2, 1024, 256


async def _tokens_per_s(url: str, clients: int) -> float:
    async def client(number: int) -> int:
        connection, tokens = Connection(url), 0
        for turn in range(ROUNDS):
            prompt = [number * ROUNDS + turn] * PROMPT_TOKENS
            tokens += await connection.complete(prompt, OUTPUT_TOKENS)
        connection.close()
        return tokens

    began = time.monotonic()
    tokens = await asyncio.gather(*map(client, range(clients)))
    return sum(tokens) / (time.monotonic() - began)


def main() -> None:
    rates = {}
    for replicas in (1, 8):
        options = EngineOptions(simulate="rtx5090-qwen35", replicas=replicas)
        with LocalEngine(options, Policy(max_num_seqs=SLOTS)) as engine:
            rates[replicas] = uvloop.run(_tokens_per_s(engine.url, SLOTS * replicas))
        print(f"{replicas} simulated: {rates[replicas]:,.0f} output tokens a second")
    print(f"{rates[8] / rates[1]:.2f} times; the goal is {GOAL:g}")
    sys.exit(rates[8] / rates[1] < GOAL)


if __name__ == "__main__":
    main()
