import json
import re

import pytest

from engine_bridge.client.engine import EngineClient
from engine_bridge.client.fleet import UrlFleet
from engine_bridge.client.launch import LocalEngine
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Ceilings, Policy, parse_assignments
from engine_bridge.simulator.cost import CostModel, load_cost
from recipes.judge.goals import parse_goal
from recipes.kinds.tuning.proof import best_candidate
from recipes.kinds.tuning.scoring import Score, change_cost
from recipes.kinds.tuning.search import Search
from recipes.kinds.tuning.space import Space
from recipes.kinds.tuning.traffic import Traffic, load_traffic
from recipes.kinds.tuning.tuner import TuneOptions, tune
from recipes.reports.content.tuning import tuning_report
from recipes.results.runs import Advice, Comparison, RunResult
from recipes.results.tuning import Candidate, Price
from recipes.runner.progress import Cancelled, ProgressReporter
from recipes.runner.simulation import Simulation
from recipes.runner.testbed import RunConfig
from storage.capture.recorder import Recorder
from tests.recipes.shortcuts import COST, closed, inject, rate, recipe, run

GOAL = "most goodput with TTFT p99 under 400 ms and ITL max under 30 ms"
SMALL = Policy(chunk=1024, max_num_seqs=16, admission="reserve", overlap=False)
SIMULATED = RunConfig(simulate=COST, engine=EngineOptions(simulate=COST), policy=SMALL)


def tuned(history, cell, goal, **options):
    return tune(
        Traffic(recipe(cell)), history, SIMULATED, TuneOptions(goal=parse_goal(goal), **options)
    )


def test_tune_finds_a_better_policy_and_does_not_call_its_repeat_a_confirmation(stepdeck):
    lines = stepdeck("tune", "mixed.toml", "--simulate", COST, "--goal", GOAL, "--progress-json")
    progress = [json.loads(line) for line in lines.splitlines()]
    tuning = progress[-1]["tuning"]
    current, best, *_ = tuning["candidates"]
    assert [p["fraction"] for p in progress] == sorted(p["fraction"] for p in progress)
    assert (tuning["finding"], tuning["best"], tuning["simulated"]) == (
        "predicted",
        best["arm"],
        True,
    )
    assert best["measured"]["itl_max_ms"] < 30 < current["measured"]["itl_max_ms"]
    assert best["measured"]["goodput_per_s"] == pytest.approx(best["predicted"]["goodput_per_s"])
    assert best["measured"]["goodput_per_s"] > 1.1 * current["measured"]["goodput_per_s"]
    assert parse_assignments(tuning["command"].split()[3:]) == best["change"]

    points = [(p["metrics"]["ttft_p99_ms"], p["metrics"]["itl_max_ms"]) for p in tuning["points"]]
    beaten = {a for a in points for b in points if b != a and b[0] <= a[0] and b[1] <= a[1]}
    front = {at for at, point in zip(points, tuning["points"], strict=True) if point["on_front"]}
    assert front == set(points) - beaten

    shown = stepdeck("show", "last")
    assert "confirm" not in shown and "is the same simulation" in " ".join(shown.split())
    assert "Trade-off front" in shown and tuning["command"] in shown
    assert re.search(r"predicted +A/B run", shown) and max(map(len, shown.splitlines())) <= 80


def test_slo_gives_the_limits_of_a_goal_and_the_answer_ends_in_a_command(stepdeck):
    words = "--goal", "lowest TTFT p50", "--slo", "ITL max under 30 ms", "--no-prove", "--json"
    tuning = json.loads(stepdeck("tune", "mixed.toml", "--simulate", COST, *words))
    assert tuning["goal"] == {
        "objective": "ttft_p50_ms",
        "limits": [{"metric": "itl_max_ms", "value": 30, "is_ceiling": True}],
    }
    assert (tuning["policy"]["chunk"], tuning["policy"]["max_num_seqs"]) == (2048, 256)
    assert tuning["launch"]["command"].startswith("vllm serve MODEL --max-num-batched-tokens")


def test_it_says_when_nothing_beats_the_current_policy(history):
    tuning = tuned(history, closed(output=2), "most throughput")
    assert (tuning.finding, tuning.command, history.runs.list()) == ("keep", None, [])


def test_a_limit_is_met_even_at_a_price_in_the_objective(history):
    cell = inject(2, 1024, background_prompt_tokens=8, after_tokens=2)
    tuning = tuned(history, cell, "lowest TTFT p50 with ITL max under 31 ms", candidates=1)
    current, best = tuning.candidates
    assert tuning.finding == "predicted" and best.measured["itl_max_ms"] < 31
    # Four steps of 256 tokens are the fewest that keep each under the limit.
    assert best.measured["ttft_p50_ms"] == pytest.approx(4 * (10.7 + 0.54 + 3.5) + 62.8, rel=0.01)
    assert best.measured["ttft_p50_ms"] > current.measured["ttft_p50_ms"]


