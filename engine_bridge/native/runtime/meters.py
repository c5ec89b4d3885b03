"""Measures the peak memory of steps, and recognises out-of-memory errors."""

import ctypes
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np
import psutil
import torch

from engine_bridge.native.runtime.batch import Batch

_STATUS = Path("/proc/self/status")
_STATUS_SIZES = re.compile(rb"(VmHWM|RssFile):\s+(\d+) kB")


def is_out_of_memory(error: BaseException) -> bool:
    typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    # On the host, torch raises a plain RuntimeError.
    return typed or "can't allocate" in str(error) or "bad_alloc" in str(error)


def return_freed_memory() -> None:
    """Give the memory that loading freed back to the system, which glibc does not do unasked."""
    if os.name == "posix" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class Meter(Protocol):
    def start(self) -> None: ...

    def peak(self, batch: Batch) -> int:
        """Peak bytes since `start`: weights, workspace and the whole KV pool."""


class CudaMeter:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def start(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)

    def peak(self, batch: Batch) -> int:
        return torch.cuda.max_memory_allocated(self._device)


class HostMeter:
    """Measures how much the process has grown since just before the weights were read.

    Blocks that were never used are not resident. They are added, so that the figure follows the
    step and not how far the prefix cache has filled the pool.
    """

    def __init__(self, blocks: int, block_bytes: int) -> None:
        self._unused = np.ones(blocks + 1, bool)
        self._block_bytes = block_bytes
        self.start()
        self._baseline = self._resident()

    def start(self) -> None:
        try:
            Path("/proc/self/clear_refs").write_bytes(b"5")  # restarts Linux's high-water mark
            self._has_peak = True
        except OSError:
            self._has_peak = False

    def peak(self, batch: Batch) -> int:
        self._unused[batch.tables] = False
        for checkpoint in batch.checkpoints.values():
            self._unused[list(checkpoint.blocks.values())] = False
        return self._resident() - self._baseline + int(self._unused.sum()) * self._block_bytes

    def _resident(self) -> int:
        if self._has_peak:
            with suppress(OSError, KeyError):
                sizes = dict(_STATUS_SIZES.findall(_STATUS.read_bytes()))
                return (int(sizes[b"VmHWM"]) - int(sizes[b"RssFile"])) * 1024
        return int(psutil.Process().memory_info().rss)
