"""What vLLM's steps cost, from one card's part of the model and the card's published figures."""

from math import hypot
from typing import NamedTuple

from engine_bridge.simulator.shard import Shard, WeightSizes
from engine_bridge.step.curve import Points


class Factors(NamedTuple):
    """How many times longer each kind of work takes than at the card's published speed, and the
    times that no such speed explains."""

    reading: float
    layer_ms: float
    cache_reading: float
    arithmetic: float
    prompt_attention: float
    expert_layer_ms: float
    expert_arithmetic: float  # on top of `arithmetic`
    recurrence: float
    quantized_layer_ms: float
    narrow_arithmetic: float  # on top of `arithmetic`, in FP8 or FP4
    all_reduce_ms: float
    link: float


# `python -m benchmarks.sizing` fits the first eight to recordings on an H100, and the last
# four to published measurements.
VLLM_FACTORS = Factors(
    reading=1.18,
    layer_ms=0.0339,
    cache_reading=1.14,
    arithmetic=1.44,
    prompt_attention=2.25,
    expert_layer_ms=0.0197,
    expert_arithmetic=1.1,
    recurrence=65.1,
    quantized_layer_ms=0.0591,
    narrow_arithmetic=1.36,
    all_reduce_ms=0.0216,
    link=0.938,
)

# The host's times, rounded from the costs that were fitted to those recordings (costs/h100-*).
_LAYER_LAUNCH_MS, _EXPERT_LAUNCH_MS, _RECURRENT_LAUNCH_MS = 0.8, 0.5, 1.6
_API_SERVER = {"transit_ms": 5.0, "intake_ms": 2.0, "intake_token_ms": 0.00017}
_KNOTS = tuple(2**power for power in range(16))


def step_terms(
    shard: Shard, graph_tokens: int, factors: Factors = VLLM_FACTORS
) -> dict[str, float | Points]:
    """The cost model's keys."""
    model, card = shard.model, shard.card
    byte_ms, flop_ms = 1000 / card.bytes_per_s, 1000 / card.flops
    layer_ms = factors.layer_ms
    if shard.precision.weights != "16-bit":
        layer_ms += factors.quantized_layer_ms
    if shard.cards > 1:
        layer_ms += 2 * factors.all_reduce_ms
    fixed_ms = len(model.layers) * layer_ms + shard.expert_layers * factors.expert_layer_ms
    fixed_ms += 2 * shard.head_parameters * byte_ms * factors.reading
    head_ms = 2 * shard.head_parameters * flop_ms  # only decodes and drafts pass it
    state_ms = 2 * shard.state_bytes * byte_ms * factors.reading  # it is read and written
    # For one layer and one token of context. Latent attention can be bound by its arithmetic.
    product_ms = 2 * model.heads / shard.cards * flop_ms * factors.prompt_attention
    attend_ms = model.prompt_width * product_ms
    read_ms = shard.token_bytes * byte_ms * factors.cache_reading
    read_ms = max(read_ms, model.decode_width * product_ms)
    full, windowed = shard.layer_count("full"), shard.layer_count("window")
    recurrent = shard.layer_count("recurrent")
    least_ms = _tokens_ms(shard, 1, factors)
    return {
        "base_ms": fixed_ms + least_ms,
        "tokens_ms": tuple((n, _tokens_ms(shard, n, factors) - least_ms) for n in _KNOTS),
        "decode_ms": head_ms + recurrent * state_ms,
        "draft_token_ms": head_ms,
        "decode_context_ms": full * read_ms,
        "prefill_base_ms": 0.0,
        "prefill_token_ms": recurrent * _recurrence_flops(shard) * flop_ms * factors.recurrence,
        "prefill_context_ms": full * attend_ms,
        "window_tokens": max(layer.window for layer in model.layers),
        "decode_window_ms": windowed * read_ms,
        "prefill_window_ms": windowed * attend_ms,
        "launch_ms": _launch_ms(shard, graph_tokens),
        **_API_SERVER,
    }


def _tokens_ms(shard: Shard, tokens: int, factors: Factors) -> float:
    """A step's time in the layers' matrices, and in the all-reduces that follow them."""
    model, card = shard.model, shard.card

    def reading_ms(weights: WeightSizes) -> float:
        return 1000 * weights.size_bytes / card.bytes_per_s * factors.reading

    def arithmetic_ms(weights: WeightSizes) -> float:
        token_s = weights.wide_s + weights.narrow_s * factors.narrow_arithmetic
        return 1000 * tokens * token_s * factors.arithmetic

    # Reading hides a small step's arithmetic, and arithmetic a large step's reading.
    time = hypot(reading_ms(shard.dense), arithmetic_ms(shard.dense))
    if model.experts:  # only those that some token chose are read; tokens choose evenly
        chosen = model.experts.chosen / model.experts.total
        time += reading_ms(shard.experts) * (1 - (1 - chosen) ** tokens)
        time += arithmetic_ms(shard.experts) * chosen * factors.expert_arithmetic
    # In a ring, each card sends all but its own part twice. A layer has two all-reduces.
    ring_bytes = 2 * (1 - 1 / shard.cards) * tokens * 2 * model.hidden_size
    return time + 1000 * 2 * len(model.layers) * ring_bytes / card.link_bytes_per_s * factors.link


def _recurrence_flops(shard: Shard) -> float:
    """A token reads a layer's state, corrects it and reads it again."""
    delta = shard.model.delta
    return 6 * delta.value_width * delta.key_dim / shard.cards if delta else 0


def _launch_ms(shard: Shard, graph_tokens: int) -> Points:
    """Recurrent layers run outside the graph in any step that has prompt tokens."""
    recurrent_ms = shard.layer_count("recurrent") * _RECURRENT_LAUNCH_MS
    rest_ms = len(shard.model.layers) * _LAYER_LAUNCH_MS + shard.expert_layers * _EXPERT_LAUNCH_MS
    beyond_graphs = (graph_tokens, recurrent_ms + rest_ms)
    return ((0, recurrent_ms), beyond_graphs) if recurrent_ms else (beyond_graphs,)
