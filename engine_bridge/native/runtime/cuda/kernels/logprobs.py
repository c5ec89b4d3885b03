"""Logprobs on the GPU: log-softmax and top-k with no sort. It matches runtime/logprobs.py.

One program takes one row of raw logits, and reads the vocabulary in tiles. Its output row is
[sampled token's logprob, its rank, top token 1, its logprob, top token 2, its logprob, ...].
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
    out, sampled_tokens, logits, draws, counts,
    VOCAB: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """Write one row's logprobs record.

    `sampled_tokens` holds each row's sampled token. `draws` holds each row's sampling parameters,
    of which LOGPROBS is how many top tokens to report. `counts[DRAWS]` is the number of rows that
    are not padding.
    """
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(counts + DRAWS):
        return
    num_top = tl.load(draws + row * DRAW_FIELDS + LOGPROBS).to(tl.int32)
    if num_top < 0:  # this row's request wants no logprobs
        return
    logits += row * VOCAB
    out += row * LOGPROB_FIELDS
    sampled_logit = bounded(tl.load(logits + tl.load(sampled_tokens + row)))
    # First pass: each tile's maximum, and how many logits exceed the sampled token's.
    tiles = tl.arange(0, TILES)
    tile_maxima = tl.full([TILES], -float("inf"), tl.float32)
    num_higher = tl.zeros([TILE], tl.float32)
    for tile in range((VOCAB + TILE - 1) // TILE):
        x = _load_tile(logits, tile, VOCAB, TILE)
        tile_maxima = tl.where(tiles == tile, tl.max(x, 0), tile_maxima)
        num_higher += tl.where(x > sampled_logit, 1.0, 0.0)
    # Second pass: the softmax's denominator.
    max_logit = tl.max(tile_maxima, 0)
    exp_sums = tl.zeros([TILE], tl.float32)
    for tile in range((VOCAB + TILE - 1) // TILE):
        exp_sums += tl.exp(_load_tile(logits, tile, VOCAB, TILE) - max_logit)
    logsumexp = max_logit + tl.log(tl.sum(exp_sums, 0))
    tl.store(out + LOGPROB, sampled_logit - logsumexp)
    tl.store(out + RANK, 1 + tl.sum(num_higher, 0))

    # Top-k by selection. Each round reads only the tile with the highest maximum, reports its best
    # token (of ties, the lowest id), and lowers that tile's maximum to its best unreported logit.
    last_logit, last_token = max_logit, tl.full([], -1, tl.int32)
    for index in range(num_top):
        best_logit = tl.max(tile_maxima, 0)
        best_tile = tl.min(tl.where(tile_maxima == best_logit, tiles, TILES), 0)
        values = _load_tile(logits, best_tile, VOCAB, TILE)
        token = best_tile * TILE + tl.arange(0, TILE)
        # The unreported tokens with the best logit. Equal logits are reported in order of id.
        tied = (values == best_logit) & (token > tl.where(best_logit < last_logit, -1, last_token))
        last_logit, last_token = best_logit, tl.min(tl.where(tied, token, VOCAB), 0)
        tl.store(out + TOP + 2 * index, last_token.to(tl.float32))
        tl.store(out + TOP + 2 * index + 1, best_logit - logsumexp)
        unreported = (values < best_logit) | (tied & (token > last_token))
        next_best = tl.max(tl.where(unreported, values, -float("inf")), 0)
        tile_maxima = tl.where(tiles == best_tile, next_best, tile_maxima)


def write_logprobs(
    out: Tensor, sampled_tokens: Tensor, logits: Tensor, step: DeviceStep[Tensor]
) -> None:
    """Write a logprobs record (see records.py) to each row of `out` whose request wants one."""
    rows, vocab = logits.shape
    _top_logprobs[(rows,)](
        out, sampled_tokens, logits, step.draws, step.counts, *vocab_tiling(vocab), num_warps=16
    )
