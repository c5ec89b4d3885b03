"""The forward pass's operations, as Triton kernels and cuBLAS products with no host sync."""

from collections.abc import Collection

import torch
from torch import Tensor

from engine_bridge.checkpoint.tensors import Role
from engine_bridge.native.runtime.backend import BackendConfig
from engine_bridge.native.runtime.batch import Batch
from engine_bridge.native.runtime.cuda.kernels import rows
from engine_bridge.native.runtime.cuda.kernels.attention import attend
from engine_bridge.native.runtime.cuda.kernels.common import LayerPages, chip_of
from engine_bridge.native.runtime.cuda.kernels.convolution import convolve
from engine_bridge.native.runtime.cuda.kernels.delta import delta_rule
from engine_bridge.native.runtime.cuda.kernels.rotary import cos_sin_table, rotate_and_store
from engine_bridge.native.runtime.cuda.kernels.vector import times_vector
from engine_bridge.native.runtime.cuda.records import DeviceStep
from engine_bridge.native.runtime.cuda.sampler import DeviceSampler
from engine_bridge.native.runtime.cuda.staging import Staging
from engine_bridge.native.runtime.decoder import Decoder
from engine_bridge.native.runtime.rope import query_scales
from engine_bridge.native.runtime.sources import TensorSource
from engine_bridge.native.runtime.weights import AttentionWeights, DeltaWeights, TorchMatrix


class TritonModel(Decoder[TorchMatrix, DeviceStep[Tensor]]):
    """The GPU model. Activations have the weights' dtype; the residual and logits are float32."""

    kernels = "triton"

    def __init__(self, config: BackendConfig, source: TensorSource) -> None:
        super().__init__(config, source)
        shape, device = config.shape, config.device
        self.staging = Staging(config)
        self.sampler = DeviceSampler(config)
        ropes = {layer.rope for layer in shape.layers if layer.rope}
        tables = {rope: cos_sin_table(rope, config.max_model_len, device) for rope in ropes}
        self._cos_sin = {
            n: tables[layer.rope] for n, layer in enumerate(shape.layers) if layer.rope
        }

    def pack(self, weight: Tensor, bias: Tensor | None, role: Role) -> TorchMatrix:
        place = (self.config.device, self.config.dtype)
        return TorchMatrix(
            weight.to(*place).contiguous(), None if bias is None else bias.to(*place)
        )

    def prepare(self, batch: Batch, masked: Collection[int] = ()) -> DeviceStep[Tensor]:
        """Upload a batch whose decodes' tokens are filled in, and wait. Only checks use this."""
        fed = torch.tensor(batch.tokens[batch.starts[: batch.decodes]])
        last_tokens = self.sampler.last_tokens
        last_tokens[batch.slots[: batch.decodes]] = fed.to(last_tokens)
        upload = self.staging.write(batch, masked)
        upload.target.copy_(upload.source)
        return upload.step

    def forward(self, batch: Batch) -> Tensor:
        return super().forward(batch)[: len(batch.draws)]

    def run_and_sample(self, step: DeviceStep[Tensor]) -> None:
        self.sampler.sample(self.run(step), step)

    def embed(self, step: DeviceStep[Tensor]) -> Tensor:
        table = self.weights.embedding.weight
        return rows.embed(table, self.shape.embedding_scale, step, self.sampler.last_tokens)

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        return rows.add_norm(residual, update, weight, self.shape.norm_eps, self.config.dtype)

    def linear(self, x: Tensor, matrix: TorchMatrix) -> Tensor:
        if len(x) == 1:
            return times_vector(x, matrix.weight, matrix.bias, x.dtype)
        return torch.nn.functional.linear(x, matrix.weight, matrix.bias)

    def gated(self, x: Tensor, gate_up: TorchMatrix) -> Tensor:
        if len(x) == 1:
            return times_vector(x, gate_up.weight, gate_up.bias, x.dtype, self.shape.activation)
        gates, values = self.linear(x, gate_up).chunk(2, 1)
        return rows.gated(gates, values, self.shape.activation)

    def attend(
        self,
        qkv: Tensor,
        weights: AttentionWeights[TorchMatrix],
        layer: int,
        step: DeviceStep[Tensor],
    ) -> Tensor:
        shape, staging = self.shape, self.staging
        size = (2, shape.kv_heads, self.config.layout.page_tokens, shape.head_dim)
        pages = self._pages(layer, self.config.dtype, *size)
        norms = (weights.q_norm, weights.k_norm)
        queries = rotate_and_store(qkv, norms, self._cos_sin[layer], pages, step, shape)
        if (rope := shape.layers[layer].rope) and rope.query_growth:
            queries *= query_scales(rope, step.positions[: len(queries), None])
        out = torch.empty_like(queries)
        window = shape.layers[layer].window
        for work, tiling in (
            (step.decode_work, staging.decode_tiling),
            (step.prefill_work, staging.prefill_tiling),
        ):
            if work:
                attend(out, queries, pages, window, work[window], tiling, step, shape)
        if shape.gated_attention:
            return rows.gated(qkv[:, -shape.query_width :], out, "sigmoid")
        return out

    def recur(
        self,
        projected: Tensor,
        weights: DeltaWeights[TorchMatrix],
        layer: int,
        step: DeviceStep[Tensor],
    ) -> Tensor:
        delta = self.shape.delta
        assert delta
        size = (delta.value_heads, delta.value_dim, delta.key_dim)
        states = self._pages(layer, torch.float32, *size)
        skip = delta.value_width * delta.key_dim
        tails = self._pages(
            layer, torch.float32, delta.conv_kernel - 1, delta.conv_width, skip=skip
        )
        widths = (delta.conv_width, delta.value_width, 2 * delta.value_heads)
        inputs, output_gates, gates = projected.split_with_sizes(widths, 1)
        mixed = convolve(inputs, weights.conv, tails, step)
        decay = (weights.decay_rate, weights.decay_bias)
        values = delta_rule(mixed, gates, decay, states, step, delta, chip_of(self.config.device))
        return rows.gated_head_norm(values, output_gates, weights.norm, self.shape.norm_eps)

    def sampled(self, x: Tensor, step: DeviceStep[Tensor]) -> Tensor:
        return x.index_select(0, step.draw_rows) if step.tier.prefills else x

    def logits(self, x: Tensor) -> Tensor:
        if len(x) == 1:
            return times_vector(x, self.weights.head.weight, None, torch.float32)
        head = self.weights.head.weight.T
        # Rounded to 16 bits, logits near the top would tie. Only CUDA has the mixed product.
        return torch.mm(x, head, out_dtype=torch.float32) if x.is_cuda else x.float() @ head.float()

    def _pages(self, layer: int, dtype: torch.dtype, *size: int, skip: int = 0) -> LayerPages:
        data = self.pages.view(layer, dtype, *size, skip=skip)
        return LayerPages(data, self.pages.sites[layer].group)
