import json
import random
import shlex

import pytest

from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy, parse_assignments
from engine_bridge.simulator.cost import load_cost
from recipes.judge.goals import parse_limits
from recipes.kinds.capacity import planner, workload
from recipes.kinds.tuning.boundary import Boundary
from recipes.kinds.tuning.launch import vllm_launch
from recipes.kinds.tuning.prediction import Predictor, TrialSpec
from recipes.runner.early_stop import LimitOutOfReach
from recipes.runner.loads import Loads
from recipes.runner.simulation import Simulation
from tests.recipes.shortcuts import COST, rate, recipe

SLO = "TTFT p99 under 150 ms and TPOT p99 under 30 ms"


@pytest.fixture
def trace(tmp_path):
    draw, at_s, rows = random.Random(0), 0.0, ["timestamp_s,input_tokens,output_tokens"]
    for _ in range(40):
        rows.append(f"{at_s:.4f},{draw.randint(20, 400)},{draw.randint(10, 30)}")
        at_s += draw.expovariate(40)
    (tmp_path / "trace.csv").write_text("\n".join(rows))
    return {"kind": "trace", "path": str(tmp_path / "trace.csv")}


def meets(cell, policy, replicas=1):
    simulation = Simulation(load_cost(COST), EngineOptions(replicas=replicas))
    metrics = simulation.trial(recipe(cell).cells[0], Policy.parse(policy)).metrics
    return metrics["ttft_p99_ms"] <= 150 and metrics["tpot_p99_ms"] <= 30


def test_the_rate_and_the_replicas_hold_and_tune_finds_the_same(stepdeck, trace):
    flags = "trace.csv", "--simulate", COST, "--max-num-seqs", "2", "--json"
    plan = json.loads(stepdeck("capacity", *flags, "--slo", SLO))
    policy, speed = plan["policy"], plan["max_qps"] / plan["offered_qps"]
    assert plan["max_qps"] > 2 * plan["current_max_qps"]
    assert meets(trace | {"speed": speed}, policy)
    assert not all(point["keeps_up"] and point["meets_limits"] for point in plan["curve"][-2:])
    assert meets(trace, policy, plan["replicas"]) and not meets(trace, policy, 1)
    assert parse_assignments(plan["command"].split()[3:]) == plan["change"]
    rates = [point["qps"] for point in plan["curve"]]
    assert rates == sorted(rates) and plan["max_qps"] in rates

    shown = " ".join(stepdeck("show", "last").split())
    assert f"does not fit on one replica: it needs {plan['replicas']}." in shown
    assert "TTFT p99 against req/s" in shown and "within limits against req/s" in shown
    assert stepdeck("export", "last", "-f", "html").count("<svg") >= 3
    replicas = json.loads(stepdeck("query", "SELECT DISTINCT replica FROM steps", "--json"))
    assert len(replicas) == plan["replicas"]

    tuning = json.loads(stepdeck("tune", *flags, "--goal", f"highest request rate with {SLO}"))
    current, best, *_ = tuning["candidates"]
    assert best["capacity"][0]["requests_per_s"] == plan["max_qps"]
    assert best["measured_meets_limits"] and not current["measured_meets_limits"]


@pytest.mark.parametrize("speed", [1, 2])
def test_a_short_heavy_burst_decides_though_lighter_requests_come_closer_together(
    stepdeck, tmp_path, monkeypatch, speed
):
    for module in (workload, planner):
        monkeypatch.setattr(module, "MOST_REQUESTS", 100)
        monkeypatch.setattr(module, "SEARCHED", 50)
    light = [f"{n / 200},16,2" for n in range(200)]
    calm = [f"{2 + n / 2},16,2" for n in range(200)]
    burst = [f"{60.1 + n / 100},1500,2" for n in range(20)]
    rows = "\n".join(["timestamp_s,input_tokens,output_tokens", *light, *calm, *burst])
    (path := tmp_path / "burst.csv").write_text(rows)
    words = "capacity", "burst.csv", "--simulate", COST, "--speed", str(speed)
    plan = json.loads(stepdeck(*words, "--slo", "TTFT p99 under 400 ms", "--json"))

    def ttft_ms(replicas):
        [cell] = recipe({"kind": "trace", "path": str(path), "speed": speed}).cells
        simulation = Simulation(load_cost(COST), EngineOptions(replicas=replicas))
        return simulation.trial(cell, Policy.parse(plan["policy"])).metrics["ttft_p99_ms"]

    count, spread = plan["replicas"], plan["within_error"]
    assert ttft_ms(count) <= 400 < ttft_ms(count - 1)
    assert (plan["requests"], plan["gpus"]) == (420, count)
    assert plan["offered_qps"] == pytest.approx(speed * 419 / 101.5)
    assert 60 <= plan["deciding"]["since_s"] <= plan["deciding"]["until_s"] <= 60.5
    assert spread["fewest"] <= count <= spread["most"]
    assert "The stretch from 1:00 to 1:00 decides" in " ".join(stepdeck("show", "last").split())


