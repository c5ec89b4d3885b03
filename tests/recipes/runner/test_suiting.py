"""Loads that suit the engine: the default ones of `ab` and `tune`, and `calibration`."""

import json
from itertools import product

import pytest

from benchmarks.gpu.models import CONFIGS
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel, load_cost
from engine_bridge.step.work import StepWork
from recipes.kinds.tuning.calibration import calibrate
from recipes.kinds.tuning.traffic import load_traffic
from recipes.kinds.tuning.tuner import TuneOptions, tune
from recipes.load.schema import load_recipe
from recipes.load.schema.loading import default_load
from recipes.runner.progress import ProgressReporter
from recipes.runner.suiting import adapted
from recipes.runner.testbed import EngineLimits, RunConfig
from recipes.runner.virtual_testbed import VirtualTestbed
from recipes.stored import StoredRun
from storage.history import History
from tests.recipes.mock_server import mock_server
from tests.recipes.shortcuts import COST, closed, recipe, run

SLOW = {"base_ms": 8, "decode_ms": 1, "prefill_base_ms": 1, "prefill_token_ms": 0.6}


def on(chosen, cost=None, identity=None, **options):
    costs = load_cost(COST).model_copy(update=cost or {})
    testbed = VirtualTestbed(costs, EngineOptions(**options), Policy())
    vars(testbed.identity).update(identity or {})
    return adapted(chosen, testbed, ProgressReporter())


@pytest.mark.parametrize("name", ["everyday", "mixed"])
@pytest.mark.parametrize(
    ("cost", "identity", "twin", "reason"),
    [
        ({}, {}, "-gpu", "a GPU, as the engine took a lone prompt at 13,3"),
        (SLOW, {}, "", "a CPU, as the engine took a lone prompt at 1,6"),
        ({}, {"device": "cpu"}, "", "a CPU, as the engine runs on one"),
        ({}, {"device": "cpu", "traits": {"engine": "vllm"}}, "-gpu", "took a lone prompt"),
        (SLOW, {"device": "cuda"}, "-gpu", "a GPU, as the engine runs on cuda"),
        (SLOW, {"device": "cuda:0", "versions": {"kernels": "reference"}}, "", "a CPU, as"),
    ],
    ids=["fast costs", "slow costs", "a CPU", "a fast vLLM", "a GPU", "a GPU's slow path"],
)
def test_the_default_load_goes_by_device_or_else_by_speed(name, cost, identity, twin, reason):
    chosen, [note] = on(default_load(name), cost, identity)
    assert chosen.cells == load_recipe(name + twin).cells and not chosen.depends_on_engine
    assert reason in note


def test_a_small_engine_gets_a_load_that_runs_and_is_told_so(tmp_path):
    flags = {"max_model_len": 2048, "kv_tokens": 3000}
    chosen = default_load("everyday").against({"max_num_seqs": 4})
    result = run(tmp_path, chosen, simulate=COST, flags=flags)
    assert [trial.problems for trial in result.trials] == [[]] * 4
    assert any("long-prompt has" in note and "background 3" in note for note in result.notes)
    with History(tmp_path / "history.db") as history:
        assert not StoredRun(history, "last").recipe.depends_on_engine  # so a resume is the same


def test_each_replica_gets_a_cards_load():
    (steady, long_prompt) = on(default_load("everyday"), replicas=3)[0].cells
    assert (steady.concurrency, long_prompt.background, long_prompt.count) == (192, 24, 1)


def test_calibration_keeps_within_what_a_vllm_can_switch():
    room = EngineLimits(
        max_chunk=2048, max_seats=128, pool_tokens=10**6, replicas=1, fixed_keys=["overlap"]
    )
    chosen, _ = on(load_recipe("calibration"), identity={"room": room})
    assert "overlap" not in chosen.policy
    large = [cell.policy["chunk"] for cell in chosen.cells if "large-steps" in cell.name]
    assert large == [1016, 2040, 2048]
    assert max(cell.policy.get("max_num_seqs", 0) for cell in chosen.cells) == 128


@pytest.mark.parametrize("name", ["h100-dense", "h100-experts", "h100-hybrid"])
def test_calibration_recovers_a_gpus_prompt_steps(tmp_path, name):
    result = run(tmp_path, load_recipe("calibration"), simulate=name)
    assert all(trial.valid for trial in result.trials)
    with History(tmp_path / "history.db") as history:
        fitted = CostModel.parse(calibrate(StoredRun(history, "last")).cost).curve()
    true, sizes = load_cost(name).curve(), (16, 100, 200, 300, 450, 600, 1000, 2000, 4096, 8192)
    for decodes, start, tokens in product((0, 8, 64, 256), (0, 16_000), sizes):
        step = StepWork(decodes, 1000 * decodes).with_prompt(start, tokens)
        assert fitted.step_ms(step) == pytest.approx(true.step_ms(step), rel=0.03), step


def test_calibration_adds_nothing_for_a_cpu():
    chosen, _ = on(whole := load_recipe("calibration"), SLOW)
    assert chosen.cells == [cell for cell in whole.cells if not cell.name.startswith("gpu-")]


def test_a_recipe_with_no_cell_for_the_engine_is_refused():
    with pytest.raises(BadInput, match="no cell of recipe is for a CPU"):
        on(recipe(closed(only_on="GPU")), SLOW)
    with pytest.raises(BadInput, match="2 cells are named 'closed'"):
        recipe(closed(only_on="gpu"), closed())


def test_a_running_engine_is_measured_and_left_as_it_was(tmp_path, start_engine, fast_cost):
    url = start_engine(simulate=fast_cost, chunk=64)
    chosen = recipe(closed(name="small", only_on="cpu"), closed(name="large", only_on="gpu"))
    result = run(tmp_path, chosen, url=url)
    [trial] = result.trials
    [note] = [note for note in result.notes if "lone prompt" in note]
    assert ("for a GPU" in note) == (trial.cell == "large") and trial.policy["chunk"] == 64


def test_another_server_that_cannot_be_measured_gets_the_light_load(tmp_path):
    chosen = recipe(closed(name="small", only_on="cpu"), closed(name="large", only_on="gpu"))
    with mock_server(lambda _: (503, "down"), status=lambda _: (503, "down")) as server:
        result = run(tmp_path, chosen, url=server.url)
    assert result.cells == ["small"] and any("not be measured" in note for note in result.notes)


def test_another_server_that_states_no_context_gets_short_prompts(tmp_path):
    with mock_server() as server:
        run(tmp_path, recipe(closed(16_000, 1, 1), fit_to_engine=True), url=server.url)
    assert 4000 < len(server.bodies()[-1]["prompt"]) < 4096


def test_a_bare_tune_of_a_gpu_starts_from_its_defaults(tmp_path):
    (model := tmp_path / "config.json").write_text(json.dumps(CONFIGS["llama-3.1-8b"]))
    config = RunConfig(simulate="h100", engine=EngineOptions(simulate="h100", model=str(model)))
    with History(tmp_path / "history.db") as history:
        tuning = tune(load_traffic(None, history), history, config, TuneOptions(prove=False))
    assert (tuning.policy["chunk"], tuning.policy["max_num_seqs"]) == (8192, 1024)
    assert any("the one for a GPU" in note for note in tuning.notes)
    assert [limit.value for limit in tuning.goal.limits] == [2000, 100]
