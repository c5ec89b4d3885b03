import pytest

from recipes.judge.sweeps import find_sweeps
from recipes.reports.content.results import result_report
from recipes.reports.document import Plot
from recipes.results.figures import figure
from tests.recipes.shortcuts import closed, rate, recipe, simulate

CHUNKS = [64, 128, 256]
ARMS = {"off": {}, "paced": {"decode_priority": "paced"}}

SWEEPS = {
    "a list of rates": (
        recipe(rate([4, 1, 2], 2), arms=ARMS),
        [("qps", "rate", {"off": [1, 2, 4], "paced": [1, 2, 4]})],
    ),
    "cells written one by one": (
        recipe(*(rate(n, 10 * n, name=f"load-{n}") for n in (1, 2, 4))),
        [("qps", "load", {"current": [1, 2, 4]})],
    ),
    "a second list": (
        recipe(closed(concurrency=[1, 2, 4], policy={"max_num_seqs": [2, 8]})),
        [("concurrency", f"closed/seats={n}", {"current": [1, 2, 4]}) for n in (2, 8)],
    ),
    "chunks as a list": (
        recipe(closed(policy={"chunk": CHUNKS}), arms=ARMS),
        [("chunk", "closed", {"off": CHUNKS, "paced": CHUNKS})],
    ),
    "chunks as arms": (
        recipe(closed(name="a"), closed(9, name="b"), arms={f"c{n}": {"chunk": n} for n in CHUNKS}),
        [("chunk", "", {"a": CHUNKS, "b": CHUNKS})],
    ),
    "two values are no sweep": (recipe(rate([1, 2], 2)), []),
    "nor are unlike cells": (recipe(*(rate(n, 2, 8 * n, name=n) for n in (1, 2, 4))), []),
}


@pytest.mark.parametrize(("swept", "expected"), SWEEPS.values(), ids=SWEEPS)
def test_sweeps_are_found(swept, expected):
    found = [
        (sweep.key, sweep.name, {line.name: [p[0] for p in line.points] for line in sweep.lines})
        for sweep in find_sweeps(swept)
    ]
    assert found == expected


def test_a_sweep_gets_one_table_of_absolute_figures_and_its_curves():
    result = simulate(rate([1, 10, 100], 12, prompt=900), arms=ARMS)
    [section] = [s for s in result_report(result).sections if s.title == "rate, by qps"]
    table, ttft, *plots = section.blocks
    values = [t.metrics["ttft_p99_ms"] for t in result.trials if t.arm == "paced"]
    assert [row[2] for row in table.rows[3:]] == [figure("ttft_p99_ms", v) for v in values]
    assert [bool(row[-1]) for row in table.rows] == [False, False, True] * 2  # saturated
    assert ttft.series[1].points == list(zip((1, 10, 100), values, strict=True))
    assert ttft.essential and all(isinstance(plot, Plot) for plot in plots)
