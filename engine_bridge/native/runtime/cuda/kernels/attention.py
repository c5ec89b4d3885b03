"""Attention over pages, for decodes and prefills alike.

A program takes one key head and a tile of queries: all the heads that share that key head, for as
many tokens as fit. Where tiles are too few to fill the chip, the host cuts their contexts into
pieces (split-KV), and a second kernel merges the partial results.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.native.runtime.cuda.kernels.common import Chip, LayerPages, padded, table_of
from engine_bridge.native.runtime.cuda.records import (
    COUNT,
    END_SLOT,
    FIRST_SLOT,
    KEYS_FROM,
    KEYS_TO,
    MERGE_FIELDS,
    PIECE_FIELDS,
    ROW,
    SEQUENCE,
    SLOT,
    START,
    DeviceStep,
    Work,
)

# Finite, so that a query which sees no key of a piece gets weight 0 and not NaN.
_LOWEST = tl.constexpr(-1e30)


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """Tile sizes and launch parameters of the attention kernels, for decodes or for prefills."""

    prefill: bool
    tokens: int  # tokens in a query tile
    rows: int  # at least tokens times the heads in a group
    keys: int  # keys read at a time
    warps: int
    stages: int  # pipeline stages; a page lookup takes one too, so 5 prefetches two reads
    pieces: int  # KV splits that fill the GPU; each takes one program per KV head
    least_keys: int  # the fewest keys in a KV split that is worth a merge
    merge_rows: int
    merge_slots: int

    @property
    def slots(self) -> int:
        """How many partial results fit. Slot 0 is unused; rounding at most doubles the pieces."""
        return 2 * self.pieces + 1


def decode_tiling(shape: ModelShape, chip: Chip, draft_tokens: int = 0) -> Tiling:
    """The tiling of decodes. Draft tokens fill its padding rows, and so share one read of keys."""
    group = shape.heads // shape.kv_heads
    return Tiling(
        prefill=False,
        tokens=min(1 + draft_tokens, padded(group) // group),
        rows=padded(group),
        keys=64 if shape.head_dim <= 128 else 32,
        warps=4,
        stages=5,
        pieces=max(2, chip.processors // shape.kv_heads),
        least_keys=64,
        merge_rows=1,
        merge_slots=32,
    )


def prefill_tiling(shape: ModelShape, chip: Chip) -> Tiling:
    group = shape.heads // shape.kv_heads
    roomy, wide = chip.roomy, shape.head_dim > 128
    rows = max(padded(group), 64 if wide and not roomy else 128)
    return Tiling(
        prefill=True,
        tokens=rows // group,
        rows=rows,
        keys=32 if wide and not roomy else 64,
        warps=8 if rows > 64 else 4,
        stages=5 if roomy and not wide else 3,
        pieces=max(2, chip.processors // shape.kv_heads),
        least_keys=512,
        merge_rows=16,
        merge_slots=2,
    )


@triton.jit
def _online_softmax(
    acc, row_max, total, q, position, pages, table, block_stride, first, last,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, VALUES_AT: tl.constexpr, DIM: tl.constexpr,
    PAGE: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Add the keys from `first` up to `last` to a running softmax."""
    column = tl.arange(0, COLUMNS)[None, :]
    for start in range(first, last, KEYS):
        key = start + tl.arange(0, KEYS)
        # Slots that were never written may hold NaN, which a zero weight would not cancel.
        written = key < last if MASKED else tl.full([KEYS], True, tl.int1)
        inside = written[:, None] & (column < DIM)
        block = tl.load(table + key // PAGE, written, other=0).to(tl.int64)
        at = pages + (block * block_stride + key % PAGE * DIM)[:, None] + column
        scores = tl.dot(q, tl.trans(tl.load(at, inside, other=0.0))) * SCALE
        if MASKED:
            visible = written[None, :] & (key[None, :] <= position[:, None])
            if WINDOW:
                visible &= key[None, :] > position[:, None] - WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        total = total * rescale + tl.sum(weights, 1)
        values = tl.load(at + VALUES_AT, inside, other=0.0)
        acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None])
        row_max = new_max
    return acc, row_max, total


