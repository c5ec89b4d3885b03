"""A real engine on random weights, driven in process."""

import random
import time
from dataclasses import dataclass, field
from typing import Any

import torch

from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.core.engine import Engine
from engine_bridge.native.runtime.backend import BackendConfig
from engine_bridge.native.runtime.cuda.backend import CudaBackend
from engine_bridge.native.runtime.cuda.executor import CudaExecutor
from engine_bridge.native.runtime.loading import executor_info
from engine_bridge.native.runtime.placement import choose_placement
from engine_bridge.native.runtime.sources import random_source
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.sizing.budget import plan_memory
from engine_bridge.step.request import NewRequest, Sampling

GREEDY = Sampling()


@dataclass
class Trial:
    """Requests on an engine that was idle, and what came of them."""

    engine: Engine
    tokens: dict[str, int] = field(default_factory=dict)

    def send(self, prompt_tokens: int, output_tokens: int, sampling: Sampling = GREEDY) -> str:
        prompt = random.choices(range(self.engine.executor.info.vocab_size), k=prompt_tokens)
        request = NewRequest(
            str(len(self.tokens)), prompt, output_tokens, sampling, ignore_eos=True
        )
        self.tokens[request.request_id] = 0
        self.engine.add(request)
        return request.request_id

    def run_until(self, requests: list[str], tokens: int) -> list[StepEvent]:
        """Step until each of these has so many tokens, and return those steps."""
        waiting = set(requests)
        while waiting:
            output = self.engine.step()
            if failed := [ending for ending in output.endings if ending.error]:
                raise RuntimeError(failed[0].error)
            for request in output.request_ids:
                self.tokens[request] += 1
                if self.tokens[request] >= tokens:
                    waiting.discard(request)
        return [event for event in self.engine.take_events() if isinstance(event, StepEvent)]


class Rig:
    def __init__(self, shape: ModelShape) -> None:
        began = time.perf_counter()
        options = EngineOptions(device="cuda")
        placement, backend = choose_placement(shape, options)
        if backend is not CudaBackend:
            raise SystemExit(placement.notices[0])
        self.check_s = time.perf_counter() - began
        self.shape, self.plan = shape, plan_memory(shape, placement, options, Policy())
        info = executor_info(shape.family, shape, frozenset(), placement, self.plan)
        config = BackendConfig.of(shape, info)
        model = CudaBackend(config, random_source(shape, device=config.device))
        began = time.perf_counter()
        executor = CudaExecutor(info, model)
        self.capture_s = time.perf_counter() - began
        self._free_bytes = placement.free_bytes
        self._last = Trial(Engine(executor, Policy(), time.perf_counter))

    def trial(self, **policy: Any) -> Trial:
        """Cancel what is left of the last trial, and begin one under this policy."""
        engine = self._last.engine
        for request in self._last.tokens:
            engine.cancel(request)
        while not engine.idle:
            engine.step()
        engine.take_events()
        engine.switch(Policy(**policy), engine.policy_version + 1)
        self._last = Trial(engine)
        return self._last

    def workspace_used(self) -> int:
        """All that the driver has handed out since the check, but the weights and the pool."""
        used = self._free_bytes - torch.cuda.mem_get_info()[0]
        return used - self.plan.total_bytes + self.plan.workspace_bytes
