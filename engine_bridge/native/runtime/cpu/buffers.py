"""Host memory for the kernels, on huge pages where the system has them: they save TLB misses."""

import ctypes
import mmap
from collections.abc import Callable

import torch
from torch import Tensor

_SLAB_BYTES = 256 * 2**20
_CACHE_LINE = 64


def prefer_huge_pages(memory: Tensor) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skew = memory.data_ptr() % mmap.PAGESIZE
        start, size = memory.data_ptr() - skew, memory.nbytes + skew
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def _reserve(size: int) -> Tensor:
    memory = torch.empty(size, dtype=torch.uint8)
    prefer_huge_pages(memory)
    return memory


class Arena:
    """A bump allocator that packs small matrices together, so that they too fill huge pages."""

    def __init__(self) -> None:
        self._slabs = [_reserve(0)]
        self._used = 0

    def zeroed(self, size: int) -> int:
        """The address of `size` bytes that live as long as the arena."""
        if self._used + size > len(self._slabs[-1]):
            self._slabs.append(_reserve(max(size, _SLAB_BYTES)))
            self._used = 0
        address = self._slabs[-1].data_ptr() + self._used
        ctypes.memset(address, 0, size)
        self._used += size + -size % _CACHE_LINE
        return address


class GrowingBuffer:
    """A buffer whose row capacity grows in powers of two, up to a ceiling. It never shrinks."""

    def __init__(self, bytes_for: Callable[[int], int], ceiling: int) -> None:
        self._bytes_for = bytes_for
        self._ceiling = ceiling
        self.rows = 0
        self._memory = _reserve(0)

    def at_least(self, rows: int) -> Tensor:
        if rows > self.rows:
            tier = max(rows, min(1 << (rows - 1).bit_length(), self._ceiling))
            # Let go first: the memory plan allows for the largest tier alone.
            self.rows, self._memory = 0, _reserve(0)
            self.rows, self._memory = tier, _reserve(self._bytes_for(tier))
        return self._memory
