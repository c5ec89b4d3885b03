import json
import lzma

import numpy as np
import pytest

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel, load_cost
from engine_bridge.step.timings import TimedGroup, Timings
from engine_bridge.step.work import StepWork
from recipes.kinds.tuning.calibration import calibrate
from recipes.kinds.tuning.checking import calibrate_and_check
from recipes.kinds.tuning.fitting import fit_steps
from recipes.load.schema import load_recipe
from recipes.reports.content.tuning import calibration_report, fit_notes
from recipes.stored import StoredRun
from storage.history import History
from tests.recipes.shortcuts import COST, closed, recipe, run, simulate
from tests.storage.made import boot, record
from tests.storage.test_launches import H100, recorded

EVERY_TERM = {
    "base_ms": 8.5,
    "decode_ms": 0.23,
    "decode_context_ms": 0.0013,
    "prefill_base_ms": 1.5,
    "prefill_token_ms": 0.62,
    "prefill_context_ms": 0.0004,
    "decode_knee": 8,
    "decode_knee_ms": 0.7,
    "gap_ms": 0.8,
    "transit_ms": 3.0,
    "kv_tokens": 50_000,
    "max_model_len": 4096,
}


def calibrated(folder, chosen, cost=None):
    if cost:
        (folder / "cost.json").write_text(json.dumps(cost))
    run(folder, chosen, simulate=str(folder / "cost.json") if cost else COST)
    with History(folder / "history.db") as history:
        return calibrate(StoredRun(history, "last"))


def test_the_bundled_recipe_recovers_every_term(tmp_path):
    fit = calibrated(tmp_path, load_recipe("calibration"), EVERY_TERM)
    assert fit.cost.pop("seen")["decodes"] >= 24
    assert fit.cost == pytest.approx(EVERY_TERM, rel=0.01)
    assert not fit.unidentified and fit.errors["all"].p90 < 0.001


def test_a_run_with_drafts_gives_their_cost_and_their_chance(tmp_path):
    drafts = {"draft_token_ms": 0.05, "draft_acceptance": 0.7, "draft_share": 0.6}
    cell = closed(
        prompt={"p10": 20, "p90": 900}, output={"p10": 50, "p90": 400}, concurrency=6, count=24
    )
    fit = calibrated(tmp_path, recipe(cell, engine={"draft_tokens": 5}), EVERY_TERM | drafts)
    assert {key: fit.cost[key] for key in drafts} == pytest.approx(drafts, rel=0.05)
    assert fit.draft_tokens == 5
    assert "give --draft-tokens 5" in str(calibration_report(fit))


def test_terms_that_are_absent_come_out_as_zero(tmp_path):
    cost = calibrated(tmp_path, load_recipe("calibration")).cost
    terms = {name: value for name, value in cost.items() if value and name.endswith("_ms")}
    assert terms == pytest.approx(
        {"base_ms": 10.7, "decode_ms": 0.27, "prefill_base_ms": 3.5, "prefill_token_ms": 0.0613}
    )


def test_prompts_of_one_size_cannot_tell_the_prefill_terms_apart(tmp_path):
    cell = closed(prompt=1024, output={"p10": 8, "p90": 40}, concurrency=4, count=12)
    fit = calibrated(tmp_path, recipe(cell))
    assert fit.unidentified.keys() >= {"prefill_base_ms", "prefill_context_ms"}
    assert "prefill_token_ms" in fit.unidentified["prefill_base_ms"]
    assert fit.cost["prefill_token_ms"] == pytest.approx(0.0613 + 3.5 / 1024, rel=1e-3)
    assert fit.cost["decode_ms"] == pytest.approx(0.27)


def test_a_run_with_no_decodes_says_so(tmp_path):
    fit = calibrated(tmp_path, recipe(closed(prompt={"p10": 20, "p90": 900}, output=1, count=20)))
    assert fit.unidentified["decode_ms"] == "no step had decodes"
    assert "gap_ms" in fit.unidentified


def test_too_few_steps_are_refused(tmp_path):
    with pytest.raises(BadInput, match=r"has 8 timed steps.*run calibration"):
        calibrated(tmp_path, recipe(closed(output=4, count=2)))


def noisy_steps(slow_share):
    chance = np.random.default_rng(0)
    decodes = chance.integers(1, 17, 3000)
    tokens = chance.integers(8, 1024, 3000) * (chance.random(3000) < 0.1)
    times = (10 + 0.5 * tokens + 0.3 * decodes + 4 * (tokens > 0)) * chance.normal(1, 0.05, 3000)
    times *= np.where(chance.random(3000) < slow_share, 10, 1)
    steps = [StepWork(int(n), 0, 1, int(size)) for n, size in zip(decodes, tokens, strict=True)]
    return Timings.of([TimedGroup((work,), ms) for work, ms in zip(steps, times, strict=True)])


