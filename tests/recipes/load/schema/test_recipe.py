import codecs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.policy import Policy
from recipes.load.schema import Criterion, Recipe, bundled_recipes, load_recipe
from recipes.load.schema.cells import KINDS
from tests.recipes.shortcuts import closed, inject, rate, recipe

TIDY = """\
name = "café"
[policy]
max_num_seqs = 8
[arms.off]
decode_priority = "off"
[arms.auto]
decode_priority = "auto"
[[cells]]
kind = "rate"
prompt_tokens = { p50 = 37, p90 = 471 }
output_tokens = 128
qps = 0.5
count = 960
arrivals = "uniform"
[[criteria]]
metric = "output_tokens_per_s"
expect = "no_worse"
"""

UNTIDY = {
    "a BOM and CRLF": codecs.BOM_UTF8 + TIDY.replace("\n", "\r\n").encode(),
    "UTF-16": TIDY.encode("utf-16"),
    "Windows-1252": TIDY.encode("cp1252"),
    "other letter case": TIDY.replace("[[cells]]\nkind", "[[Cells]]\nKIND")
    .replace('"rate"', '"Rate"')
    .replace("uniform", "UNIFORM")
    .replace("p50", "P50")
    .encode(),
    "dashes": TIDY.replace("max_num_seqs", "max-num-seqs").replace("no_worse", "no worse").encode(),
    "quoted numbers": TIDY.replace("0.5", '"0.5"').replace("128", '"128"').encode(),
}


@pytest.mark.parametrize("content", UNTIDY.values(), ids=UNTIDY)
def test_an_untidy_file_is_the_same_recipe(tmp_path, content):
    (tmp_path / "tidy.toml").write_text(TIDY, encoding="utf-8")
    (tmp_path / "untidy.toml").write_bytes(content)
    assert load_recipe(tmp_path / "untidy.toml") == load_recipe(tmp_path / "tidy.toml")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("0.5", "0,5", "line 12"),
        ("0.5", '"0,5"', "qps"),
        ("[[cells]]", "[cells]", r"\[\[cells\]\]"),
        ("count", "cuont", "did you mean 'count'"),
        ("max_num_seqs", "max_num_seq", "did you mean 'max_num_seqs'"),
    ],
)
def test_a_mistake_is_told_with_its_file(tmp_path, old, new, cause):
    (tmp_path / "mine.toml").write_text(TIDY.replace(old, new), encoding="utf-8")
    with pytest.raises(BadInput, match=f"mine.toml.*{cause}"):
        load_recipe(tmp_path / "mine.toml")


def criterion(**keys):
    return {"criteria": [{"metric": "ttft_p50_ms"} | keys]}