@pytest.mark.parametrize("answer", [1, 2, 7, 30, 31, None])
@pytest.mark.parametrize("guess", [1, 7, 31])
def test_a_boundary_is_found_from_any_guess(guess, answer):
    search = Boundary(guess=guess, most=31)
    while number := search.next_try:
        search.record(number, number >= (answer or 99))
    assert search.enough == answer


def test_stock_flags_are_preferred_and_the_plug_in_is_named_only_where_it_is_needed():
    options = EngineOptions(simulate="h100", model="my models/$(x)")
    stock = Policy(chunk=2048, max_num_seqs=256, admission="estimate", overlap=True)
    launch = vllm_launch(options, stock, budget=8192)
    assert not launch.env and shlex.split(launch.command) == [
        *("vllm", "serve", "my models/$(x)", "--max-num-batched-tokens", "2048"),
        *("--max-num-seqs", "256", "--async-scheduling", "--enable-prefix-caching"),
    ]
    launch = vllm_launch(options, stock.merged({"chunk": 128}), budget=8192)  # below the slots
    assert launch.env == {"STEPDECK_CHUNK": "128"}
    assert "--max-num-batched-tokens 8192" in launch.command and "--scheduler-cls" in launch.command


@pytest.mark.parametrize(
    ("target", "begins", "slots"),
    [((), "vllm serve", 1024), (("--target", "stepdeck"), "stepdeck serve", 256)],
)
def test_the_current_policy_is_the_targets_default(stepdeck, tmp_path, target, begins, slots):
    rows = "".join(f"{n * 9},s{n // 2},{100 + n % 2 * 50},4\n" for n in range(6))
    (tmp_path / "chats.csv").write_text(
        f"timestamp_s,session_id,input_tokens,output_tokens\n{rows}"
    )
    words = "capacity", "chats.csv", "--simulate", "h100-dense", *target
    plan = json.loads(stepdeck(*words, "--json"))
    assert plan["launch"]["command"].startswith(begins)
    assert f"--max-num-seqs {slots}" in plan["launch"]["command"] and not plan["change"]
    shown = stepdeck("show", "last")
    assert "sessions/s fits on one replica" in shown and plan["offered_qps"] == 2 / 36


def test_the_sizes_of_a_model_that_needs_several_cards_are_compared(stepdeck, tmp_path):
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    shape |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
    shape |= {"model_type": "llama", "max_position_embeddings": 8192}
    (tmp_path / "large").mkdir()
    (tmp_path / "large" / "config.json").write_text(json.dumps(shape))
    rows = "".join(f"{n / 10},2000,2\n" for n in range(8))
    (tmp_path / "few.csv").write_text(f"timestamp_s,input_tokens,output_tokens\n{rows}")
    words = "capacity", "few.csv", "--simulate", "h100", "--model", "large", "--json"
    plan = json.loads(stepdeck(*words, "--slo", "TTFT max under 300 ms"))
    gpus = {size["tensor_parallel_size"]: size["gpus"] for size in plan["sizes"]}
    cards = plan["gpus"] // plan["replicas"]
    assert {4, 8} <= gpus.keys() and 1 not in gpus
    assert plan["gpus"] == gpus[cards] == min(filter(None, gpus.values()))
    assert f"vllm serve large --tensor-parallel-size {cards} " in plan["launch"]["command"]
    assert "tensor parallel size" in " ".join(stepdeck("show", "last").split())


