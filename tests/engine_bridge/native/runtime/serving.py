"""Runs requests through a real engine in this process."""

import time
from collections import defaultdict
from dataclasses import dataclass

from engine_bridge.core.engine import Engine
from engine_bridge.native.runtime.loading import load_executor
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.step.request import NewRequest


def start(model, policy=None, **flags):
    """In float32 on one CPU thread, unless `flags` say otherwise."""
    options = EngineOptions.parse(
        {"model": str(model), "device": "cpu", "dtype": "float32", "threads": 1} | flags
    )
    policy = Policy.parse(policy or {})
    return Engine(load_executor(options, policy), policy, time.monotonic)


@dataclass
class Served:
    outputs: list
    outcomes: list
    steps: list

    def total(self, field):
        return sum(getattr(step, field) for step in self.steps)


def serve(engine, prompts, max_tokens, **request):
    for number, prompt in enumerate(prompts):
        engine.add(NewRequest(str(number), prompt, max_tokens, **request))
    outputs, outcomes = defaultdict(list), {}
    while not engine.idle:
        output = engine.step()
        for name, token in zip(output.request_ids, output.tokens, strict=True):
            outputs[name].append(token.id)
        outcomes |= {ending.request_id: ending.outcome for ending in output.endings}
    names = [str(number) for number in range(len(prompts))]
    steps = [event for event in engine.take_events() if isinstance(event, StepEvent)]
    return Served([outputs[name] for name in names], [outcomes[name] for name in names], steps)


def switch(engine, **policy):
    engine.switch(Policy.parse(policy), engine.policy_version + 1)
    engine.reset_prefix_cache()
