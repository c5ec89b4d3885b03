"""Sampling on the GPU, with no sort and no host sync. It gives runtime/sampler.py's tokens."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_bridge.native.runtime.cuda.kernels.common import padded
from engine_bridge.native.runtime.cuda.records import (
    BIASED,
    DRAW_FIELDS,
    DRAWS,
    FREQUENCY,
    KNOWN,
    MASK,
    MAY_STOP,
    MIN_P,
    PENALTY,
    PRESENCE,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    UNIFORM,
    DeviceStep,
)
from engine_bridge.support.arithmetic import ceil_div

# SlotRecords.marks, per token: two flag bits, and above them the token's count in the output.
IN_PROMPT = tl.constexpr(1)
STOPS = tl.constexpr(2)
DRAWN_ONCE = tl.constexpr(4)

_BOUND = tl.constexpr(1e30)  # stands for infinity, whose midpoints and differences are NaN
_VOCAB_TILE = 8192


class SlotRecords(NamedTuple):
    """The sampler's state for the request in each batch slot."""

    last_tokens: Tensor  # [slots]
    marks: Tensor  # [slots, vocab]
    biases: Tensor  # [slots, vocab]


@triton.jit
def bounded(x):
    """Clamp logits to a finite range."""
    return tl.where(x > -_BOUND, tl.minimum(x, _BOUND), -_BOUND)  # also clears NaN


