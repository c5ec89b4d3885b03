"""Takes a batch to the device in one copy from pinned memory, to addresses fixed for each tier."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from engine_bridge.native.runtime.backend import BackendConfig
from engine_bridge.native.runtime.batch import Batch, Draw, Ints
from engine_bridge.native.runtime.cuda import records
from engine_bridge.native.runtime.cuda.kernels.attention import (
    Tiling,
    decode_tiling,
    prefill_tiling,
)
from engine_bridge.native.runtime.cuda.kernels.common import chip_of
from engine_bridge.native.runtime.cuda.kernels.delta import CHUNK
from engine_bridge.native.runtime.cuda.records import A, CaptureSize, DeviceStep, Work
from engine_bridge.native.runtime.cuda.tiers import Tiers
from engine_bridge.native.runtime.cuda.work import plan_attention, plan_chunks
from engine_bridge.native.runtime.sampler import is_greedy, uniforms
from engine_bridge.support.arithmetic import ceil_div

IN_FLIGHT = 2
_ALIGN = 4  # Triton compiles again for a pointer that is not a multiple of 16 bytes
_MAX_TEMPERATURE = 1e30  # the sampler computes in float32


@dataclass(frozen=True)
class Upload:
    """A host-to-device copy that is ready to launch, and the step that it fills in."""

    step: DeviceStep[Tensor]
    source: Tensor
    target: Tensor

    def send(self) -> None:
        self.target.copy_(self.source, non_blocking=True)


class Staging:
    """A step's input buffers: one on the host for each step in flight, and one on the device."""

    def __init__(self, config: BackendConfig) -> None:
        shape, layout, chip = config.shape, config.layout, chip_of(config.device)
        self._shape = shape
        self._groups = len(layout.groups)
        self._drafts = config.draft_tokens > 0
        self._windows = {layer.window for layer in shape.layers if layer.kind != "recurrent"}
        self.tiers = Tiers(config.max_chunk, config.max_seats, config.draft_tokens)
        self.decode_tiling = decode_tiling(shape, chip, config.draft_tokens)
        self.prefill_tiling = prefill_tiling(shape, chip)

        unbounded = torch.empty(1 << 40, dtype=torch.int32, device="meta")
        size = int(self._carve(unbounded, self.tiers.largest, _same).tables.storage_offset())
        size += self._groups * config.max_seats * ceil_div(config.max_model_len, layout.page_tokens)
        pinned = config.device.type == "cuda"
        self._device = torch.zeros(size, dtype=torch.int32, device=config.device)
        self._hosts = [
            torch.zeros(size, dtype=torch.int32, pin_memory=pinned) for _ in range(IN_FLIGHT)
        ]
        self._host_indexes = cycle(range(IN_FLIGHT))
        self._device_steps: dict[CaptureSize, DeviceStep[Tensor]] = {}
        self._host_steps: dict[tuple[int, CaptureSize], DeviceStep[Ints]] = {}

    def empty_step(self, tier: CaptureSize) -> DeviceStep[Tensor]:
        """A step of nothing but padding, for warming up and capturing."""
        self._device.zero_()
        return self._on_device(tier)

    def write(self, batch: Batch, masked: Collection[int] = ()) -> Upload:
        """Write a batch to a host buffer. `masked` lists the draws with masks, in mask order."""
        prefills = len(batch.contexts) - batch.decodes
        sequences = max(batch.decode_rows + prefills, len(batch.draws))
        tier = self.tiers.fit(len(batch.tokens), sequences, prefills > 0)
        index = next(self._host_indexes)
        host = self._hosts[index]
        if (index, tier) not in self._host_steps:
            self._host_steps[index, tier] = self._carve(host, tier, Tensor.numpy)
        step = self._host_steps[index, tier]
        header = len(host) - len(step.tables)
        host.numpy()[:header] = 0
        self._fill(step, batch)
        if masked:
            step.draws[list(masked), records.MASK.value] = range(1, len(masked) + 1)
        used = header + batch.tables.size
        return Upload(self._on_device(tier), host[:used], self._device[:used])

    def _on_device(self, tier: CaptureSize) -> DeviceStep[Tensor]:
        if tier not in self._device_steps:
            self._device_steps[tier] = self._carve(self._device, tier, _same)
        return self._device_steps[tier]

    def _carve(
        self, buffer: Tensor, tier: CaptureSize, convert: Callable[[Tensor], A]
    ) -> DeviceStep[A]:
        """Lay a tier's input arrays out as views of one flat buffer."""
        used = 0

        def take(*size: int, dtype: torch.dtype = torch.int32) -> A:
            nonlocal used
            words = math.prod(size) * dtype.itemsize // 4
            part = buffer[used : used + words].view(dtype).view(size)
            used += ceil_div(words, _ALIGN) * _ALIGN
            return convert(part)

        def work(tiles: int, tiling: Tiling) -> dict[int, Work[A]]:
            return {
                window: Work(
                    take(tiles + tiling.pieces, records.PIECE_FIELDS.value),
                    take(min(tiles, tiling.pieces), records.MERGE_FIELDS.value),
                )
                for window in sorted(self._windows)
            }

        tokens, sequences = tier.tokens, tier.sequences
        tiles = tokens // self.prefill_tiling.tokens + sequences
        return DeviceStep(
            tier=tier,
            counts=take(records.COUNT_FIELDS.value),
            token_ids=take(tokens),
            positions=take(tokens),
            owners=take(tokens),
            sequences=take(sequences, records.SEQUENCE_FIELDS.value),
            chunks=take(tokens // CHUNK.value + 2 * sequences, records.CHUNK_FIELDS.value),
            checkpoints=take(sequences, self._groups),
            decode_work=work(sequences, self.decode_tiling),
            prefill_work=work(tiles, self.prefill_tiling) if tier.prefills else {},
            draws=take(sequences, records.DRAW_FIELDS.value, dtype=torch.float64),
            draw_rows=take(sequences),
            draw_slots=take(sequences),
            draw_depths=take(sequences) if self._drafts else None,
            tables=convert(buffer[used:]),
        )

    def _fill(self, step: DeviceStep[Ints], batch: Batch) -> None:
        tokens, decodes, draws = len(batch.tokens), batch.decodes, len(batch.draws)
        counts = batch.starts[1:] - batch.starts[:-1]
        sequences = step.sequences[: len(counts)]
        step.counts[:] = tokens, batch.decode_rows, len(counts), draws, batch.tables.shape[2]
        step.token_ids[:tokens] = batch.tokens
        step.positions[:tokens] = batch.positions
        step.owners[:tokens] = np.repeat(np.arange(len(counts)), counts)
        step.tables[: batch.tables.size] = batch.tables.ravel()
        sequences.T[:3] = batch.starts[:-1], counts, batch.contexts - counts
        for sequence, checkpoint in batch.checkpoints.items():
            record = sequences[sequence]
            record[records.SAVE_AFTER.value] = checkpoint.position - record[records.START.value]
            step.checkpoints[sequence, list(checkpoint.blocks)] = list(checkpoint.blocks.values())
        if self._shape.delta:
            plan_chunks(step.chunks, sequences[decodes:], CHUNK.value)
        spans = list(zip(*sequences.T[:3].tolist(), range(len(counts)), strict=True))
        for window, work in step.decode_work.items():
            plan_attention(work, spans[:decodes], window, self.decode_tiling)
        for window, work in step.prefill_work.items():
            plan_attention(work, spans[decodes:], window, self.prefill_tiling)
        if draws:
            step.draw_rows[:draws] = batch.sample_rows
            step.draw_slots[:draws] = [draw.slot for draw in batch.draws]
            step.draws[:draws, : records.MASK.value] = [
                self._settings(draw) for draw in batch.draws
            ]
        if step.draw_depths is not None:
            step.draw_depths[:draws] = [draw.depth for draw in batch.draws]
        if not all(map(is_greedy, batch.draws)):
            step.draws[:draws, records.UNIFORM.value] = uniforms(batch.draws)

    def _settings(self, draw: Draw) -> tuple[float, ...]:
        """A draw's sampling parameters, in the field order of records.py."""
        sampling = draw.sampling
        return (
            0 if is_greedy(draw) else min(sampling.temperature, _MAX_TEMPERATURE),
            sampling.top_k if sampling.top_k < self._shape.vocab_size else 0,
            sampling.top_p,
            sampling.min_p,
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
            len(sampling.logit_bias),
            draw.may_stop,
            -1 if draw.logprobs is None else min(draw.logprobs, self._shape.vocab_size),
            -1 if draw.known is None else draw.known,
        )


def _same(tensor: Tensor) -> Tensor:
    return tensor
