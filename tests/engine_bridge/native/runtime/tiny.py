"""Tiny random-weight models of every family: as shapes, as backends and as folders."""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engine_bridge.checkpoint.config import shape_of
from engine_bridge.checkpoint.tensors import HEAD, tensor_sizes
from engine_bridge.native.runtime.backend import BackendConfig
from engine_bridge.native.runtime.reference.backend import ReferenceBackend
from engine_bridge.native.runtime.sources import random_source
from engine_bridge.sizing.budget import cache_layout

BASE = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "eos_token_id": 0,
}
CONFIGS = {
    "llama": BASE | {"model_type": "llama", "tie_word_embeddings": True},
    "qwen2": BASE | {"model_type": "qwen2", "rope_theta": 1e6},
    "qwen3": BASE | {"model_type": "qwen3", "head_dim": 32},
    "mistral": BASE | {"model_type": "mistral", "sliding_window": 24},
    "qwen3_5": BASE
    | {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 24,
    },
    "gemma3": BASE
    | {
        "model_type": "gemma3_text",
        "num_hidden_layers": 4,
        "head_dim": 32,
        "sliding_window": 20,
        "sliding_window_pattern": 3,
        "query_pre_attn_scalar": 24,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
}
TINY = {family: shape_of(config) for family, config in CONFIGS.items()}
# Kept out of CONFIGS, whose every entry costs many tests: these differ from Mistral in little.
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 64.0, "mscale": 1, "mscale_all_dim": 1}
_GROWING = {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.1}
MINISTRALS = {
    "ministral": CONFIGS["mistral"]
    | {"model_type": "ministral", "head_dim": 16}
    | {"layer_types": ["full_attention", "sliding_attention"]},
    "ministral3": BASE
    | {"model_type": "ministral3", "head_dim": 32, "rope_parameters": _YARN | _GROWING},
}


def make_backend(
    shape, cls=ReferenceBackend, dtype=torch.float32, device="cpu", blocks=256, seed=0, **ceilings
):
    """Its pool is full of NaN, which is the worst that a dirty block can hold."""
    ceilings = {"max_model_len": shape.max_positions, "max_chunk": 1024, "max_seats": 16} | ceilings
    layout = cache_layout(
        shape, dtype.itemsize, "weighted", longest=ceilings["max_model_len"], chunk=64
    )
    config = BackendConfig(
        shape=shape,
        device=torch.device(device),
        dtype=dtype,
        layout=layout,
        blocks=blocks,
        **ceilings,
    )
    backend = cls(config, random_source(shape, seed))
    backend.pages.data.fill_(0xFF)
    return backend


def save_checkpoint(folder, config, seed=0):
    """A folder that both we and transformers load, with one token for each byte."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    shape = shape_of(config)
    source = random_source(shape, seed)
    tensors = {
        name if name == HEAD else f"model.{name}": source(name) for name in tensor_sizes(shape)
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