@triton.jit
def _process_logits(
    raw, token_ids, biases, masks, logits, peaks, argmaxes, marks, draws, slots, depths, counts,
    VOCAB: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """Apply the bias, penalties, min_tokens and mask to one tile of a row. Note its best token."""
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(counts + DRAWS):
        return
    token = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = token < VOCAB
    x = tl.load(raw + row * VOCAB + token, inside, other=-_BOUND)
    draw = draws + row * DRAW_FIELDS
    of_slot = tl.load(slots + row).to(tl.int64) * VOCAB + token
    if tl.load(draw + BIASED) != 0:
        x += tl.load(biases + of_slot, inside, other=0.0)
    penalty = tl.load(draw + PENALTY).to(tl.float32)
    presence = tl.load(draw + PRESENCE).to(tl.float32)
    frequency = tl.load(draw + FREQUENCY).to(tl.float32)
    stop_bit = tl.where(tl.load(draw + MAY_STOP) == 0, STOPS, 0)
    if (penalty != 1) | (stop_bit != 0) | (presence != 0) | (frequency != 0):
        mark = tl.load(marks + of_slot, inside, other=0)
        times = mark // DRAWN_ONCE
        if depths is not None:
            for back in range(tl.load(depths + row)):
                times += tl.where(token == tl.load(token_ids + row - back), 1, 0)
        seen = (mark & IN_PROMPT != 0) | (times > 0)
        x = tl.where(seen, tl.where(x > 0, x / penalty, x * penalty), x)
        x = tl.where(times > 0, x - (presence + frequency * times), x)
        x = tl.where(mark & stop_bit != 0, -_BOUND, x)
    mask = tl.load(draw + MASK).to(tl.int64)
    if mask > 0:
        words = tl.load(masks + (mask - 1) * ((VOCAB + 31) // 32) + token // 32, inside, other=0)
        x = tl.where((words >> (token % 32)) & 1 != 0, x, -_BOUND)
    x = tl.where(inside, bounded(x), -_BOUND)
    tl.store(logits + row * VOCAB + token, x, inside)
    peak = tl.max(x, 0)
    tl.store(peaks + row * TILES + tl.program_id(1), peak)
    tl.store(argmaxes + row * TILES + tl.program_id(1), tl.min(tl.where(x == peak, token, VOCAB)))


@triton.jit
def _weights(logits, tile, floor, peak, scale, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """A tile's unnormalised probabilities, with 0 for the logits below `floor`."""
    token = tile * TILE + tl.arange(0, TILE)
    x = tl.load(logits + token, token < VOCAB, other=-float("inf"))
    return tl.where(x >= floor, tl.exp2((x - peak) * scale), 0.0)


@triton.jit
def _tile_totals(
    logits, floor, peak, scale, VOCAB: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr
):
    """The sum of the unnormalised probabilities in each tile of a row."""
    totals = tl.zeros([TILES], tl.float32)
    for tile in tl.range((VOCAB + TILE - 1) // TILE, num_stages=3):
        total = tl.sum(_weights(logits, tile, floor, peak, scale, VOCAB, TILE))
        totals = tl.where(tl.arange(0, TILES) == tile, total, totals)
    return totals


@triton.jit
def _cutoff_logit(
    logits,
    low,
    peak,
    scale,
    goal,
    COUNTED: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
):
    """The lowest logit that top-k (COUNTED) or top-p keeps, given k or the weight as `goal`.

    A bisection whose bounds snap to logits that occur, so it ends on one exactly.
    """
    high = peak
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((low < middle) & (middle < high), middle, low)
        kept = tl.zeros([TILE], tl.float32)
        above = tl.zeros([TILE], tl.float32) + high
        below = tl.zeros([TILE], tl.float32) + low
        for first in tl.range(0, VOCAB, TILE, num_stages=3):
            token = first + tl.arange(0, TILE)
            x = tl.load(logits + token, token < VOCAB, other=-_BOUND)
            over = x > middle
            kept += tl.where(over, 1.0 if COUNTED else tl.exp2((x - peak) * scale), 0.0)
            above = tl.where(over, tl.minimum(above, x), above)
            below = tl.where(over, below, tl.maximum(below, x))
        if tl.sum(kept) >= goal:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low


@triton.jit
def _invert_cdf(weights, target, SIZE: tl.constexpr):
    """The first index of nonzero weight whose cumulative sum reaches `target`, and the part of
    `target` that falls within it.
    """
    index = tl.arange(0, SIZE)
    wide = weights.to(tl.float64)
    last = tl.max(tl.where(weights > 0, index, 0))
    found = tl.min(tl.where((tl.cumsum(wide, 0) >= target) & (weights > 0), index, last))
    return found, target - tl.sum(tl.where(index < found, wide, 0.0))


@triton.jit
def _record_token(last_tokens, marks, slot, token, VOCAB: tl.constexpr):
    tl.store(last_tokens + slot, token)
    mark = marks + slot * VOCAB + token
    tl.store(mark, tl.load(mark) + DRAWN_ONCE)


@triton.jit
def _sample_row(
    drawn, last_tokens, logits, peaks, argmaxes, marks, draws, slots, depths, counts,
    VOCAB: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """Pick one row's token: the argmax, or a draw after min-p, top-k and top-p."""
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(counts + DRAWS):
        return
    logits += row * VOCAB
    draw = draws + row * DRAW_FIELDS
    known = tl.load(draw + KNOWN).to(tl.int32)
    if known >= 0:
        tl.store(drawn + row, known)
        return
    tile = tl.arange(0, TILES)
    real = tile * TILE < VOCAB
    tile_peaks = tl.load(peaks + row * TILES + tile, real, other=-float("inf"))
    peak = tl.max(tile_peaks)
    token = tl.min(tl.load(argmaxes + row * TILES + tile, tile_peaks == peak, other=VOCAB))
    temperature = tl.load(draw + TEMPERATURE).to(tl.float32)
    if temperature > 0:
        scale = 1.4426950408889634 / temperature  # log2(e)
        floor = tl.minimum(peak, -0.5 * _BOUND)
        min_p = tl.load(draw + MIN_P).to(tl.float32)
        if min_p > 0:
            floor = tl.maximum(floor, tl.minimum(peak, peak + temperature * tl.log(min_p)))
        top_k = tl.load(draw + TOP_K).to(tl.float32)
        if top_k > 0:
            floor = _cutoff_logit(logits, floor, peak, scale, top_k, True, VOCAB, TILE)
        top_p = tl.load(draw + TOP_P).to(tl.float32)
        if top_p < 1:
            goal = top_p * tl.sum(_tile_totals(logits, floor, peak, scale, VOCAB, TILE, TILES))
            floor = _cutoff_logit(logits, floor, peak, scale, goal, False, VOCAB, TILE)
        totals = _tile_totals(logits, floor, peak, scale, VOCAB, TILE, TILES)
        target = tl.load(draw + UNIFORM) * tl.sum(totals.to(tl.float64))
        chosen, target = _invert_cdf(totals, target, TILES)
        weights = _weights(logits, chosen, floor, peak, scale, VOCAB, TILE)
        token = chosen * TILE + _invert_cdf(weights, target, TILE)[0]
    tl.store(drawn + row, token)
    if depths is None:
        _record_token(last_tokens, marks, tl.load(slots + row).to(tl.int64), token, VOCAB)


@triton.jit
def _record_accepted(
    drawn, last_tokens, token_ids, marks, draws, slots, depths, counts, VOCAB: tl.constexpr
):
    """Record a decode's accepted drafts and bonus token. The program of its first row does it."""
    row = tl.program_id(0)
    rows = tl.load(counts + DRAWS)
    scored = tl.load(draws + row * DRAW_FIELDS + KNOWN) >= 0
    if (row >= rows) | (tl.load(depths + row) > 0) | scored:
        return
    slot = tl.load(slots + row).to(tl.int64)
    kept = row < rows
    while kept:
        token = tl.load(drawn + row)
        _record_token(last_tokens, marks, slot, token, VOCAB)
        row += 1
        is_draft = tl.load(depths + row, row < rows, other=0) > 0
        kept = is_draft & (tl.load(token_ids + row, is_draft, other=0) == token)


def vocab_tiling(vocab: int) -> tuple[int, int, int]:
    """The kernels' VOCAB, TILE and TILES: a row is read in at most TILES tiles of TILE logits."""
    tile = min(_VOCAB_TILE, padded(vocab))
    return vocab, tile, padded(ceil_div(vocab, tile))


def sample(
    drawn: Tensor, raw: Tensor, slots: SlotRecords, masks: Tensor, step: DeviceStep[Tensor]
) -> None:
    """Sample each row's token into `drawn`, and record the accepted tokens in `slots`."""
    rows, vocab = raw.shape
    _, tile, tiles = sizes = vocab_tiling(vocab)
    logits = torch.empty_like(raw)  # logprobs are read from `raw` afterwards
    peaks = raw.new_empty((rows, tiles))
    argmaxes = torch.empty_like(peaks, dtype=torch.int32)
    places = (slots.marks, step.draws, step.draw_slots, step.draw_depths, step.counts)
    shared = (logits, peaks, argmaxes, *places, *sizes)
    grid = (rows, ceil_div(vocab, tile))
    _process_logits[grid](raw, step.token_ids, slots.biases, masks, *shared, num_warps=8)
    _sample_row[(rows,)](drawn, slots.last_tokens, *shared, num_warps=16)
    if step.draw_depths is not None:
        _record_accepted[(rows,)](
            drawn, slots.last_tokens, step.token_ids, *places, vocab, num_warps=1
        )
