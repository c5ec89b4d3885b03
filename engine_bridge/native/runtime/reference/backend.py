"""The forward pass's operations in plain torch. The residual and the norms are float32."""

import torch
from torch import Tensor
from torch.nn import functional

from engine_bridge.checkpoint.tensors import Role
from engine_bridge.native.runtime.backend import BackendConfig
from engine_bridge.native.runtime.batch import Batch
from engine_bridge.native.runtime.decoder import Decoder
from engine_bridge.native.runtime.reference.attention import paged_attention, rotate
from engine_bridge.native.runtime.reference.delta import gated_delta
from engine_bridge.native.runtime.reference.step import TiledBatch
from engine_bridge.native.runtime.rope import frequencies, query_scales
from engine_bridge.native.runtime.sources import TensorSource
from engine_bridge.native.runtime.weights import AttentionWeights, DeltaWeights, TorchMatrix


class ReferenceBackend(Decoder[TorchMatrix, TiledBatch]):
    kernels = "reference"

    def __init__(self, config: BackendConfig, source: TensorSource) -> None:
        super().__init__(config, source)
        ropes = {layer.rope for layer in self.shape.layers if layer.rope}
        self._frequencies = {rope: frequencies(rope).to(config.device) for rope in ropes}

    def pack(self, weight: Tensor, bias: Tensor | None, role: Role) -> TorchMatrix:
        device, dtype = self.config.device, self.config.dtype
        bias = None if bias is None else bias.to(device, dtype, copy=True)
        return TorchMatrix(weight.to(device, dtype, copy=True), bias)

    def prepare(self, batch: Batch) -> TiledBatch:
        return TiledBatch(batch, self._frequencies, self.config.device)

    def embed(self, step: TiledBatch) -> Tensor:
        return self.weights.embedding.weight[step.tokens].float() * self.shape.embedding_scale

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        if update is not None:
            residual += update
        return functional.rms_norm(residual.float(), weight.shape, weight, self.shape.norm_eps)

    def linear(self, x: Tensor, matrix: TorchMatrix) -> Tensor:
        return functional.linear(x.to(self.config.dtype), matrix.weight, matrix.bias)

    def gated(self, x: Tensor, gate_up: TorchMatrix) -> Tensor:
        gate, up = self.linear(x, gate_up).chunk(2, 1)
        if self.shape.activation == "silu":
            return functional.silu(gate).mul_(up)
        return functional.gelu(gate, approximate="tanh").mul_(up)

    def attend(
        self, qkv: Tensor, weights: AttentionWeights[TorchMatrix], layer: int, step: TiledBatch
    ) -> Tensor:
        shape, dtype = self.shape, self.config.dtype
        keys_at, values_at = shape.heads, shape.heads + shape.kv_heads
        heads = qkv.unflatten(1, (-1, shape.head_dim))
        queries, keys, values, gates = heads.tensor_split(
            [keys_at, values_at, values_at + shape.kv_heads], 1
        )
        if weights.q_norm is not None and weights.k_norm is not None:
            queries = self.add_norm(queries, None, weights.q_norm)
            keys = self.add_norm(keys, None, weights.k_norm)
        if rope := shape.layers[layer].rope:
            queries, keys = rotate(queries, *step.cos_sin[rope]), rotate(keys, *step.cos_sin[rope])
            if rope.query_growth:
                queries = queries * query_scales(rope, step.positions)[:, None, None]
        page = (self.config.layout.page_tokens, 2, shape.kv_heads, shape.head_dim)
        mixed = paged_attention(
            queries.to(dtype),
            torch.stack([keys.to(dtype), values], 1),
            self.pages.view(layer, dtype, *page),
            step.tables[self.pages.sites[layer].group],
            step,
            window=shape.layers[layer].window,
            scale=shape.attention_scale,
        )
        return (mixed * gates.sigmoid() if shape.gated_attention else mixed).flatten(1)

    def recur(
        self, projected: Tensor, weights: DeltaWeights[TorchMatrix], layer: int, step: TiledBatch
    ) -> Tensor:
        return gated_delta(projected, weights, self.shape, self.pages, layer, step.batch)

    def sampled(self, x: Tensor, step: TiledBatch) -> Tensor:
        return x[step.sample_rows]

    def logits(self, x: Tensor) -> Tensor:
        return self.linear(x, self.weights.head).float()
