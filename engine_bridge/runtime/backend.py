"""The forward pass of every architecture, written once over operations that a backend supplies."""

from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.core.executor import Executor, ExecutorInfo
from engine_bridge.memory.groups import CacheLayout
from engine_bridge.runtime.batch import Batch
from engine_bridge.runtime.executor import ThreadedExecutor
from engine_bridge.runtime.pages import Pages
from engine_bridge.runtime.sources import TensorSource
from engine_bridge.runtime.weights import AttentionWeights, DeltaWeights, M, Role, Weights

S = TypeVar("S")


@dataclass(frozen=True, kw_only=True)
class Setup:
    shape: ModelShape
    device: torch.device
    dtype: torch.dtype  # of matrices and KV pages
    layout: CacheLayout
    blocks: int
    max_model_len: int
    max_chunk: int
    max_seats: int


class Backend(ABC, Generic[M, S]):
    """`M` is a matrix in the backend's layout and `S` a batch as its operations want it.

    Activations are [rows, width] in any dtype that the backend's own operations agree on. An
    operation's result may live in a buffer that the next call of that operation reuses.
    """

    kernels: ClassVar[str]  # its name in /status and in memory/workspace.py

    @classmethod
    def obstacle(cls, shape: ModelShape, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why this backend cannot run here, and the remedy, if it cannot."""
        return None

    def __init__(self, setup: Setup, source: TensorSource) -> None:
        self.setup = setup
        self.shape = setup.shape
        self.weights = Weights(setup.shape, source, self.pack, setup.device)
        self.pages = Pages(setup.layout, setup.blocks, setup.device)

    def executor(self, info: ExecutorInfo, thread: ThreadPoolExecutor) -> Executor:
        """`thread` built this backend, and so owns the one team of OpenMP threads."""
        return ThreadedExecutor(info, self.forward, self.setup.device, thread)

    def forward(self, batch: Batch) -> Tensor:
        """Float32 logits, [draws, vocab_size], which the caller may overwrite."""
        self.pages.copy(batch.copies)
        return self.run(self.prepare(batch))

    def run(self, step: S) -> Tensor:
        weights = self.weights
        residual, update = self.embed(step), None
        for index, layer in enumerate(weights.layers):
            mixer = layer.mixer
            mixed = self.linear(self.add_norm(residual, update, layer.mixer_norm), mixer.project)
            if isinstance(mixer, DeltaWeights):
                mixed = self.recur(mixed, mixer, index, step)
            else:
                mixed = self.attend(mixed, mixer, index, step)
            if layer is weights.layers[-1]:
                # The cache is complete, and what remains matters only where a token is drawn.
                residual, mixed = self.sampled(residual, step), self.sampled(mixed, step)
            update = self._post_norm(self.linear(mixed, mixer.out), layer.mixer_post_norm)
            mixed = self.gated(self.add_norm(residual, update, layer.mlp_norm), layer.gate_up)
            update = self._post_norm(self.linear(mixed, layer.down), layer.mlp_post_norm)
        return self.logits(self.add_norm(residual, update, weights.final_norm))

    def _post_norm(self, update: Tensor, weight: Tensor | None) -> Tensor:
        return update if weight is None else self.add_norm(update, None, weight)

    @abstractmethod
    def pack(self, weight: Tensor, bias: Tensor | None, role: Role) -> M:
        """Called from `__init__`, once `setup` and `shape` are there."""

    @abstractmethod
    def prepare(self, batch: Batch) -> S: ...

    @abstractmethod
    def embed(self, step: S) -> Tensor:
        """The first residual: each token's embedding times `embedding_scale`."""

    @abstractmethod
    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        """Add `update` to `residual` in place; return the sum's RMS norm times `weight`."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: M) -> Tensor: ...

    @abstractmethod
    def gated(self, x: Tensor, gate_up: M) -> Tensor:
        """activation(gate(x)) * up(x)."""

    @abstractmethod
    def attend(self, qkv: Tensor, weights: AttentionWeights[M], layer: int, step: S) -> Tensor:
        """Norm and rotate queries and keys, store keys and values, attend, and apply any gate."""

    @abstractmethod
    def recur(self, projected: Tensor, weights: DeltaWeights[M], layer: int, step: S) -> Tensor:
        """Convolve, run the gated delta rule, save states and checkpoints, then norm and gate."""

    @abstractmethod
    def sampled(self, x: Tensor, step: S) -> Tensor:
        """The batch's `sample_rows` of x. There may be none."""

    @abstractmethod
    def logits(self, x: Tensor) -> Tensor: ...
