"""config.json, in the spellings of transformers 4 and 5, as a ModelShape."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine_bridge.checkpoint.families import FAMILIES, WRAPPERS, Family
from engine_bridge.checkpoint.shape import Activation, DeltaShape, LayerShape, ModelShape, Rope
from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.files import parse_json, read_utf8

_MAX_LAYERS = 4096
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
# Each of these would change the model's arithmetic in a way that the forward pass lacks.
_UNSUPPORTED_KEYS = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "rope_interleaved",
)


class ConfigValues(dict[str, Any]):
    """A JSON object whose readers raise ValueError with the key's name."""

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.number(key, default, least - 1)
        if value != int(value):
            raise ValueError(f"{key} must be a whole number, not {value}")
        return int(value)

    def number(self, key: str, default: float | None = None, above: float = 0) -> float:
        value = default if self.get(key) is None else self[key]
        if value is None:
            raise ValueError(f"{key} is missing")
        if type(value) not in (int, float) or not above < value < 2**63:
            raise ValueError(f"{key} must be a number above {above:g}, not {value!r:.40}")
        return value

    def flag(self, key: str) -> bool:
        if not isinstance(self.get(key), bool | None):
            raise ValueError(f"{key} must be true or false, not {self[key]!r:.40}")
        return bool(self.get(key))

    def table(self, key: str) -> "ConfigValues":
        if not isinstance(self.get(key), dict | None):
            raise ValueError(f"{key} must be an object, not {self[key]!r:.40}")
        return ConfigValues(self.get(key) or {})


def read_object(path: Path) -> dict[str, Any]:
    values = parse_json(read_utf8(path), path)
    if not isinstance(values, dict):
        raise BadInput(f"{path}: expected a JSON object")
    return values


def read_shape(folder: Path) -> ModelShape:
    path = folder / "config.json"
    return shape_of(read_object(path), str(path))


def shape_of(config: Mapping[str, Any], source: str = "config.json") -> ModelShape:
    try:
        return _shape(*_text_model(ConfigValues(config)))
    except ValueError as error:
        raise BadInput(f"{source}: {error}") from None


def _text_model(outer: ConfigValues) -> tuple[Family, ConfigValues]:
    model_type = str(outer.get("model_type"))
    text = outer
    if model_type in WRAPPERS:
        text = outer.table("text_config")
        model_type = str(text.get("model_type", WRAPPERS[model_type]))
        if outer.flag("tie_word_embeddings"):
            text["tie_word_embeddings"] = True
    if model_type not in FAMILIES:
        raise ValueError(
            f"model_type {model_type!r:.40} is not supported; choose a model of type "
            f"{', '.join(FAMILIES)}"
        )
    for part in (outer, text):
        if quantisation := part.table("quantization_config") or part.table("quantization"):
            raise ValueError(
                f"quantised weights ({quantisation.get('quant_method', 'unnamed method')!s:.40}) "
                "are not supported; choose this model's bfloat16 or float16 release"
            )
    family = FAMILIES[model_type]
    return family, ConfigValues(family.defaults | text)


