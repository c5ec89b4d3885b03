"""A GPU's default policy. The choice needs no card: it follows from a config and a memory size."""

import pytest

from engine_bridge.checkpoint.config import shape_of
from engine_bridge.protocol.policy import Policy
from engine_bridge.sizing.defaults import shared_defaults
from tests.engine_bridge.sizing.test_budget import HYBRID, LARGE, plan

ON_GPU = Policy(chunk=8192, max_num_seqs=256, overlap=True, admission="estimate")
CPU_KEYS = {"chunk": 1024, "max_num_seqs": 16, "overlap": False, "admission": "reserve"}
WINDOWED = shape_of(
    {
        "model_type": "mistral",
        "vocab_size": 32_000,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
        "max_position_embeddings": 32_768,
    }
)


def started(free_gib, shape=LARGE, policy=None, **flags):
    return Policy.parse(policy or {}).over(plan(free_gib, shape, policy=policy, **flags).defaults)


def test_a_gpu_has_defaults_of_its_own_and_a_cpu_keeps_the_policys():
    assert started(80) == started(80, HYBRID) == started(80, WINDOWED) == ON_GPU
    assert started(80, device="cpu") == Policy()


@pytest.mark.parametrize("key", CPU_KEYS)
def test_what_is_set_wins_though_it_is_a_cpus_default(key):
    given = {key: CPU_KEYS[key], "step_ms": 30}
    assert started(80, policy=given) == ON_GPU.merged(given)


def test_the_defaults_keep_under_the_ceilings():
    assert started(80, max_chunk=512, max_seats=48) == ON_GPU.merged(
        {"chunk": 512, "max_num_seqs": 48}
    )
    small = started(21)
    assert 1024 <= small.chunk < 8192 and 16 <= small.max_num_seqs < 256 and small.overlap


def test_pages_for_chunks_in_flight_and_states_for_slots_give_way_first():
    assert started(80, WINDOWED, kv_tokens=10_000) == ON_GPU.merged({"chunk": 2048})
    assert 16 < started(30, HYBRID, kv_tokens=65_536).max_num_seqs < 256


@pytest.mark.parametrize("shape", [LARGE, HYBRID, WINDOWED], ids=["dense", "hybrid", "windowed"])
@pytest.mark.parametrize("flags", [{}, {"kv_tokens": 6000}, {"max_model_len": 16_384}], ids=str)
def test_the_defaults_cost_no_start_and_no_context(shape, flags):
    for free_gib in (21, 22.5, 24, 45):
        modest, made = (
            plan(free_gib, shape, policy=CPU_KEYS, **flags),
            plan(free_gib, shape, **flags),
        )
        assert made.longest_request >= modest.longest_request
        assert made.total_bytes <= free_gib * 2**30
        assert made.defaults.chunk <= made.max_chunk <= modest.max_chunk
        assert made.defaults.max_num_seqs <= made.max_seats <= modest.max_seats


def test_unlike_replicas_share_the_most_modest():
    assert shared_defaults([ON_GPU, Policy()]) == Policy()
    smaller = ON_GPU.merged({"chunk": 2048})
    assert shared_defaults([ON_GPU, smaller]) == smaller
