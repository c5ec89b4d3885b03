"""GPU properties, tile sizes and block table lookup, shared by the kernels."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_bridge.native.runtime.cuda.records import SEQUENCES, TABLE_WIDTH

# Programs that share out a step's sequences. A grid as large as the tier would be mostly idle.
SEQUENCE_PROGRAMS = 32


@dataclass(frozen=True)
class Chip:
    """The GPU properties that set tile sizes: its SM count and shared memory."""

    processors: int
    shared_bytes: int  # for one program

    @property
    def roomy(self) -> bool:
        """Whether shared memory fits the largest tiles. Other chips get tiles of up to 99 KiB."""
        return self.shared_bytes >= 200 << 10


INTERPRETER = Chip(processors=2, shared_bytes=99 << 10)


@cache
def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":
        return INTERPRETER
    properties: Any = torch.cuda.get_device_properties(device)
    return Chip(properties.multi_processor_count, properties.shared_memory_per_block_optin)


@dataclass(frozen=True)
class LayerPages:
    """One layer's view of the KV pool, and the cache group whose block tables index it."""

    data: Tensor  # [blocks, ...]
    group: int


def padded(size: int) -> int:
    """Round a tile dimension up to a power of two, and to at least the 16 that tl.dot needs."""
    return max(16, 1 << (size - 1).bit_length())


def row_tile(width: int, elements: int = 2048) -> tuple[int, int]:
    """Rows and columns of a tile of whole rows."""
    columns = padded(width)
    return max(1, elements // columns), columns


@triton.jit
def table_of(tables, counts, group, sequence):
    """A pointer to a sequence's block table in one cache group."""
    rows = group * tl.load(counts + SEQUENCES) + sequence
    return tables + rows * tl.load(counts + TABLE_WIDTH)
