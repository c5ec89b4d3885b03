import re

import numpy as np
import pytest
from msgspec.structs import replace
from scipy import stats

from engine_bridge.protocol.errors import BadInput
from recipes.judge.deciders import DecidingMetric
from recipes.judge.evidence import ArmEvidence, Evidence
from recipes.judge.intervals import paired_change
from recipes.judge.result import build_result, compare_results
from recipes.judge.rounds import later_rounds, tail_of_round
from recipes.reports.content.cells import CellView
from recipes.results import figures
from recipes.results.notes import Problem
from recipes.results.runs import ClassTime, Trial
from tests.recipes.shortcuts import closed, recipe

SPEED, TTFT, ITL, LONGEST = "output_tokens_per_s", "ttft_p50_ms", "itl_p99_ms", "itl_max_ms"
BASELINE = dict.fromkeys((SPEED, TTFT, ITL, LONGEST, "e2e_p90_ms"), 100)
BASELINE |= {"requests": 9, "completed": 9, "cancelled": 0, "rejected": 0}


def trials(arm, changed, repeats=4, **keys):
    """A change is one value, or one for each repeat."""
    columns = {name: np.resize(values, repeats).tolist() for name, values in changed.items()}
    return [
        Trial(
            cell="closed",
            arm=arm,
            repeat=n,
            metrics=BASELINE | {name: values[n] for name, values in columns.items()},
            **keys,
        )
        for n in range(repeats)
    ]


def result_of(found, arms="ab", how=None, **keys):
    chosen = recipe(closed(), arms={arm: {} for arm in arms}, **keys)
    return replace(build_result(chosen, found, **how or {}), run_id=1)


def advice_on(changed, repeats=4, **keys):
    return result_of(trials("a", {}, repeats) + trials("b", changed, repeats), **keys).advice["b"]


CASES = {
    "a gain": (
        {TTFT: 80},
        "apply",
        "Apply arm b: TTFT p50 fell 20.0% (100 → 80.0 ms). No deciding",
    ),
    "a loss": ({SPEED: 90}, "keep", "Keep arm a: arm b shows no gain. With it, throughput fell"),
    "both": ({ITL: 60, TTFT: 120}, "trade_off", "The price: TTFT p50 rose 20.0% (100 → 120 ms)"),
    "a trivial gain": ({SPEED: 101}, "keep", "makes no real difference"),
    "a gain that nobody named": ({"e2e_p90_ms": 50}, "keep", "makes no real difference"),
    "a p99 bought with the longest wait": ({ITL: 50, LONGEST: 960}, "trade_off", "max rose 860.0%"),
    "speed bought with refusals": ({TTFT: 50, "rejected": 3}, "trade_off", "rose (0 → 3)"),
    "a gain that may be noise": ({TTFT: [80, 100]}, "rerun", "89.4 ms) may have changed"),
    "a price that may be noise": ({ITL: 60, TTFT: [110, 150]}, "rerun", "Settled: with arm b, ITL"),
    "noise that hides no large gain": ({TTFT: [99, 101]}, "keep", "Any gain is under 3.1%"),
    "noise that is small beside a gain": ({ITL: 50, TTFT: [96, 104]}, "apply", "could be up to"),
    "a noisy extreme is not waited for": ({TTFT: 80, LONGEST: [60, 160]}, "apply", "fell 20.0%"),
}


@pytest.mark.parametrize(("changed", "action", "words"), CASES.values(), ids=CASES)
def test_the_answer(changed, action, words):
    advice = advice_on(changed)
    assert (advice.action, words in advice.text) == (action, True), advice.text
    assert (advice.repeats_needed is not None) == (action == "rerun")


def test_intervals_are_widened_for_the_metrics_of_every_arm_and_for_running_on():
    after = [80, 84, 90, 95]
    found = trials("a", {}) + trials("b", {TTFT: after}) + trials("c", {})
    test = stats.ttest_1samp(np.log(after) - np.log(100), 0)
    for ran_on, chance in ((False, 0.05), (True, 0.01)):
        result = result_of(found, "abc", {"ran_on": ran_on}, decide_by=[TTFT, SPEED])
        ttft, _ = result.advice["b"].evidence
        expected = np.expm1(test.confidence_interval(1 - chance / 4))
        assert (ttft.low, ttft.high) == pytest.approx(expected)
        assert list(result.advice) == ["b", "c"]


