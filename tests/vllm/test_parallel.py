"""Each way to spread vLLM out, with a pool small enough to preempt."""

import httpx
import pytest

from engine_bridge.protocol.events import StepEvent
from recipes.kinds.tuning.calibration import calibrate
from recipes.stored import StoredRun
from storage.history import History
from tests.contract import suite
from tests.contract.traffic import assert_steps_account_for, mixed_load
from tests.storage.made import record

EVEN_HEADS = """--hf-overrides '{"num_attention_heads": 8, "num_key_value_heads": 4}'"""
DRAFTS = """--speculative-config '{"method": "ngram", "num_speculative_tokens": 4}'"""
SET_UPS = {
    "tensor, drafts, sync": f"-tp 2 {EVEN_HEADS} {DRAFTS} --no-async-scheduling",
    "pipeline": "-pp 2",
    "data": "-dp 2",
}
KEY = "only-vllms-own"


@pytest.fixture(scope="module", params=SET_UPS)
def set_up(request):
    return request.param


@pytest.fixture(scope="module")
def engine(set_up, start_vllm):
    with start_vllm(SET_UPS[set_up], pool_tokens=1536, max_model_len=1024, api_key=KEY) as one:
        yield one


@pytest.mark.parametrize(
    "change",
    [
        {"decode_priority": "off"},
        {"prefill_schedule_interval": 3},
        {"prefill_compute_share": 0.5, "short_first": 3},
        {"decode_priority": "paced"},
    ],
    ids=lambda change: " ".join(map(str, change.values())),
)
def test_steps_add_up_through_preemptions(engine, set_up, change):
    engine.client.set_policy({"chunk": 96, "max_num_seqs": 12, "short_first": 0} | change)
    start = engine.status().last_seq
    usage = mixed_load(engine, longest_prompt=150, longest_output=260)
    events = engine.events(after=start)
    assert_steps_account_for(usage, events, 96, 12, pipelined=set_up == "pipeline")
    steps = [event for event in events if isinstance(event, StepEvent)]
    assert any(step.retracted for step in steps)
    assert any(step.accepted_tokens for step in steps) == ("drafts" in set_up)
    assert {step.replica for step in steps} == ({0, 1} if set_up == "data" else {0})
    assert any(step.decode_wait_ms for step in steps) == (set_up == "pipeline")


def test_calibrate_fits_vllms_drafts(engine, set_up, tmp_path):
    start = engine.status().last_seq
    engine.complete(max_tokens=90)
    engine.until(idle=True)  # which also fetches the last steps
    steps = engine.events(StepEvent, start)
    with History(tmp_path / "history.db") as history:
        fit = calibrate(StoredRun(history, record(history, steps)[0]))
    assert fit.draft_tokens == 4 * ("drafts" in set_up)
    assert ("draft_token_ms" in fit.cost) == ("drafts" in set_up)
    # The stand-in keeps two drafts of four, and 0.74 + 0.74**2 + 0.74**3 + 0.74**4 is 2.
    assert fit.cost.get("draft_acceptance", 0.74) == pytest.approx(0.74, abs=0.02)


def test_no_request_spans_a_switch_under_steady_load(engine):
    suite.test_no_request_spans_a_switch_under_steady_load(engine)
    status = engine.status()
    assert {replica.policy_version for replica in status.replicas} == {status.policy_version}


@pytest.mark.parametrize("route", ["GET /status", "GET /telemetry", "POST /policy", "POST /lease"])
def test_vllms_own_key_guards_our_routes(engine, route):
    method, path = route.split()
    assert httpx.request(method, engine.url + path, json={}, trust_env=False).status_code == 401
