"""A checkpoint's tensors in one normal form. Matrices are of the backend's own type, `M`.

Everything else is float32 and on the backend's device, with the norms' offset already added.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.checkpoint.tensors import EMBEDDING, HEAD, Role
from engine_bridge.native.runtime.sources import TensorSource

M = TypeVar("M")


@dataclass(frozen=True)
class TorchMatrix:
    """`M` for the backends that keep a matrix as a plain tensor."""

    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class AttentionWeights(Generic[M]):
    project: M  # rows: queries, keys, values, and then the output gates if there are any
    out: M
    q_norm: Tensor | None  # [head_dim]
    k_norm: Tensor | None


@dataclass(frozen=True)
class DeltaWeights(Generic[M]):
    project: M  # rows: queries, keys, values, output gates (z), write strengths (b), decays (a)
    out: M
    conv: Tensor  # [conv_kernel, conv_width], the oldest input's tap first
    decay_rate: Tensor  # [value_heads]; log decay = decay_rate * softplus(a + decay_bias)
    decay_bias: Tensor
    norm: Tensor  # [value_dim]


@dataclass(frozen=True)
class LayerWeights(Generic[M]):
    mixer_norm: Tensor
    mixer: AttentionWeights[M] | DeltaWeights[M]
    mixer_post_norm: Tensor | None
    mlp_norm: Tensor
    gate_up: M  # rows: every gate, then every up
    down: M
    mlp_post_norm: Tensor | None


class Weights(Generic[M]):
    """A model's weights. `pack(weight, bias, role)` converts one matrix at a time, to save memory.

    `weight` is [outputs, inputs], on the host in the checkpoint's dtype. `bias` is float32 or None.
    """

    def __init__(
        self,
        shape: ModelShape,
        source: TensorSource,
        pack: Callable[[Tensor, Tensor | None, Role], M],
        device: torch.device,
    ) -> None:
        reader = _Reader(shape, source, pack, device)
        self.embedding = pack(source(EMBEDDING), None, "vocabulary")
        tied = shape.tied_embeddings
        self.head = self.embedding if tied else pack(source(HEAD), None, "vocabulary")
        self.final_norm = reader.norm("norm")
        self.layers = [reader.layer(index) for index in range(len(shape.layers))]


@dataclass(frozen=True)
class _Reader(Generic[M]):
    shape: ModelShape
    source: TensorSource
    pack: Callable[[Tensor, Tensor | None, Role], M]
    device: torch.device

    def vector(self, name: str) -> Tensor:
        return self.source(name).to(self.device, torch.float32, copy=True)

    def norm(self, name: str) -> Tensor:
        return self.vector(f"{name}.weight") + self.shape.norm_offset

    def matrix(self, *names: str, bias: bool = False, role: Role = "plain") -> M:
        def stacked(part: str) -> Tensor:
            rows = [self.source(f"{name}.{part}") for name in names]
            if self.shape.gated_attention and names[0].endswith("q_proj"):
                # The checkpoint follows each head's query with its gate.
                queries, gates = rows[0].unflatten(0, (self.shape.heads, 2, -1)).unbind(1)
                rows = [queries.flatten(0, 1), *rows[1:], gates.flatten(0, 1)]
            return torch.cat(rows) if len(rows) > 1 else rows[0]

        return self.pack(stacked("weight"), stacked("bias").float() if bias else None, role)

    def layer(self, index: int) -> LayerWeights[M]:
        at, post, bias = f"layers.{index}", self.shape.post_norms, self.shape.mlp_bias
        recurrent = self.shape.layers[index].kind == "recurrent"
        after_mixer = self.norm(f"{at}.post_attention_layernorm")
        gate, up, down = (f"{at}.mlp.{part}_proj" for part in ("gate", "up", "down"))
        return LayerWeights(
            mixer_norm=self.norm(f"{at}.input_layernorm"),
            mixer=self.delta(f"{at}.linear_attn") if recurrent else self.attend(f"{at}.self_attn"),
            mixer_post_norm=after_mixer if post else None,
            mlp_norm=self.norm(f"{at}.pre_feedforward_layernorm") if post else after_mixer,
            gate_up=self.matrix(gate, up, bias=bias, role="gate_up"),
            down=self.matrix(down, bias=bias),
            mlp_post_norm=self.norm(f"{at}.post_feedforward_layernorm") if post else None,
        )

    def attend(self, at: str) -> AttentionWeights[M]:
        shape = self.shape
        return AttentionWeights(
            project=self.matrix(
                *(f"{at}.{part}_proj" for part in "qkv"), bias=shape.qkv_bias, role="project"
            ),
            out=self.matrix(f"{at}.o_proj", bias=shape.out_bias),
            q_norm=self.norm(f"{at}.q_norm") if shape.qk_norm else None,
            k_norm=self.norm(f"{at}.k_norm") if shape.qk_norm else None,
        )

    def delta(self, at: str) -> DeltaWeights[M]:
        return DeltaWeights(
            project=self.matrix(
                *(f"{at}.in_proj_{part}" for part in ("qkv", "z", "b", "a")), role="project"
            ),
            out=self.matrix(f"{at}.out_proj"),
            conv=self.vector(f"{at}.conv1d.weight")[:, 0].T.contiguous(),
            decay_rate=-self.vector(f"{at}.A_log").exp(),
            decay_bias=self.vector(f"{at}.dt_bias"),
            norm=self.vector(f"{at}.norm.weight"),  # the one norm stored without the offset
        )
