"""Causal attention over pages, by gathering each tile's keys and values."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from engine_bridge.native.runtime.reference.step import TiledBatch


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    first, second, rest = heads.tensor_split([half, 2 * half], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def paged_attention(
    queries: Tensor,  # [rows, heads, head_dim]
    entries: Tensor,  # [rows, 2, kv_heads, head_dim]: the new keys and values
    pages: Tensor,  # [block, page_tokens, 2, kv_heads, head_dim]
    table: Tensor,  # [sequences, pages]
    step: TiledBatch,
    *,
    window: int,
    scale: float,
) -> Tensor:
    _, page_tokens, _, kv_heads, head_dim = pages.shape
    blocks = table[step.sequences, step.positions // page_tokens]
    pages[blocks, step.positions % page_tokens] = entries
    mixed = torch.empty_like(queries)
    for tile in step.tiles:
        positions = step.positions[tile.rows].view(len(table[tile.sequences]), -1)
        sequences, rows = positions.shape
        reach = window or tile.context
        span = torch.arange(min(tile.context, reach + rows - 1), device=pages.device)
        wanted = (positions[:, :1] - reach + 1).clamp(min=0) + span
        # Past a sequence's end lie dirty bytes, and a masked NaN would still make the sum NaN.
        held = torch.minimum(wanted, positions[:, -1:])
        gathered = pages[table[tile.sequences].gather(1, held // page_tokens), held % page_tokens]
        keys, values = gathered.permute(2, 0, 3, 1, 4)
        newest, wanted = positions[:, None, :, None], wanted[:, None, None]
        visible = (wanted <= newest) & (wanted > newest - reach)
        # The heads that share a key head become further rows of it.
        grouped = queries[tile.rows].view(sequences, rows, kv_heads, -1, head_dim)
        grouped = grouped.permute(0, 2, 3, 1, 4)
        mask = visible.repeat(1, 1, grouped.shape[2], 1)
        result = scaled_dot_product_attention(
            grouped.flatten(2, 3), keys, values, mask, scale=scale
        )
        result = result.unflatten(2, (-1, rows)).permute(0, 3, 1, 2, 4)
        mixed[tile.rows] = result.reshape(sequences * rows, -1, head_dim)
    return mixed
