"""The machine's limit: how fast its threads can read as many bytes as a decode step does."""

import ctypes
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, product
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.native.runtime.cpu.buffers import prefer_huge_pages
from engine_bridge.protocol.options import Quantization
from engine_bridge.sizing.budget import weights_bytes

# Streams for each thread, and lines of software prefetch. Which is best depends on the CPU.
PATTERNS = list(product((1, 2, 4, 8), (0, 8)))
PASSES = 6


def step_bytes(shape: ModelShape, quantize: Quantization | None, context: float) -> float:
    """What one stream's step must read: every weight, and its keys and values at 16 bits."""
    return weights_bytes(shape, 2, quantize) + 4 * context * shape.kv_width * len(shape.layers)


class Bandwidth:
    def __init__(self, size: int, threads: int) -> None:
        with TemporaryDirectory() as scratch:
            source, library = Path(__file__).with_suffix(".c"), Path(scratch, "bandwidth.so")
            flags = ["-O2", "-march=native", "-shared", "-fPIC"]
            subprocess.run(["cc", *flags, source, "-o", library], check=True)
            self._read_all = ctypes.CDLL(str(library)).read_all
        self._read_all.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3]
        self._threads = threads
        self._buffer = torch.empty(size // (64 * threads) * 8 * threads, dtype=torch.int64)
        prefer_huge_pages(self._buffer)
        self._buffer.random_()

    def bytes_per_s(self) -> list[float]:
        """For each of PATTERNS."""
        return [self._time(*pattern) for pattern in PATTERNS]

    def _time(self, streams: int, ahead: int) -> float:
        shares, cores = self._buffer.chunk(self._threads), sorted(os.sched_getaffinity(0))

        def read(share: torch.Tensor, core: int) -> None:
            os.sched_setaffinity(0, {core})
            self._read_all(share.data_ptr(), share.nbytes, PASSES, streams, ahead)

        started = time.perf_counter()
        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(read, shares, cycle(cores)))
        return PASSES * self._buffer.nbytes / (time.perf_counter() - started)
