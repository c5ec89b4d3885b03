"""Sampling with no sort and no visit to the host. It draws what runtime/sampler.py draws."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_bridge.native.runtime.cuda.kernels.common import padded
from engine_bridge.native.runtime.cuda.records import (
    DRAW_FIELDS,
    DRAWS,
    MAY_STOP,
    PENALTY,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    UNIFORM,
    DeviceStep,
)
from engine_bridge.support.arithmetic import ceil_div

# Bits of a seat's mark for each token of the vocabulary.
SEEN = tl.constexpr(1)
STOPS = tl.constexpr(2)

_BOUND = tl.constexpr(1e30)  # stands for infinity, whose midpoints and differences are NaN
_SPAN = 8192


@triton.jit
def _survey(
    token_ids, logits, peaks, likeliest, marks, draws, seats, depths, counts,
    VOCAB: tl.constexpr, SPAN: tl.constexpr, SPANS: tl.constexpr,
):  # fmt: skip
    """Apply the penalty and min_tokens to one span of a row, and note its best token."""
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(counts + DRAWS):
        return
    token = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    inside = token < VOCAB
    x = tl.load(logits + row * VOCAB + token, inside, other=-_BOUND)
    penalty = tl.load(draws + row * DRAW_FIELDS + PENALTY).to(tl.float32)
    barred = tl.where(tl.load(draws + row * DRAW_FIELDS + MAY_STOP) == 0, STOPS, 0)
    if (penalty != 1) | (barred != 0):
        mark = tl.load(marks + tl.load(seats + row).to(tl.int64) * VOCAB + token, inside, other=0)
        seen = mark & SEEN != 0
        if depths is not None:
            for back in range(tl.load(depths + row)):
                seen |= token == tl.load(token_ids + row - back)
        x = tl.where(seen, tl.where(x > 0, x / penalty, x * penalty), x)
        x = tl.where(mark & barred != 0, -_BOUND, x)
    x = tl.where(x > -_BOUND, tl.minimum(x, _BOUND), -_BOUND)  # also clears NaN
    tl.store(logits + row * VOCAB + token, x, inside)
    peak = tl.max(x, 0)
    tl.store(peaks + row * SPANS + tl.program_id(1), peak)
    tl.store(likeliest + row * SPANS + tl.program_id(1), tl.min(tl.where(x == peak, token, VOCAB)))


@triton.jit
def _weights(logits, span, floor, peak, sharpness, VOCAB: tl.constexpr, SPAN: tl.constexpr):
    token = span * SPAN + tl.arange(0, SPAN)
    x = tl.load(logits + token, token < VOCAB, other=-float("inf"))
    return tl.where(x >= floor, tl.exp2((x - peak) * sharpness), 0.0)


@triton.jit
def _span_totals(
    logits, floor, peak, sharpness, VOCAB: tl.constexpr, SPAN: tl.constexpr, SPANS: tl.constexpr
):
    totals = tl.zeros([SPANS], tl.float32)
    for span in tl.range((VOCAB + SPAN - 1) // SPAN, num_stages=3):
        total = tl.sum(_weights(logits, span, floor, peak, sharpness, VOCAB, SPAN))
        totals = tl.where(tl.arange(0, SPANS) == span, total, totals)
    return totals


@triton.jit
def _least_kept(
    logits,
    low,
    peak,
    sharpness,
    goal,
    COUNTED: tl.constexpr,
    VOCAB: tl.constexpr,
    SPAN: tl.constexpr,
):
    """The highest logit from `low` up at which the count, or the weight, kept reaches `goal`.

    A bisection whose bounds snap to logits that occur, so it ends on one exactly.
    """
    high = peak
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((low < middle) & (middle < high), middle, low)
        kept = tl.zeros([SPAN], tl.float32)
        above = tl.zeros([SPAN], tl.float32) + high
        below = tl.zeros([SPAN], tl.float32) + low
        for first in tl.range(0, VOCAB, SPAN, num_stages=3):
            token = first + tl.arange(0, SPAN)
            x = tl.load(logits + token, token < VOCAB, other=-_BOUND)
            over = x > middle
            kept += tl.where(over, 1.0 if COUNTED else tl.exp2((x - peak) * sharpness), 0.0)
            above = tl.where(over, tl.minimum(above, x), above)
            below = tl.where(over, below, tl.maximum(below, x))
        if tl.sum(kept) >= goal:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low


@triton.jit
def _invert(weights, target, SIZE: tl.constexpr):
    """Where the running total reaches `target`, never at a weight of 0, and what is left over."""
    index = tl.arange(0, SIZE)
    wide = weights.to(tl.float64)
    last = tl.max(tl.where(weights > 0, index, 0))
    found = tl.min(tl.where((tl.cumsum(wide, 0) >= target) & (weights > 0), index, last))
    return found, target - tl.sum(tl.where(index < found, wide, 0.0))


@triton.jit
def _note(last_tokens, marks, seat, token, VOCAB: tl.constexpr):
    tl.store(last_tokens + seat, token)
    mark = marks + seat * VOCAB + token
    tl.store(mark, tl.load(mark) | SEEN)


@triton.jit
def _choose(
    drawn, last_tokens, logits, peaks, likeliest, marks, draws, seats, depths, counts,
    VOCAB: tl.constexpr, SPAN: tl.constexpr, SPANS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(counts + DRAWS):
        return
    logits += row * VOCAB
    draw = draws + row * DRAW_FIELDS
    span = tl.arange(0, SPANS)
    real = span * SPAN < VOCAB
    span_peaks = tl.load(peaks + row * SPANS + span, real, other=-float("inf"))
    peak = tl.max(span_peaks)
    token = tl.min(tl.load(likeliest + row * SPANS + span, span_peaks == peak, other=VOCAB))
    heat = tl.load(draw + TEMPERATURE).to(tl.float32)
    if heat > 0:
        sharpness = 1.4426950408889634 / heat  # log2(e)
        floor = tl.minimum(peak, -0.5 * _BOUND)
        top_k = tl.load(draw + TOP_K).to(tl.float32)
        if top_k > 0:
            floor = _least_kept(logits, floor, peak, sharpness, top_k, True, VOCAB, SPAN)
        top_p = tl.load(draw + TOP_P).to(tl.float32)
        if top_p < 1:
            goal = top_p * tl.sum(_span_totals(logits, floor, peak, sharpness, VOCAB, SPAN, SPANS))
            floor = _least_kept(logits, floor, peak, sharpness, goal, False, VOCAB, SPAN)
        totals = _span_totals(logits, floor, peak, sharpness, VOCAB, SPAN, SPANS)
        target = tl.load(draw + UNIFORM) * tl.sum(totals.to(tl.float64))
        chosen, target = _invert(totals, target, SPANS)
        weights = _weights(logits, chosen, floor, peak, sharpness, VOCAB, SPAN)
        token = chosen * SPAN + _invert(weights, target, SPAN)[0]
    tl.store(drawn + row, token)
    if depths is None:
        _note(last_tokens, marks, tl.load(seats + row).to(tl.int64), token, VOCAB)


@triton.jit
def _keep(drawn, last_tokens, token_ids, marks, seats, depths, counts, VOCAB: tl.constexpr):
    """The program of a span's first draw notes each token that the span yields, in turn."""
    row = tl.program_id(0)
    draws = tl.load(counts + DRAWS)
    if (row >= draws) | (tl.load(depths + row) > 0):
        return
    seat = tl.load(seats + row).to(tl.int64)
    kept = row < draws
    while kept:
        token = tl.load(drawn + row)
        _note(last_tokens, marks, seat, token, VOCAB)
        row += 1
        is_draft = tl.load(depths + row, row < draws, other=0) > 0
        kept = is_draft & (tl.load(token_ids + row, is_draft, other=0) == token)


def sample(
    drawn: Tensor, last_tokens: Tensor, logits: Tensor, marks: Tensor, step: DeviceStep[Tensor]
) -> None:
    """Put each draw's token in `drawn`, and those that are kept in their seat's records."""
    rows, vocab = logits.shape
    span = min(_SPAN, padded(vocab))
    spans = ceil_div(vocab, span)
    sizes = (vocab, span, padded(spans))
    peaks = logits.new_empty((rows, padded(spans)))
    likeliest = torch.empty_like(peaks, dtype=torch.int32)
    places = (step.draw_seats, step.draw_depths, step.counts)
    shared = (logits, peaks, likeliest, marks, step.draws, *places)
    _survey[rows, spans](step.token_ids, *shared, *sizes, num_warps=8)
    _choose[(rows,)](drawn, last_tokens, *shared, *sizes, num_warps=16)
    if step.draw_depths is not None:
        _keep[(rows,)](drawn, last_tokens, step.token_ids, marks, *places, vocab, num_warps=1)
