"""What a model's size and speed depend on, from its config, whether or not our engine loads it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from engine_bridge.checkpoint.config import ConfigValues, delta_shape, layer_types
from engine_bridge.checkpoint.families import FAMILIES, WRAPPERS
from engine_bridge.checkpoint.precision import Precision, stored_precision
from engine_bridge.checkpoint.shape import DeltaShape, LayerShape
from engine_bridge.protocol.errors import BadInput

_GATED_DELTA = FAMILIES["qwen3_5_text"].defaults
_GATED_ATTENTION = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_LATENT = ("deepseek_v2", "deepseek_v3", "kimi_k2")
_WITH_EXPERTS = (
    *("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_5_moe_text", "qwen3_next", "glm4_moe"),
    *("gpt_oss", "minimax_m2", "olmoe", *_LATENT),
)
# By model_type: what its config may leave out. A type that is not here may have layers whose cost
# these keys do not describe, so it is refused.
_DEFAULTS: dict[str, dict[str, Any]] = {
    **{name: {} for name in (*_WITH_EXPERTS, "granite")},
    **{name: family.defaults for name, family in FAMILIES.items()},
    "qwen3_5_moe_text": _GATED_DELTA,
    "qwen3_next": _GATED_DELTA,
    "mixtral": {"use_sliding_window": True},
    "phi3": {"use_sliding_window": True},
    "gemma2": {"sliding_window_pattern": 2, "tie_word_embeddings": True},
}
_WRAPPERS = WRAPPERS | {"qwen3_5_moe": "qwen3_5_moe_text", "kimi_k25": "kimi_k2"}
_EXPERT_COUNT_KEYS = ("n_routed_experts", "num_experts", "num_local_experts")
_UNPRICED_KEYS = {"index_topk": "sparse attention", "attention_chunk_size": "chunked attention"}


class Matrices(NamedTuple):
    """Some of one layer's weights. Tensor parallelism divides them among the cards, but for those
    that every card needs whole, and those of KV heads that are fewer than the cards."""

    module: str  # one of them, as a checkpoint names it
    parameters: int
    kind: Literal["divided", "kv_heads", "whole", "experts"] = "divided"


class Experts(NamedTuple):
    total: int
    chosen: int  # by each token


@dataclass(frozen=True, kw_only=True)
class Anatomy:
    hidden_size: int
    vocab_size: int
    tied_embeddings: bool
    max_positions: int
    layers: tuple[LayerShape, ...]
    matrices: tuple[Matrices, ...]
    mlp_width: int  # the most that one token passes through in a layer
    heads: int
    kv_heads: int  # latent attention caches one, which every head reads
    cached_width: int  # the numbers that a token caches for one KV head in one layer
    # The products of one head with one token of context.
    prompt_width: int
    decode_width: int
    latent: bool
    experts: Experts | None
    delta: DeltaShape | None
    state_itemsize: int
    precision: Precision


def anatomy_of(config: Mapping[str, Any], source: str = "config.json") -> Anatomy:
    try:
        return _anatomy(ConfigValues(config))
    except (ValueError, re.error) as error:
        raise BadInput(f"{source}: {error}") from None


def _anatomy(outer: ConfigValues) -> Anatomy:
    model_type, text = str(outer.get("model_type")), outer
    if model_type in _WRAPPERS:
        text = outer.table("text_config")
        model_type = str(text.get("model_type", _WRAPPERS[model_type]))
    if model_type not in _DEFAULTS:
        raise ValueError(
            f"model_type {model_type!r:.40} cannot be estimated; these can: "
            f"{', '.join(sorted(_DEFAULTS))}. Record it on vLLM, and `calibrate` that"
        )
    config = ConfigValues(_DEFAULTS[model_type] | text)
    for key, feature in _UNPRICED_KEYS.items():
        if config.get(key):
            raise ValueError(f"{feature} ({key}) cannot be estimated")
    stored = [
        part.table(key) for key in ("quantization_config", "quantization") for part in (outer, text)
    ]
    precision = stored_precision(next(filter(None, stored), ConfigValues()))
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if latent := model_type in _LATENT:
        rank, rope = config.count("kv_lora_rank"), config.count("qk_rope_head_dim")
        kv_heads, cached, decode_width = 1, rank + rope, 2 * rank + rope
        prompt_width = config.count("qk_nope_head_dim") + rope + config.count("v_head_dim")
    else:
        kv_heads = config.count("num_key_value_heads", heads)
        cached = prompt_width = decode_width = 2 * config.count("head_dim", hidden // heads)
    if heads % kv_heads:
        raise ValueError(f"{heads} attention heads cannot share {kv_heads} key-value heads")
    layers = tuple(_layer(config, name) for name in layer_types(config))
    delta = delta_shape(config) if any(layer.kind == "recurrent" for layer in layers) else None
    experts = _experts(config) if model_type in _WITH_EXPERTS else None
    matrices: list[Matrices] = []
    widest = 0
    for index, layer in enumerate(layers):
        if delta and layer.kind == "recurrent":
            size = hidden * (delta.projection_width + delta.value_width)
            own = [Matrices("linear_attn.out_proj", size)]
        elif latent:
            own = list(_latent_attention(config))
        else:
            query_matrices = 3 if model_type in _GATED_ATTENTION else 2
            own = [
                Matrices("self_attn.o_proj", query_matrices * hidden * heads * cached // 2),
                Matrices("self_attn.k_proj", hidden * kv_heads * cached, "kv_heads"),
            ]
        mlp, width = _mlp(config, experts if _has_experts(config, index) else None)
        widest = max(widest, width)
        matrices += [m._replace(module=f"model.layers.{index}.{m.module}") for m in own + mlp]
    precision.of_module("")  # a faulty pattern is this config's fault
    return Anatomy(
        hidden_size=hidden,
        vocab_size=config.count("vocab_size"),
        tied_embeddings=outer.flag("tie_word_embeddings") or config.flag("tie_word_embeddings"),
        max_positions=_max_positions(config),
        layers=layers,
        matrices=tuple(matrices),
        mlp_width=widest,
        heads=heads,
        kv_heads=kv_heads,
        cached_width=cached,
        prompt_width=prompt_width,
        decode_width=decode_width,
        latent=latent,
        experts=experts,
        delta=delta,
        state_itemsize=4 if config.get("mamba_ssm_dtype") == "float32" else 2,
        precision=precision,
    )


def _layer(config: ConfigValues, layer_type: str) -> LayerShape:
    if layer_type == "linear_attention":
        return LayerShape("recurrent")
    if layer_type == "sliding_attention":
        return LayerShape("window", window=config.count("sliding_window"))
    if layer_type != "full_attention":
        raise ValueError(f"the layer type {layer_type!r:.40} cannot be estimated")
    return LayerShape("full")


def _max_positions(config: ConfigValues) -> int:
    positions = config.count("max_position_embeddings", least=2)
    rope = config.table("rope_scaling") or config.table("rope_parameters")
    if "yarn" not in (rope.get("rope_type"), rope.get("type")):
        return positions
    trained = rope.count("original_max_position_embeddings", positions)
    return max(positions, int(trained * rope.number("factor", 1)))


def _latent_attention(config: ConfigValues) -> Iterator[Matrices]:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    rank, query_rank = config.count("kv_lora_rank"), config.count("q_lora_rank", 0, least=0)
    plain, rope = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    value = config.count("v_head_dim")
    yield Matrices("self_attn.kv_a_proj_with_mqa", hidden * (query_rank + rank + rope), "whole")
    head = (query_rank or hidden) * (plain + rope) + rank * (plain + value) + value * hidden
    yield Matrices("self_attn.o_proj", heads * head)


def _experts(config: ConfigValues) -> Experts:
    key = next((key for key in _EXPERT_COUNT_KEYS if config.get(key)), "num_experts")
    total, chosen = config.count(key), config.count("num_experts_per_tok")
    if chosen > total:
        raise ValueError(f"a token cannot choose {chosen} of {total} experts")
    return Experts(total, chosen)


def _has_experts(config: ConfigValues, index: int) -> bool:
    if not isinstance(dense := config.get("mlp_only_layers") or [], list):
        raise ValueError(f"mlp_only_layers must be a list, not {dense!r:.40}")
    return (
        index not in dense
        and index >= config.count("first_k_dense_replace", 0, least=0)
        and index % config.count("moe_layer_freq", 1) == 0
        and (index + 1) % config.count("decoder_sparse_step", 1) == 0
    )


def _mlp(config: ConfigValues, experts: Experts | None) -> tuple[list[Matrices], int]:
    """A layer's gated MLP, and the width that one token passes through."""
    hidden = config.count("hidden_size")
    own_width = experts and "moe_intermediate_size" in config
    width = config.count("moe_intermediate_size" if own_width else "intermediate_size")
    if not experts:
        return [Matrices("mlp.down_proj", 3 * hidden * width)], width
    shared = config.count("shared_expert_intermediate_size", 0, least=0)
    shared += config.count("n_shared_experts", 0, least=0) * width
    name = "shared_experts" if "n_shared_experts" in config else "shared_expert"
    return [
        Matrices("mlp.gate", hidden * experts.total, "whole"),
        Matrices(f"mlp.{name}.down_proj", 3 * hidden * shared),
        Matrices("mlp.experts.0.down_proj", 3 * hidden * width * experts.total, "experts"),
    ], shared + experts.chosen * width
