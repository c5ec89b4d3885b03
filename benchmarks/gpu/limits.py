"""What the card can do at best, measured, and what a model asks of it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from triton.testing import do_bench

from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.sizing.budget import weights_bytes


@dataclass(frozen=True)
class Limits:
    bytes_per_s: float
    flops: float


def _seconds(work: Callable[[], object]) -> float:
    return float(do_bench(work, warmup=50, rep=200, return_mode="median")) / 1000


def measure_limits() -> Limits:
    """The better of a copy and a plain read of 2 GiB, and a large bfloat16 product."""
    source = torch.randn(1 << 29, device="cuda")
    target = torch.empty_like(source)
    copy = 2 * source.nbytes / _seconds(lambda: target.copy_(source))
    read = source.nbytes / _seconds(source.sum)
    left, right = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    return Limits(max(copy, read), 2 * 8192**3 / _seconds(lambda: left @ right.T))


def _vocabulary_bytes(shape: ModelShape) -> int:
    return 2 * shape.vocab_size * shape.hidden_size


def decode_bytes(shape: ModelShape, streams: int, context: int) -> int:
    """The least that a step moves: weights but the embedding, KV read, states read and written."""
    weights = weights_bytes(shape, 2) - (0 if shape.tied_embeddings else _vocabulary_bytes(shape))
    cache = sum(
        8 * shape.delta.state_floats
        if shape.delta and layer.kind == "recurrent"
        else 4 * shape.kv_width * min(context, layer.window or context)
        for layer in shape.layers
    )
    return weights + streams * cache
