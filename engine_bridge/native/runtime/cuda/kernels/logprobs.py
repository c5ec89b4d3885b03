"""The logprobs of the draws that ask for them, as runtime/logprobs.py gives them."""

import triton
import triton.language as tl
from torch import Tensor

from engine_bridge.native.runtime.cuda.kernels.sampling import bounded, span_sizes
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
def _span_of(logits, span, VOCAB: tl.constexpr, SPAN: tl.constexpr):
    token = span * SPAN + tl.arange(0, SPAN)
    x = bounded(tl.load(logits + token, token < VOCAB, other=0.0))
    return tl.where(token < VOCAB, x, -float("inf"))


@triton.jit
def _describe(
    out, drawn, logits, draws, counts,
    VOCAB: tl.constexpr, SPAN: tl.constexpr, SPANS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(counts + DRAWS):
        return
    wanted = tl.load(draws + row * DRAW_FIELDS + LOGPROBS).to(tl.int32)
    if wanted < 0:
        return
    logits += row * VOCAB
    out += row * LOGPROB_FIELDS
    own = bounded(tl.load(logits + tl.load(drawn + row)))
    spans = tl.arange(0, SPANS)
    bests = tl.full([SPANS], -float("inf"), tl.float32)  # of each span, among the unreported
    above = tl.zeros([SPAN], tl.float32)
    for span in range((VOCAB + SPAN - 1) // SPAN):
        x = _span_of(logits, span, VOCAB, SPAN)
        bests = tl.where(spans == span, tl.max(x, 0), bests)
        above += tl.where(x > own, 1.0, 0.0)
    peak = tl.max(bests, 0)
    weights = tl.zeros([SPAN], tl.float32)
    for span in range((VOCAB + SPAN - 1) // SPAN):
        weights += tl.exp(_span_of(logits, span, VOCAB, SPAN) - peak)
    log_total = peak + tl.log(tl.sum(weights, 0))
    tl.store(out + LOGPROB, own - log_total)
    tl.store(out + RANK, 1 + tl.sum(above, 0))

    last, last_token = peak, tl.full([], -1, tl.int32)
    for place in range(wanted):
        best = tl.max(bests, 0)
        found = tl.min(tl.where(bests == best, spans, SPANS), 0)
        values, token = _span_of(logits, found, VOCAB, SPAN), found * SPAN + tl.arange(0, SPAN)
        tied = (values == best) & (token > tl.where(best < last, -1, last_token))
        last, last_token = best, tl.min(tl.where(tied, token, VOCAB), 0)
        tl.store(out + TOP + 2 * place, last_token.to(tl.float32))
        tl.store(out + TOP + 2 * place + 1, best - log_total)
        unreported = (values < best) | (tied & (token > last_token))
        next_best = tl.max(tl.where(unreported, values, -float("inf")), 0)
        bests = tl.where(spans == found, next_best, bests)


def describe(out: Tensor, drawn: Tensor, logits: Tensor, step: DeviceStep[Tensor]) -> None:
    """Fill the record in `out` of each draw that wants logprobs."""
    rows, vocab = logits.shape
    _describe[(rows,)](
        out, drawn, logits, step.draws, step.counts, *span_sizes(vocab), num_warps=16
    )
