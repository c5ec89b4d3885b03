"""A backend holds the weights and the KV pool, and runs forward passes: vLLM's model runner."""

from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor

from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.checkpoint.tensors import Role
from engine_bridge.native.runtime.batch import Batch
from engine_bridge.native.runtime.executor import HostExecutor
from engine_bridge.native.runtime.meters import CudaMeter, HostMeter, Meter
from engine_bridge.native.runtime.pages import Pages
from engine_bridge.native.runtime.sources import TensorSource
from engine_bridge.native.runtime.weights import M, Weights
from engine_bridge.protocol.options import Quantization
from engine_bridge.step.executor import Executor, ExecutorInfo
from engine_bridge.step.layout import CacheLayout
from engine_bridge.step.plan import logit_rows

S = TypeVar("S")


@dataclass(frozen=True, kw_only=True)
class BackendConfig:
    shape: ModelShape
    device: torch.device
    dtype: torch.dtype  # of matrices and KV pages
    quantize: Quantization | None = None
    layout: CacheLayout
    blocks: int
    max_model_len: int
    max_chunk: int
    max_seats: int
    draft_tokens: int = 0

    @property
    def max_draws(self) -> int:
        return self.max_seats * (1 + self.draft_tokens)

    @property
    def logit_rows(self) -> int:
        return logit_rows(self.max_seats, self.draft_tokens)

    @classmethod
    def of(cls, shape: ModelShape, info: ExecutorInfo) -> Self:
        return cls(
            shape=shape,
            device=torch.device(info.device),
            dtype=getattr(torch, info.dtype),
            quantize=info.quantize,
            layout=info.layout,
            blocks=info.blocks,
            max_model_len=info.max_model_len,
            max_chunk=info.max_chunk,
            max_seats=info.max_seats,
            draft_tokens=info.draft_tokens,
        )


class Backend(ABC, Generic[M, S]):
    """A model runner. `M` is its type of weight matrix, and `S` its type of prepared batch."""

    kernels: ClassVar[str]  # the backend's name in /status and in sizing/workspace.py

    @classmethod
    def why_unsupported(
        cls, shape: ModelShape, device: torch.device, dtype: torch.dtype, draft_tokens: int = 0
    ) -> str | None:
        """The reason that this backend cannot run here, with a remedy, or None if it can."""
        return None

    def __init__(self, config: BackendConfig, source: TensorSource) -> None:
        self.config = config
        self.shape = config.shape
        self.meter: Meter = (
            CudaMeter(config.device)
            if config.device.type == "cuda"
            else HostMeter(config.blocks, config.layout.block_bytes)
        )
        self.weights = Weights(config.shape, source, self.pack, config.device)
        self.pages = Pages(config.layout, config.blocks, config.device)

    def executor(self, info: ExecutorInfo, thread: ThreadPoolExecutor | None) -> Executor:
        """An executor whose steps run on `thread`, which built this backend, or on the caller's."""
        return HostExecutor(info, self.forward, self.meter, thread)

    def forward(self, batch: Batch) -> Tensor:
        """Float32 logits, [draws, vocab_size], which the caller may overwrite."""
        self.pages.copy(batch.copies)
        return self.run(self.prepare(batch))

    @abstractmethod
    def pack(self, weight: Tensor, bias: Tensor | None, role: Role) -> M:
        """A matrix in this backend's layout. `__init__` calls it, after setting `config`."""

    @abstractmethod
    def prepare(self, batch: Batch) -> S: ...

    @abstractmethod
    def run(self, step: S) -> Tensor:
        """The forward pass itself, after the block copies and `prepare`."""
