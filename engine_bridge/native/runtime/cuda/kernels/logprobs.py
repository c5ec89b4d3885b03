"""Logprobs on the GPU, with no sort. The results are those of runtime/logprobs.py.

One program takes one row of raw logits, and reads the vocabulary in tiles. It writes the sampled
token's logprob and rank, and then the top tokens with their logprobs.
"""

import triton
import triton.language as tl
from torch import Tensor

from engine_bridge.native.runtime.cuda.kernels.sampling import bounded, vocab_tiling
from engine_bridge.native.runtime.cuda.records import (
    DRAW_FIELDS,
    DRAWS,
    LOGPROB,
    LOGPROB_FIELDS,
    LOGPROBS,
    RANK,
    TOP,
    DeviceStep,
)


@triton.jit
def _load_tile(logits, tile, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """One tile of a row's logits, with -inf past the end of the vocabulary."""
    token = tile * TILE + tl.arange(0, TILE)
    x = bounded(tl.load(logits + token, token < VOCAB, other=0.0))
    return tl.where(token < VOCAB, x, -float("inf"))


@triton.jit
def _top_logprobs(
    out, drawn, logits, draws, counts,
    VOCAB: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(counts + DRAWS):
        return
    num_top = tl.load(draws + row * DRAW_FIELDS + LOGPROBS).to(tl.int32)
    if num_top < 0:  # this row's request wants no logprobs
        return
    logits += row * VOCAB
    out += row * LOGPROB_FIELDS
    sampled_logit = bounded(tl.load(logits + tl.load(drawn + row)))
    # First pass: each tile's maximum, and how many logits exceed the sampled token's.
    tiles = tl.arange(0, TILES)
    tile_maxima = tl.full([TILES], -float("inf"), tl.float32)
    num_higher = tl.zeros([TILE], tl.float32)
    for tile in range((VOCAB + TILE - 1) // TILE):
        x = _load_tile(logits, tile, VOCAB, TILE)
        tile_maxima = tl.where(tiles == tile, tl.max(x, 0), tile_maxima)
        num_higher += tl.where(x > sampled_logit, 1.0, 0.0)
    # Second pass: the softmax's denominator.
    peak = tl.max(tile_maxima, 0)
    weights = tl.zeros([TILE], tl.float32)
    for tile in range((VOCAB + TILE - 1) // TILE):
        weights += tl.exp(_load_tile(logits, tile, VOCAB, TILE) - peak)
    logsumexp = peak + tl.log(tl.sum(weights, 0))
    tl.store(out + LOGPROB, sampled_logit - logsumexp)
    tl.store(out + RANK, 1 + tl.sum(num_higher, 0))

    # Top-k by selection. Each round reads only the tile with the highest maximum, reports its best
    # token (of ties, the lowest id), and lowers that tile's maximum to its best unreported logit.
    last_logit, last_token = peak, tl.full([], -1, tl.int32)
    for index in range(num_top):
        best = tl.max(tile_maxima, 0)
        best_tile = tl.min(tl.where(tile_maxima == best, tiles, TILES), 0)
        values, token = (
            _load_tile(logits, best_tile, VOCAB, TILE),
            best_tile * TILE + tl.arange(0, TILE),
        )
        tied = (values == best) & (token > tl.where(best < last_logit, -1, last_token))
        last_logit, last_token = best, tl.min(tl.where(tied, token, VOCAB), 0)
        tl.store(out + TOP + 2 * index, last_token.to(tl.float32))
        tl.store(out + TOP + 2 * index + 1, best - logsumexp)
        unreported = (values < best) | (tied & (token > last_token))
        next_best = tl.max(tl.where(unreported, values, -float("inf")), 0)
        tile_maxima = tl.where(tiles == best_tile, next_best, tile_maxima)


def write_logprobs(out: Tensor, drawn: Tensor, logits: Tensor, step: DeviceStep[Tensor]) -> None:
    """Write a logprobs record (see records.py) to each row of `out` whose request wants one."""
    rows, vocab = logits.shape
    _top_logprobs[(rows,)](
        out, drawn, logits, step.draws, step.counts, *vocab_tiling(vocab), num_warps=16
    )
