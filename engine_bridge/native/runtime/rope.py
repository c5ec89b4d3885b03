"""Rotary frequencies under each kind of scaling."""

import math

import torch
from torch import Tensor

from engine_bridge.checkpoint.shape import Rope


def frequencies(rope: Rope) -> Tensor:
    """Radians per position for each pair of entries: float32 [dim / 2]."""
    plain: Tensor = 1.0 / rope.theta ** (torch.arange(0, rope.dim, 2).float() / rope.dim)
    if rope.kind == "llama3":
        turns = plain * rope.trained_length / math.tau
        kept = (turns - rope.slow_turns) / (rope.fast_turns - rope.slow_turns)
    elif rope.kind == "yarn":
        kept = 1 - _yarn_ramp(rope)
    else:
        return plain / rope.factor
    return torch.lerp(plain / rope.factor, plain, kept.clamp(0, 1))


def query_scales(rope: Rope, positions: Tensor) -> Tensor:
    """The query scale at each position, for a rope with `query_growth`."""
    return 1 + rope.query_growth * (positions // rope.trained_length).float().log1p()


def _yarn_ramp(rope: Rope) -> Tensor:
    low, high = (
        rope.dim / 2 * math.log(rope.trained_length / (turns * math.tau), rope.theta)
        for turns in (rope.fast_turns, rope.slow_turns)
    )
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.dim - 1)
    return (torch.arange(rope.dim // 2) - low) / (high - low or 0.001)