def test_pauses_do_not_bend_the_fit_and_do_show_in_its_error():
    calm, paused = fit_steps(noisy_steps(0)), fit_steps(noisy_steps(0.03))
    for term, value in {"base_ms": 10, "prefill_token_ms": 0.5, "decode_ms": 0.3}.items():
        assert getattr(paused.curve, term) == pytest.approx(value, rel=0.08)
    assert calm.errors["all"].median == pytest.approx(0.05 * 0.6745, rel=0.1)
    assert abs(calm.errors["all"].total) < 0.01 and paused.errors["all"].total < -0.1


def test_with_transit_the_first_of_a_burst_takes_a_step_alone():
    cell = closed(prompt=100, output={"min": 1, "max": 30}, concurrency=2, count=2)
    at_once, delayed = (simulate(cell, cost={"transit_ms": ms}).trials[0].metrics for ms in (0, 2))
    alone, beside_a_decode = 14.2 + 6.13, 14.2 + 0.27 + 6.13
    assert at_once["ttft_max_ms"] == pytest.approx(14.2 + 2 * 6.13)
    assert delayed["ttft_max_ms"] == pytest.approx(2 + alone + beside_a_decode)
    assert delayed["send_delay_max_ms"] < 1e-3


def test_a_gpus_floors_and_intake_come_back_from_a_simulation_of_it(tmp_path):
    real = load_cost("h100-hybrid")
    prompts = {"min": 16, "p30": 200, "p70": 1500, "max": 8000}
    cell = {"kind": "rate", "qps": 2, "count": 150, "prompt_tokens": prompts, "output_tokens": 60}
    chosen = recipe(cell, policy={"overlap": True, "chunk": 8192})
    fitted = CostModel.parse(calibrated(tmp_path, chosen, real.model_dump()).cost)
    assert dict(fitted.launch_ms) == pytest.approx(dict(real.launch_ms), rel=0.03)
    assert fitted.intake_ms == pytest.approx(real.intake_ms, rel=0.05)
    assert fitted.transit_ms == pytest.approx(real.transit_ms)


def step_times(history, name, **how):
    source = boot(name, policy=Policy(overlap=True).model_dump())
    run_id, _ = record(history, recorded(name), source=source)
    cost = CostModel.parse(calibrate(StoredRun(history, run_id), **how).cost)
    return [cost.step_ms(StepWork(16, 16_000).with_prompt(0, n)) for n in (0, 200, 1100, 4096)]


def test_a_real_hybrids_floors_are_found_in_its_host_times(history):
    # Medians of the whole recording, from steps of one size in a row; 4,096 is by another fit.
    assert step_times(history, "hybrid") == pytest.approx([7.3, 39, 63, 110], rel=0.15)


def test_real_host_times_give_the_costs_that_device_times_do(history):
    host = step_times(history, "dense-device-timed")
    with History(history.path.with_name("other.db")) as other:
        device = step_times(other, "dense-device-timed", device_times=True)
    # The device does not time the host's work between two launches, about 3 ms of 44.
    assert host == pytest.approx(device, rel=0.12) and host != device


def test_a_report_states_the_error_of_prompt_steps_and_of_latencies(history):
    with lzma.open(H100 / "dense-inject.v2.db.xz") as packed:
        (path := history.path.with_name("inject.db")).write_bytes(packed.read())
    with History(path) as inject:
        status = StoredRun(inject, 1).boots.popitem()[1].status
    source = boot(policy=status.policy, status=status)
    run_id, _ = record(history, recorded("hybrid"), source=source)
    fit = calibrate_and_check(StoredRun(history, run_id))
    assert fit.error == fit.errors["prompt"] and fit.error.median > 3 * fit.errors["all"].median
    assert fit.latencies.requests > 30 and max(map(abs, fit.latencies.errors.values())) < 0.25
    assert "on held-out prompt steps" in fit_notes(fit)[0] and "TTFT p99" in fit_notes(fit)[0]
    assert "extrapolated" in str(calibration_report(fit))


def test_each_other_stream_makes_a_requests_tokens_later_and_no_further_apart():
    cell = closed(prompt=100, output=20, concurrency=3, count=3)
    usual, later = (
        simulate(cell, cost={"transit_stream_ms": ms}).trials[0].metrics for ms in (0, 2)
    )
    for metric, added_ms in (("ttft_max_ms", 4), ("e2e_max_ms", 4), ("itl_max_ms", 0)):
        assert later[metric] == pytest.approx(usual[metric] + added_ms)
