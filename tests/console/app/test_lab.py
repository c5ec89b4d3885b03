"""Experiments started from the console."""

import json
from pathlib import Path

import pytest

from engine_bridge.client import EngineClient
from engine_bridge.simulator.cost import load_cost
from recipes.kinds.recipe import run_recipe
from recipes.runner.testbed import RunConfig
from storage.history import History
from tests.recipes.shortcuts import COST, closed, recipe

RECIPE = """
repeats = {repeats}
warmup = false
[arms.big]
chunk = 1024
[arms.small]
chunk = 128
[[cells]]
name = "inject"
kind = "inject"
background = 2
background_prompt_tokens = 16
background_output_tokens = 2000
after_tokens = 2
prompt_tokens = 1024
output_tokens = 1
[[criteria]]
metric = "stall_max_ms"
expect = "better"
"""


@pytest.fixture(scope="module")
def engine(start_module_engine):
    return EngineClient(start_module_engine(chunk=512))


async def choose_file(operator, repeats):
    Path("my recipe.toml").write_text(RECIPE.format(repeats=repeats))
    await operator.sees(r"recipe file[\s\S]*acceptance")
    await operator.press("j", "j", "enter")
    await operator.answer("missing.toml")
    await operator.press("enter", then="✗ .*missing.toml")
    await operator.answer("'my recipe.toml'")
    await operator.press("enter")


async def test_a_recipe_ends_in_its_verdict_charts_and_the_policy_form(console, engine):
    async with console(engine.url) as operator:
        await operator.sees("● LIVE")
        await operator.press("5", "s", then="runs on the simulator")
        await choose_file(operator, repeats=1)
        await operator.sees(r"A trade-off: with arm small[\s\S]*Verdict \(simulated\): PASS")
        pages = "\n".join(
            strip.text for strip in operator.app.screen.query_one("ReportPages").shown.strips
        )
        for part in (
            "Change against",
            "●",
            "Time to first token",
            "•\u00a0small",
            "stalls by shape",
        ):
            assert part in pages
        await operator.press("n", then=r"SQL.*\n Deciding metrics")
        await operator.press("u", then=r"chunk  512 → 128")
    assert engine.policy().config["chunk"] == 512


async def test_an_unsettled_run_runs_on_from_its_report(console, engine, db, tmp_path):
    (cost := tmp_path / "noisy.json").write_text(
        json.dumps(load_cost(COST).model_dump() | {"noise": 0.01})
    )
    chosen = recipe(closed(prompt=256), arms={"a": {"chunk": 32}, "b": {}}, repeats=1)
    with History(db) as history:
        run_recipe(chosen, history, RunConfig(simulate=str(cost)))
    async with console(engine.url) as operator:
        await operator.press("6", then="recipe")
        await operator.press("end", "enter", then=r"Rerun with about 4 repeats[\s\S]*r run on")
        await operator.press("r", then="runs on to 8 repeats")
        await operator.press("enter", then="Apply arm b")


async def test_progress_partial_results_and_a_safe_cancel(console, engine, db):
    async with console(engine.url) as operator:
        await operator.sees("● LIVE")
        await operator.press("5")
        await choose_file(operator, repeats=500)
        await operator.sees(r"/1000 trials  about .* left[\s\S]*inject +big .*tok/s.*\n.*small")
        await operator.press("1", "d", then="would spoil the experiment")
        await operator.press("5", "x", then=r"Cancelled. `stepdeck run --resume \d")
        run_id = operator.workspace.experiment.run_id
    assert engine.policy().config["chunk"] == 512
    with History(db) as history:
        assert history.runs.get(run_id).state == "interrupted"
        assert len(history.trials.of(run_id)) >= 2


async def test_quitting_cancels_the_experiment_and_restores_the_policy(console, engine):
    async with console(engine.url) as operator:
        await operator.sees("● LIVE")
        await operator.press("5")
        await choose_file(operator, repeats=500)
        await operator.sees(r"[1-9]/1000 trials")
    status = engine.status()
    assert (status.policy["chunk"], status.lease) == (512, None)


async def test_a_quick_ab_checks_its_change_and_starts_from_the_engines_policy(console, engine, db):
    async with console(engine.url) as operator:
        await operator.sees("● LIVE")
        await operator.press("5", "s", "enter")
        for change, complaint in (("chunks=1", "did you mean 'chunk'"), ("chunk=512", "in force")):
            await operator.answer(change)
            await operator.sees(complaint)
        await operator.answer("chunk=64 --recipe nope")
        await operator.press("enter", then="✗ no such file, and unknown bundled recipe")
        await operator.press("escape", "enter")
        await operator.answer("chunk=64")
        await operator.press("enter", then=r"Run \d: ab chunk=64")
        run_id = operator.workspace.experiment.run_id
    with History(db) as history:
        assert {trial.policy["chunk"] for trial in history.trials.of(run_id)} == {512, 64}


async def test_what_if_on_the_traffic_just_recorded(console, engine, clients):
    with clients.decoding(engine.url, "stream"):
        for size in (200, 900, 1500, 400):
            clients.complete(engine.url, f"p{size}", prompt=size, tokens=8)
    async with console(engine.url) as operator:
        await operator.until(lambda: (state := operator.workspace.recording) and state.run_id)
        await operator.press("5", "s", "6", then=r"▸ +1 .*live")
        await operator.press("w", then="most goodput with TTFT p99")
        await operator.answer("most luck")
        await operator.sees("cannot read the goal")
        await operator.answer("lowest ITL max")
        await operator.press("enter")
        experiment = await operator.until(lambda: operator.workspace.experiment)
        await operator.until(lambda: not experiment.job.running)
        assert experiment.tuning, experiment.job.complaint
        await operator.sees(r"lowest ITL max[\s\S]*policy set")
        await operator.press("u", then=r"Before you apply[\s\S]* → ")


async def test_capacity_opens_its_curves(console, engine, tmp_path):
    rows = "timestamp_s,input_tokens,output_tokens\n0,900,2\n0.1,900,2\n0.3,900,2"
    (trace := tmp_path / "trace.csv").write_text(rows)
    async with console(engine.url) as operator:
        await operator.sees("● LIVE")
        await operator.press("5", "s", *["down"] * 4, "enter", then="TTFT p99 under 2 s")
        await operator.answer(str(trace))
        await operator.press("enter", then=r"fits on one replica[\s\S]*TTFT p99 against req/s")
