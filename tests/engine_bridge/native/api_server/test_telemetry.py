import asyncio

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from engine_bridge.control.ring import RING_EVENTS, Ring
from engine_bridge.protocol.events import PolicyEvent, StepEvent, TelemetryPage
from engine_bridge.support.hash_key import HashKey
from tests.contract.traffic import assert_a_slow_step_shows_while_it_runs
from tests.engine_bridge.calls import Caller, eventually


async def read(ring, after, limit, wait):
    return msgspec.json.decode(await ring.read(after, limit, wait), type=TelemetryPage)


def made(count):
    return [PolicyEvent(time=0, before={}, after={}, policy_version=0) for _ in range(count)]


@pytest.mark.parametrize(
    ("after", "limit", "seqs", "following", "dropped"),
    [
        (0, 9, [7, 8, 9, 10], 10, 6),
        (5, 2, [7, 8], 8, 1),
        (7, 1, [8], 8, 0),
        (8, 9, [9, 10], 10, 0),
        (9, 9, [10], 10, 0),
        (10, 9, [], 10, 0),
        (99, 9, [], 10, 0),
    ],
)
async def test_a_ring_tells_what_it_has_dropped(after, limit, seqs, following, dropped):
    ring = Ring("boot", HashKey(), block_events=3, blocks=1)
    ring.extend(made(10))
    page = await read(ring, after, limit, wait=0)
    assert ([e.seq for e in page.events], page.next, page.dropped) == (seqs, following, dropped)
    assert RING_EVENTS >= 100_000


async def test_every_waiting_reader_wakes():
    ring = Ring("boot", HashKey())
    readers = [asyncio.create_task(read(ring, 0, 9, wait=600)) for _ in range(3)]
    await asyncio.sleep(0)
    ring.extend(made(2))
    assert [page.next for page in await asyncio.gather(*readers)] == [2, 2, 2]


def test_metrics_count_what_happened(start_engine, fast_cost):
    engine = Caller(start_engine(simulate=fast_cost, prefill_compute_share="auto"))
    engine.complete([1] * 40, max_tokens=5)
    engine.complete([1] * 40, max_tokens=5, stop_after=3)
    engine.complete(max_tokens=10**6)

    def scrape():
        return {
            (sample.name, sample.labels.get("finished_reason") or sample.labels.get("class")): (
                sample.value
            )
            for family in text_string_to_metric_families(engine.get("/metrics").text)
            for sample in family.samples
        }

    values = scrape()
    expected = {
        "vllm:prompt_tokens_total": 80,
        "vllm:generation_tokens_total": 8,
        "vllm:prefix_cache_queries_total": 80,
        "vllm:prefix_cache_hits_total": 39,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 6,
        "vllm:inter_token_latency_seconds_bucket": 6,
        "vllm:request_generation_tokens_sum": 8,
        "vllm:request_queue_time_seconds_count": 2,
        "vllm:request_max_num_generation_tokens_sum": 8,
        "vllm:iteration_tokens_total_count": 8,
        "vllm:num_requests_running": 0,
        "vllm:kv_cache_usage_perc": 0,
        "stepdeck:requests_rejected_total": 1,
        "stepdeck:prefill_compute_share": 0.4,
        "stepdeck:prefill_backlog_tokens": 0,
    }
    assert {name: values[name, None] for name in expected} == expected
    assert values["vllm:request_success_total", "stop"] == 1
    decode_ms = sum(s.duration_ms for s in engine.events(StepEvent) if s.step_class == "decode")
    assert values["stepdeck:compute_seconds_total", "decode"] == pytest.approx(decode_ms / 1000)
    engine.complete([[1], [2]], n=3, max_tokens=1)
    groups = {
        "vllm:request_params_n_sum": 2 + 6,
        "vllm:request_max_num_generation_tokens_count": 2 + 2,
        "vllm:request_max_num_generation_tokens_sum": 8 + 2,
        "vllm:request_time_per_output_token_seconds_count": 2 + 6,
    }
    values = scrape()
    assert {name: values[name, None] for name in groups} == groups
    with engine.open():
        status = engine.until(running=1)
        engine.complete([2] * 4000)
        values = scrape()
    assert (
        values["vllm:kv_cache_usage_perc", None] == status.kv_used_blocks / status.kv_total_blocks
    )
    assert values["stepdeck:compute_seconds_total", "stall"] > 0
    assert min(values[f"stepdeck:{kind}_pressure", None] for kind in ("decode", "prefill")) >= 1


def test_a_user_that_is_no_text_is_recorded_as_its_json(engine):
    start = engine.status().last_seq
    assert engine.complete(user=17).status_code == 200
    assert eventually(lambda: engine.endings(start))[0].user == "17"


def test_the_status_tells_of_a_step_in_progress(start_engine):
    engine = Caller(start_engine(chunk=16_000))
    assert_a_slow_step_shows_while_it_runs(engine, [5] * 16_000)
