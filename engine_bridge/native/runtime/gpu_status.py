"""A GPU's memory, use and power, as its driver reports them."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import pynvml
import torch

from engine_bridge.protocol.status import GpuStatus

T = TypeVar("T")


def _if_reported(read: Callable[[], T]) -> T | None:
    try:
        return read()
    except pynvml.NVMLError:
        return None


def gpu_readings(device: str) -> Iterator[GpuStatus]:
    """Yields fresh readings for ever. A reading makes no CUDA call, so it disturbs no step."""
    properties = torch.cuda.get_device_properties(device)
    _if_reported(pynvml.nvmlInit)
    # By UUID, since NVML numbers GPUs in its own order and ignores CUDA_VISIBLE_DEVICES.
    handle = _if_reported(
        lambda: pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}")
    ) or _if_reported(lambda: pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{properties.uuid}"))
    while True:
        memory = use = milliwatts = None
        if handle:
            memory = _if_reported(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle))
            use = _if_reported(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle))
            milliwatts = _if_reported(lambda: pynvml.nvmlDeviceGetPowerUsage(handle))
        yield GpuStatus(
            name=properties.name,
            uuid=str(properties.uuid),
            memory_used_bytes=memory.used if memory else torch.cuda.memory_reserved(device),
            memory_total_bytes=memory.total if memory else properties.total_memory,
            utilization=use.gpu / 100 if use else None,
            power_watts=None if milliwatts is None else milliwatts / 1000,
        )
