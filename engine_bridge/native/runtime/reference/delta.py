"""Gated-delta layers in float32.

A state page holds the recurrent state (`memory`), then the convolution's last inputs (`tail`).
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine_bridge.checkpoint.shape import DeltaShape, ModelShape
from engine_bridge.native.runtime.batch import Batch
from engine_bridge.native.runtime.pages import Pages
from engine_bridge.native.runtime.weights import DeltaWeights

_CHUNK = 64  # tokens whose updates are solved as one triangular system
_DECODES = 16  # states gathered at a time


def gated_delta(
    projected: Tensor,
    weights: DeltaWeights[Any],
    shape: ModelShape,
    pages: Pages,
    layer: int,
    batch: Batch,
) -> Tensor:
    delta = shape.delta
    assert delta is not None
    memories = pages.view(layer, torch.float32, delta.value_heads, delta.key_dim, delta.value_dim)
    tails = pages.view(
        layer, torch.float32, delta.conv_kernel - 1, delta.conv_width, skip=memories[0].numel()
    )
    mixed = projected.new_empty((len(projected), delta.value_heads, delta.value_dim))
    for rows, blocks, fresh, saves in _passes(batch, pages.sites[layer].group):
        memory, tail = memories[blocks], tails[blocks]
        if fresh:
            memory.zero_()
            tail.zero_()
        inputs = projected[rows].float().unflatten(0, (len(blocks), -1))
        output, memory, tail = _advance(inputs, memory, tail, weights, delta, shape.norm_eps)
        mixed[rows] = output.flatten(0, 1)
        for targets in saves:
            memories[targets], tails[targets] = memory, tail
    return mixed.flatten(1)


def _passes(batch: Batch, group: int) -> Iterator[tuple[slice, list[int], bool, list[list[int]]]]:
    """Yield the groups of rows to advance together. Each comes with its state blocks, whether those
    start at zero, and the blocks to save the new states to.
    """
    states, starts = batch.tables[group, :, 0].tolist(), batch.starts.tolist()
    for first in range(0, batch.decodes, _DECODES):
        rows = slice(first, min(first + _DECODES, batch.decodes))
        yield rows, states[rows], False, [states[rows]]
    for sequence in range(batch.decodes, len(states)):
        row, end, own = starts[sequence], starts[sequence + 1], [states[sequence]]
        position = int(batch.positions[row])
        fresh = position == 0
        if checkpoint := batch.checkpoints.get(sequence):
            cut = row + checkpoint.position - position
            yield slice(row, cut), own, fresh, [own, [checkpoint.blocks[group]]]
            row, fresh = cut, False
        if row < end:
            yield slice(row, end), own, fresh, [own]


def _advance(
    inputs: Tensor,  # [sequences, tokens, projection_width]
    memory: Tensor,
    tail: Tensor,
    weights: DeltaWeights[Any],
    delta: DeltaShape,
    norm_eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, heads = inputs.shape[1], delta.value_heads
    qkv, gates, strength, decay = inputs.split(
        [delta.conv_width, delta.value_width, heads, heads], -1
    )
    history = torch.cat([tail, qkv], 1)
    qkv = history[:, :tokens] * weights.conv[0]
    for tap in range(1, delta.conv_kernel):
        qkv.addcmul_(history[:, tap : tap + tokens], weights.conv[tap])
    key_width = delta.key_heads * delta.key_dim
    queries, keys, values = functional.silu(qkv, inplace=True).split(
        [key_width, key_width, delta.value_width], -1
    )
    parts = (
        _unit_heads(queries, delta) * delta.key_dim**-0.5,
        _unit_heads(keys, delta),
        values.unflatten(-1, (heads, -1)),
        strength.sigmoid()[..., None],
        (weights.decay_rate * functional.softplus(decay + weights.decay_bias))[..., None],
    )
    outputs = []
    for first in range(0, tokens, _CHUNK):
        chunk = [part[:, first : first + _CHUNK].transpose(1, 2) for part in parts]
        output, memory = _delta_rule(memory, *chunk)
        outputs.append(output.transpose(1, 2))
    normed = functional.rms_norm(torch.cat(outputs, 1), weights.norm.shape, weights.norm, norm_eps)
    return normed * functional.silu(gates).view_as(normed), memory, history[:, tokens:]


def _unit_heads(x: Tensor, delta: DeltaShape) -> Tensor:
    x = x.unflatten(-1, (delta.key_heads, -1))
    x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return x.repeat_interleave(delta.value_heads // delta.key_heads, -2)


def _delta_rule(
    memory: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    strength: Tensor,
    log_decay: Tensor,
) -> tuple[Tensor, Tensor]:
    """For each token: S *= decay; S += k (strength (v - k S)); output q S.

    Each write depends on the earlier ones linearly, so a chunk of them is one triangular system.
    """
    faded = log_decay.cumsum(-2)
    between = (faded - faded.mT).tril().exp().tril()  # the decay from token j to token i
    since_start, until_end = faded.exp(), (faded[..., -1:, :] - faded).exp()
    writes = torch.linalg.solve_triangular(
        strength * between * (keys @ keys.mT),
        strength * (values - since_start * (keys @ memory)),
        upper=False,
        unitriangular=True,
    )
    output = since_start * (queries @ memory) + (between * (queries @ keys.mT)) @ writes
    return output, memory * since_start[..., -1:, :] + (keys * until_end).mT @ writes
