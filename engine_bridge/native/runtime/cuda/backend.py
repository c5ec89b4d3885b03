"""The backend for a CUDA device: the Triton model, its start-up check and its executor."""

from concurrent.futures import ThreadPoolExecutor

import torch

from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.native.runtime.cuda.check import disagreement
from engine_bridge.native.runtime.cuda.executor import CudaExecutor
from engine_bridge.native.runtime.cuda.model import TritonModel
from engine_bridge.step.executor import Executor, ExecutorInfo

_WIDEST_HEAD = 256
_OLDEST_CAPABILITY = (8, 0)


class CudaBackend(TritonModel):
    @classmethod
    def why_unsupported(
        cls, shape: ModelShape, device: torch.device, dtype: torch.dtype, draft_tokens: int = 0
    ) -> str | None:
        if shape.head_dim > _WIDEST_HEAD:
            return f"the GPU kernels take heads of up to {_WIDEST_HEAD}, not {shape.head_dim}"
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < _OLDEST_CAPABILITY:
            name = torch.cuda.get_device_name(device)
            return f"the GPU kernels need compute capability 8.0 or later, which {name} lacks"
        try:
            fault = disagreement(shape, device, dtype, draft_tokens)
        except Exception as error:  # Triton's compiler, its C launcher and the driver all differ
            last_line = str(error).strip().rpartition("\n")[2]
            fault = f"they raised {type(error).__name__}: {last_line}"
        torch.cuda.empty_cache()  # the pool is sized from what is free
        return fault and f"THE GPU KERNELS FAILED THEIR START-UP CHECK: {fault}"

    def executor(self, info: ExecutorInfo, thread: ThreadPoolExecutor | None) -> Executor:
        return CudaExecutor(info, self)
