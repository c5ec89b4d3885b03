"""Queues each step on the device as one graph, and returns. Only `collect` waits.

The graph holds both the forward pass and the sampler, so `forward` only prepares the step on the
host, and `sample` launches it.
"""

import gc
from collections import deque
from dataclasses import dataclass, field

import torch
from torch import Tensor

from engine_bridge.native.runtime.batch import Batch
from engine_bridge.native.runtime.cuda.model import TritonModel
from engine_bridge.native.runtime.cuda.records import CaptureSize
from engine_bridge.native.runtime.cuda.staging import IN_FLIGHT
from engine_bridge.native.runtime.meters import is_out_of_memory
from engine_bridge.scheduling.drafts import Lookup
from engine_bridge.step.executor import ExecutorInfo, StepOutOfMemory
from engine_bridge.step.guide import Masks
from engine_bridge.step.plan import Plan, StepResult
from engine_bridge.step.request import DraftProposer, Request

# A graph's first launch also uploads it, which would show in a step shorter than this.
_SHORT_TOKENS = 512


@dataclass
class _StepSlot:
    """The output buffers and timing events of one step in flight."""

    tokens: Tensor
    logprobs: Tensor
    started: torch.cuda.Event
    ended: torch.cuda.Event
    batch: Batch = field(init=False)


class CudaExecutor:
    def __init__(self, info: ExecutorInfo, model: TritonModel) -> None:
        self.info = info
        self._model = model
        self._device = model.config.device
        self._stream = torch.cuda.current_stream(self._device)
        self._in_flight: deque[_StepSlot] = deque()
        self._spare = deque(self._new_slot() for _ in range(IN_FLIGHT))
        with torch.cuda.device(self._device), torch.inference_mode():
            self._graphs = _capture(model)
        # The graphs hold all that any step needs, so this is every step's peak.
        self._memory_bytes = torch.cuda.memory_reserved(self._device)

    def guesser(self, request: Request) -> DraftProposer:
        return Lookup(request)

    def forward(self, plan: Plan) -> None:
        self._spare[0].batch = Batch.of(plan, self.info.layout)

    def sample(self, masks: Masks | None = None) -> None:
        try:
            with torch.cuda.device(self._device):
                self._launch(self._spare[0], masks)
        except Exception as error:
            # What was queued still reads its staging buffer, which a later step will overwrite.
            self._stream.synchronize()
            if is_out_of_memory(error):
                raise StepOutOfMemory(str(error).partition("\n")[0]) from error
            raise
        self._in_flight.append(self._spare.popleft())

    def collect(self) -> StepResult:
        slot = self._in_flight.popleft()
        self._spare.append(slot)
        slot.ended.synchronize()
        batch, execute_ms = slot.batch, slot.started.elapsed_time(slot.ended)
        logprobs = self._model.sampler.read_logprobs(slot.logprobs, batch.draws)
        tokens = batch.by_sequence(slot.tokens[: len(batch.draws)].tolist(), logprobs)
        return StepResult(tokens, execute_ms, self._memory_bytes, batch.scores(logprobs))

    def _launch(self, slot: _StepSlot, masks: Masks | None) -> None:
        model, batch = self._model, slot.batch
        by_draw = batch.by_draw(masks)
        upload = model.staging.write(batch, by_draw)
        slot.started.record(self._stream)
        upload.send()
        model.pages.copy(batch.copies)
        model.sampler.send(batch, by_draw)
        self._graphs[upload.step.tier].replay()
        slot.tokens.copy_(model.sampler.drawn, non_blocking=True)
        if any(draw.logprobs is not None for draw in batch.draws):
            slot.logprobs.copy_(model.sampler.logprobs, non_blocking=True)
        slot.ended.record(self._stream)

    def _new_slot(self) -> _StepSlot:
        tokens, logprobs = (
            torch.empty(each.shape, dtype=each.dtype, pin_memory=True)
            for each in (self._model.sampler.drawn, self._model.sampler.logprobs)
        )
        started, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        return _StepSlot(tokens, logprobs, started, ended)


def _capture(model: TritonModel) -> dict[CaptureSize, torch.cuda.CUDAGraph]:
    """Capture one CUDA graph for each tier. All share one memory pool."""
    tiers = model.staging.tiers
    graphs = {tier: torch.cuda.CUDAGraph() for tier in tiers.all()}
    steps = {tier: model.staging.empty_step(tier) for tier in graphs}
    pool = torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # These compile every kernel, and give cuBLAS its workspace on this stream.
        for prefills in (True, False):
            model.run_and_sample(steps[tiers.fit(1, 1, prefills)])
        torch.cuda.synchronize()
        gc.collect()  # freeing an old graph in the middle of a capture would break it
        torch.cuda.empty_cache()
        for tier, graph in graphs.items():
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                model.run_and_sample(steps[tier])
            finally:
                graph.capture_end()
        for tier, graph in graphs.items():
            if tier.tokens <= _SHORT_TOKENS:
                graph.replay()
        torch.cuda.synchronize()
    return graphs
