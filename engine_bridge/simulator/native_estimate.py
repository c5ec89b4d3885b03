"""A cost model for our engine on a GPU, from the config and the card's published figures."""

import math
from typing import NamedTuple

from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.checkpoint.tensors import EMBEDDING, HEAD, tensor_sizes
from engine_bridge.protocol.gpus import GPUS, GpuSpec
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel, GpuEstimate
from engine_bridge.sizing.budget import plan_memory
from engine_bridge.sizing.placement import Placement
from engine_bridge.step.curve import Points
from engine_bridge.step.layout import CacheLayout

KNOWN_ERROR = 0.2
_FEWEST_CHECKED, _MOST_CHECKED = 3e9, 10e9  # parameters
_FREE_SHARE = 0.98  # the driver and CUDA's context take the rest
_ITEMSIZE = 2


class Slowdowns(NamedTuple):
    """How many times longer each kind of work takes than at the card's published speed, and the
    times that no such speed explains."""

    reading: float
    hidden_arithmetic: float  # in a step that is bound by reading: the part of it that shows
    layer_ms: float
    arithmetic: float
    prompt_attention: float
    host_ms: float
    host_block_ms: float  # for each entry of the decodes' block tables


# `python -m benchmarks.estimates` fits these to the H200's figures.
H200_SLOWDOWNS = Slowdowns(
    reading=1.14,
    hidden_arithmetic=0.891,
    layer_ms=0.0262,
    arithmetic=1.53,
    prompt_attention=3.17,
    host_ms=0.172,
    host_block_ms=8.84e-05,
)


def estimate_cost(shape: ModelShape, gpu: str, options: EngineOptions, policy: Policy) -> CostModel:
    """A cost model with our engine's KV pool on that GPU. Raises BadInput if it does not fit."""
    card = GPUS[gpu]
    free_bytes = int(card.memory_gib * 2**30 * _FREE_SHARE)
    placement = Placement(device=gpu, dtype="bfloat16", kernels="triton", free_bytes=free_bytes)
    plan = plan_memory(shape, placement, options, policy)
    estimate = GpuEstimate(
        gpu=gpu,
        model=options.model,
        error=KNOWN_ERROR if card.checked and _is_checked_size(shape) else None,
        layout=plan.layout,
        blocks=plan.blocks,
        max_chunk=plan.max_chunk,
        max_seats=plan.max_seats,
        defaults=plan.defaults,
        notices=(_label(shape, gpu, options.model), *plan.notices),
    )
    terms = step_terms(shape, card, plan.layout, H200_SLOWDOWNS)
    return CostModel.parse(terms | {"max_model_len": plan.max_model_len, "estimate": estimate})


def step_terms(
    shape: ModelShape, card: GpuSpec, layout: CacheLayout, slow: Slowdowns
) -> dict[str, float | Points]:
    """The cost model's keys. Each time is linear in `slow`, so those can be fitted."""
    byte_ms, flop_ms = 1000 * slow.reading / card.bytes_per_s, 1000 / card.flops
    body, head = _parameters(shape), shape.vocab_size * shape.hidden_size
    kinds = [layer.kind for layer in shape.layers]
    # A recurrent state is read and written, in float32.
    state_bytes = 8 * shape.delta.state_floats * kinds.count("recurrent") if shape.delta else 0
    head_ms = 2 * head * flop_ms * slow.hidden_arithmetic  # only decodes and drafts pass it
    # Reading the weights hides some of the arithmetic, up to the step in which both take as long.
    ridge = round(card.flops / card.bytes_per_s * _ITEMSIZE / 2)
    ridge_ms = 2 * body * flop_ms * ridge
    hidden_ms, bound_ms = ridge_ms * slow.hidden_arithmetic, ridge_ms * slow.arithmetic
    # For one layer and one token of context.
    read_ms = 2 * shape.kv_width * _ITEMSIZE * byte_ms
    attend_ms = 4 * shape.query_width * flop_ms * slow.prompt_attention
    tables = sum(group.kind != "recurrent" for group in layout.groups)
    return {
        "base_ms": (body + head) * _ITEMSIZE * byte_ms + len(kinds) * slow.layer_ms,
        "tokens_ms": ((0, 0.0), (ridge, hidden_ms), (2 * ridge, hidden_ms + bound_ms)),
        "decode_ms": head_ms + state_bytes * byte_ms,
        "draft_token_ms": head_ms,
        "decode_context_ms": read_ms * kinds.count("full"),
        "prefill_base_ms": 0.0,
        "prefill_token_ms": 0.0,
        "prefill_context_ms": attend_ms * kinds.count("full"),
        "window_tokens": max(layer.window for layer in shape.layers),
        "decode_window_ms": read_ms * kinds.count("window"),
        "prefill_window_ms": attend_ms * kinds.count("window"),
        "gap_ms": slow.host_ms,
        "gap_context_ms": slow.host_block_ms * tables / layout.page_tokens,
    }


def _parameters(shape: ModelShape) -> int:
    """The parameter count of the layers, without the embedding and the head."""
    sizes = tensor_sizes(shape)
    return sum(math.prod(size) for name, size in sizes.items() if name not in (EMBEDDING, HEAD))


def _is_checked_size(shape: ModelShape) -> bool:
    return _FEWEST_CHECKED <= _parameters(shape) <= _MOST_CHECKED


def _label(shape: ModelShape, gpu: str, model: str) -> str:
    unchecked = [] if GPUS[gpu].checked else ["this card"]
    unchecked += [] if _is_checked_size(shape) else ["a model of this size"]
    return (
        f"an estimate for {model} on {gpu}, from its config and the card's published figures. "
        f"Such estimates were within {KNOWN_ERROR:.0%} of our engine's speed for 4B to 9B models "
        "on an H100 and an H200"
        + (f"; for {' and '.join(unchecked)} the error may be larger" if unchecked else "")
    )
