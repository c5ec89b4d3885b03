"""Runs a backend's steps in order, samples on the host, and keeps each batch slot's last token."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from engine_bridge.native.runtime.batch import Batch
from engine_bridge.native.runtime.meters import Meter, is_out_of_memory
from engine_bridge.native.runtime.sampler import sample_rows
from engine_bridge.scheduling.drafts import Lookup
from engine_bridge.step.executor import ExecutorInfo, StepOutOfMemory
from engine_bridge.step.guide import Masks
from engine_bridge.step.plan import Plan, StepResult
from engine_bridge.step.request import DraftProposer, Request

T = TypeVar("T")

# Reading the meter costs a twentieth of a small decode step, and similar steps use as much.
_METER_EVERY = 256


class _Logits(NamedTuple):
    batch: Batch
    logits: Tensor
    forward_s: float
    metered: bool


class HostExecutor:
    """An executor that runs steps on `thread` while the next is planned, or else in `collect`."""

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
        self._metered_rows = 0  # rows in the last metered step; 0 if it had a prefill
        self._unmetered_steps = 0

    def guesser(self, request: Request) -> DraftProposer:
        return Lookup(request)

    def forward(self, plan: Plan) -> None:
        self._newest = self._start(partial(self._run_forward, Batch.of(plan, self.info.layout)))

    def sample(self, masks: Masks | None = None) -> None:
        self._in_flight.append(self._start(partial(self._run_sampler, self._newest, masks)))
        del self._newest  # the logits go as soon as they are sampled

    def collect(self) -> StepResult:
        try:
            return self._in_flight.popleft()()
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0] or "out of memory"
        # Raised out here, so that no traceback keeps the failed step's tensors.
        raise StepOutOfMemory(cause)

    def _start(self, work: Callable[[], T]) -> Callable[[], T]:
        """Start `work`. Returns a function that waits for its result."""
        return self._thread.submit(work).result if self._thread else work

    def _run_forward(self, batch: Batch) -> _Logits:
        if metered := self._meter_is_due(batch):
            self._meter.start()
        started = time.perf_counter()
        last = self._last_tokens
        batch.feed([last[slot] for slot in batch.slots[: batch.decodes]])
        with torch.inference_mode():
            logits = self._forward(batch)
        if logits.is_cuda:
            torch.cuda.synchronize(logits.device)  # copying no rows would not wait
        return _Logits(batch, logits, time.perf_counter() - started, metered)

    def _run_sampler(self, forward: Callable[[], _Logits], masks: Masks | None) -> StepResult:
        batch, logits, forward_s, metered = forward()
        started = time.perf_counter()
        fed = batch.tokens[batch.sample_rows].tolist()
        drawn, logprobs = sample_rows(logits.cpu().numpy(), batch.draws, fed, batch.by_draw(masks))
        yielded = batch.by_sequence(drawn, logprobs)
        for slot, tokens in zip(batch.slots, yielded, strict=True):
            if tokens:
                self._last_tokens[slot] = tokens[-1].id
        execute_ms = (forward_s + time.perf_counter() - started) * 1000
        if metered:
            self._memory_bytes = self._meter.peak(batch)
        return StepResult(yielded, execute_ms, self._memory_bytes, batch.scores(logprobs))

    def _meter_is_due(self, batch: Batch) -> bool:
        rows = batch.decode_rows
        decodes_only = rows == len(batch.tokens)
        if decodes_only and rows <= self._metered_rows:
            self._unmetered_steps += 1
            if self._unmetered_steps < _METER_EVERY:
                return False
        self._metered_rows, self._unmetered_steps = rows if decodes_only else 0, 0
        return True
