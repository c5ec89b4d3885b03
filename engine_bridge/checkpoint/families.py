"""What sets each family apart, and what its config.json may leave out."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    name: str
    defaults: dict[str, Any]  # as in transformers' config classes
    qkv_bias: bool = False
    qk_norm: bool = False
    gated_attention: bool = False
    post_norms: bool = False
    scaled_embedding: bool = False
    norm_offset: float = 0.0
    growing_queries: bool = False


_QWEN = {"max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28}
_MISTRAL = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "use_sliding_window": True,
    "sliding_window": 4096,
}
_MINISTRAL3 = _MISTRAL | {
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16_384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
_QWEN3_5 = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32_768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
# The multimodal Gemma 3 releases list only what differs from these.
_GEMMA3 = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1_000_000.0,
    "rope_local_base_freq": 10_000.0,
}

# By model_type.
FAMILIES = {
    "llama": Family("llama", {"max_position_embeddings": 2048}),
    "mistral": Family("mistral", _MISTRAL),
    "ministral": Family("ministral", _MISTRAL),
    "ministral3": Family("ministral3", _MINISTRAL3, growing_queries=True),
    "qwen2": Family("qwen2", _QWEN, qkv_bias=True),
    "qwen3": Family("qwen3", _QWEN | {"head_dim": 128}, qk_norm=True),
    "qwen3_5_text": Family("qwen3_5", _QWEN3_5, qk_norm=True, gated_attention=True, norm_offset=1),
    "gemma3_text": Family(
        "gemma3", _GEMMA3, qk_norm=True, post_norms=True, scaled_embedding=True, norm_offset=1
    ),
}

# Multimodal models whose `text_config` is served, each with the model_type that it implies.
WRAPPERS = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text", "mistral3": "mistral"}
