"""Runs a backend's steps in order, samples on the host, and keeps each seat's last token."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from engine_bridge.native.runtime.batch import Batch
from engine_bridge.native.runtime.meters import Meter, is_out_of_memory
from engine_bridge.native.runtime.sampler import sample_rows
from engine_bridge.step.executor import ExecutorInfo, StepOutOfMemory
from engine_bridge.step.plan import Plan, StepResult

# Reading the meter costs a twentieth of a small decode step, and like steps take like memory.
_METER_EVERY = 256


class HostExecutor:
    """Steps run on `thread`, beside the planning of the next. Without one, in `collect`."""

    def __init__(
        self,
        info: ExecutorInfo,
        forward: Callable[[Batch], Tensor],
        meter: Meter,
        thread: ThreadPoolExecutor | None,
    ) -> None:
        self.info = info
        self._forward = forward
        self._meter = meter
        self._thread = thread
        self._in_flight: deque[Callable[[], StepResult]] = deque()
        self._last_tokens = [0] * info.max_seats
        self._memory_bytes = 0
        self._metered_decodes = 0  # of the step that it was read in; 0 if that had a prompt
        self._unmetered_steps = 0

    def submit(self, plan: Plan) -> None:
        step = partial(self._step, Batch.of(plan, self.info.layout))
        self._in_flight.append(self._thread.submit(step).result if self._thread else step)

    def collect(self) -> StepResult:
        try:
            return self._in_flight.popleft()()
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0] or "out of memory"
        # Raised out here, so that no traceback keeps the failed step's tensors.
        raise StepOutOfMemory(cause)

    def _step(self, batch: Batch) -> StepResult:
        decodes_only = batch.decodes == len(batch.tokens)
        if decodes_only and batch.decodes <= self._metered_decodes:
            self._unmetered_steps += 1
            if self._unmetered_steps < _METER_EVERY:
                return self._compute(batch)
        self._meter.start()
        result = self._compute(batch)
        result.memory_bytes = self._memory_bytes = self._meter.peak(batch)
        self._metered_decodes, self._unmetered_steps = batch.decodes if decodes_only else 0, 0
        return result

    def _compute(self, batch: Batch) -> StepResult:
        started = time.perf_counter()
        last = self._last_tokens
        batch.tokens[: batch.decodes] = [last[draw.seat] for draw in batch.draws[: batch.decodes]]
        with torch.inference_mode():
            logits = self._forward(batch)
        if logits.is_cuda:
            torch.cuda.synchronize(logits.device)  # copying no rows would not wait
        fed = batch.tokens[batch.sample_rows].tolist()
        tokens = sample_rows(logits.cpu().numpy(), batch.draws, fed)
        for draw, token in zip(batch.draws, tokens, strict=True):
            last[draw.seat] = token
        return StepResult(tokens, (time.perf_counter() - started) * 1000, self._memory_bytes)
