"""The scheduling rules' figures, from an independent model of them, through bundled recipes."""

import pytest

from recipes.load.schema import Recipe, load_recipe
from recipes.stored import StoredRun
from storage.history import History
from tests.recipes.shortcuts import COST, closed, compared, gates, run, simulate, trial_of


def count(expected):
    return pytest.approx(expected, rel=0.01)


def timing(expected):
    return pytest.approx(expected, rel=0.02)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def acceptance(folder):
    return run(folder, load_recipe("acceptance"), simulate=COST)


def test_auto_fails_on_the_pressure_cells_and_paced_passes(acceptance):
    assert acceptance.simulated
    assert (acceptance.verdicts["auto"], acceptance.verdicts["paced"]) == ("fail", "pass")
    assert acceptance.verdicts["short-timed"] == "pass"
    failed = {check.cell for check in acceptance.checks if check.verdict == "fail"}
    assert {"pressure-qps8", "pressure-qps12", "pressure-qps16"} <= failed
    assert gates(trial_of(acceptance, "off", "pressure-qps16")) == ["saturation"]


def test_only_the_negative_control_is_invalid(acceptance):
    invalid = [trial for trial in acceptance.trials if not trial.valid]
    assert [(t.cell, gates(t)[0]) for t in invalid] == [("negative-control", "starvation")] * 4


@pytest.mark.parametrize(
    ("arm", "steps", "speed"), [("off", 7695, 687.0), ("auto", 8580, 652.4), ("paced", 7695, 687.0)]
)
def test_pressure(acceptance, arm, steps, speed):
    metrics = trial_of(acceptance, arm, "pressure-qps16").metrics
    assert (metrics["steps"], metrics["decode_only_steps"]) == (count(steps), count(steps - 960))
    assert (metrics["prefill_steps"], metrics["output_tokens_per_s"]) == (960, timing(speed))


def test_the_loss_is_explained_by_decode_only_steps(acceptance):
    [found] = [e for e in acceptance.explanations if (e.cell, e.arm) == ("pressure-qps16", "auto")]
    assert "the same 960 prefill steps, and 885 more decode-only steps" in " ".join(found.sentences)
    assert found.wall_change_ms == timing(960 * 128 * 1000 * (1 / 652.4 - 1 / 687.0))
    assert sum(row.change_ms for row in found.accounting) == pytest.approx(found.wall_change_ms)
    assert max(found.accounting, key=lambda row: row.change_ms).step_class == "decode"


@pytest.mark.parametrize(
    ("cell", "arm", "stalls", "longest", "ttft"),
    [
        ("mixed-8/prompt=4096,qps=0.5,seats=16", "off", 40, 79.1, 322),
        ("mixed-8/prompt=4096,qps=0.5,seats=16", "auto", 40, 79.1, 322),
        ("mixed-8/prompt=4096,qps=0.5,seats=16", "paced", 80, 48, 387),
        ("mixed-16/prompt=8192,qps=0.5,seats=32", "off", 80, 81.3, 656),
        ("mixed-16/prompt=8192,qps=0.5,seats=32", "auto", 80, 81.3, 656),
        ("mixed-16/prompt=8192,qps=0.5,seats=32", "paced", 160, 50, 799),
    ],
)
def test_mixed_cells(acceptance, cell, arm, stalls, longest, ttft):
    metrics = trial_of(acceptance, arm, cell).metrics
    assert metrics["stall_steps"] == pytest.approx(stalls, rel=0.05 if arm == "paced" else 0)
    assert metrics["stall_max_ms"] == pytest.approx(metrics["itl_max_ms"]) == timing(longest)
    assert metrics["injected_ttft_p50_ms"] == timing(ttft)


def test_what_paced_gains_and_costs(acceptance):
    def change(metric, cell):
        return compared(acceptance, metric, "paced", cell).change

    for cell in acceptance.cells:
        if cell.startswith("mixed"):
            assert change("stall_max_ms", cell) <= -0.3
            assert change("injected_ttft_p50_ms", cell) <= 0.27
        elif cell.startswith(("standard", "long-output", "pressure")):
            assert abs(change("output_tokens_per_s", cell)) <= 0.02
            assert abs(change("ttft_p50_ms", cell)) <= 0.02
    assert change("output_tokens_per_s", "long-prompts") == pytest.approx(-0.04, abs=0.01)


def test_a_stored_run_gives_the_same_result_and_its_own_steps(acceptance, folder):
    with History(folder / "history.db") as history:
        assert StoredRun(history, acceptance.run_id).result() == acceptance
        stored = history.database.rows(
            "SELECT count(*), sum(output_tokens) FROM steps"
            " WHERE run_id = ? AND cell = 'pressure-qps16' AND arm = 'off'",
            acceptance.run_id,
        )
    assert stored == [(trial_of(acceptance, "off", "pressure-qps16").metrics["steps"], 960 * 128)]


