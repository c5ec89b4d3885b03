import re
from dataclasses import replace

import pytest

from engine_bridge.checkpoint.config import shape_of
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.sizing.budget import CPU_POOL_BYTES, plan_memory
from engine_bridge.sizing.placement import Placement

GIB = 2**30
# The sizes of Llama 3.1 8B, which has 8,030,261,248 parameters and 128 KiB of KV a token.
LARGE = shape_of(
    {
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
    }
)
HYBRID = shape_of(
    {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
    }
)


def plan(free_gib, shape=LARGE, device="cuda:0", policy=None, **flags):
    kernels = "cpu" if device == "cpu" else "triton"
    placement = Placement(
        device=device, dtype="bfloat16", kernels=kernels, free_bytes=int(free_gib * GIB)
    )
    return plan_memory(shape, placement, EngineOptions.parse(flags), Policy.parse(policy or {}))


def test_a_gpu_is_filled_but_for_a_tenth():
    made = plan(80)
    assert made.weights_bytes == pytest.approx(2 * 8_030_261_248, rel=1e-4)
    assert made.layout.block_bytes == 16 * 128 * 1024
    assert 72 * GIB - made.layout.block_bytes < made.total_bytes <= 72 * GIB
    assert (made.max_chunk, made.max_seats, made.max_model_len) == (8192, 256, 131_072)
    assert not made.notices


def test_a_cpu_pool_leaves_the_machine_room():
    assert plan(500, device="cpu", max_model_len=4096).pool_bytes == CPU_POOL_BYTES
    assert plan(500, device="cpu").pool_bytes == 16 * GIB  # one longest request
    tight = plan(20, device="cpu", max_model_len=4096)
    spare = 20 * GIB - tight.weights_bytes - tight.workspace_bytes
    assert tight.pool_bytes == pytest.approx(spare / 2, rel=0.01)


def test_the_default_context_shrinks_to_what_the_pool_holds():
    made = plan(24)
    assert made.blocks * 16 - 32 <= made.max_model_len <= made.blocks * 16 < 131_072
    assert f"at most {made.max_model_len} tokens" in made.notices[0]


def test_a_context_that_was_asked_for_stays():
    made = plan(24, kv_tokens=128, max_model_len=512)
    assert (made.blocks, made.max_model_len) == (8, 512)
    assert "at most 128 tokens" in made.notices[0]


def test_default_ceilings_shrink_where_memory_is_short_and_grow_to_the_policy():
    tight = plan(19, max_model_len=2048)
    assert 1024 <= tight.max_chunk < 8192
    assert tight.total_bytes <= 19 * GIB
    roomy = plan(80, policy={"chunk": 20_000, "max_num_seqs": 300})
    assert (roomy.max_chunk, roomy.max_seats) == (20_000, 300)


def test_the_workspace_comes_out_of_the_pool():
    small, large = plan(80, max_chunk=1024), plan(80, max_chunk=65_536)
    grown = large.workspace_bytes - small.workspace_bytes
    assert small.pool_bytes - large.pool_bytes == pytest.approx(grown, rel=0.01)
    assert grown > GIB


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize("pool", [{}, {"kv_cache_memory_bytes": "2GiB"}], ids=["default", "given"])
def test_a_chunk_is_refused_with_the_largest_that_fits(device, pool):
    with pytest.raises(BadInput, match="a chunk of 131072 tokens does not fit") as refusal:
        plan(20, device=device, policy={"chunk": 131_072}, **pool)
    largest = int(re.search(r"largest that fits is (\d+)", str(refusal.value))[1])
    assert plan(20, device=device, policy={"chunk": largest}, **pool).total_bytes <= 20 * GIB
    with pytest.raises(BadInput, match=f"largest that fits is {largest}$"):
        plan(20, device=device, max_chunk=largest + 1, **pool)


REFUSED = {
    "weights": (12, {}, "15.0 GiB of bfloat16 weights leave no room"),
    "a large pool": (
        24,
        {"kv_cache_memory_bytes": "20GiB"},
        r"pool does not fit .* about 8\.\d+ GiB",
    ),
    "a small pool": (24, {"kv_cache_memory_bytes": 1000}, "at least 2097152"),
    "seats": (24, {"max_seats": 10**6}, r"the most that fit is \d+"),
    "context": (80, {"max_model_len": 131_073}, "beyond this model's context of 131072"),
    "a chunk beyond any machine": (80, {"max_chunk": 10**18}, "largest that fits is"),
    "a chunk above its ceiling": (
        80,
        {"max_chunk": 512, "policy": {"chunk": 1024}},
        "chunk 1024 is above --max-chunk 512",
    ),
}


@pytest.mark.parametrize(("free_gib", "flags", "cause"), REFUSED.values(), ids=REFUSED)
def test_refusals(free_gib, flags, cause):
    with pytest.raises(BadInput, match=cause):
        plan(free_gib, **flags)


def test_a_recurrent_model_gets_pages_about_as_large_as_its_state():
    layout = plan(80, HYBRID).layout
    sizes = {group.kind: group.page_bytes for group in layout.groups}
    assert sizes == {"full": 512 * 4096, "recurrent": 4 * (32 * 128 * 128 + 3 * 8192)}
    assert layout.page_tokens == 512


def test_kv_tokens_adds_a_state_for_each_slot():
    made = plan(80, replace(HYBRID, max_positions=4096), kv_tokens=4096)
    kinds = [group.kind for group in made.layout.groups]
    assert made.blocks == 8 * kinds.count("full") + 256 * kinds.count("recurrent")
