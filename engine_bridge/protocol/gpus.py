"""The GPUs that `--simulate` can estimate, with the figures that their maker publishes."""

from typing import NamedTuple


class GpuSpec(NamedTuple):
    """Arithmetic is dense, with 32-bit sums. It is 0 for numbers that the card cannot multiply."""

    bytes_per_s: float
    flops: float  # on 16-bit numbers
    memory_gib: float
    link_bytes_per_s: float  # to the other cards of its machine, one way: NVLink, or else PCIe
    fp8_flops: float = 0
    fp4_flops: float = 0
    checked: bool = False  # estimates were compared with measurements on this card


GPUS = {
    "a100": GpuSpec(2039e9, 312e12, 80, 300e9),  # SXM
    "h100": GpuSpec(3350e9, 989e12, 80, 450e9, 1978e12, checked=True),  # SXM
    "h200": GpuSpec(4800e9, 989e12, 141, 450e9, 1978e12, checked=True),  # SXM
    "b200": GpuSpec(8000e9, 2250e12, 180, 900e9, 4500e12, 9000e12),  # SXM
    "l40s": GpuSpec(864e9, 362e12, 45, 32e9, 733e12),  # error correction takes 3 of its 48 GiB
    "rtx4090": GpuSpec(1008e9, 165e12, 24, 32e9, 330e12),
    "rtx5090": GpuSpec(1792e9, 209e12, 32, 64e9, 419e12, 1676e12),
}


def is_gpu(simulate: object) -> bool:
    return isinstance(simulate, str) and simulate.lower() in GPUS
