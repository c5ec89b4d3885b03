import math

import numpy as np
import pytest
from scipy import stats

from engine_bridge.protocol.errors import BadInput
from recipes.judge.comparisons import outcome
from recipes.judge.intervals import paired_change
from recipes.judge.result import build_result, compare_results
from recipes.results.runs import Trial
from tests.recipes.shortcuts import closed, compared, recipe, simulate

SPEED, TTFT = "output_tokens_per_s", "ttft_p50_ms"
TWO_ARMS = {"a": {}, "b": {}}


def trials(arm, metric, values, **keys):
    done = {"requests": 1, "completed": 1, "cancelled": 0}
    return [
        Trial(cell="closed", arm=arm, repeat=repeat, metrics=done | {metric: value}, **keys)
        for repeat, value in enumerate(values)
    ]


def judge(found, *criteria, **keys):
    chosen = recipe(closed(), arms=TWO_ARMS, criteria=list(criteria))
    return build_result(chosen, found, **keys)


def against(metric, before, after, **criterion):
    found = trials("a", metric, before) + trials("b", metric, after)
    return judge(found, *([{"metric": metric} | criterion] if criterion else []))


def test_the_interval_is_students_on_paired_log_ratios():
    before, after = [100, 140, 90, 120], [106, 143, 97, 124]
    found = compared(against(SPEED, before, after), SPEED)
    expected = stats.ttest_rel(np.log(after), np.log(before)).confidence_interval(0.95)
    assert (found.low, found.high) == pytest.approx(np.expm1(expected))
    assert found.change == pytest.approx(found.value / found.baseline - 1)
    assert found.outcome == "better"


CASES = {
    "surely within the margin": (SPEED, [99, 99.2, 98.9], {"expect": "no_worse"}, "pass"),
    "surely beyond it": (SPEED, [95, 95.2, 94.9], {"expect": "no_worse"}, "fail"),
    "a good mean is not enough": (SPEED, [95, 101, 107], {"expect": "no_worse"}, "inconclusive"),
    "nor is a bad one": (SPEED, [90, 96, 102], {"expect": "no_worse"}, "inconclusive"),
    "lower latency is better": (TTFT, [90, 91, 89], {"expect": "better"}, "pass"),
    "but not by enough": (TTFT, [90, 91, 89], {"expect": "better", "margin": 0.2}, "fail"),
    "equal is not better": (TTFT, [100, 100, 100], {"expect": "better"}, "fail"),
    "equal is no worse": (TTFT, [100, 100], {"expect": "no_worse", "margin": 0}, "pass"),
    "one trial proves nothing": (TTFT, [10], {"expect": "better"}, "inconclusive"),
    "not measured": (TTFT, [None, None], {"expect": "better"}, "inconclusive"),
    "under a limit": (TTFT, [50, 51, 52], {"max": 60, "arms": "b"}, "pass"),
    "over a limit": (TTFT, [50, 51, 52], {"max": 40, "arms": "b"}, "fail"),
    "astride a limit": (TTFT, [50, 51, 52], {"min": 50, "arms": "b"}, "inconclusive"),
}


@pytest.mark.parametrize(("metric", "after", "criterion", "verdict"), CASES.values(), ids=CASES)
def test_a_criterion_needs_its_whole_interval(metric, after, criterion, verdict):
    result = against(metric, [100] * len(after), after, **criterion)
    assert (result.verdict, result.verdicts) == (verdict, {"b": verdict})
    assert result.exit_code == {"pass": 0, "fail": 1, "inconclusive": 3}[verdict]


def test_an_inconclusive_criterion_says_how_many_repeats_would_settle_it():
    after = [97, 100, 103]
    [check] = against(SPEED, [100] * 3, after, expect="no_worse").checks
    logs = np.log(np.array(after) / 100)

    def clears(n):
        return logs.mean() - stats.t.ppf(0.975, n - 1) * logs.std(ddof=1) / n**0.5 > math.log(0.98)

    assert clears(check.repeats_needed)
    assert not clears(check.repeats_needed - 1)


def test_a_rise_from_zero_has_no_fraction_but_is_worse():
    result = against("retractions", [0, 0, 0], [5, 6, 5], expect="no_worse")
    found = compared(result, "retractions")
    assert (found.change, found.outcome, result.verdict) == (None, "worse", "fail")


def test_latency_cannot_pass_by_losing_requests():
    found = trials("a", TTFT, [100, 100]) + trials("b", TTFT, [50, 50])
    found[-1].metrics |= {"requests": 3, "rejected": 2}
    assert judge(found, {"metric": TTFT, "expect": "better"}).verdict == "inconclusive"


def test_an_invalid_trial_leaves_the_pairs_and_spoils_the_verdict():
    found = trials("a", TTFT, [100, 100, 100]) + trials("b", TTFT, [50, 50, 900])
    found[-1].valid = False
    result = judge(found)
    assert (compared(result, TTFT).value, compared(result, TTFT).pairs) == (50, 2)
    assert (result.verdict, result.exit_code) == ("invalid", 3)


def test_there_is_no_verdict_without_criteria_or_an_invalid_trial():
    result = against(TTFT, [1, 1], [9, 9])
    assert (result.verdict, result.verdicts, result.exit_code) == (None, {}, 0)


def test_an_unfinished_run_cannot_pass():
    found = trials("a", TTFT, [100, 100]) + trials("b", TTFT, [50, 50])
    assert judge(found, {"metric": TTFT, "expect": "better"}, complete=False).verdict != "pass"


def test_a_negative_control_that_is_valid_fails():
    assert simulate(closed(expect="invalid")).verdict == "fail"


def test_two_runs_are_compared_on_what_they_share():
    cells = closed(name="shared", prompt=2048), closed(name="only before")
    before = simulate(*cells, policy={"chunk": 512})
    result = compare_results(before, simulate(cells[0], policy={"chunk": 2048}))
    assert (result.cells, compared(result, "prefill_steps").change) == (["shared"], -0.75)
    with pytest.raises(BadInput, match="in common"):
        compare_results(before, simulate(closed(name="other")))


def test_noise_is_rarely_called_a_change_and_a_true_change_is_found():
    generator = np.random.default_rng(0)

    def outcomes(factor):
        for before, after in generator.lognormal(0, 0.01, (1000, 2, 4)):
            yield outcome(TTFT, paired_change(before.tolist(), (after * factor).tolist())[2])

    assert 20 <= sum(found in ("better", "worse") for found in outcomes(1)) <= 70
    assert sum(found == "worse" for found in outcomes(1.05)) >= 950


def test_a_noisy_simulation_draws_a_factor_for_each_trial_and_needs_repeats():
    keys = {"cost": {"noise": 0.1, "kv_tokens": 64}, "arms": TWO_ARMS}
    result = simulate(closed(), repeats=50, **keys)
    durations = [trial.metrics["duration_s"] for trial in result.trials]
    assert (len(set(durations)), np.log(durations).std()) == (100, pytest.approx(0.1, rel=0.2))
    assert simulate(closed(), **keys).trials[3].metrics["duration_s"] == durations[3]
    assert compared(simulate(closed(), repeats=1, **keys), TTFT).outcome == "inconclusive"
