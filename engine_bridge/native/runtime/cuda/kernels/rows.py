"""Kernels that treat each token alone: embedding, norms and gates."""

from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_bridge.native.runtime.cuda.kernels.common import row_tile
from engine_bridge.native.runtime.cuda.records import DECODES, DeviceStep
from engine_bridge.support.arithmetic import ceil_div

Gate = Literal["silu", "gelu_tanh", "sigmoid"]


@triton.jit(do_not_specialize=["rows"])
def _embed(
    out, table, token_ids, last_tokens, slots, depths, counts, rows,
    SCALE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    decodes = row < tl.load(counts + DECODES)
    if depths is not None:
        decodes &= tl.load(depths + row, decodes, other=0) == 0
    fed = tl.load(last_tokens + tl.load(slots + row, decodes, other=0))
    token = tl.where(decodes, fed, tl.load(token_ids + row, row < rows, other=0)).to(tl.int64)
    x = tl.load(table + token * WIDTH + column, inside).to(tl.float32)
    tl.store(out + row * WIDTH + column, x * SCALE, inside)


def embed(table: Tensor, scale: float, step: DeviceStep[Tensor], last_tokens: Tensor) -> Tensor:
    """Start the float32 residual stream. A decode begins with its batch slot's last token."""
    rows, width = step.tier.tokens, table.shape[1]
    out = table.new_empty((rows, width), dtype=torch.float32)
    tile = row_tile(width)
    _embed[(ceil_div(rows, tile[0]),)](
        out, table, step.token_ids, last_tokens, step.draw_slots, step.draw_depths, step.counts,
        rows, scale, width, *tile, num_warps=8,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _add_norm(
    out, residual, update, weight, rows,
    EPS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    at = row * WIDTH + column
    x = tl.load(residual + at, inside, other=0.0).to(tl.float32)
    gain = tl.load(weight + column, column < WIDTH)
    if update is not None:
        x += tl.load(update + at, inside, other=0.0).to(tl.float32)
        tl.store(residual + at, x, inside)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + EPS)[:, None]
    tl.store(out + at, (x * gain).to(out.dtype.element_ty), inside)


def add_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
) -> Tensor:
    """Fused add and RMSNorm: add `update` to `residual` in place, and return the sum's norm."""
    rows, width = residual.shape
    out = residual.new_empty((rows, width), dtype=dtype)
    tile = row_tile(width)
    _add_norm[(ceil_div(rows, tile[0]),)](
        out, residual, update, weight, rows, eps, width, *tile, num_warps=8
    )
    return out


@triton.jit
def apply_gate(x, value, GATE: tl.constexpr):
    """activation(x) * value."""
    if GATE != "sigmoid":
        value *= x
    if GATE == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        x = 1.5957691216057308 * (x + 0.044715 * x * x * x)
    return value / (1.0 + tl.exp(-x))


@triton.jit(do_not_specialize=["rows"])
def _gated(
    out, gates, values, gate_stride, value_stride, rows,
    GATE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    x = tl.load(gates + row * gate_stride + column, inside).to(tl.float32)
    y = tl.load(values + row * value_stride + column, inside).to(tl.float32)
    tl.store(out + row * WIDTH + column, apply_gate(x, y, GATE).to(out.dtype.element_ty), inside)


def gated(gates: Tensor, values: Tensor, gate: Gate) -> Tensor:
    """gate(gates) * values. Either may be some columns of a wider matrix."""
    rows, width = gates.shape
    out = gates.new_empty((rows, width))
    tile = row_tile(min(width, 1024))
    _gated[ceil_div(rows, tile[0]), ceil_div(width, tile[1])](
        out, gates, values, gates.stride(0), values.stride(0), rows, gate, width, *tile
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _gated_head_norm(
    out, values, gates, weight, gate_stride, rows,
    EPS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    x = tl.load(values + row * WIDTH + column, inside, other=0.0).to(tl.float32)
    gate_at = row // HEADS * gate_stride + row % HEADS * WIDTH + column
    z = tl.load(gates + gate_at, inside).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + EPS)[:, None]
    x *= tl.load(weight + column, column < WIDTH) * z / (1.0 + tl.exp(-z))
    tl.store(out + row * WIDTH + column, x.to(out.dtype.element_ty), inside)


def gated_head_norm(values: Tensor, gates: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Norm each head of `values`, [tokens, heads, width], and multiply by silu(gates)."""
    tokens, heads, width = values.shape
    out = gates.new_empty((tokens, heads * width))
    tile = row_tile(width)
    _gated_head_norm[(ceil_div(tokens * heads, tile[0]),)](
        out, values, gates, weight, gates.stride(0), tokens * heads, eps, heads, width, *tile
    )
    return out
