"""How much memory steps take, and how it shows when there is none left."""

from collections.abc import Callable

import psutil
import torch


def is_out_of_memory(error: BaseException) -> bool:
    # torch's host allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate" in str(error)


def peak_meter(device: torch.device) -> Callable[[], int]:
    process = psutil.Process()
    return lambda: int(process.memory_info().rss)
