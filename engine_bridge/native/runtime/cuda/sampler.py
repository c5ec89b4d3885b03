"""The GPU sampler's buffers: the inputs that it is sent before a step, and its results."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from engine_bridge.native.runtime.backend import BackendConfig
from engine_bridge.native.runtime.batch import Batch, Draw
from engine_bridge.native.runtime.cuda.kernels import logprobs, sampling
from engine_bridge.native.runtime.cuda.records import LOGPROB, LOGPROB_FIELDS, RANK, TOP, DeviceStep
from engine_bridge.native.runtime.logprobs import LEAST_LOGPROB
from engine_bridge.step.guide import Mask
from engine_bridge.step.request import Logprobs
from engine_bridge.support.arithmetic import ceil_div


class DeviceSampler:
    def __init__(self, config: BackendConfig) -> None:
        slots, rows, vocab = config.max_seats, config.logit_rows, config.shape.vocab_size
        self._vocab, self._pinned = vocab, config.device.type == "cuda"
        self.drawn = torch.zeros(rows, dtype=torch.int32, device=config.device)
        zeros = self.drawn.new_zeros
        self.logprobs = zeros((rows, LOGPROB_FIELDS.value), dtype=torch.float32)
        self.last_tokens = zeros(slots)
        self._slots = sampling.SlotRecords(
            self.last_tokens, zeros((slots, vocab)), zeros((slots, vocab), dtype=torch.float32)
        )
        self._masks = zeros((rows, ceil_div(vocab, 32)))

    def send(self, batch: Batch, masks: Mapping[int, Mask]) -> None:
        """Upload the step's grammar masks, and the sampler state of each prefill that ends here."""
        for draw in batch.draws[batch.decode_rows :]:
            if draw.seen is not None or not draw.may_stop:
                self._slots.marks[draw.slot].copy_(self._first_marks(draw), non_blocking=True)
            if draw.sampling.logit_bias:
                self._slots.biases[draw.slot].copy_(self._biases(draw), non_blocking=True)
        if masks:
            target = self._masks[: len(masks)]
            words = torch.empty(target.shape, dtype=torch.int32, pin_memory=self._pinned)
            words.numpy().ravel()[:] = np.frombuffer(b"".join(masks.values()), np.int32)
            target.copy_(words, non_blocking=True)

    def sample(self, logits: Tensor, step: DeviceStep[Tensor]) -> None:
        """Write the sampled tokens to `drawn`, and any requested logprobs to `logprobs`."""
        sampling.sample(self.drawn, logits, self._slots, self._masks, step)
        logprobs.write_logprobs(self.logprobs, self.drawn, logits, step)

    def read_logprobs(self, records: Tensor, draws: Sequence[Draw]) -> dict[int, Logprobs]:
        """Logprobs by draw index, parsed from a host copy of `logprobs`."""
        found = {}
        for row, draw in enumerate(draws):
            if draw.logprobs is not None:
                end = TOP.value + 2 * min(draw.logprobs, self._vocab)
                record = np.fmax(records.numpy()[row, :end], LEAST_LOGPROB).tolist()
                top = zip(map(int, record[TOP.value :: 2]), record[TOP.value + 1 :: 2], strict=True)
                found[row] = Logprobs(record[LOGPROB.value], int(record[RANK.value]), tuple(top))
        return found

    def _first_marks(self, draw: Draw) -> Tensor:
        """The token marks of a request whose prefill ends. After a preemption it has output too."""
        marks = torch.zeros(self._vocab, dtype=torch.int32, pin_memory=self._pinned)
        if draw.seen is not None:
            marks.numpy()[draw.seen[: draw.prompt_tokens]] = sampling.IN_PROMPT.value
            output = np.array(draw.seen[draw.prompt_tokens : draw.position], np.intp)
            np.add.at(marks.numpy(), output, sampling.DRAWN_ONCE.value)
        marks.numpy()[list(draw.sampling.stop_tokens)] |= sampling.STOPS.value
        return marks

    def _biases(self, draw: Draw) -> Tensor:
        biases = torch.zeros(self._vocab, dtype=torch.float32, pin_memory=self._pinned)
        tokens, values = zip(*draw.sampling.logit_bias, strict=True)
        biases.numpy()[list(tokens)] = values
        return biases
