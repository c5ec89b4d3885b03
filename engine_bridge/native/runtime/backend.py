"""What a backend supplies, and what it is given."""

from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.native.runtime.batch import Batch
from engine_bridge.native.runtime.executor import HostExecutor
from engine_bridge.native.runtime.meters import CudaMeter, HostMeter, Meter
from engine_bridge.native.runtime.pages import Pages
from engine_bridge.native.runtime.sources import TensorSource
from engine_bridge.native.runtime.weights import M, Role, Weights
from engine_bridge.step.executor import Executor, ExecutorInfo
from engine_bridge.step.layout import CacheLayout

S = TypeVar("S")


@dataclass(frozen=True, kw_only=True)
class BackendConfig:
    shape: ModelShape
    device: torch.device
    dtype: torch.dtype  # of matrices and KV pages
    layout: CacheLayout
    blocks: int
    max_model_len: int
    max_chunk: int
    max_seats: int


class Backend(ABC, Generic[M, S]):
    """`M` is a matrix in the backend's layout, and `S` a batch as its kernels want it."""

    kernels: ClassVar[str]  # its name in /status and in memory/workspace.py

    @classmethod
    def obstacle(cls, shape: ModelShape, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why this backend cannot run here, and the remedy, if it cannot."""
        return None

    def __init__(self, setup: BackendConfig, source: TensorSource) -> None:
        self.setup = setup
        self.shape = setup.shape
        self.meter: Meter = (
            CudaMeter(setup.device)
            if setup.device.type == "cuda"
            else HostMeter(setup.blocks, setup.layout.block_bytes)
        )
        self.weights = Weights(setup.shape, source, self.pack, setup.device)
        self.pages = Pages(setup.layout, setup.blocks, setup.device)

    def executor(self, info: ExecutorInfo, thread: ThreadPoolExecutor | None) -> Executor:
        """`thread` built this backend; with None, the caller did and is to run the steps too."""
        return HostExecutor(info, self.forward, self.meter, thread)

    def forward(self, batch: Batch) -> Tensor:
        """Float32 logits, [draws, vocab_size], which the caller may overwrite."""
        self.pages.copy(batch.copies)
        return self.run(self.prepare(batch))

    @abstractmethod
    def pack(self, weight: Tensor, bias: Tensor | None, role: Role) -> M:
        """Called from `__init__`, once `setup` and `shape` are there."""

    @abstractmethod
    def prepare(self, batch: Batch) -> S: ...

    @abstractmethod
    def run(self, step: S) -> Tensor:
        """`forward`, once the copies are made."""
