"""A matrix-vector product (GEMV), which is nearly all of a decode's time at batch size 1.

cuBLAS takes a second launch to add up its partial sums, and cannot apply the gate.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_bridge.native.runtime.cuda.kernels.common import row_tile
from engine_bridge.native.runtime.cuda.kernels.rows import Gate, apply_gate
from engine_bridge.support.arithmetic import ceil_div

_ELEMENTS = 4096  # in a tile; of 18 shapes tried on an H100, one long row was the fastest


@triton.jit
def _times_vector(
    out, x, weight, bias,
    GATE: tl.constexpr, OUTPUTS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real = row < OUTPUTS
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    ups = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = real[:, None] & (column < WIDTH)
        part = tl.load(x + column, column < WIDTH, other=0.0).to(tl.float32)
        at = weight + row[:, None] * WIDTH + column
        sums += tl.load(at, inside, other=0.0, eviction_policy="evict_first") * part
        if GATE is not None:
            at += OUTPUTS * WIDTH
            ups += tl.load(at, inside, other=0.0, eviction_policy="evict_first") * part
    y = tl.sum(sums, 1)
    if bias is not None:
        y += tl.load(bias + row, real)
    if GATE is not None:
        up = tl.sum(ups, 1)
        if bias is not None:
            up += tl.load(bias + OUTPUTS + row, real)
        y = apply_gate(y, up, GATE)
    tl.store(out + row, y.to(out.dtype.element_ty), real)


def times_vector(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, gate: Gate | None = None
) -> Tensor:
    """x @ weight.T + bias, for `x` of [1, width]. With a gate, the first half of the outputs gates
    the second.
    """
    outputs, width = weight.shape[0] // (2 if gate else 1), weight.shape[1]
    out = x.new_empty((1, outputs), dtype=dtype)
    rows, columns = row_tile(min(width, _ELEMENTS), _ELEMENTS)
    _times_vector[(ceil_div(outputs, rows),)](
        out, x, weight, bias, gate, outputs, width, rows, columns, num_warps=8
    )
    return out