def test_goodput_is_not_bought_by_straying_further_from_a_limit(history):
    # Only the injected request, which has no gap, can be good; a larger chunk would hasten it.
    cell = inject(2, 2048, background_prompt_tokens=8, after_tokens=2)
    tuning = tuned(history, cell, "most goodput with ITL max under 1 ms")
    assert (tuning.finding, tuning.candidates[0].predicted_meets_limits) == ("keep", False)


def test_the_highest_rate_is_where_the_goal_stops_holding(history):
    cell = rate(1, 8, prompt=512, output=1, arrivals="poisson")
    tuning = tuned(history, cell, "lowest TTFT p50 with TTFT p99 under 150 ms", prove=False)
    found = tuning.candidates[0].capacity[0].requests_per_s

    def ttft(qps):
        [longer] = recipe(cell | {"qps": qps, "count": 150}).cells
        return Simulation(load_cost(COST)).trial(longer, Policy()).metrics["ttft_p99_ms"]

    assert ttft(found) <= 150 < ttft(found * 1.1)


def test_a_percentile_is_not_bought_with_a_unacceptable_stall_and_any_price_comes_first(history):
    # With a chunk of 8,192, two steps in 300 are stalls, and so lie beyond the percentile.
    more = {"background_prompt_tokens": 8, "after_tokens": 2, "window": "all"}
    cell = inject(1, 8192, background_output_tokens=300, background_finish=True, **more)
    tuning = tuned(history, cell, "lowest ITL p99", prove=False)
    assert tuning.advised_change["chunk"] < 1024
    assert "ttft_p99_ms" in [price.metric for price in tuning.candidates[1].prices]
    answer = tuning_report(tuning).conclusion[0].text
    assert re.match(r"chunk=\d+ has a price: it takes .*TTFT p99 from .* favours", answer)
    assert re.search(r"chunk=\d+ .*passed over: it takes longest stall from", tuning.notes[-1])


def test_a_loss_of_capacity_is_a_price(history):
    cell = rate(5, 6, prompt=256, output=30)
    tuning = tuned(history, cell, "lowest longest stall", prove=False, candidates=1)
    before, after = (each.capacity[0].requests_per_s for each in tuning.candidates)
    assert Price("requests_per_s", before, after) in tuning.candidates[1].prices
    assert "the highest rate from" in tuning.warnings[0]


def test_a_trivial_gain_is_not_worth_a_change(history):
    # One step fewer saves 14 ms of 1.2 s.
    assert tuned(history, closed(2048, 100, 1), "most throughput").finding == "keep"
    assert tuned(history, closed(2048, 2, 1), "most throughput").advised_change == {"chunk": 2048}


def test_changes_that_only_pay_together_are_found():
    class Scorer:
        def contenders(self, policies, best):
            return list(policies)

        def score(self, policy):
            together = policy.max_num_seqs > 16 and policy.step_ms is not None
            meets = dict.fromkeys(("sound", "meets_limits", "meets_when_slow", "competes"), True)
            cost = change_cost(Policy(), policy)
            rest = {"usage": 0, "change_cost": cost, "prices": [], "unacceptable": False}
            return Score(policy, {"gain": together}, objective=together, **meets, **rest)

    ceilings = Ceilings(max_chunk=8192, max_seats=256, decode_priorities=("off", "auto", "paced"))
    (search := Search(Space(ceilings=ceilings), Policy(), Scorer())).run()
    assert [each.policy for each in search.winners(2)] == [Policy(max_num_seqs=32, step_ms="auto")]


def rival(arm, meets, goodput, outcome):
    figures = dict.fromkeys(("baseline", "value", "change", "low", "high"))
    comparison = Comparison(
        cell="c", arm=arm, metric="goodput_per_s", outcome=outcome, pairs=4, **figures
    )
    return Candidate(
        arm=arm,
        change={},
        predicted={},
        predicted_meets_limits=True,
        measured={"goodput_per_s": goodput},
        measured_meets_limits=meets,
        comparisons=[comparison],
    )


JUDGED = {
    "the measured best wins": ([(True, 2, "better"), (True, 3, "better")], "confirmed", "1"),
    "a proven gain before a larger guess": (
        [(True, 3, "inconclusive"), (True, 2, "better")],
        "confirmed",
        "1",
    ),
    "noise proves nothing": ([(True, 3, "inconclusive")], "unconfirmed", "0"),
    "a gain that breaks a limit": ([(False, 3, "better")], "keep", None),
    "the simulator was wrong": ([(True, 0.5, "worse"), (True, 1, "same")], "keep", None),
}


@pytest.mark.parametrize(("rivals", "finding", "arm"), JUDGED.values(), ids=JUDGED)
def test_only_the_measurements_decide(rivals, finding, arm):
    candidates = [rival(str(place), *each) for place, each in enumerate(rivals)]
    actions = {"better": "apply", "inconclusive": "rerun", "worse": "keep", "same": "keep"}
    advice = {c.arm: Advice(action=actions[c.comparisons[0].outcome], text="") for c in candidates}
    everyone = [rival("current", True, 1, "same"), *candidates]
    found, best = best_candidate(parse_goal(GOAL), everyone, RunResult(trials=[], advice=advice))
    assert (found, best and best.arm) == (finding, arm)


