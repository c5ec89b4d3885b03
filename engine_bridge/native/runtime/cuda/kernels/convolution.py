"""The causal convolution before the delta rule.

A sequence's tail is its last TAPS - 1 inputs (the conv state), kept in its state page.
"""

import triton
import triton.language as tl
from torch import Tensor

from engine_bridge.native.runtime.cuda.kernels.common import (
    SEQUENCE_PROGRAMS,
    LayerPages,
    row_tile,
    table_of,
)
from engine_bridge.native.runtime.cuda.records import (
    COUNT,
    ROW,
    SAVE_AFTER,
    SEQUENCE_FIELDS,
    SEQUENCES,
    START,
    TOKENS,
    DeviceStep,
)
from engine_bridge.support.arithmetic import ceil_div


@triton.jit
def _input(
    inputs, tail, stride, row, start, index, column, inside,
    TAPS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Load a sequence's input at `index` in this step. A negative index reads from its tail."""
    fresh = tl.load(inputs + (row + index) * stride + column, inside & (index >= 0), other=0.0)
    kept = inside & (index < 0) & (start + index >= 0)
    return fresh.to(tl.float32) + tl.load(tail + (index + TAPS - 1) * WIDTH + column, kept, other=0)


@triton.jit(do_not_specialize=["group"])
def _convolve(
    out, inputs, weight, tails, owners, sequences, tables, counts, stride, block_stride, group,
    TAPS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real = token < tl.load(counts + TOKENS)
    inside = real & (column < WIDTH)
    sequence = tl.load(owners + token, real, other=0)
    row = tl.load(sequences + sequence * SEQUENCE_FIELDS + ROW).to(tl.int64)
    start = tl.load(sequences + sequence * SEQUENCE_FIELDS + START)
    tail = tails + tl.load(table_of(tables, counts, group, sequence)).to(tl.int64) * block_stride
    x = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in tl.static_range(TAPS):
        index = token - row + (tap + 1 - TAPS)
        value = _input(inputs, tail, stride, row, start, index, column, inside, TAPS, WIDTH)
        x += value * tl.load(weight + tap * WIDTH + column, column < WIDTH)
    x /= 1.0 + tl.exp(-x)
    tl.store(out + token * WIDTH + column, x.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["group"])
def _keep_tails(
    inputs, tails, sequences, checkpoints, tables, counts, stride, block_stride, group,
    GROUPS: tl.constexpr, TAPS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Update each sequence's tail, and save a copy of it at any checkpoint."""
    tap = tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (tap < TAPS - 1) & (column < WIDTH)
    for sequence in range(tl.program_id(0), tl.load(counts + SEQUENCES), tl.num_programs(0)):
        record = sequences + sequence * SEQUENCE_FIELDS
        row = tl.load(record + ROW).to(tl.int64)
        start = tl.load(record + START)
        block = tl.load(table_of(tables, counts, group, sequence)).to(tl.int64)
        tail = tails + block * block_stride
        save_after = tl.load(record + SAVE_AFTER)
        if save_after > 0:
            index = save_after + tap + (1 - TAPS)
            saved = _input(inputs, tail, stride, row, start, index, column, inside, TAPS, WIDTH)
            target = tl.load(checkpoints + sequence * GROUPS + group).to(tl.int64)
            tl.store(tails + target * block_stride + tap * WIDTH + column, saved, inside)
        index = tl.load(record + COUNT) + tap + (1 - TAPS)
        newest = _input(inputs, tail, stride, row, start, index, column, inside, TAPS, WIDTH)
        tl.debug_barrier()  # the tail shifts in place, so every read comes first
        tl.store(tail + tap * WIDTH + column, newest, inside)


def convolve(inputs: Tensor, weight: Tensor, tails: LayerPages, step: DeviceStep[Tensor]) -> Tensor:
    """silu(convolution) of the first columns of `inputs`. Tails are [blocks, taps - 1, width]."""
    taps, width = weight.shape
    tokens = inputs.shape[0]
    out = inputs.new_empty((tokens, width))
    place = (step.tables, step.counts, inputs.stride(0), tails.data.stride(0), tails.group)
    rows, columns = row_tile(min(width, 256))
    _convolve[ceil_div(tokens, rows), ceil_div(width, columns)](
        out, inputs, weight, tails.data, step.owners, step.sequences, *place,
        taps, width, rows, columns,
    )  # fmt: skip
    _keep_tails[min(step.tier.sequences, SEQUENCE_PROGRAMS), ceil_div(width, columns)](
        inputs, tails.data, step.sequences, step.checkpoints, *place,
        step.checkpoints.shape[1], taps, width, triton.next_power_of_2(taps), columns,
    )  # fmt: skip
    return out
