"""A fused kernel for QK norm, rotary embedding and the KV cache write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_bridge.checkpoint.shape import ModelShape, Rope
from engine_bridge.native.runtime.cuda.kernels.common import LayerPages, row_tile, table_of
from engine_bridge.native.runtime.cuda.records import TOKENS, DeviceStep
from engine_bridge.native.runtime.rope import frequencies
from engine_bridge.support.arithmetic import ceil_div


def cos_sin_table(rope: Rope, positions: int, device: torch.device) -> Tensor:
    """[positions, rope.dim]: the cosines, then the sines."""
    angles = torch.arange(positions, device=device)[:, None] * frequencies(rope).to(device)
    return torch.cat([angles.cos(), angles.sin()], 1) * rope.amplitude


@triton.jit(do_not_specialize=["group"])
def _rotate_and_store(
    queries, pages, qkv, q_norm, k_norm, cos_sin, positions, owners, tables, counts,
    qkv_stride, block_stride, group,
    EPS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    HALF: tl.constexpr, PAGE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    # A row is one head of one token: a query, a key or a value.
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token = (row // (HEADS + 2 * KV_HEADS)).to(tl.int64)
    head = row % (HEADS + 2 * KV_HEADS)
    real = token < tl.load(counts + TOKENS)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    column = tl.arange(0, COLUMNS)[None, :]
    inside = real & (column < DIM)
    rotated = inside & (column < 2 * HALF) & ~is_value
    partner = (column + HALF) % (2 * HALF)

    source = qkv + token * qkv_stride + head * DIM
    x = tl.load(source + column, inside, other=0.0).to(tl.float32)
    y = tl.load(source + partner, rotated, other=0.0).to(tl.float32)
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / DIM + EPS)[:, None]
        x_gain = tl.where(
            is_query, tl.load(q_norm + column, column < DIM), tl.load(k_norm + column, column < DIM)
        )
        x = tl.where(is_value, x, x * scale * x_gain)
        y *= scale * tl.where(is_query, tl.load(q_norm + partner), tl.load(k_norm + partner))

    position = tl.load(positions + token, real, other=0)
    cos_at = cos_sin + position * (2 * HALF) + column % HALF
    sine = tl.load(cos_at + HALF, rotated, other=0.0)
    x = x * tl.load(cos_at, rotated, other=1.0) + y * tl.where(column < HALF, -sine, sine)
    x = x.to(queries.dtype.element_ty)

    tl.store(queries + (token * HEADS + head) * DIM + column, x, inside & is_query)
    table = table_of(tables, counts, group, tl.load(owners + token, real, other=0))
    block = tl.load(table + position // PAGE, real, other=0).to(tl.int64)
    slot = (head - HEADS) * PAGE + position % PAGE
    tl.store(pages + block * block_stride + slot * DIM + column, x, inside & ~is_query)


def rotate_and_store(
    qkv: Tensor,
    norms: tuple[Tensor | None, Tensor | None],
    cos_sin: Tensor,
    pages: LayerPages,
    step: DeviceStep[Tensor],
    shape: ModelShape,
) -> Tensor:
    """Write keys and values to `pages`, [blocks, 2, kv_heads, page, dim]; return the queries."""
    tokens = qkv.shape[0]
    queries = qkv.new_empty((tokens, shape.query_width))
    tile = row_tile(shape.head_dim)
    _rotate_and_store[(ceil_div(tokens * (shape.heads + 2 * shape.kv_heads), tile[0]),)](
        queries, pages.data, qkv, *norms, cos_sin, step.positions, step.owners, step.tables,
        step.counts, qkv.stride(0), pages.data.stride(0), pages.group,
        shape.norm_eps, shape.heads, shape.kv_heads, shape.head_dim,
        cos_sin.shape[1] // 2, pages.data.shape[3], *tile, num_warps=8,
    )  # fmt: skip
    return queries