def test_a_recording_is_tuned_on_its_engine_which_is_left_as_it_was(
    history, tmp_path, start_engine
):
    cost = {"base_ms": 1, "decode_ms": 0.05, "prefill_base_ms": 0.5, "prefill_token_ms": 0.3}
    (tmp_path / "cost.json").write_text(json.dumps(cost))
    url = start_engine(simulate=tmp_path / "cost.json", max_chunk=1024)
    cell = rate(50, 8, prompt={"p50": 16, "p80": 32, "p90": 700}, output={"p10": 20, "p90": 60})
    with EngineClient(url) as client:
        with Recorder(history, UrlFleet([client.url]), client.keys):
            (tmp_path / "elsewhere").mkdir()
            run(tmp_path / "elsewhere", recipe(cell, repeats=1, warmup=False), url=url)
        traffic, before = load_traffic("last", history), client.policy().config
        options = TuneOptions(goal=parse_goal("lowest longest stall"), candidates=1, repeats=2)
        tuning = tune(traffic, history, RunConfig(url=url), options)
        assert client.policy().config == before
        assert tuning.calibration.run_id == traffic.run.run_id
        assert tuning.cost["prefill_token_ms"] == pytest.approx(0.3, rel=0.01)
        assert tuning.candidates[1].change["chunk"] < 64
        trials = history.trials.of(tuning.run_id)
        assert [trial.metrics["completed"] for trial in trials] == [8] * 4

        def stop_in_the_second_trial(progress):
            reporter.cancelled = progress.trials_done > 0

        reporter = ProgressReporter(stop_in_the_second_trial)
        with pytest.raises(Cancelled):
            tune(traffic, history, RunConfig(url=url), options, reporter)
        assert (client.policy().config, history.runs.get("last").state) == (before, "interrupted")


def test_a_simulated_run_is_tuned_after_its_cost_file_has_moved(stepdeck, history, tmp_path):
    cost = {"base_ms": 1, "decode_ms": 0.05, "prefill_base_ms": 0.5, "prefill_token_ms": 0.3}
    (tmp_path / "cost.json").write_text(json.dumps(cost))
    stepdeck("run", "mixed.toml", "--simulate", "cost.json")
    with (
        LocalEngine(EngineOptions(simulate="cost.json"), Policy()) as engine,
        EngineClient(engine.url) as client,
        Recorder(history, UrlFleet([client.url]), client.keys),
    ):
        cell = closed({"p50": 16, "p90": 200}, 4, 8, concurrency=3)
        run(tmp_path / "elsewhere", recipe(cell, warmup=False), url=engine.url)
    (tmp_path / "cost.json").unlink()
    for run_id, fitted in (("1", False), ("2", True)):
        words = "tune", run_id, "--goal", "lowest longest stall"
        tuning = json.loads(stepdeck(*words, "--no-prove", "--json"))
        assert tuning["cost"]["prefill_token_ms"] == pytest.approx(0.3, rel=0.01)
        assert bool(tuning["calibration"]) == fitted
        assert "give its place with --simulate" in stepdeck(*words, code=2)


def test_calibrate_prints_what_simulate_takes_and_compare_finds_no_difference(stepdeck, tmp_path):
    stepdeck("run", "mixed.toml", "--simulate", COST)
    (tmp_path / "fit.json").write_text(printed := stepdeck("calibrate", "last", "--json"))
    assert CostModel.parse(json.loads(printed)).base_ms == pytest.approx(10.7)
    stepdeck("run", "mixed.toml", "--simulate", "fit.json")
    compared = json.loads(stepdeck("compare", "1", "2", "--json"))["comparisons"]
    assert {c["outcome"] for c in compared if c["metric"].startswith(("ttft", "itl"))} == {"same"}
    assert "run 2 against run 1" in stepdeck("compare", "1", "last")
    assert json.loads(stepdeck("show", "2", "--json"))["run_id"] == 2


REFUSED = {
    "--repeats and --minutes": ("tune", "mixed", "--no-prove", "--repeats", "3"),
    "--minutes does not apply": ("tune", "mixed", "--simulate", COST, "--minutes", "3"),
    "cannot read the goal": ("tune", "mixed", "--goal", "faster"),
    "by both --goal and --slo": ("tune", "mixed", "--goal", GOAL, "--slo", "ITL max under 9 ms"),
    "holds no runs yet": ("tune", "last"),
    "there is no run 7": ("calibrate", "7"),
    "--cell and --all do not apply": ("show", "1", "--json", "--all"),
}


@pytest.mark.parametrize(("cause", "words"), REFUSED.items(), ids=REFUSED)
def test_refusals(stepdeck, cause, words):
    assert cause in stepdeck(*words, code=2)
