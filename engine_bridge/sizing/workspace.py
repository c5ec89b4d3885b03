"""The most working memory that each backend takes for a step, in bytes."""

from collections.abc import Callable
from dataclasses import dataclass

from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.sizing.quantization import ACTIVATION_BLOCK_BYTES, BLOCK
from engine_bridge.step.plan import logit_rows

# The reference backend attends for this many rows of a prompt at a time, and for as many decodes
# as have this many keys between them.
QUERY_TILE = 128
DECODE_TILE_KEYS = 16_384
# The CPU kernels pad each row by up to this many floats, and keep this many partial attentions.
_CPU_ROW_PADDING = 64
_CPU_SPLIT_ROWS = 4096
# What a GPU's driver keeps for one layer in all the graphs.
_GRAPH_LAYER_BYTES = 16 << 20
# cuBLAS's workspaces, partial attention results and the step's metadata.
_GPU_FIXED_BYTES = 256 << 20


@dataclass(frozen=True, kw_only=True)
class StepLimits:
    shape: ModelShape
    itemsize: int  # of the engine's dtype
    chunk: int
    slots: int
    context: int
    draft_tokens: int = 0
    quantized: bool = False

    @property
    def draws(self) -> int:
        return self.slots * (1 + self.draft_tokens)

    @property
    def logit_rows(self) -> int:
        return logit_rows(self.slots, self.draft_tokens)

    @property
    def rows(self) -> int:
        return self.chunk + self.draws


def sampling_bytes(limits: StepLimits) -> int:
    """Float32 logits for every draw, and the host sampler's copies of one row."""
    return limits.shape.vocab_size * (4 * limits.logit_rows + 24)


def reference_bytes(limits: StepLimits) -> int:
    shape, itemsize = limits.shape, limits.itemsize
    widest = max(
        4 * shape.mlp_size * itemsize,
        shape.qkv_width * itemsize + 16 * shape.query_width,
        20 * shape.delta.projection_width if shape.delta else 0,
    )
    keys = max(limits.context, DECODE_TILE_KEYS)
    mask = limits.context * QUERY_TILE * (shape.heads // shape.kv_heads) * (2 + itemsize)
    attention = 2 * keys * shape.kv_width * itemsize + mask
    return limits.rows * (widest + 20 * shape.hidden_size) + attention + sampling_bytes(limits)


def cpu_bytes(limits: StepLimits) -> int:
    """Every buffer counts as float32, though bfloat16 instructions halve two of them."""
    shape, delta = limits.shape, limits.shape.delta
    projected = max(shape.hidden_size, shape.qkv_width, delta.projection_width if delta else 0)
    mixed = max(shape.mlp_size, shape.query_width, delta.value_width if delta else 0)
    cos_sin = shape.head_dim * len({layer.rope for layer in shape.layers if layer.rope})
    row = 2 * shape.hidden_size + projected + mixed + cos_sin + 4 * _CPU_ROW_PADDING
    if limits.quantized:
        row += (max(mixed, shape.hidden_size) // BLOCK + 2) * ACTIVATION_BLOCK_BYTES // 4
    partials = _CPU_SPLIT_ROWS * (shape.head_dim + 2 * _CPU_ROW_PADDING)
    return 4 * (limits.rows * row + partials) + sampling_bytes(limits)


def graph_factor(draft_tokens: int) -> int:
    """At most how many times as many graphs there are with drafts."""
    return (1 + draft_tokens).bit_length()


def triton_bytes(limits: StepLimits) -> int:
    """Every step replays a graph, and the graphs share the memory of the largest."""
    shape, delta = limits.shape, limits.shape.delta
    # Each size is counted, since the allocator seldom finds room for one in another's place.
    widths = 3 * shape.mlp_size + shape.qkv_width + 3 * shape.query_width + 6 * shape.hidden_size
    if delta:
        widths += delta.projection_width + delta.conv_width + 7 * delta.value_width
    activations = limits.rows * widths * limits.itemsize * 5 // 4
    # For each token: two float32 logits and a bit of mask a row, and a mark and a bias a slot.
    sampling = (65 * limits.logit_rows + 64 * limits.slots) * shape.vocab_size // 8
    ropes = {layer.rope for layer in shape.layers if layer.rope}
    cos_sin = 4 * limits.context * sum(rope.dim for rope in ropes)
    graphs = len(shape.layers) * _GRAPH_LAYER_BYTES * graph_factor(limits.draft_tokens)
    return activations + sampling + cos_sin + graphs + _GPU_FIXED_BYTES


# By the backend's name.
WORKSPACE: dict[str, Callable[[StepLimits], int]] = {
    "reference": reference_bytes,
    "cpu": cpu_bytes,
    "triton": triton_bytes,
}
