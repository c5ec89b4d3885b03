"""The GPUs that `--simulate` can estimate, with the figures that their maker publishes."""

from typing import NamedTuple


class GpuSpec(NamedTuple):
    bytes_per_s: float
    flops: float  # dense, on 16-bit numbers with 32-bit sums
    memory_gib: float
    checked: bool = False  # estimates were compared with measurements on this card


GPUS = {
    "a100": GpuSpec(2039e9, 312e12, 80),  # SXM
    "h100": GpuSpec(3350e9, 989e12, 80, checked=True),  # SXM
    "h200": GpuSpec(4800e9, 989e12, 141, checked=True),  # SXM
    "l40s": GpuSpec(864e9, 362e12, 45),  # error correction takes a sixteenth of its 48
    "rtx4090": GpuSpec(1008e9, 165e12, 24),
    "rtx5090": GpuSpec(1792e9, 209e12, 32),
}


def is_gpu(simulate: object) -> bool:
    return isinstance(simulate, str) and simulate.lower() in GPUS