REFUSED = {
    "did you mean 'closed'": (closed(kind="close"), {}),
    "qps does not apply to kind 'closed'": (closed(qps=1), {}),
    "chunk is a policy key": (closed(chunk=1), {}),
    "max_tokens 2 is below output_tokens 4": (closed(max_tokens=2), {}),
    "cannot exceed prompt_tokens": (closed(shared_prefix_tokens=33), {}),
    "not a percentile": (closed(prompt={"median": 3}), {}),
    "smaller length": (closed(prompt={"p50": 9, "p90": 3}), {}),
    "not true": (closed(count=True), {}),
    "limit of 1,000,000": (closed(count=500_001, turns=2), {}),
    "empty list": (closed(count=[]), {}),
    "more than 1000 cells": (closed([*range(1, 99)], [*range(1, 99)]), {}),
    "either path or run": ({"kind": "trace"}, {}),
    "fairness_engine is retired": (closed(), {"arms": {"a": {"fairness_engine": 1}}}),
    "cannot be on together": (
        closed(),
        {"policy": {"decode_priority": "auto", "prefill_schedule_interval": 2}},
    ),
    "threads is an engine flag": (closed(), {"arms": {"a": {"threads": 1}}}),
    "did you mean 'kv_tokens'": (closed(), {"engine": {"kv_token": 1}}),
    "did you mean 'ttft_p50_ms'": (closed(), criterion(metric="ttft_p50", max=1)),
    "either expect, or min": (closed(), criterion()),
    "margin applies only": (closed(), criterion(max=1, margin=0.1)),
    "is a fraction": (closed(), criterion(expect="better", margin=2)),
    "unknown cell 'qps": (closed(), criterion(max=1, cells="qps*")),
    "unknown arm": (closed(), criterion(max=1, arms="b")),
    "good neither high nor low": (closed(), criterion(metric="prefill_share", expect="better")),
    "needs an slo": (closed(), criterion(metric="goodput_per_s", min=1)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals_name_the_cause(cause):
    cell, keys = REFUSED[cause]
    with pytest.raises(BadInput, match=cause):
        recipe(cell, **keys)


def test_lists_expand_into_a_cell_each_that_answers_to_the_written_name():
    cells = recipe(rate([1, 2.5], 4, name="load", policy={"max_num_seqs": [8, 16]})).cells
    assert [(c.name, c.qps, c.policy["max_num_seqs"]) for c in cells] == [
        ("load/qps=1,seats=8", 1, 8),
        ("load/qps=1,seats=16", 1, 16),
        ("load/qps=2.5,seats=8", 2.5, 8),
        ("load/qps=2.5,seats=16", 2.5, 16),
    ]
    rule = Criterion(cells="load", metric="failed", max=0)
    assert rule.covers(cells[0].name, "any")
    assert not rule.covers("loaded", "any")


def test_a_trial_merges_the_found_policy_then_the_recipes_the_cells_and_the_arms():
    chosen = recipe(
        closed(policy={"chunk": 2, "stretch": 2}),
        policy={"chunk": 1, "max_num_seqs": 5, "prefill_schedule_interval": 4},
        arms={"a": {"stretch": 3, "decode_priority": "paced"}},
    )
    assert chosen.policy_for(Policy(overlap=True), chosen.cells[0], "a") == Policy(
        overlap=True, max_num_seqs=5, chunk=2, stretch=3, decode_priority="paced"
    )


def test_a_data_file_is_found_beside_its_recipe(tmp_path):
    (tmp_path / "trace.csv").touch()
    (tmp_path / "replay.toml").write_text('[[cells]]\nkind = "trace"\npath = "trace.csv"')
    loaded = load_recipe(tmp_path / "replay.toml")
    assert (loaded.name, loaded.cells[0].path) == ("replay", str(tmp_path / "trace.csv"))


def test_bundled_recipes_load_by_name_and_survive_storage():
    for bundled in bundled_recipes():
        assert bundled.description
        assert load_recipe(bundled.name) == bundled == Recipe.parse(bundled.dump())
    with pytest.raises(BadInput, match="did you mean 'quickstart'"):
        load_recipe("quikstart")


KEYS = sorted({key for model in (Recipe, Criterion, *KINDS.values()) for key in model.model_fields})
VALUES = st.recursive(
    st.one_of(st.booleans(), st.integers(), st.floats(), st.text(max_size=4), st.dates()),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from([*KEYS, "p50", "chunk"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(KEYS), VALUES, st.sampled_from(["top", "arm", "cell", "criterion"]))
def test_any_value_anywhere_is_taken_or_refused_plainly(key, value, place):
    parts = {"arm": {}, "cell": inject(1, 8), "criterion": {"metric": "failed", "max": 0}}
    parts["top"] = {
        "arms": {"a": parts["arm"]},
        "cells": [parts["cell"]],
        "criteria": [parts["criterion"]],
    }
    parts[place][key] = value
    try:
        parsed = Recipe.parse(parts["top"])
    except BadInput as refusal:
        assert str(refusal)
    else:
        assert Recipe.parse(parsed.dump()) == parsed
