"""Structured output and logprobs on the real model.

Goals: 200 seeded replies all match their schemas unless they are cut; 16 constrained streams keep
85% of the plain rate; logprobs are as near to transformers' as the kernels' logits are said to be.
"""

import argparse
import json
import sys
import time
from collections import defaultdict, deque
from dataclasses import replace

import jsonschema
import torch
from msgspec.structs import replace as changed
from transformers import AutoModelForCausalLM

from benchmarks.cpu_time import parse_with_threads
from benchmarks.drafts import CODE, LETTER
from engine_bridge.checkpoint.locate import locate
from engine_bridge.checkpoint.vocabulary import read_tokenizer
from engine_bridge.core.guided import GuidedEngine
from engine_bridge.native.grammar.constraints import Constraint, grammar_of
from engine_bridge.native.grammar.guides import GuideMaker
from engine_bridge.native.runtime.loading import load_executor
from engine_bridge.native.text.loading import load_tokenizer
from engine_bridge.protocol.options import DEFAULT_MODEL, EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.step.request import Logprobs, NewRequest, Sampling, Token
from engine_bridge.telemetry.percentiles import percentile
from tests.engine_bridge.native.schemas import SCHEMAS

REPLIES, STREAMS, MAX_TOKENS = 200, 16, 96
LEAST_RATIO = 0.85
LARGEST_ERROR = 0.25
TOPICS = ["a person", "a city", "a ship", "a meal", "a garden"]


class Streams:
    """Keeps STREAMS requests open until all are answered."""

    def __init__(self, engine: GuidedEngine, guides: GuideMaker, requests: list[NewRequest]):
        self.engine, self._guides, self._unsent, self._open = engine, guides, deque(requests), 0
        self.tokens: defaultdict[str, list[Token]] = defaultdict(list)
        self.scores: defaultdict[str, list[Logprobs]] = defaultdict(list)
        self.outcomes: dict[str, str] = {}
        self.seconds = 0.0

    @property
    def done(self) -> bool:
        return not (self._unsent or self._open)

    def step(self) -> None:
        began = time.perf_counter()
        while self._unsent and self._open < STREAMS:
            request, self._open = self._unsent.popleft(), self._open + 1
            if request.sampling.grammar:
                self.engine.add_guided(request, self._guides.start(request))
            else:
                self.engine.add(request)
        output = self.engine.step()
        self.seconds += time.perf_counter() - began
        for name, token in zip(output.request_ids, output.tokens, strict=True):
            self.tokens[name].append(token)
        for name, scores in (output.prompt_logprobs or {}).items():
            self.scores[name] += scores
        self.outcomes |= {ending.request_id: ending.outcome for ending in output.endings}
        self._open -= len(output.endings)


def race(*arms: Streams) -> None:
    """The arms take turns at each step, to meet the same machine."""
    while running := [arm for arm in arms if not arm.done]:
        for arm in running:
            arm.step()


class Bench:
    def __init__(self, model: str, threads: int) -> None:
        options, policy = EngineOptions(model=model, threads=threads, kv_tokens=8192), Policy()
        self.engines = [
            GuidedEngine(load_executor(options, policy), policy, time.perf_counter)
            for _ in range(2)
        ]
        self.folder, info = locate(model, weights=False), self.engines[0].executor.info
        self.tokenizer = load_tokenizer(str(self.folder), info.vocab_size)
        self.guides = GuideMaker(read_tokenizer(self.folder), info.vocab_size, info.eos_tokens)
        self.schemas = [SCHEMAS[number % len(SCHEMAS)] for number in range(REPLIES)]
        self.requests = []
        for number, schema in enumerate(self.schemas):
            question = f"Describe {TOPICS[number % len(TOPICS)]} as JSON."
            text = self.tokenizer.render_chat([{"role": "user", "content": question}], {})
            grammar = grammar_of(Constraint.json_schema(schema))
            sampling = Sampling(1.0, seed=number, stop_tokens=info.eos_tokens, grammar=grammar)
            prompt = self.tokenizer.encode(text, False)
            self.requests.append(NewRequest(str(number), prompt, MAX_TOKENS, sampling))

    def structured_output(self) -> bool:
        race(first := Streams(self.engines[0], self.guides, self.requests))
        whole = [name for name, outcome in first.outcomes.items() if outcome != "length"]
        valid = sum(self._matches(first.tokens[name], int(name)) for name in whole)
        print(f"{valid} of {len(whole)} whole replies match; {REPLIES - len(whole)} were cut")

        # The plain arm has the same prompts, and replies of the same lengths.
        plain_requests = [
            changed(
                request,
                max_tokens=len(first.tokens[request.request_id]),
                sampling=replace(request.sampling, grammar=None, stop_tokens=frozenset()),
            )
            for request in self.requests
        ]
        self.engines[0].take_events()
        self.engines[0].reset_prefix_cache()
        guided = Streams(self.engines[0], self.guides, self.requests)
        race(guided, plain := Streams(self.engines[1], self.guides, plain_requests))
        rates = [sum(map(len, arm.tokens.values())) / arm.seconds for arm in (guided, plain)]
        events = guided.engine.take_events()
        masks = sorted(ms for event in events if (ms := getattr(event, "mask_ms", None)))
        print(
            f"{STREAMS} streams: {rates[0]:.0f} tok/s constrained, {rates[1]:.0f} plain, "
            f"{rates[0] / rates[1]:.1%}; a step's masks take {percentile(masks, 0.5):.2f} ms at "
            f"the median, {percentile(masks, 0.99):.1f} at p99"
        )
        return valid == len(whole) and rates[0] >= LEAST_RATIO * rates[1]

    def _matches(self, tokens: list[Token], number: int) -> bool:
        try:
            reply = json.loads(self.tokenizer.decode([token.id for token in tokens]))
            jsonschema.validate(
                reply, self.schemas[number], format_checker=jsonschema.FormatChecker()
            )
        except (ValueError, jsonschema.ValidationError) as error:
            print(f"reply {number}: {error}")
            return False
        return True

    @torch.inference_mode()
    def logprobs(self) -> bool:
        theirs = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)
        sampling = Sampling(1.0, logprobs=5, prompt_logprobs=5)
        prompts = map(self.tokenizer.encode, (LETTER, CODE))
        requests = [NewRequest(str(n), prompt, 48, sampling) for n, prompt in enumerate(prompts)]
        race(served := Streams(self.engines[0], self.guides, requests))
        errors = []
        for request in requests:
            output = served.tokens[request.request_id]
            tokens = request.prompt + [token.id for token in output]
            ours = served.scores[request.request_id] + [token.logprobs for token in output]
            rows = theirs(torch.tensor([tokens])).logits[0, :-1].log_softmax(1)
            for row, token, found in zip(rows, tokens[1:], ours, strict=True):
                pairs = [(token, found.logprob), *found.top]
                errors += [abs(row[each].item() - logprob) for each, logprob in pairs]
        print(
            f"{len(errors)} logprobs against transformers' in float32: "
            f"{sum(errors) / len(errors):.4f} off on average, {max(errors):.3f} at most"
        )
        return max(errors) < LARGEST_ERROR


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    given = parse_with_threads(parser)
    bench = Bench(given.model, given.threads)
    return int(not all([bench.logprobs(), bench.structured_output()]))


if __name__ == "__main__":
    sys.exit(main())
