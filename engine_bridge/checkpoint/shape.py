"""Every supported architecture as one description: a decoder and the options that it turns on."""

from dataclasses import dataclass
from typing import Literal

from engine_bridge.step.layout import LayerKind

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Rotary positions: entry i of a head pairs with entry i + dim/2, for the first `dim`."""

    dim: int
    theta: float
    kind: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    trained_length: int = 0
    # llama3 and yarn: a frequency that turns fewer than `slow_turns` times over the trained length
    # is divided by `factor`, and one that turns more than `fast_turns` times is kept.
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    truncate: bool = True
    amplitude: float = 1.0  # multiplies cos and sin
    # Multiplies a query by 1 + query_growth * log(1 + position // trained_length).
    query_growth: float = 0.0


@dataclass(frozen=True)
class LayerShape:
    kind: LayerKind
    rope: Rope | None = None  # None in a recurrent layer
    window: int = 0  # a token attends to this many positions, its own included; 0 is all


@dataclass(frozen=True, kw_only=True)
class DeltaShape:
    """Gated-delta layers. Each key head serves value_heads / key_heads consecutive value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel: int

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def conv_width(self) -> int:
        """Queries, keys and values pass through the convolution."""
        return 2 * self.key_heads * self.key_dim + self.value_width

    @property
    def projection_width(self) -> int:
        return self.conv_width + self.value_width + 2 * self.value_heads

    @property
    def state_floats(self) -> int:
        """The memory matrices and the convolution's earlier inputs; always float32."""
        return self.value_width * self.key_dim + (self.conv_kernel - 1) * self.conv_width


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    family: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerShape, ...]
    max_positions: int
    attention_scale: float  # multiplies q·k
    norm_eps: float = 1e-6
    activation: Activation = "silu"
    embedding_scale: float = 1.0
    tied_embeddings: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False  # an RMS norm on each head's query and key, before the rotation
    gated_attention: bool = False  # attention's output is multiplied by a sigmoid gate
    post_norms: bool = False  # each half of a layer is normed again before it joins the residual
    norm_offset: float = 0.0  # the checkpoint stores norm weights less this
    delta: DeltaShape | None = None

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def qkv_width(self) -> int:
        return self.query_width * (1 + self.gated_attention) + 2 * self.kv_width
