"""The KV pool's memory. Each backend chooses its own layout within a page."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from engine_bridge.step.layout import CacheLayout


@dataclass(frozen=True)
class PageSite:
    """The location of one layer's page: its cache group, and its offset within a block."""

    group: int
    offset: int  # in bytes


class Pages:
    def __init__(self, layout: CacheLayout, blocks: int, device: torch.device) -> None:
        self.layout = layout
        # Never cleared, so a host pool takes no memory until a block is used.
        self.data = torch.empty((blocks + 1, layout.block_bytes), dtype=torch.uint8, device=device)
        self.sites = {
            layer: PageSite(index, place * group.page_bytes)
            for index, group in enumerate(layout.groups)
            for place, layer in enumerate(group.layers)
        }

    def view(self, layer: int, dtype: torch.dtype, *size: int, skip: int = 0) -> Tensor:
        """A [blocks, *size] view of this layer's page in every block, from element `skip` on."""
        start = self.sites[layer].offset // dtype.itemsize + skip
        return self.data.view(dtype)[:, start : start + math.prod(size)].view(-1, *size)

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        for source, target in pairs:
            self.data[target].copy_(self.data[source])
