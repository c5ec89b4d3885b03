"""The published results, each from its bundled recipe."""

import re
import tomllib
from pathlib import Path

import pytest

from engine_bridge.protocol.errors import BadInput
from engine_bridge.simulator.cost import load_cost
from recipes.kinds.recipe import run_recipe
from recipes.load.schema import load_recipe
from recipes.reports.content.results import result_report
from recipes.reports.render.markdown import render_markdown
from recipes.runner.testbed import RunConfig
from recipes.stored import StoredRun
from storage.history import History
from tests.recipes.shortcuts import COST, closed, simulate


@pytest.fixture
def run(tmp_path):
    def run_cells(chosen, *cells, cost=COST):
        chosen = load_recipe(chosen) if isinstance(chosen, str) else chosen
        with History(tmp_path / "history.db") as history:
            result = run_recipe(chosen, history, RunConfig(simulate=cost), only=cells)
            assert StoredRun(history, result.run_id).result().published == result.published
        return result

    return run_cells


def figures(table):
    return {(f.cell, f.metric, f.column): f for row in table.rows for f in row.figures}


def test_cadence_with_seven_drafts(run):
    result = run("published-cadence")
    one, eight = ({f.column: f for f in row.figures} for row in result.published[0].rows)
    assert one["tokens a decode"].ours == eight["tokens a decode"].ours == 8
    assert one["forwards"].ours == 16 and 121 <= eight["forwards"].ours <= 128
    assert eight["decode tok/s"].ours == pytest.approx(eight["decode tok/s"].published, rel=0.1)
    assert "draft_acceptance is 1.0, by the recipe" in result.notes
    text = render_markdown(result_report(result))
    assert re.search(r"interval.1 *\| *16 \(34\) .* 15,399 \(14,166\)", text)
    assert "Compare the ratios" in text


def test_decode_priority_on_the_cells_that_are_picked(run):
    result = run("published-priority", "pressure-512", "*c16-wave")
    assert result.cells == ["standard-c16-wave", "pressure-512"]
    assert result.notes[0].startswith("--cell picked 2 of 10 cells")
    rules, waves = map(figures, result.published)
    for arm, steps in (("off", 9935), ("auto", 10_220), ("paced", 9935)):
        assert rules["pressure-512", "decode_only_steps", arm].ours == pytest.approx(steps, 0.01)
        assert rules["standard-c16-wave", "ttft_p50_ms", arm].ours == pytest.approx(663, 0.02)
        hashed = waves["standard-c16-wave", "output_hash", arm].ours
        assert hashed and hashed == result.trials[0].output_hash
    assert rules["pressure-512", "decode_only_steps", "auto"].published == 10_222
    assert "(10,222)" not in render_markdown(result_report(result, "*wave"))


def test_the_chunk_sweep_has_a_gain_and_a_range(run):
    result = run("published-chunks", "4096-128")
    found = {f.column: f for f in result.published[0].rows[0].figures}
    assert found["gain"].ours == pytest.approx(found["4096"].ours / found["512"].ours - 1)
    assert "91.2 (15.4 to 15.5)" in render_markdown(result_report(result))


def test_overlap_hides_the_host_time_that_the_recipe_adds(run, tmp_path):
    bundled = load_recipe("published-admission")
    cells = [cell.model_copy(update={"count": 3, "output_tokens": 100}) for cell in bundled.cells]
    small = bundled.model_copy(update={"cells": cells})
    (own := tmp_path / "own.json").write_text(load_cost(COST).model_dump_json())
    for cost, gain, by in ((COST, 1 / 11.5, "1.0, by the recipe"), (own, 0, "0.0, by the cost")):
        result = run(small, "at-once", cost=str(cost))
        off, on = (row.figures[0].ours for row in result.published[0].rows)
        assert on / off - 1 == pytest.approx(gain, abs=0.01)
        assert result.notes[1].startswith(f"gap_ms is {by}")


def test_picked_cells_keep_only_their_own_criteria():
    whole = load_recipe("acceptance")
    assert [rule.cells for rule in whole.only(["long-output"]).criteria] == [["long-output*"]]
    assert len(whole.only(["mixed-8", "*seats=17"]).cells) == 8 + 4
    with pytest.raises(BadInput, match="unknown cell 'mxed-8'"):
        whole.only(["standard*", "mxed-8"])


def test_the_documented_table_and_an_ab_without_its_arms():
    page = (Path(__file__).parents[3] / "docs" / "recipes.md").read_text()
    keys = tomllib.loads(re.search(r"```toml\n(\[\[published.*?)```", page, re.S)[1])
    cell, arms = closed(name="load/qps=4"), {"off": {}, "auto": {}}
    [table] = simulate(cell, arms=arms, **keys).published
    assert [(f.ours > 0, f.published) for f in table.rows[0].figures] == [(True, 510), (0, 0.04)]
    assert not simulate(cell, arms={"current": {}, "chunk=8": {}}, **keys).published


TABLE = '[[published]]\ntitle = "t"\nsource = "s"\ncolumns = { x = { metric = "steps" } }\n'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TABLE + 'rows = [{ cell = "close" }]', r"published\[1\]: unknown cell 'close'"),
        (TABLE + 'rows = [{ cell = "closed", arm = "b" }]', "unknown arm 'b'"),
        (TABLE + "rows = [{}]", "row 1, column 'x' needs a cell"),
        (TABLE + 'rows = [{ cell = "closed", figures = { y = 1 } }]', "unknown column 'y'"),
        ("[cost]\ngap = 1", "cost: unknown key 'gap'"),
        ("[cost]\nbase_ms = 1", "every cost model has its own base_ms"),
    ],
)
def test_mistakes_are_named(tmp_path, text, cause):
    cell = '[[cells]]\nkind = "closed"\nprompt_tokens = 8\noutput_tokens = 1\ncount = 1\n'
    (tmp_path / "r.toml").write_text(cell + text)
    with pytest.raises(BadInput, match=cause):
        load_recipe(tmp_path / "r.toml")
