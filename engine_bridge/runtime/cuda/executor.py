"""Queues each step on the device and returns. Only `collect` waits."""

import gc
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from engine_bridge.core.executor import ExecutorInfo, StepOutOfMemory
from engine_bridge.core.plan import Plan, StepResult
from engine_bridge.runtime.batch import Batch
from engine_bridge.runtime.cuda.model import TritonModel
from engine_bridge.runtime.cuda.records import Step, Tier
from engine_bridge.runtime.cuda.staging import IN_FLIGHT
from engine_bridge.runtime.meters import is_out_of_memory


@dataclass
class _Receipt:
    """Where the device reports on one step."""

    tokens: Tensor
    started: torch.cuda.Event
    ended: torch.cuda.Event
    draws: int = 0


class CudaExecutor:
    def __init__(self, info: ExecutorInfo, model: TritonModel) -> None:
        self.info = info
        self._model = model
        self._device = model.setup.device
        self._graphs: dict[Tier, torch.cuda.CUDAGraph] = {}
        self._in_flight: deque[_Receipt] = deque()
        with torch.cuda.device(self._device), torch.inference_mode():
            self._spare = deque(self._receipt() for _ in range(IN_FLIGHT))
            self._capture()
            # Proves that the largest step fits, and leaves its memory with torch's allocator.
            self._compute(model.staging.empty_step(model.staging.tiers.largest))
            torch.cuda.synchronize()
        self._memory_bytes = torch.cuda.memory_reserved(self._device)

    def submit(self, plan: Plan) -> None:
        batch = Batch.of(plan, self.info.layout)
        try:
            with torch.cuda.device(self._device), torch.inference_mode():
                self._launch(batch, self._spare[0])
        except Exception as error:
            # What was queued still reads its staging buffer, which a later step will overwrite.
            torch.cuda.synchronize(self._device)
            if not is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0]
        else:
            self._in_flight.append(self._spare.popleft())
            return
        # Raised out here, so that no traceback keeps the failed step's tensors.
        raise StepOutOfMemory(cause)

    def collect(self) -> StepResult:
        receipt = self._in_flight.popleft()
        self._spare.append(receipt)
        receipt.ended.synchronize()
        tokens = receipt.tokens[: receipt.draws].tolist()
        return StepResult(tokens, receipt.started.elapsed_time(receipt.ended), self._memory_bytes)

    def _launch(self, batch: Batch, receipt: _Receipt) -> None:
        model = self._model
        upload = model.staging.write(batch)
        receipt.draws = len(batch.draws)
        receipt.started.record()
        upload.send()
        model.pages.copy(batch.copies)
        model.mark_prompts(batch)
        if graph := self._graphs.get(upload.step.tier):
            graph.replay()
        else:
            self._compute(upload.step)
            # Slow to ask for, and only a step outside the graphs can change it.
            self._memory_bytes = torch.cuda.memory_reserved()
        receipt.tokens.copy_(model.drawn, non_blocking=True)
        receipt.ended.record()

    def _compute(self, step: Step[Tensor]) -> None:
        self._model.sample(self._model.run(step), step)

    def _receipt(self) -> _Receipt:
        tokens = torch.empty(self.info.max_seats, dtype=torch.int32, pin_memory=True)
        return _Receipt(tokens, *(torch.cuda.Event(enable_timing=True) for _ in range(2)))

    def _capture(self) -> None:
        staging = self._model.staging
        steps = [staging.empty_step(tier) for tier in staging.tiers.captured()]
        pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            # Compiles every kernel, and gives cuBLAS its workspace on this stream.
            self._compute(next(step for step in reversed(steps) if step.tier.prefills))
            torch.cuda.synchronize()
            gc.collect()  # freeing an old graph in the middle of a capture would break it
            torch.cuda.empty_cache()
            for step in steps:
                graph = self._graphs[step.tier] = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._compute(step)
                finally:
                    graph.capture_end()
            # A graph's first launch also uploads it, which no served step should pay for.
            for graph in self._graphs.values():
                graph.replay()
            torch.cuda.synchronize()
