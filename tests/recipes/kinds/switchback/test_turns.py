"""Switchbacks in virtual time, and on made-up events."""

import pytest

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import load_cost
from engine_bridge.telemetry.window import Window
from recipes.judge.criteria import limit_check
from recipes.judge.goals import parse_limits
from recipes.judge.slices import Slice, Slicer
from recipes.judge.switchback import switchback_result
from recipes.kinds.switchback.live import plan_switchback
from recipes.results.runs import Trial
from recipes.results.switchback import Switchback
from recipes.runner.loads import Loads
from recipes.runner.virtual_testbed import VirtualTestbed
from tests.recipes.kinds.switchback.virtual import SimulatedFleet, simulate_switchback
from tests.recipes.shortcuts import COST, compared, gates, rate, recipe, simulate
from tests.storage.made import request, step

TRAFFIC = rate(2, 130, prompt=2000, output=150, arrivals="poisson")
FOUND = Policy(prefix_caching=False)


def switchback(change, cell=TRAFFIC, pairs=6, slice_s=5, slo=None, replicas=1):
    testbed = VirtualTestbed(load_cost(COST), EngineOptions(replicas=replicas), FOUND)
    serving = SimulatedFleet(
        [testbed.replicas(FOUND)], Loads(None, None).of(recipe(cell).cells[0], 0)
    )
    plan = Switchback(
        change=change, pairs=pairs, slice_s=slice_s, limits=parse_limits(slo) if slo else ()
    )
    return simulate_switchback(plan, serving)


def test_it_finds_what_two_whole_runs_show_and_claims_no_throughput():
    result = switchback({"step_ms": 40})
    truth = compared(simulate(TRAFFIC, arms={"old": {}, "new": {"step_ms": 40}}), "itl_p99_ms")
    found = compared(result, "itl_p99_ms")
    assert (found.outcome, found.pairs, len(result.trials)) == ("better", 6, 12)
    assert found.change == pytest.approx(truth.change, abs=0.05)
    assert not [c.metric for c in result.comparisons if c.metric.endswith("_per_s")]
    assert (result.verdict, result.exit_code) == (None, 0)


def test_slices_that_are_short_against_the_waits_give_no_one_sided_advice():
    def advice(wait_ms):
        usual = {"ttft_p50_ms": 100, "ttft_max_ms": wait_ms, "itl_max_ms": 100}
        plan = Switchback(change={"step_ms": 40}, pairs=4, slice_s=5)
        slices = [
            Trial(cell="live", arm=arm, repeat=pair, metrics=usual | {"itl_p99_ms": itl_ms})
            for pair in range(4)
            for arm, itl_ms in zip(plan.arms, (90, 40), strict=True)
        ]
        return switchback_result(plan, slices).advice["step_ms=40"].text

    assert advice(900).startswith("Apply step_ms=40")
    assert advice(3000).startswith("Rerun with --slice 15")


def test_the_users_limits_decide_and_stand_beside_the_figures():
    result = switchback({"step_ms": 40}, slo="ITL p95 under 500 ms and ITL max under 2 s")
    advice = result.advice["step_ms=40"]
    assert "itl_p95_ms" in [each.metric for each in advice.evidence]
    assert "ms, limit 2.00 s)" in advice.text
    assert advice.text.endswith("It meets ITL p95 under 500 ms and ITL max under 2.00 s.")


def test_an_arm_against_itself_is_not_called_different_on_two_replicas():
    result = switchback({"chunk": FOUND.chunk}, replicas=2)
    for metric in ("itl_p99_ms", "ttft_p50_ms"):
        assert compared(result, metric).outcome in ("same", "inconclusive")


def test_a_coin_orders_each_pair():
    def firsts(seed):
        order = list(Switchback(change={"chunk": 8}, pairs=40, slice_s=1, seed=seed).order())
        assert len(set(order)) == 80
        return [arm for _, arm in order[::2]]

    assert firsts(0) == firsts(0) != firsts(1)
    assert 12 <= firsts(0).count("current") <= 28


