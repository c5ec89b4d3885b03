"""Steering on vLLM's real scheduler, with unusual models, requests and releases."""

import pytest

from engine_bridge.vllm_plugin.stock import ALWAYS_FIXED, ORDER_KEYS, PACING_KEYS
from tests.vllm.programs import run_in_vllm

STARVING = ["hybrid", "images", "drafts", "aligned"]


@pytest.fixture(scope="module")
def cases():
    return run_in_vllm("tests.vllm.steering_cases")


@pytest.mark.parametrize("set_up", STARVING)
def test_no_rule_starves_a_prompt_below_vllms_smallest_unit(cases, set_up):
    steps = dict(cases["smallest_units"][set_up])
    assert steps.pop("no units") is None, "the set-up no longer starves anything"
    # The slowest rule allows 8 tokens a step, and no prompt has over 321.
    assert all(taken is not None and taken <= 45 for taken in steps.values()), steps


def test_a_cached_prompt_passes_a_started_one_beside_drafts(cases):
    assert cases["smallest_units"]["cached prompt passes"] == 1


def test_a_chunk_below_a_hybrid_models_block_keeps_the_throughput(cases):
    found = cases["hybrid_blocks"]
    assert found["chunk 512"] == pytest.approx(found["stock"], rel=0.02)
    assert found["no units"] < found["stock"] / 3


def test_a_raised_budget_is_repaid_at_the_same_mean_rate(cases):
    five_blocks_in_six_steps = [[528, "smallest_unit"]] * 5 + [[0, "unit_repaid"]]
    assert cases["hybrid_blocks"]["steps"][:12] == five_blocks_in_six_steps * 2  # under chunk 440


def test_a_hybrid_models_pool_has_the_size_and_usage_that_vllm_gives(cases):
    found = cases["hybrid_blocks"]
    assert found["is hybrid"]
    assert found["pool"] == pytest.approx(found["vllm's pool"], abs=528)
    assert found["usage"] == pytest.approx(found["vllm's usage"], abs=0.001)


@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [
        ("lookup", "remote_kv"),
        ("transfer", "remote_kv"),
        ("memory", "no_memory"),
        ("adapter", "no_lora_slot"),
        ("grammar", "grammar_compiling"),
    ],
)
def test_a_blocked_prompt_has_its_own_reason_and_earns_no_larger_chunk(cases, obstacle, reason):
    (stock_reasons, whole), (steered_reasons, chunk) = cases["obstacles"][obstacle]
    assert stock_reasons == steered_reasons == [[reason, False]]
    assert (whole, chunk) == (72 if obstacle == "transfer" else 200, 16)


def test_an_idle_session_is_no_decode_and_a_closed_one_leaves_no_waiter(cases):
    found = cases["session"]
    assert found["between turns"] == [True, 0]
    assert found["other's chunks"] == [500]
    assert found["after closing"] == [0, "no_prompt", None]


def test_each_turn_of_a_session_is_a_request(cases):
    turns = [("session", 40, 3), ("session-turn-2", 52, 1), ("session-turn-3", 72, 2)]
    assert cases["session"]["events"] == [
        event
        for name, prompt, output in turns
        for event in (
            [name, "arrival", prompt, 0, None],
            [name, "admission", prompt, 0, None],
            [name, "first_token", prompt, 1, None],
            [name, "end", prompt, output, "length"],
        )
    ]


def test_a_pooling_models_steps_are_never_contended(cases):
    found = cases["pooling"]
    assert found["stock"] == found["chunk"] == [[100, False, "no_decode"]] * 10
    assert all("pooling model" in found["why_fixed"][key] for key in PACING_KEYS)


@pytest.mark.parametrize(
    ("ignored", "keys", "also_at_start"),
    [
        ("max_num_scheduled_tokens", {"chunk", *PACING_KEYS}, set(ORDER_KEYS)),
        ("max_num_active_reqs", {"max_num_seqs"}, set()),
        ("next_decode_eligible_step", set(ORDER_KEYS), set()),
    ],
)
def test_a_limit_that_vllm_ignores_fixes_its_keys_at_start_or_when_seen(
    cases, ignored, keys, also_at_start
):
    found = cases["disobeying"][ignored]
    fixed, notices = found["at start"]
    assert set(fixed) == {*ALWAYS_FIXED, *keys, *also_at_start}
    assert "failed the trial at start" in notices[0]
    fixed, fault, refusal = found["later"]
    assert set(fixed) == keys and found["served"] == 151
    assert "vLLM does not obey the policy" in fault and "is fixed: vLLM does not obey" in refusal


def test_vllms_own_prefill_hold_fixes_the_pacing_keys_and_is_named(cases):
    why_fixed, reasons, chunks = cases["prefill_hold"]
    assert why_fixed.keys() == {*ALWAYS_FIXED, *PACING_KEYS}
    assert "--enable-prefill-hold" in why_fixed["step_ms"]
    assert (reasons, chunks) == (["prefill_held"], [50] * 4)


def test_device_times_are_read_with_or_without_their_log_lines(cases):
    found, times = cases["device_times"], [1, 2, 3, 4, 5, None]
    assert (found["1"], found[""]) == (["device", times, 0], ["device", times, 5])
    assert found["untimed"] == ["host", 4, 0]
