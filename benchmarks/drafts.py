"""Decode speed with drafts and without, on the real model.

Goals: one stream that copies from its prompt at least 1.8 times as fast, ordinary chat at most 3%
slower, and the same output. Two engines take turns every few tokens, to meet the same machine.
"""

import argparse
import sys
import time
from dataclasses import dataclass, field
from operator import itemgetter

from benchmarks.cpu_time import parse_with_threads
from engine_bridge.checkpoint.locate import locate
from engine_bridge.core.engine import Engine
from engine_bridge.native.runtime.loading import load_executor
from engine_bridge.native.text.loading import load_tokenizer
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.options import DEFAULT_MODEL, EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.step.request import NewRequest, Sampling
from engine_bridge.telemetry.metrics import metrics_of
from engine_bridge.telemetry.window import Window

MAX_TOKENS = 160
TURN_TOKENS = 16

LETTER = (
    "The harbour office opens at seven on weekdays and at nine on Saturdays. Boats longer than "
    "twelve metres must call ahead, because only the two outer berths are deep enough at low tide. "
    "Fuel is sold at the end of the north pier, where a card reader works through the night. "
    "Visitors may stay for three days without a permit. After that, the fee is charged by the "
    "week, and includes water, power and the use of the showers behind the chandlery."
)
CODE = '''def merge_periods(periods):
    """Join the periods that overlap, and return them in order."""
    merged = []
    for start, end in sorted(periods):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        else:
            merged.append((start, end))
    return merged
'''
COPYING = [
    f"Repeat the following text exactly, word for word:\n\n{LETTER}",
    f"Repeat the following code exactly:\n\n```python\n{CODE}```",
]
CHAT = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "What should I think about before I adopt a dog?",
    "Explain the difference between a virus and a bacterium.",
    "Suggest a plan for a rainy weekend in Lisbon.",
]
# The questions, how many are asked at once, the temperature, and the least ratio of speeds.
CELLS = {
    "copying, greedy": (COPYING, 1, 0.0, 1.8),
    "chat, greedy": (CHAT, 1, 0.0, 0.97),
    "chat, temperature 0.8": (CHAT, 1, 0.8, 0.97),
    "the same, 15 streams": (CHAT * 3, 15, 0.8, 0.97),
}


@dataclass
class Arm:
    engine: Engine
    tokens: list[tuple[str, int]] = field(default_factory=list)
    decode_s: float = 0.0

    def step(self) -> None:
        output = self.engine.step()
        self.tokens += zip(output.request_ids, [token.id for token in output.tokens], strict=True)

    @property
    def outputs(self) -> list[tuple[str, int]]:
        return sorted(self.tokens, key=itemgetter(0))

    def decode_until(self, tokens: int) -> None:
        began = time.perf_counter()
        while not self.engine.idle and len(self.tokens) < tokens:
            self.step()
        self.decode_s += time.perf_counter() - began


def race(arms: list[Arm], requests: list[NewRequest]) -> None:
    """The prompts fit one step, which is not timed."""
    for arm in arms:
        for request in requests:
            arm.engine.add(request)
        arm.step()
    while not all(arm.engine.idle for arm in arms):
        goal = max(len(arm.tokens) for arm in arms) + TURN_TOKENS * len(requests)
        for arm in arms:
            arm.decode_until(goal)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draft-tokens", type=int, default=7)
    given = parse_with_threads(parser)
    policy, engines = Policy(), []
    for drafts in (0, given.draft_tokens):
        options = EngineOptions(
            model=given.model, threads=given.threads, kv_tokens=4096, draft_tokens=drafts
        )
        engines.append(Engine(load_executor(options, policy), policy, time.perf_counter))
    info = engines[0].executor.info
    tokenizer = load_tokenizer(str(locate(given.model, weights=False)), info.vocab_size)

    def request(number: int, question: str, temperature: float) -> NewRequest:
        text = tokenizer.render_chat([{"role": "user", "content": question}], {})
        sampling = Sampling(temperature=temperature, seed=number, stop_tokens=info.eos_tokens)
        return NewRequest(str(number), tokenizer.encode(text, False), MAX_TOKENS, sampling)

    met = True
    print(f"{'cell':<22} tokens  tok/s off     on  ratio  accepted  a decode  output")
    for name, (questions, streams, temperature, goal) in CELLS.items():
        off, on = arms = [Arm(engine) for engine in engines]
        requests = [request(*numbered, temperature) for numbered in enumerate(questions)]
        for first in range(0, len(requests), streams):
            race(arms, requests[first : first + streams])
        steps = [event for event in on.engine.take_events() if isinstance(event, StepEvent)]
        (window := Window()).add_steps(steps)
        metrics, tokens = metrics_of(window), len(off.tokens) - len(questions)
        ratio, same = off.decode_s / on.decode_s, on.outputs == off.outputs
        met &= same and ratio >= goal
        print(
            f"{name:<22} {tokens:6} {tokens / off.decode_s:10.1f} {tokens / on.decode_s:6.1f} "
            f"{ratio:6.2f} {metrics['acceptance_rate'] or 0:9.0%} "
            f"{metrics['tokens_per_decode'] or 1:9.2f}  {'same' if same else 'DIFFERS'}",
            flush=True,
        )
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
