"""Runs steps on a thread of their own, so that the next can be planned meanwhile."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from engine_bridge.core.executor import ExecutorInfo, StepOutOfMemory
from engine_bridge.core.plan import Plan, StepResult
from engine_bridge.runtime.batch import Batch
from engine_bridge.runtime.meters import Meter, is_out_of_memory
from engine_bridge.runtime.sampler import sample


class ThreadedExecutor:
    def __init__(
        self,
        info: ExecutorInfo,
        forward: Callable[[Batch], Tensor],
        meter: Meter,
        thread: ThreadPoolExecutor,
    ) -> None:
        self.info = info
        self._forward = forward
        self._thread = thread
        self._meter = meter
        self._in_flight: deque[Future[StepResult]] = deque()
        self._last_tokens = [0] * info.max_seats

    def submit(self, plan: Plan) -> None:
        self._in_flight.append(self._thread.submit(self._step, Batch.of(plan, self.info.layout)))

    def collect(self) -> StepResult:
        try:
            return self._in_flight.popleft().result()
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0] or "out of memory"
        # Raised out here, so that no traceback keeps the failed step's tensors.
        raise StepOutOfMemory(cause)

    @torch.inference_mode()
    def _step(self, batch: Batch) -> StepResult:
        started = time.perf_counter()
        self._meter.start()
        last = self._last_tokens
        batch.tokens[: batch.decodes] = [last[draw.seat] for draw in batch.draws[: batch.decodes]]
        logits = self._forward(batch)
        fed = torch.from_numpy(batch.tokens[batch.sample_rows])
        tokens: list[int] = sample(logits, batch.draws, fed).tolist()
        if logits.is_cuda:
            torch.cuda.synchronize(logits.device)  # a step with no draws has not waited yet
        for draw, token in zip(batch.draws, tokens, strict=True):
            last[draw.seat] = token
        elapsed_ms = (time.perf_counter() - started) * 1000
        return StepResult(tokens, elapsed_ms, self._meter.peak(batch))