def test_the_repeats_that_it_asks_for_settle_it():
    changed = {TTFT: [80, 100]}
    advice = advice_on(changed)
    assert f"about {advice.repeats_needed} repeats" in advice.text
    assert advice_on(changed, advice.repeats_needed).action == "apply"
    assert advice_on(changed, advice.repeats_needed // 2).action == "rerun"
    once = advice_on({TTFT: 10}, 1)
    assert once.repeats_needed == 4
    assert once.text.endswith("So far TTFT p50 fell 90.0% (100 → 10.0 ms).")


def test_a_recipe_names_the_deciding_metrics():
    assert advice_on({"e2e_p90_ms": 50, TTFT: 200}, decide_by="E2E_p90_ms").action == "apply"
    unmeasured = result_of(trials("a", {}) + trials("b", {}), decide_by="stall_max_ms")
    assert unmeasured.advice["b"].action == "rerun" and "stall_max_ms" in unmeasured.notes[0]
    for name, cause in (
        ("ttft_p50", "did you mean"),
        ("requests", "neither"),
        ("goodput_share", "slo"),
    ):
        with pytest.raises(BadInput, match=cause):
            recipe(closed(), decide_by=[name])


def test_advice_never_goes_against_a_criterion():
    def under(changed, margin):
        rule = {"metric": SPEED, "expect": "no_worse", "margin": margin}
        return advice_on({TTFT: 50} | changed, criteria=[rule])

    assert under({SPEED: 95}, 0.1).action == "apply"
    assert "within the criteria's margin: throughput fell 5.0%" in under({SPEED: 95}, 0.1).text
    assert re.match(r"Keep .* fails a criterion \(throughput.* fell 50", under({SPEED: 95}, 0).text)
    unproven = under({SPEED: [97, 103]}, 0.01)
    assert (unproven.action, unproven.repeats_needed > 4) == ("rerun", True)


def test_a_settled_win_leads_with_its_figures_and_the_limit():
    changed = {LONGEST: 12, ITL: [70, 150]}
    unlimited = advice_on(changed)
    assert unlimited.action == "rerun"
    assert unlimited.text.startswith("Settled: with arm b, ITL max fell 88.0% (100 → 12.0 ms).")
    limits = [{"metric": LONGEST, "max": 50, "arms": ["b"]}, {"metric": ITL, "max": 300}]
    limited = advice_on(changed, criteria=limits)
    assert limited.text.startswith("Apply arm b: ITL max fell 88.0% (100 → 12.0 ms, limit 50.0 ms)")
    assert limited.text.endswith("It meets ITL max under 50.0 ms and ITL p99 under 300 ms.")


def test_a_figure_has_one_interval_in_one_unit():
    result = result_of(trials("a", {}) + trials("b", {TTFT: [80, 84, 90, 95]}))
    shown = CellView(result, "closed").comparisons
    assert all(shown["b", each.metric] == each for each in result.advice["b"].evidence)
    assert figures.change_range(2.188, 33) == "3.19× to 34×"
    assert figures.steps_by_mean(ClassTime(0.2, 5.78)) == "28.9 ms, now and then"


def test_an_unfinished_or_invalid_run_advises_no_change():
    found = trials("a", {}) + trials("b", {TTFT: 50})
    assert result_of(found, how={"complete": False}).advice["b"].action == "rerun"
    for gate, action in (("foreign traffic", "rerun"), ("no result", "keep")):
        invalidating = trials("b", {TTFT: 50}, valid=False, problems=[Problem.of(gate, "cause")])
        assert result_of(trials("a", {}) + invalidating).advice["b"].action == action


def test_two_runs_and_a_baseline_get_advice_too():
    before, after = (result_of(trials("a", changed), "a") for changed in ({}, {SPEED: 90}))
    assert before.advice == {}
    assert compare_results(after, before).advice["run 1 again"].action == "apply"
    gated = result_of(after.trials, "a", {"earlier": before.trials})
    assert gated.advice["a"].text.startswith("Keep the earlier run's setup")


def test_running_on_keeps_the_error_rate_and_finds_a_true_gain():
    generator, metrics = np.random.default_rng(0), (TTFT, ITL, "tpot_p50_ms", "e2e_p50_ms")

    def settled(factor, most_repeats):
        before, after = generator.lognormal(0, 0.03, (2, len(metrics), most_repeats))
        after[0] *= factor
        for n in [4, *(n for n in later_rounds(4) if n <= most_repeats)]:
            evidence = [
                Evidence("", DecidingMetric(metric), *paired_change([*old[:n]], [*new[:n]]))
                for metric, old, new in zip(metrics, before, after, strict=True)
            ]
            action = ArmEvidence.corrected(evidence, len(metrics), tail_of_round(n > 4)).action
            if action != "rerun":
                break
        return action

    assert sum(settled(1, 48) in ("apply", "trade_off") for _ in range(400)) <= 20
    assert sum(settled(0.9, 12) == "apply" for _ in range(200)) >= 180
