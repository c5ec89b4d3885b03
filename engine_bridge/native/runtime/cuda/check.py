"""The start-up check: this model's kernels on this device, against the float32 reference."""

from dataclasses import replace
from itertools import count
from random import Random

import numpy as np
import torch
from torch import Tensor

from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.native.runtime.backend import BackendConfig
from engine_bridge.native.runtime.batch import Batch
from engine_bridge.native.runtime.cuda.model import TritonModel
from engine_bridge.native.runtime.cuda.sampler import DeviceSampler
from engine_bridge.native.runtime.reference.backend import ReferenceBackend
from engine_bridge.native.runtime.sampler import sample_rows
from engine_bridge.native.runtime.sources import random_source
from engine_bridge.sizing.budget import cache_layout
from engine_bridge.step.guide import Mask
from engine_bridge.step.layout import CacheLayout
from engine_bridge.step.plan import Plan, Span, decode_span
from engine_bridge.step.request import Request, Sampling
from engine_bridge.support.arithmetic import ceil_div

# The largest error allowed in a row of logits, relative to its norm.
TOLERANCE = 0.05

_LENGTH = 1200  # enough that both kinds of attention cut the context into pieces
_VOCABULARY = 10_000
_LOGPROB_TOLERANCE = 1e-3
_SAMPLINGS = (
    Sampling(logprobs=3),
    Sampling(temperature=0.8, top_k=8, top_p=0.9, min_p=0.1, logit_bias=((1, 2.0),), seed=1),
)


@torch.inference_mode()
def disagreement(
    shape: ModelShape, device: torch.device, dtype: torch.dtype, draft_tokens: int
) -> str | None:
    """Describe how the kernels differ from the reference, or return None if they agree.

    It runs one layer of each kind, at its real width, on random weights and a pool full of NaN.
    """
    shape = replace(
        shape,
        layers=tuple(dict.fromkeys(shape.layers)),
        vocab_size=min(shape.vocab_size, _VOCABULARY),
    )
    source = random_source(shape, device=device)
    model = TritonModel(_config(shape, device, dtype, draft_tokens), source)
    reference = ReferenceBackend(_config(shape, device, torch.float32, draft_tokens), source)
    model.pages.data.fill_(0xFF)
    pairs = zip(_batches(model.config), _batches(reference.config), strict=True)
    for batch, reference_batch in pairs:
        masks = {0: Random(0).randbytes(4 * ceil_div(shape.vocab_size, 32))}
        step = model.prepare(batch, masks)
        logits = model.run(step)
        found = logits[: len(batch.draws)].clone()
        if not (error := worst_error(found, reference.forward(reference_batch))) <= TOLERANCE:
            return f"their logits are {error:.1%} off, where {TOLERANCE:.0%} is allowed"
        model.sampler.send(batch, masks)
        model.sampler.sample(logits, step)
        if fault := _sampling_fault(model.sampler, batch, found, masks):
            return fault
    return None


def _sampling_fault(
    sampler: DeviceSampler, batch: Batch, logits: Tensor, masks: dict[int, Mask]
) -> str | None:
    fed = batch.tokens[batch.sample_rows].tolist()
    expected, logprobs = sample_rows(logits.cpu().numpy(), batch.draws, fed, masks)
    yielded = batch.by_sequence(expected)
    last = {slot: own[-1].id for slot, own in zip(batch.slots, yielded, strict=True) if own}
    drawn = batch.by_sequence(sampler.drawn[: len(expected)].tolist())
    if drawn != yielded or sampler.last_tokens[list(last)].tolist() != list(last.values()):
        return "they draw other tokens from the same logits"
    found = sampler.read_logprobs(sampler.logprobs.cpu(), batch.draws)
    for row, wanted in logprobs.items():
        pairs = [[(each.rank, each.logprob), *each.top] for each in (found[row], wanted)]
        if not np.allclose(pairs[0], pairs[1], rtol=0, atol=_LOGPROB_TOLERANCE):
            return "they give other logprobs for the same logits"
    return None


def worst_error(found: Tensor, expected: Tensor) -> float:
    """The largest relative L2 error of any row."""
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())


def _config(
    shape: ModelShape, device: torch.device, dtype: torch.dtype, draft_tokens: int
) -> BackendConfig:
    length = min(_LENGTH, shape.max_positions)
    layout = cache_layout(shape, dtype.itemsize, "weighted", longest=length, chunk=length)
    return BackendConfig(
        shape=shape,
        device=device,
        dtype=dtype,
        layout=layout,
        blocks=len(_SAMPLINGS) * layout.peak_blocks(length, length),
        max_model_len=length,
        max_chunk=2 * length,
        max_seats=len(_SAMPLINGS),
        draft_tokens=draft_tokens,
    )


def _batches(config: BackendConfig) -> list[Batch]:
    """The test batches: two prefills, a prefill with a decode, two decodes, and one decode.

    Under speculative decoding, a decode with drafts follows, over positions written before.
    """
    long, short = _requests(config.layout, config.max_model_len, config.shape.vocab_size)
    end = config.max_model_len - 1
    cut, few = end - end // 50 - 1, min(7, end - 2)
    plans = [
        Plan([Span(long, 0, cut, False), Span(short, 0, few, True)]),
        Plan([Span(short, few), Span(long, cut, end - cut, True)], decodes=1),
        Plan([Span(long, end), Span(short, few + 1)], decodes=2),
        Plan([Span(short, few + 2)], decodes=1),
    ]
    if config.draft_tokens:
        start = max(end - config.draft_tokens, 0)
        drafted = decode_span(long, start, long.tokens[start + 1 :])
        plans.append(Plan([drafted, Span(short, few + 2)], decodes=2))
    batches = [Batch.of(plan, config.layout) for plan in plans]
    for plan, batch in zip(plans, batches, strict=True):
        batch.feed([span.request.tokens[span.start] for span in plan.spans[: plan.decodes]])
    return batches


def _requests(layout: CacheLayout, length: int, vocabulary: int) -> list[Request]:
    blocks = count(1)
    return [
        Request.in_slot(
            slot=slot,
            tokens=Random(slot).choices(range(vocabulary), k=length),
            prompt_tokens=0,
            sampling=sampling,
            tables=layout.block_tables(length, blocks),
        )
        for slot, sampling in enumerate(_SAMPLINGS)
    ]
