"""What a report says first, and statements that it must not make."""

import json
import re

import pytest

from engine_bridge.simulator.cost import load_cost
from recipes.judge.explanations import _accounts
from recipes.kinds.recipe import resume_run
from recipes.load.schema import load_recipe
from recipes.reports.content.results import result_report
from recipes.reports.content.runs import actionable_report
from recipes.reports.document import Plot, StackedBars
from recipes.reports.render.markdown import render_markdown
from recipes.reports.render.page import render_html
from recipes.results.notes import from_plain, to_plain
from recipes.results.runs import AccountRow, ClassTime, Explanation, Trial
from recipes.runner.simulation import Simulation
from recipes.runner.testbed import RunConfig
from recipes.stored import StoredRun
from storage.db.upgrades import count_replicas
from storage.history import History
from tests.recipes.reports.screen import terminal
from tests.recipes.shortcuts import COST, closed, compared, inject, rate, recipe, run, simulate

PIECES = {"whole": {}, "pieces": {"chunk": 128}}


def cost_file(folder, **changes):
    (path := folder / "cost.json").write_text(
        json.dumps(load_cost(COST).model_dump() | {"kv_tokens": 4096} | changes)
    )
    return str(path)


def test_every_form_opens_with_the_answer_and_markdown_folds_the_rest():
    result = simulate(inject(2, 1024), closed(name="sizes", prompt=[64, 96, 128]), arms=PIECES)
    report, answer = result_report(result), result.advice["pieces"].text
    assert answer.startswith("A trade-off")
    for text in (terminal(report, 400), render_markdown(report), render_html(report)):
        assert text.index(answer) < text.index("Deciding metrics")
    opened, _, folded = render_markdown(report).partition("<details>")
    assert len(opened) < 1000 and "stalls by shape" in folded


def test_noise_is_called_neither_better_nor_worse_nor_marked():
    arms, cost = {"a": {}, "b": {}}, {"noise": 0.05, "kv_tokens": 64}
    result = simulate(closed(), arms=arms, cost=cost, seed=30)
    assert compared(result, "e2e_p50_ms").outcome == "better"  # by luck
    text = terminal(result_report(result), detail=True)
    assert not re.search(r"better|worse|inconclusive|\?| rose | fell ", text), text


def test_a_finished_run_runs_on_with_its_trials_until_it_is_settled(tmp_path):
    chosen, cost = recipe(closed(), arms={"a": {}, "b": {}}), cost_file(tmp_path, noise=0.02)
    first = run(tmp_path, chosen, simulate=cost)
    assert (first.advice["b"].action, first.run_on_repeats) == ("rerun", 8)
    assert "stepdeck run --resume 1 --until-settled" in terminal(result_report(first))
    with History(tmp_path / "history.db") as history:
        assert actionable_report(history, 1).unsettled == (1, 8, None)
        assert len(resume_run(1, history, RunConfig()).trials) == 8
        settled = resume_run(1, history, RunConfig(until_settled=True))
        assert StoredRun(history, 1).result().advice == settled.advice
    assert (settled.advice["b"].action, settled.run_on_repeats) == ("keep", None)
    assert len(settled.trials) // 2 in (8, 12, 20, 32) and settled.trials[:4] == first.trials[:4]
    assert run(tmp_path, chosen, simulate=cost, until_settled=True).advice == settled.advice


def test_the_prose_and_the_table_leave_the_same_time_unexplained():
    def row(step_class, change_ms):
        times = {"baseline": ClassTime(1, 100), "value": ClassTime(1, 100 + change_ms)}
        return AccountRow(step_class=step_class, change_ms=change_ms, **times)

    rows = [row("stall", 600), row("decode", 20)]  # the second is too small for the prose
    why = Explanation(
        cell="a", arm="b", sentences=[], accounting=rows, wall_change_ms=270, unexplained_ms=-350
    )
    assert "an unexplained -350 ms" in next(_accounts(why, 6000, 1))


