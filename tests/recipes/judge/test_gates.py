import pytest

from engine_bridge.telemetry.metrics import METRICS
from recipes.judge.observation import Observation
from recipes.judge.trial import measure
from recipes.load.workloads.calls import Call
from recipes.load.workloads.prompts import Filler, RequestSpec
from tests.recipes.shortcuts import closed, gates, inject, rate, recipe, simulate

CELLS = {
    "a light load": (rate(2, 16, 1024, 32), True, []),
    "a load beyond the engine": (rate(50, 64, 1024, 32), True, ["saturation"]),
    "a batch slot to spare": (inject(4, 2048, policy={"max_num_seqs": 5}), True, []),
    "no batch slot to spare": (
        inject(4, 2048, background_output_tokens=32, policy={"max_num_seqs": 4}),
        False,
        ["starvation", "no true overlap"],
    ),
    "a background that ends too soon": (
        inject(4, 2048, background_output_tokens=32, qps=1, count=2),
        False,
        ["no true overlap"],
    ),
    "a prompt beyond the context": (closed(prompt=200_000), False, ["unsupported", "no result"]),
    "too little time": (closed(output=100, timeout_s=0.1), False, ["timeout", "no result"]),
}


@pytest.mark.parametrize(("cell", "valid", "found"), CELLS.values(), ids=CELLS)
def test_gates(cell, valid, found):
    [trial] = simulate(cell).trials
    assert (trial.valid, gates(trial)) == (valid, found)
    assert list(trial.metrics) == list(METRICS)


def test_a_prompt_that_finds_no_memory_starves_too():
    cell = inject(2, 512, background_prompt_tokens=16, background_output_tokens=400)
    [trial] = simulate(cell, cost={"kv_tokens": 1024}).trials
    assert gates(trial) == ["starvation", "no true overlap"]


def test_goodput_counts_a_slow_or_refused_request_as_a_miss():
    cell = closed(1024, 1, 4, concurrency=4, slo={"ttft_ms": 200})
    [queued] = simulate(cell).trials
    assert queued.metrics["goodput_share"] == 0.5  # each prompt takes 77 ms
    assert queued.metrics["goodput_per_s"] == pytest.approx(2 / queued.metrics["duration_s"])
    cell |= {"prompt_tokens": {"p70": 8, "p80": 4000}}
    [refused] = simulate(cell, cost={"max_model_len": 1024}).trials
    assert (refused.metrics["unsupported"], refused.metrics["goodput_share"]) == (1, 0.75)


def observed(late_s=0.0, ttft_s=0.01, **keys):
    call = Call(
        0, 0, RequestSpec((Filler((0,), 1),), 1, 1), "load", 0, 0, sent=late_s, output_tokens=1
    )
    call.chunk_times.append(late_s + ttft_s)
    call.end(late_s + ttft_s, "completed")
    observed = Observation(cell=recipe(closed()).cells[0], calls=[call], **keys)
    trial = measure(observed, arm="a", repeat=0, seed=0)
    return trial.valid, gates(trial)


def test_a_late_generator_is_flagged_and_invalid_once_it_makes_the_latency():
    assert observed(late_s=0.005) == (True, [])
    assert observed(late_s=0.1, ttft_s=2) == (True, ["load generator"])
    assert observed(late_s=0.1) == (False, ["load generator"])


def test_lost_telemetry_invalidates():
    assert observed(dropped_events=3) == (False, ["telemetry gap"])