@pytest.mark.parametrize(("per_token", "share"), [(0.05, 0), (0.059, 0.5), (0.08, 1)])
def test_a_ttft_limit_grows_with_each_prompt(per_token, share):
    """Prompts of 256 and 768 tokens take 29.9 and 61.3 ms."""
    slo = {"ttft_ms": 15, "ttft_ms_per_token": per_token}
    result = simulate(closed({"min": 1, "max": 1024}, 1, 2, slo=slo))
    assert result.trials[0].metrics["goodput_share"] == share


def test_short_first_and_step_ms_on_chats_among_documents(folder):
    bundled = load_recipe("short-first")
    cells = [cell.model_copy(update={"count": 60}) for cell in bundled.cells]
    result = run(folder, bundled.model_copy(update={"cells": cells}), simulate=COST)
    assert result.verdict == "pass"
    assert trial_of(result, "and-45ms").metrics["stall_max_ms"] == pytest.approx(45, abs=0.01)


def test_cadence(folder):
    result = run(folder, load_recipe("cadence"), simulate=COST)
    one, eight = (trial_of(result, arm, "beside-a-decode").metrics for arm in result.arms)
    assert one["contended_steps"] == one["stall_steps"] == eight["stall_steps"] == 16
    assert 121 <= eight["contended_steps"] <= 128
    assert eight["decode_tokens_per_s"] > one["decode_tokens_per_s"]
    assert eight["prefill_tokens_per_s"] < one["prefill_tokens_per_s"]
    assert [trial_of(result, arm, "alone").metrics["steps"] for arm in result.arms] == [16, 16]
    assert result.verdict == "pass"


def test_compute_share(folder):
    result = run(folder, load_recipe("compute-share"), simulate=COST)
    for share in (0.2, 0.4, 0.8):
        realised = trial_of(result, f"share-{share}").metrics["prefill_share"]
        assert realised == pytest.approx(share, abs=0.02)
    assert result.verdict == "pass"


def test_a_percentile_that_moved_with_the_mix_is_called_out(folder):
    result = run(folder, load_recipe("percentile-trap"), simulate=COST)
    assert compared(result, "stall_p50_ms").change < -0.3
    assert compared(result, "stall_total_ms").change > 0.05
    [found] = result.explanations
    assert "only because the mix" in found.warnings[0]
    shapes = [(shape.prompt_tokens, shape.prompts, shape.steps) for shape in found.stalls]
    assert shapes == [(512, 1, 14), (1024, 1, 12)]


@pytest.fixture(scope="module")
def admission(folder):
    return run(folder, load_recipe("admission"), simulate=COST)


def test_estimate_gives_about_twice_the_throughput_of_reserve(admission):
    gains = [c.change for c in admission.comparisons if c.metric == "output_tokens_per_s"]
    assert len(gains) == 4
    assert all(0.7 < gain < 1.3 for gain in gains)
    assert admission.verdict == "pass"


def test_preemptions_lose_no_request_and_change_no_token(folder, admission):
    chosen = load_recipe("admission")
    arms = {name: arm for name, arm in chosen.arms.items() if name != "reserve"}
    chosen = Recipe.parse(dict(chosen) | {"cells": chosen.cells[:1], "arms": arms})
    result = run(folder, chosen, simulate=COST, flags={"kv_tokens": 12_288})
    assert any(trial.metrics["retractions"] for trial in result.trials)
    assert [trial.metrics["completed"] for trial in result.trials] == [256] * 2
    assert {trial.output_hash for trial in result.trials} == {admission.trials[0].output_hash}


def test_eight_replicas_give_eight_times_the_throughput(folder):
    cell = closed(256, 32, 256, concurrency=128)
    chosen = Recipe.parse({"cells": [cell], "arms": {"1": {}, "8": {"engine": {"replicas": 8}}}})
    result = run(folder, chosen, simulate=COST)
    for metric in ("output_tokens_per_s", "decode_tokens_per_s"):
        assert 6 < compared(result, metric).change < 7.5


OTHERS = ["quickstart", "everyday", "acceptance-cpu", "chunk-sweep", "noise", "prefix-cache"]


@pytest.mark.parametrize("name", OTHERS)
def test_the_recipes_for_a_cpu_also_run_simulated(folder, name):
    once = load_recipe(name).model_copy(update={"repeats": 1})
    result = run(folder, once, simulate=COST)
    assert all(trial.valid != trial.expected_invalid for trial in result.trials)
    assert all(check.verdict != "inconclusive" for check in result.checks)