def _shape(family: Family, config: ConfigValues) -> ModelShape:
    for key in _UNSUPPORTED_KEYS:
        if config.get(key):
            raise ValueError(f"{key} is not supported")
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ValueError(f"{heads} attention heads cannot share {kv_heads} key-value heads")
    head_dim = config.count("head_dim", hidden // heads)
    activation = str(config.get("hidden_activation") or config.get("hidden_act") or "silu")
    if activation not in _ACTIVATIONS:
        raise ValueError(f"the activation {activation!r:.40} is not supported")
    layers = tuple(_layer(family, config, name, head_dim) for name in layer_types(config))
    ropes = [layer.rope for layer in layers if layer.rope]
    yarn_lengths = [int(rope.trained_length * rope.factor) for rope in ropes if rope.kind == "yarn"]
    return ModelShape(
        family=family.name,
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        mlp_size=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layers=layers,
        max_positions=max([config.count("max_position_embeddings"), *yarn_lengths]),
        attention_scale=config.number("query_pre_attn_scalar", head_dim) ** -0.5,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        activation=_ACTIVATIONS[activation],
        embedding_scale=hidden**0.5 if family.scaled_embedding else 1.0,
        tied_embeddings=config.flag("tie_word_embeddings"),
        qkv_bias=family.qkv_bias or config.flag("attention_bias"),
        out_bias=not family.qkv_bias and config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
        qk_norm=family.qk_norm,
        gated_attention=family.gated_attention,
        post_norms=family.post_norms,
        norm_offset=family.norm_offset,
        delta=delta_shape(config) if any(layer.kind == "recurrent" for layer in layers) else None,
    )


def layer_types(config: ConfigValues) -> list[str]:
    count = config.count("num_hidden_layers")
    if count > _MAX_LAYERS:
        raise ValueError(f"num_hidden_layers must be at most {_MAX_LAYERS}, not {count}")
    if (listed := config.get("layer_types")) is not None:
        if not isinstance(listed, list) or len(listed) != count:
            raise ValueError(f"layer_types must list all {count} layers")
        return [str(name) for name in listed]
    for key, other in (
        ("full_attention_interval", "linear_attention"),
        ("sliding_window_pattern", "sliding_attention"),
    ):
        if key in config:
            period = config.count(key)
            return [other if (index + 1) % period else "full_attention" for index in range(count)]
    windowed = config.flag("use_sliding_window") and config.get("sliding_window") is not None
    full = config.count("max_window_layers", 0, least=0) if windowed else count
    return ["full_attention" if index < full else "sliding_attention" for index in range(count)]


def _layer(family: Family, config: ConfigValues, layer_type: str, head_dim: int) -> LayerShape:
    if layer_type == "linear_attention":
        return LayerShape("recurrent")
    if layer_type not in ("full_attention", "sliding_attention"):
        raise ValueError(f"the layer type {layer_type!r:.40} is not supported")
    rope = _rope(values := _rope_values(config, layer_type), head_dim)
    if family.growing_queries and values.get("llama_4_scaling_beta"):
        rope = replace(
            rope,
            query_growth=values.number("llama_4_scaling_beta"),
            trained_length=values.count("original_max_position_embeddings"),
        )
    if layer_type == "full_attention":
        return LayerShape("full", rope)
    return LayerShape("window", rope, config.count("sliding_window"))


def _rope_values(config: ConfigValues, layer_type: str) -> ConfigValues:
    """A layer type's RoPE settings. transformers 4 has rope_theta and rope_scaling, and 5 has
    rope_parameters, perhaps by layer type."""
    values, scaling = ConfigValues(config), config.table("rope_scaling")
    if layer_type == "sliding_attention" and "rope_local_base_freq" in config:
        values["rope_theta"], scaling = config["rope_local_base_freq"], ConfigValues()
    parameters = config.table("rope_parameters")
    if layer_type in parameters:
        parameters = parameters.table(layer_type)
    values |= parameters | scaling
    kinds = [part.get(key) for part in (scaling, parameters) for key in ("rope_type", "type")]
    values["rope_type"] = next(filter(None, kinds), "default")
    return values


def _rope(values: ConfigValues, head_dim: int) -> Rope:
    kind, theta = values["rope_type"], values.number("rope_theta", 10_000.0, above=1)
    dim = int(head_dim * values.number("partial_rotary_factor", 1.0))
    if dim % 2 or not 0 < dim <= head_dim:
        raise ValueError(f"cannot rotate {dim} of a head's {head_dim} entries in pairs")
    # Dynamic scaling starts only past max_position_embeddings, where no request goes.
    if kind in ("default", "dynamic"):
        return Rope(dim=dim, theta=theta)
    if kind == "linear":
        return Rope(dim=dim, theta=theta, kind=kind, factor=values.number("factor"))
    if kind not in ("llama3", "yarn"):
        raise ValueError(f"the rope scaling {kind!r:.40} is not supported")
    positions = values.count("max_position_embeddings")
    trained = values.count("original_max_position_embeddings", positions)
    factor = values.number("factor", positions / trained)
    if kind == "llama3":
        slow = values.number("low_freq_factor")
        fast, amplitude = values.number("high_freq_factor", above=slow), 1.0
    else:
        slow, fast = values.number("beta_slow", 1), values.number("beta_fast", 32)
        amplitude = values.number("attention_factor", _yarn_amplitude(values, factor))
    return Rope(
        dim=dim,
        theta=theta,
        kind=kind,
        factor=factor,
        trained_length=trained,
        slow_turns=slow,
        fast_turns=fast,
        truncate=values.get("truncate") is not False,
        amplitude=amplitude,
    )


def _yarn_amplitude(values: ConfigValues, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if values.get("mscale") and values.get("mscale_all_dim"):
        above, below = values.number("mscale"), values.number("mscale_all_dim")
        return (1 + growth * above) / (1 + growth * below)
    return 1 + growth


def delta_shape(config: ConfigValues) -> DeltaShape:
    delta = DeltaShape(
        key_heads=config.count("linear_num_key_heads"),
        value_heads=config.count("linear_num_value_heads"),
        key_dim=config.count("linear_key_head_dim"),
        value_dim=config.count("linear_value_head_dim"),
        conv_kernel=config.count("linear_conv_kernel_dim", least=2),
    )
    if delta.value_heads % delta.key_heads:
        raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
    return delta
