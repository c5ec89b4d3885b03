"""Chooses a replica's device, dtype and backend."""

from importlib import import_module
from typing import Any

import torch

from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.native.runtime.backend import Backend
from engine_bridge.native.runtime.reference.backend import ReferenceBackend
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.sizing.host import free_memory
from engine_bridge.sizing.placement import Placement, named_device, settle_dtype, tuned_kernels

BackendClass = type[Backend[Any, Any]]

# Imported only when chosen, since each needs things that the other's machine may lack.
_TUNED = {
    "cpu": ("engine_bridge.native.runtime.cpu.backend", "CpuBackend"),
    "triton": ("engine_bridge.native.runtime.cuda.backend", "CudaBackend"),
}


def choose_placement(
    shape: ModelShape, options: EngineOptions, replica: int = 0
) -> tuple[Placement, BackendClass]:
    devices = [replica_device(options.device, index) for index in range(options.replicas)]
    device = devices[replica]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend, notices = _backend(shape, options, device)
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        free = min(free, total // devices.count(device))
    else:
        free = free_memory() // options.replicas
    placement = Placement(
        device=str(device),
        dtype=settle_dtype(options, device.type, backend.kernels),
        kernels=backend.kernels,
        free_bytes=free,
        notices=notices,
        quantize=options.quantize,
    )
    return placement, backend


def replica_device(name: str, replica: int) -> torch.device:
    kind, index = named_device(name)
    count = 0 if kind == "cpu" else torch.cuda.device_count()
    if kind != "cuda" and not count:
        return torch.device("cpu")
    if not count:
        cause = "sees no CUDA device" if torch.version.cuda else "is built without CUDA"
        raise BadInput(
            f"--device {name}: torch {torch.__version__} {cause}; `stepdeck doctor` says more, and "
            "--device cpu runs without one"
        )
    if index is not None and index >= count:
        raise BadInput(f"--device {name}: the last CUDA device here is cuda:{count - 1}")
    return torch.device("cuda", replica % count if index is None else index)


def _backend(
    shape: ModelShape, options: EngineOptions, device: torch.device
) -> tuple[BackendClass, tuple[str, ...]]:
    kernels = tuned_kernels(options, device.type)
    if kernels == "reference":
        flag = "--kernels reference" if options.kernels == "reference" else "--dtype float32"
        return ReferenceBackend, (f"the slow reference path is on, because of {flag}",)
    module, name = _TUNED[kernels]
    try:
        backend: BackendClass = getattr(import_module(module), name)
    except ImportError as error:
        cause: str | None = f"the tuned kernels need {error.name} ({error}); install it"
    else:
        dtype = getattr(torch, settle_dtype(options, device.type, kernels))
        if (cause := backend.why_unsupported(shape, device, dtype, options.draft_tokens)) is None:
            return backend, ()
    return ReferenceBackend, (f"the slow reference path is on: {cause}",)