def test_a_step_belongs_where_it_ends_and_a_wait_where_it_began():
    slicer = Slicer()
    slicer.slices += [first := Slice("a", 0, 0, 2, 10), second := Slice("b", 0, 10, 12, 20)]
    slicer.feed(
        [
            step(1, start=1.0, ms=500),
            step(3, start=1.9, ms=200, decodes=3),
            request("arrival", "late", 9.0),
            request("arrival", "settling", 11.0),
            step(5, start=9.5, ms=3000, prompts={"late": 10, "settling": 10}),
            request("first_token", "late", 12.5),
            request("first_token", "settling", 12.5),
        ]
    )
    first, second = first.trial("live"), second.trial("live")
    assert (first.metrics["itl_max_ms"], first.distributions["itl"].count) == (200, 3)
    assert (first.metrics["ttft_max_ms"], first.metrics["stall_steps"]) == (3500, 0)
    assert (second.metrics["stall_max_ms"], second.metrics["ttft_max_ms"]) == (3000, None)


def test_pairs_with_an_empty_slice_are_left_out_and_counted():
    result = switchback({"chunk": 256}, rate(2, 40), pairs=4)
    assert compared(result, "ttft_p50_ms").pairs == 2
    assert "2 of 4 pairs had a slice with no new request" in " ".join(result.notes)
    assert result.verdict is None


def test_waits_that_are_long_against_a_slice_bring_a_warning():
    notes = " ".join(switchback({"chunk": 512}, pairs=4, slice_s=0.5).notes)
    assert "long against a slice of 0.5 s" in notes
    assert "long against" not in " ".join(switchback({"chunk": 512}, rate(2, 20), pairs=1).notes)


def test_a_broken_limit_stops_it_within_the_slice():
    result = switchback({"chunk": 4096}, slo="ITL max under 100 ms", slice_s=20)
    assert (result.verdicts, result.exit_code) == ({"chunk=4096": "fail"}, 1)
    [cut] = [trial for trial in result.trials if trial.arm == "chunk=4096"]
    assert (gates(cut)[0], len(result.trials) <= 2) == ("cut short", True)


def test_requests_that_get_no_token_at_all_break_a_limit():
    endless = rate(2, 20, output=5000)
    result = switchback({"max_num_seqs": 1}, endless, slo="TTFT p99 under 1 s", pairs=1)
    assert result.verdicts == {"max_num_seqs=1": "fail"}


LIMITS = {
    "one in a hundred is allowed": ("ITL p99 under 50 ms", 990, 10, "pass"),
    "more is not": ("ITL p99 under 50 ms", 989, 11, "fail"),
    "one alone proves nothing": ("ITL p99 under 50 ms", 5, 1, "inconclusive"),
    "but breaks a maximum": ("ITL max under 50 ms", 5000, 1, "fail"),
    "a median needs eleven": ("ITL p50 under 50 ms", 0, 10, "inconclusive"),
    "nothing was measured": ("TTFT p99 under 1 s", 5, 5, "inconclusive"),
}


@pytest.mark.parametrize(("slo", "fast", "slow", "verdict"), LIMITS.values(), ids=LIMITS)
def test_when_a_limit_is_broken(slo, fast, slow, verdict):
    [limit], window = parse_limits(slo), Window()
    for ms in [20] * fast + [80] * slow:
        window.latencies["itl"].add(ms)
    assert limit_check("live", "arm", limit.standing(window)).verdict == verdict


@pytest.mark.parametrize(
    ("minutes", "slice_s", "slo", "cause"),
    [
        (float("nan"), 10, "ITL max under 1 s", "must last above 0"),
        (10, 0, "ITL max under 1 s", "--slice must be"),
        (0.25, 10, "ITL max under 1 s", "hold 0 pairs"),
        (10, 10, "throughput over 100 tok/s", "cannot watch throughput"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(minutes, slice_s, slo, cause):
    with pytest.raises(BadInput, match=cause):
        plan_switchback({"chunk": 8}, minutes, slice_s, parse_limits(slo))
