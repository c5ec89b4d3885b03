"""The shapes of the models that estimates are compared on."""

from typing import Any

from benchmarks.gpu.models import CONFIGS as OUR_CONFIGS


def _dense(hidden: int, mlp: int, layers: int, kv_heads: int, **more: Any) -> dict[str, Any]:
    return OUR_CONFIGS["llama-3.1-8b"] | {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // 128,
        "num_key_value_heads": kv_heads,
        **more,
    }


CONFIGS = OUR_CONFIGS | {
    "llama-2-7b": _dense(4096, 11008, 32, 32, vocab_size=32000),
    "llama-2-70b": _dense(8192, 28672, 80, 8, vocab_size=32000),
    "llama-3-70b": _dense(8192, 28672, 80, 8),
    "llama-3.1-405b": _dense(16384, 53248, 126, 8),
    "mixtral-8x7b": _dense(4096, 14336, 32, 8, vocab_size=32000, model_type="mixtral")
    | {"num_local_experts": 8, "num_experts_per_tok": 2, "max_position_embeddings": 32768},
    "qwen3-30b-a3b": _dense(2048, 6144, 48, 4, vocab_size=151936, model_type="qwen3_moe")
    | {"num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 40960}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "deepseek-v3": {
        "model_type": "deepseek_v3",
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 163840,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
    },
}
