"""Runs requests through a real engine in this process."""

import time
from dataclasses import dataclass
from random import Random

from engine_bridge.core.guided import GuidedEngine
from engine_bridge.native.runtime.loading import load_executor
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.step.request import Guess, NewRequest


def start(model, policy=None, **flags):
    """In float32 on one CPU thread, unless `flags` say otherwise."""
    options = EngineOptions.parse(
        {"model": str(model), "device": "cpu", "dtype": "float32", "threads": 1} | flags
    )
    policy = Policy.parse(policy or {})
    return GuidedEngine(load_executor(options, policy), policy, time.monotonic)


@dataclass
class Served:
    tokens: list
    prompt_logprobs: list
    endings: list
    steps: list

    def __post_init__(self):
        self.outputs = [[token.id for token in each] for each in self.tokens]
        self.logprobs = [t.logprobs.logprob for each in self.tokens for t in each if t.logprobs]
        self.outcomes = [ending.outcome for ending in self.endings]
        self.errors = [ending.error for ending in self.endings]

    def total(self, field):
        return sum(getattr(step, field) for step in self.steps)


def serve(engine, prompts, max_tokens, **request):
    requests = [NewRequest(str(n), each, max_tokens, **request) for n, each in enumerate(prompts)]
    return serve_all(engine, requests)


def serve_all(engine, requests, compile_guide=None):
    for request in requests:
        if request.sampling.grammar:
            engine.add_guided(request, compile_guide(request))
        else:
            engine.add(request)
    tokens = {request.request_id: [] for request in requests}
    scores, endings = {name: [] for name in tokens}, dict.fromkeys(tokens)
    while not engine.idle:
        output = engine.step()
        for name, more in (output.prompt_logprobs or {}).items():
            assert not tokens[name]
            scores[name] += more
        for name, token in zip(output.request_ids, output.tokens, strict=True):
            tokens[name].append(token)
        endings |= {ending.request_id: ending for ending in output.endings}
    steps = [event for event in engine.take_events() if isinstance(event, StepEvent)]
    return Served([*tokens.values()], [*scores.values()], [*endings.values()], steps)


def mostly_right(outputs):
    """Guessers that know each request's output, and get one token in eight wrong."""
    rng = Random(0)

    def guesser(request):
        def guess(count):
            ahead = outputs[int(request.request_id)][request.generated :] + [1] * count
            return Guess(
                len(request.tokens), [t ^ (rng.random() < 1 / 8) for t in ahead[:count]], 8
            )

        return guess

    return guesser


def switch(engine, **policy):
    engine.switch(Policy.parse(policy), engine.policy_version + 1)
    engine.reset_prefix_cache()