@triton.jit(do_not_specialize=["group"])
def _attend(
    out, partials, log_totals, queries, pages, pieces, tables, counts, block_stride, group,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, PAGE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    COLUMNS: tl.constexpr, PREFILL: tl.constexpr,
):  # fmt: skip
    """Attention of one query tile over one KV split, for one KV head. An unsplit tile writes to
    `out`, and a split one writes a partial result for `_merge`.
    """
    head = tl.program_id(0)
    piece = pieces + tl.program_id(1) * PIECE_FIELDS
    count = tl.load(piece + COUNT)
    if count == 0:
        return
    start = tl.load(piece + START)
    first = tl.load(piece + KEYS_FROM)
    last = tl.load(piece + KEYS_TO)
    slot = tl.load(piece + SLOT)
    table = table_of(tables, counts, group, tl.load(piece + SEQUENCE))
    pages += head * PAGE * DIM

    row = tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    real = row < count * GROUP
    inside = real[:, None] & (column < DIM)
    token = tl.load(piece + ROW).to(tl.int64) + row // GROUP
    at = ((token * KV_HEADS + head) * GROUP + row % GROUP)[:, None] * DIM + column
    q = tl.load(queries + at, inside, other=0.0)
    position = start + row // GROUP

    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    row_max = tl.full([ROWS], _LOWEST, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if PREFILL and not WINDOW:
        # Every query of the tile sees the keys before it, so these need no mask.
        unmasked_end = first + tl.maximum(tl.minimum(start + 1, last) - first, 0) // KEYS * KEYS
        acc, row_max, total = _online_softmax(
            acc, row_max, total, q, position, pages, table, block_stride, first, unmasked_end,
            SCALE, WINDOW, KV_HEADS * PAGE * DIM, DIM, PAGE, KEYS, COLUMNS, False,
        )  # fmt: skip
        first = unmasked_end
    acc, row_max, total = _online_softmax(
        acc, row_max, total, q, position, pages, table, block_stride, first, last,
        SCALE, WINDOW, KV_HEADS * PAGE * DIM, DIM, PAGE, KEYS, COLUMNS, True,
    )  # fmt: skip

    total = tl.maximum(total, 1.0)  # it is 0 if no key was seen, and otherwise 1 or more
    acc /= total[:, None]
    if slot == 0:
        tl.store(out + at, acc.to(out.dtype.element_ty), inside)
    else:
        partial_row = (slot * KV_HEADS + head) * ROWS + row
        tl.store(partials + partial_row[:, None] * DIM + column, acc, inside)
        tl.store(log_totals + partial_row, row_max + tl.log2(total), real)


@triton.jit
def _merge(
    out, partials, log_totals, merges,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, TILE_ROWS: tl.constexpr,
    ROWS: tl.constexpr, SLOTS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Combine a query tile's split-KV partial results, weighted by their log-sum-exp."""
    head = tl.program_id(0)
    merge = merges + tl.program_id(1) * MERGE_FIELDS
    rows = tl.load(merge + COUNT) * GROUP
    if tl.program_id(2) * ROWS >= rows:
        return
    row = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)
    end = tl.load(merge + END_SLOT)
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    row_max = tl.full([ROWS], _LOWEST, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    for first in range(tl.load(merge + FIRST_SLOT), end, SLOTS):
        slot = first + tl.arange(0, SLOTS)[:, None]
        real = (slot < end) & (row < rows)[None, :]
        partial_row = (slot * KV_HEADS + head) * TILE_ROWS + row[None, :]
        logs = tl.load(log_totals + partial_row, real, other=_LOWEST)
        inside = real[:, :, None] & (column < DIM)[None, None, :]
        parts = tl.load(
            partials + partial_row[:, :, None] * DIM + column[None, None, :], inside, other=0
        )
        new_max = tl.maximum(row_max, tl.max(logs, 0))
        weights = tl.exp2(logs - new_max[None, :])
        rescale = tl.exp2(row_max - new_max)
        total = total * rescale + tl.sum(weights, 0)
        acc = acc * rescale[:, None] + tl.sum(parts * weights[:, :, None], 0)
        row_max = new_max
    token = tl.load(merge + ROW).to(tl.int64) + row // GROUP
    at = ((token * KV_HEADS + head) * GROUP + row % GROUP)[:, None] * DIM + column[None, :]
    merged = (acc / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + at, merged, (row < rows)[:, None] & (column < DIM)[None, :])


def attend(
    out: Tensor,
    queries: Tensor,
    pages: LayerPages,
    window: int,
    work: Work[Tensor],
    tiling: Tiling,
    step: DeviceStep[Tensor],
    shape: ModelShape,
) -> None:
    """Paged attention for the query rows listed in `work`, written to `out`."""
    kv_heads, group, dim = shape.kv_heads, shape.heads // shape.kv_heads, shape.head_dim
    partials = out.new_empty((tiling.slots, kv_heads, tiling.rows, dim), dtype=torch.float32)
    log_totals = partials.new_empty(partials.shape[:3])
    _attend[kv_heads, work.pieces.shape[0]](
        out, partials, log_totals, queries, pages.data, work.pieces, step.tables, step.counts,
        pages.data.stride(0), pages.group,
        shape.attention_scale * math.log2(math.e), window, kv_heads, group, dim,
        pages.data.shape[3], tiling.rows, tiling.keys, padded(dim), tiling.prefill,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    _merge[kv_heads, work.merges.shape[0], math.ceil(tiling.tokens * group / tiling.merge_rows)](
        out, partials, log_totals, work.merges,
        kv_heads, group, dim, tiling.rows, tiling.merge_rows, tiling.merge_slots, padded(dim),
    )  # fmt: skip
