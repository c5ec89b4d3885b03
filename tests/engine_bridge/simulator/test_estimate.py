import json

import pytest

from benchmarks import estimates
from benchmarks.gpu.models import CONFIGS
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.gpus import GPUS
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel, load_cost
from engine_bridge.simulator.estimate import simulated_cost
from engine_bridge.simulator.native_estimate import H200_SLOWDOWNS, KNOWN_ERROR
from engine_bridge.step.work import StepWork
from tests.recipes.shortcuts import closed, recipe, run, trial_of


@pytest.fixture
def config(tmp_path):
    def written(name, **changes):
        (path := tmp_path / f"{name}.json").write_text(json.dumps(CONFIGS[name] | changes))
        return str(path)

    return written


def cost_of(gpu, model, **options):
    return simulated_cost(EngineOptions(simulate=gpu, model=model, **options), Policy())


def test_what_was_fitted_to_the_h200_predicts_the_h100():
    assert estimates.fit() == H200_SLOWDOWNS
    for model in estimates.HELD_OUT:
        errors = estimates.speed_errors(model, "h100")
        assert len(errors) == 5 and max(map(abs, errors.values())) <= KNOWN_ERROR


@pytest.mark.parametrize("gpu", GPUS)
def test_each_card_holds_the_weights_and_the_pool_and_says_how_sure_it_is(gpu, config):
    cost = cost_of(gpu.upper(), config("llama-3.1-8b"))
    estimate, weights = cost.estimate, 16.06e9
    used = weights + estimate.blocks * estimate.layout.block_bytes
    assert 0.75 < used / (GPUS[gpu].memory_gib * 2**30) < 0.9
    assert cost.base_ms > 1000 * 15e9 / GPUS[gpu].bytes_per_s
    checked = gpu in ("h100", "h200")
    assert estimate.device == f"{gpu} (estimate, {'±20%' if checked else 'unchecked'})"
    assert ("for this card the error may be larger" in estimate.notices[0]) != checked
    assert CostModel.parse(json.loads(cost.model_dump_json())) == cost


def test_a_window_layer_costs_no_more_beyond_its_window(config):
    cost = cost_of("h100", config("gemma-3-4b"))
    short, full, long = (cost.step_ms(StepWork(1, context)) for context in (0, 1024, 2048))
    assert (long - full) / (full - short) == pytest.approx(5 / 34)


def test_a_model_that_does_not_fit_is_refused_with_the_sizes(config):
    with pytest.raises(
        BadInput, match=r"28\.0 GiB of bfloat16 weights .* 23\.5 GiB free on rtx4090"
    ):
        cost_of("rtx4090", config("llama-3.1-8b", num_hidden_layers=64), target="stepdeck")


def test_a_model_goes_with_a_gpu_and_with_no_other_cost_model(tmp_path, monkeypatch):
    saved = EngineOptions(model="m", dtype="float16")
    estimated = saved.merged({"simulate": "h100"})
    assert estimated.model_fields_set == {"model", "simulate"}
    assert estimated.merged({"model": "n"}).simulate == "h100"
    assert estimated.merged({"simulate": "rtx5090-qwen35"}).model_fields_set == {"simulate"}
    with pytest.raises(BadInput, match="to estimate it, simulate one of a100, h100"):
        EngineOptions.parse({"simulate": "rtx5090-qwen35", "model": "m"})
    with pytest.raises(BadInput, match="give --simulate h100 --model"):
        load_cost("h100")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "h100").write_text(load_cost("rtx5090-qwen35").model_dump_json())
    assert simulated_cost(EngineOptions(simulate="h100"), Policy()).base_ms == 10.7
    with pytest.raises(BadInput, match="h100 is a file here"):
        cost_of("h100", "m")


def test_a_run_takes_each_arms_model_with_its_own_layout(tmp_path, config):
    arms = {name: {"engine": {"model": config(name)}} for name in estimates.HELD_OUT}
    as_measured = recipe(closed(512, 80, 1), arms=arms, policy={"overlap": False})
    result = run(tmp_path, as_measured, simulate="h100")
    assert result.simulated and result.device == "h100 (estimate, ±20%)"
    assert sum(note.startswith("an estimate for") for note in result.notes) == 2
    for name, measured in zip(arms, (157, 258), strict=True):
        metrics = trial_of(result, name).metrics
        assert 1000 / metrics["tpot_p50_ms"] == pytest.approx(measured, rel=0.05)