def test_progress_tells_the_time_left_before_the_last_stage(stepdeck, trace):
    words = "capacity", "trace.csv", "--simulate", COST, "--progress-json"
    progress = [json.loads(line) for line in stepdeck(*words).splitlines()]
    assert [p["fraction"] for p in progress] == sorted(p["fraction"] for p in progress)
    assert next(p for p in progress if p["topic"] == "Counting replicas")["remaining_s"] > 0


SHARING = {
    "unrelated prompts": {},
    "a shared prefix": {"shared_prefix_tokens": 200},
    "turns": {"turns": 2},
}


@pytest.mark.parametrize("keys", SHARING.values(), ids=SHARING)
def test_a_search_sees_what_a_plain_trial_does(keys):
    [cell] = recipe(rate(30, 12, 200, 20, **keys)).cells
    cost = load_cost(COST).model_copy(update={"kv_tokens": 1024})
    predictor = Predictor(cost, EngineOptions(), Loads(None, None), 0, lambda: None)
    [found] = predictor.predict([TrialSpec(cell, Policy())])
    ignored = dict.fromkeys(["schedule_p99_ms"])
    assert found.metrics | ignored == Simulation(cost).trial(cell, Policy()).metrics | ignored


def test_traffic_that_cannot_fit_is_told_so(stepdeck, trace):
    words = "capacity", "trace.csv", "--simulate", COST, "--slo", "TTFT p99 under 20 ms"
    shown = " ".join(stepdeck(*words, code=1).split())
    assert "req/s does not fit. One replica meets the limits at no rate" in shown
    assert "Even on 64 replicas, TTFT p99 is 3" in shown and "policy set" not in shown


def test_a_burst_that_no_rate_eases_still_gets_its_replicas(stepdeck, tmp_path):
    rows = "".join(f"{n // 4 * 10},1000,1\n" for n in range(8))
    (tmp_path / "bursts.csv").write_text(f"timestamp_s,input_tokens,output_tokens\n{rows}")
    words = "capacity", "bursts.csv", "--simulate", COST, "--slo", "TTFT max under 100 ms"
    plan = json.loads(stepdeck(*words, "--json"))
    assert (plan["max_qps"], plan["replicas"]) == (None, 4)


@pytest.mark.parametrize("metric", ["TTFT p50", "TTFT max", "TPOT p90", "ITL p99", "E2E p99"])
def test_a_trial_is_stopped_only_if_it_would_break_its_limit(metric):
    [cell] = recipe(rate(30, 21, {"p10": 50, "p90": 900}, 6, arrivals="poisson")).cells
    simulation = Simulation(load_cost(COST))
    value = simulation.trial(cell, Policy()).metrics[f"{metric.lower().replace(' ', '_')}_ms"]

    def trial(limit):
        return simulation.trial(cell, Policy(), stop_beyond=parse_limits(f"{metric} <= {limit} ms"))

    assert trial(f"{value:.6f}").metrics["completed"] == 21
    with pytest.raises(LimitOutOfReach):
        trial(f"{value * 0.8:.6f}")


REFUSED = {
    "counts the replicas itself": ("mixed", "--replicas", "2"),
    "--qps must be": ("mixed", "--qps", "0"),
    "--qps or --speed": ("mixed", "--qps", "1", "--speed", "2"),
    "no rate for --speed": ("mixed.toml", "--speed", "2"),
    "admission is fixed": ("mixed", "--target", "vllm", "--admission", "reserve"),
    "give only limits": ("mixed", "--slo", "lowest TTFT p50"),
    "unknown cell 'nope'": ("mixed", "--cell", "nope"),
    "has no rate to raise": ("everyday", "--cell", "long-prompt"),
    "absent.csv": ("absent.csv",),
}


@pytest.mark.parametrize(("cause", "words"), REFUSED.items(), ids=REFUSED)
def test_refusals(stepdeck, cause, words):
    assert cause in stepdeck("capacity", *words, "--simulate", COST, code=2)


def test_no_change_is_advised_that_gains_neither_a_replica_nor_rate(stepdeck, trace, monkeypatch):
    monkeypatch.setattr(planner, "_STOCK_GAIN", 100)  # more than any policy gains
    flags = "trace.csv", "--simulate", "h100-dense", "--max-num-seqs", "8", "--json"
    plan = json.loads(stepdeck("capacity", *flags, "--slo", SLO))
    assert (plan["replicas"], plan["change"]) == (1, {})
    assert max(other["gain"] for other in plan["alternatives"]) > 0
