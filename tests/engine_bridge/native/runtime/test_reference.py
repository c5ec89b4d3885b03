"""The reference path's logits against transformers', in float32."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine_bridge.checkpoint.config import shape_of
from engine_bridge.step.plan import Checkpoint, Plan, Span
from tests.engine_bridge.native.runtime.driver import Driver, random_tokens
from tests.engine_bridge.native.runtime.tiny import (
    CONFIGS,
    MINISTRALS,
    TINY,
    make_backend,
    save_checkpoint,
)

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = {"original_max_position_embeddings": 64}
VARIANTS = CONFIGS | {
    **MINISTRALS,
    "llama3 scaling": CONFIGS["llama"] | {"rope_theta": 5e5, "rope_scaling": LLAMA3 | TRAINED},
    "linear scaling": CONFIGS["llama"] | {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "dynamic scaling": CONFIGS["llama"] | {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "yarn": CONFIGS["qwen2"] | {"rope_scaling": {"type": "yarn", "factor": 16.0} | TRAINED},
    "yarn with every key": CONFIGS["qwen3"]
    | {
        "rope_parameters": TRAINED
        | {"rope_type": "yarn", "rope_theta": 5e4, "factor": 16.0, "truncate": False}
        | {"beta_fast": 8.0, "beta_slow": 2.0, "mscale": 1.0, "mscale_all_dim": 0.7}
    },
    "biases": CONFIGS["llama"] | {"attention_bias": True, "mlp_bias": True},
    "gated attention with biases": CONFIGS["qwen3_5"] | {"attention_bias": True},
    "one key head": CONFIGS["llama"] | {"num_key_value_heads": 1},
    "no shared heads": CONFIGS["llama"] | {"num_key_value_heads": None},
    "mistral without a window": CONFIGS["mistral"] | {"sliding_window": None, "head_dim": 32},
    "qwen2 with windows": CONFIGS["qwen2"]
    | {"use_sliding_window": True, "sliding_window": 17, "max_window_layers": 1},
}
SEQUENCES = [random_tokens(length, seed=length) for length in (5, 37, 150, 20)]


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_equal_transformers_alone_and_batched_in_any_chunk(name, tmp_path):
    folder = save_checkpoint(tmp_path, VARIANTS[name])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        expected = [model(torch.tensor([tokens])).logits[0, -5:] for tokens in SEQUENCES]
    backend = make_backend(shape_of(VARIANTS[name]))
    assert_close(Driver(backend).logits(SEQUENCES[2:3], chunk=1024), expected[2:3])
    for chunk in (1, 7, 16, 1024) if name in CONFIGS else (33,):
        assert_close(Driver(backend).logits(SEQUENCES, chunk), expected)


@pytest.mark.parametrize("position", [32, 50], ids=["inside the chunk", "at its end"])
def test_a_checkpoint_copied_back_continues_the_sequence(position):
    tokens = random_tokens(70)
    (expected,) = Driver(make_backend(TINY["qwen3_5"])).logits([tokens], chunk=70, decodes=0)
    driver = Driver(make_backend(TINY["qwen3_5"]))
    request = driver.request(0, tokens, 70)
    groups = driver.layout.groups
    saved = {at: driver.free.pop() for at, group in enumerate(groups) if group.kind == "recurrent"}
    driver.step(Plan([Span(request, 0, 50, False, Checkpoint(position, saved))]))
    assert_close(driver.step(Plan([Span(request, 50, 20, True)])), expected)

    copies = [(block, request.tables[group][0]) for group, block in saved.items()]
    again = Plan([Span(request, position, 70 - position, True)], copies=copies)
    assert_close(driver.step(again), expected)


def test_more_decodes_than_one_tile_holds(monkeypatch):
    monkeypatch.setattr("engine_bridge.native.runtime.reference.step.DECODE_TILE_KEYS", 100)
    backend = make_backend(TINY["qwen3_5"], max_seats=20)
    sequences = [random_tokens(6 + seed, seed) for seed in range(20)]
    alone = [Driver(backend).logits([tokens], 64)[0] for tokens in sequences]
    assert_close(Driver(backend).logits(sequences, 1024), alone)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", TINY)
def test_16_bit_logits_stay_near_float32(family, dtype):
    exact, ours = (
        torch.cat(Driver(make_backend(TINY[family], dtype=kind)).logits(SEQUENCES, 64))
        for kind in (torch.float32, dtype)
    )
    assert (ours - exact).norm() / exact.norm() < 0.06