def test_wall_time_is_not_summed_over_replicas(tmp_path):
    arms = {"one": {}, "two": {"engine": {"replicas": 2}}}
    result = run(tmp_path, recipe(rate(40, 40, output=8), arms=arms), simulate=COST)
    duration, [why] = compared(result, "duration_s"), result.explanations
    assert why.wall_change_ms == pytest.approx(1000 * (duration.value - duration.baseline))
    explained = sum(row.change_ms for row in why.accounting) + why.unexplained_ms
    assert explained == pytest.approx(why.wall_change_ms)
    blocks = [block for section in result_report(result).sections for block in section.blocks]
    [bars] = [block.bars for block in blocks if isinstance(block, StackedBars)]
    assert sum(bars["two"]) == pytest.approx(1000 * duration.value)
    released = to_plain(two := result.trials[1])
    released["profile"]["wall_ms"] *= released["profile"].pop("replicas")
    count_replicas(released)
    assert from_plain(released, Trial).profile == two.profile


def test_fewer_steps_are_better_only_for_those_who_ask():
    def outcomes(**keys):
        result = simulate(closed(prompt=512), arms=dict(reversed(PIECES.items())), **keys)
        return [compared(result, name).outcome for name in ("steps", "prefill_steps")], result

    assert outcomes()[0] == ["inconclusive"] * 2
    found, result = outcomes(criteria=[{"metric": "steps", "expect": "better"}])
    assert (found, result.verdict) == (["better", "inconclusive"], "pass")


def test_each_saturated_arm_is_told_with_its_own_figures():
    arms = {"one": {"max_num_seqs": 1}, "two": {"max_num_seqs": 2}, "many": {}}
    result = simulate(rate(40, 24, output=16), arms=arms)
    text = terminal(result_report(result), 400)
    told = dict(re.findall(r"rate \((.*)\): (saturation.*\S)", text))
    assert told == {trial.arm: trial.problems[0] for trial in result.trials if trial.problems}
    assert list(told) == ["one", "two"]


@pytest.mark.parametrize("arms", [{}, PIECES])
def test_a_baseline_has_its_own_name_its_lines_and_one_figure(tmp_path, arms):
    chosen = recipe(inject(2, 256, background_prompt_tokens=16), arms=arms, repeats=3)
    noisy = {"noise": 0.2, "kv_tokens": 8192}
    earlier = run(tmp_path, chosen, simulate=cost_file(tmp_path, **noisy))
    slower = cost_file(tmp_path, base_ms=40, **noisy)
    result = run(tmp_path, chosen, baseline=earlier, simulate=slower)
    report, arm = result_report(result), result.arms[-1]
    text = terminal(report, 400, detail=True)
    assert re.search(rf"repeats +the earlier run +{arm} +change", text)
    plots = [b for section in report.sections for b in section.blocks if isinstance(b, Plot)]
    assert {len(plot.series) for plot in plots} == {2 * len(result.arms)}
    old, new = re.findall(r"total stall time went from (.*?) to (.*?) \(", text)[-1]
    assert len(re.findall(rf"^total (?:stall )?time .*{old} +{new}", text, re.MULTILINE)) == 3
    with History(tmp_path / "history.db") as history:
        assert actionable_report(history, result.run_id).change == {}


def test_throughput_is_not_better_for_an_arm_that_takes_longer_over_the_same_requests():
    result = Simulation(load_cost(COST)).run(load_recipe("percentile-trap"))
    speed, duration = (compared(result, name) for name in ("output_tokens_per_s", "duration_s"))
    assert (speed.change > 0.09, speed.outcome, duration.outcome) == (True, "inconclusive", "worse")
    assert result.advice["auto"].action == "keep"
    assert "throughput is not judged" in terminal(result_report(result), 400)


def test_a_change_is_offered_only_once_it_has_been_compared(tmp_path):
    def offer(run_id):
        with History(tmp_path / "history.db") as history:
            return actionable_report(history, run_id)[1:3]

    with History(tmp_path / "history.db") as history:
        history.runs.create("recipe", "new", recipe=recipe(closed(), arms=PIECES).dump())
    assert offer(1) == (None, {})
    other_engine = {"whole": {}, "pieces": {"chunk": 128, "engine": {"replicas": 2}}}
    for cell, arms, change in (
        (closed(), PIECES, {"chunk": 128}),
        (closed(timeout_s=0.001), PIECES, {}),
        (closed(), other_engine, {}),
    ):
        assert offer(run(tmp_path, recipe(cell, arms=arms), simulate=COST).run_id)[1] == change
