import random
from itertools import pairwise

import numpy as np
import pytest
from msgspec.structs import replace

from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.reasons import MEANINGS, Reason
from engine_bridge.scheduling.pacing import Allowance, Prompt, StepLoad
from engine_bridge.scheduling.pacing.costs import MeasuredCosts
from engine_bridge.scheduling.pacing.registry import pacing_rule
from engine_bridge.step.curve import StepCurve
from engine_bridge.step.work import TERMS, StepWork, attended
from tests.engine_bridge.simulated import SimulatedEngine

LINE = StepCurve(base_ms=20, prefill_token_ms=0.0625)


class KnownCosts(MeasuredCosts):
    def __init__(self, curve=LINE):
        super().__init__()
        self._known = curve
        self.timed_sizes, self.largest_timed = set(range(20)), 8192

    @property
    def curve(self):
        return self._known


def load(length=4096, left=None, age=0.0, behind=(), **keys):
    prompts = [Prompt("r", 0, length, length, left or length)]
    prompts += [Prompt("", 0, each, each, each) for each in behind]
    usual = {
        "prompts": prompts,
        "step_counter": 0,
        "decodes": 8,
        "decode_context_tokens": 4096,
        "fewest_tokens_left": 1000,
        "others_waiting": len(behind),
        "left_unstarted": False,
        "in_flight_prefill": None,
    }
    return StepLoad(now=age, front=prompts[0], **usual | keys)


CADENCE = {"prefill_schedule_interval": 8}
AUTO = {"decode_priority": "auto"}
PACED = {"decode_priority": "paced"}
TIMED = {"step_ms": 50}
AUTO_TIMED = {"step_ms": "auto"}

# A fifth of a whole chunk's rate is 2.44 tokens a millisecond, which takes 58 tokens.
# Paced: 4 steps of 20 ms and 256 ms of tokens, stretched to 420 ms, leave room for 8 steps.
CASES = {
    "on the beat": (CADENCE, load(step_counter=16), 1024, Reason.CADENCE_OPEN),
    "off the beat": (CADENCE, load(step_counter=17), 0, Reason.CADENCE_CLOSED),
    "backlog": (CADENCE, load(step_counter=1, left_unstarted=True), 1024, "queue_not_draining"),
    "decode wins a tie": ({"prefill_compute_share": 0.9}, load(), 0, Reason.DECODE_TURN),
    "four tokens left": (AUTO, load(fewest_tokens_left=4), 0, Reason.DECODE_FINISHING),
    "five tokens left": (AUTO, load(fewest_tokens_left=5), 1024, Reason.FRONT_PROMPT),
    "no co-packing": (AUTO, load(left=300), 300, Reason.FRONT_PROMPT),
    "one chunk": (PACED, load(1024), 1024, Reason.SHORT_PROMPT),
    "a queue": (PACED, load(others_waiting=1), 1024, Reason.OTHERS_WAITING),
    "on time": (PACED, load(), 512, Reason.PACED),
    "a little late": (PACED, load(age=0.03), 683, Reason.PACED),
    "too late": (PACED, load(age=1), 1024, Reason.NO_SLACK),
    "a decode ends with it": (PACED, load(fewest_tokens_left=8), 512, Reason.PACED),
    "a decode ends before": (PACED, load(fewest_tokens_left=7), 1024, Reason.DECODE_ENDS_FIRST),
    "more stretch": (PACED | {"stretch": 2}, load(), 205, Reason.PACED),
    "30 ms of tokens": (TIMED, load(), 480, Reason.STEP_TIME),
    "the rest goes to the next": (TIMED, load(left=100, behind=[80, 900]), 480, "step_time"),
    "decodes take too long": ({"step_ms": 15}, load(), 58, Reason.NO_TIME_LEFT),
    "or nearly": ({"step_ms": 23}, load(), 58, Reason.NO_TIME_LEFT),
    "prompts that fit are not starved": (
        {"step_ms": 23},
        load(left=5, behind=[9]),
        14,
        "step_time",
    ),
    "half a chunk": (AUTO_TIMED, load(behind=[9]), 512, Reason.STEP_TIME),
    "a waiter has no batch slot": (AUTO_TIMED, load(others_waiting=1), 1024, Reason.SEATS_SHORT),
    "one chunk is not cut": (AUTO_TIMED, load(900, behind=[900]), 900, Reason.SHORT_PROMPT),
    "unless many decode": (AUTO_TIMED, load(900, decodes=17), 512, Reason.STEP_TIME),
}


@pytest.mark.parametrize(("policy", "given", "tokens", "reason"), CASES.values(), ids=CASES)
def test_allowance(policy, given, tokens, reason):
    allowance = pacing_rule(Policy(**policy), KnownCosts()).allowance(given)
    assert (allowance.tokens, allowance.reason) == (tokens, reason)


# Launches take 60 ms beyond a graph of 256 tokens, which hides the arithmetic of 640.
FLOOR = StepCurve(base_ms=20, prefill_token_ms=0.0625, launch_ms=((256, 60),))


@pytest.mark.parametrize(
    ("policy", "curve", "tokens", "reason"),
    [
        ({"step_ms": 50}, FLOOR, 248, "step_time"),
        ({"step_ms": 60}, FLOOR, 640, "step_time"),
        ({"step_ms": 20}, FLOOR, 58, "no_time_left"),
        ({"step_ms": 20}, replace(FLOOR, launch_ms=((0, 60),)), 736, "no_time_left"),
        (AUTO_TIMED, replace(FLOOR, launch_ms=((0, 90),)), 1024, "step_time"),
        (PACED | {"stretch": 4}, replace(FLOOR, launch_ms=((0, 90),)), 1024, "no_gain"),
    ],
)
def test_a_step_ends_at_the_far_end_of_a_flat_part(policy, curve, tokens, reason):
    allowance = pacing_rule(Policy(**policy), KnownCosts(curve)).allowance(load())
    assert (allowance.tokens, allowance.reason) == (tokens, reason)


def test_every_reason_has_a_meaning():
    assert set(MEANINGS) == set(Reason)


@pytest.mark.parametrize(
    ("late_ms", "tokens", "reason"),
    [(-40, 512, "paced"), (4, 512, "paced"), (15, 598, "paced"), (5000, 1024, "no_slack")],
)
def test_paced_keeps_its_pace_unless_that_would_break_its_stretch(late_ms, tokens, reason):
    rule = pacing_rule(Policy(**PACED), KnownCosts())
    rule.allowance(load())
    assert rule.allowance(load(left=3584, age=(52 + late_ms) / 1000)) == Allowance(tokens, reason)


def inject(sim, prompt):
    name = sim.send(prompt)
    steps = sim.run(until=name)
    return sim.ttft_ms(name), steps


def test_paced_measures_its_costs_and_ignores_a_switch():
    sim = SimulatedEngine(cost={"decode_context_ms": 1e-4, "prefill_context_ms": 1e-5})
    sim.start_decodes(3, max_tokens=20)
    sim.run()
    sim.engine.switch(Policy(**PACED), 1)
    cost = sim.engine.scheduler.costs.prompt_cost(8, 1000)
    assert cost.overhead == pytest.approx(10.7 + 8 * 0.27 + 0.1 + 3.5, rel=1e-3)
    assert cost.per_token == pytest.approx(0.0613, rel=1e-3)
    assert cost.work(900, 200) == pytest.approx(200 * (0.0613 + 1000 * 1e-5), rel=1e-3)
    assert cost.tokens_within(900, cost.work(900, 200)) == 200


def test_paced_steps_are_equal_in_time_where_tokens_grow_dearer():
    results = []
    for policy in ({}, PACED):
        sim = SimulatedEngine(cost={"prefill_context_ms": 3e-5}, **policy)
        sim.start_decodes(8)
        results.append(inject(sim, 4096))
    (normal_ttft, _), (ttft, steps) = results
    assert 1.2 < ttft / normal_ttft <= 1.25
    assert steps[-2].prefill_tokens < steps[0].prefill_tokens / 2
    times = [step.duration_ms for step in steps[:-1]]
    assert max(times) / min(times) < 1.01


def test_the_profile_alone_tells_a_decodes_cost_from_its_contexts():
    costs = SimulatedEngine(cost={"decode_context_ms": 1e-4}).engine.scheduler.costs
    found = [getattr(costs.fit(), term) for term in TERMS]
    assert found == pytest.approx([10.7, 0.27, 1e-4, 3.5, 0.0613, 0, 0], abs=1e-7)


@pytest.mark.parametrize("overlap", [False, True])
def test_step_ms_holds_as_prompts_and_decodes_deepen(overlap):
    deepening = {"prefill_context_ms": 3e-5, "decode_context_ms": 1e-3}
    sim = SimulatedEngine(cost=deepening, overlap=overlap, **TIMED)
    sim.start_decodes(8)
    sim.send(3000, 500)
    steps = [step for step in inject(sim, 4096)[1] if step.prefill_tokens]
    assert max(step.prefill_reqs for step in steps) == 2
    assert all(49.7 < step.duration_ms <= 50.001 for step in steps[:-1])


def test_step_ms_follows_an_engine_that_slows_down():
    sim = SimulatedEngine(**TIMED)
    sim.start_decodes(8)
    inject(sim, 20_000)
    sim.executor.speed_factor = 1.5
    steps = inject(sim, 40_000)[1]
    assert steps[0].duration_ms == pytest.approx(75, rel=0.01)
    assert max(step.duration_ms for step in steps[2:]) < 1.1 * 50
    assert [step.duration_ms for step in steps[48:-1]] == pytest.approx(
        [50] * (len(steps) - 49), rel=0.1
    )


def test_step_ms_gives_the_whole_chunk_until_a_prompt_has_been_timed():
    allowance = pacing_rule(Policy(**TIMED), MeasuredCosts()).allowance(load())
    assert allowance == Allowance(1024, Reason.NOT_TIMED)


def scattering(deviation, **policy):
    sim, rng = SimulatedEngine(**policy), random.Random(0)
    forward = sim.executor.forward

    def noisy(plan):
        sim.executor.speed_factor = rng.lognormvariate(0, deviation)
        forward(plan)

    sim.executor.forward = noisy
    sim.start_decodes(8)
    return sim


@pytest.mark.parametrize(("deviation", "least_median"), [(0.02, 49), (0.2, 36)])
def test_step_ms_aims_lower_only_where_steps_scatter(deviation, least_median):
    steps = inject(scattering(deviation, **TIMED), 120_000)[1]
    median, tail = np.percentile([step.duration_ms for step in steps], [50, 95])
    assert median > least_median and tail < 1.2 * 50


def test_one_pause_does_not_shorten_the_steps_after_it():
    sim = SimulatedEngine(**TIMED)
    sim.start_decodes(8)
    inject(sim, 20_000)
    sim.executor.speed_factor = 3
    inject(sim, 400)
    sim.executor.speed_factor = 1
    assert inject(sim, 2000)[1][0].duration_ms == pytest.approx(50, rel=0.1)


def test_paced_bears_noisy_steps():
    sim = scattering(0.05, **PACED)
    for _ in range(10):
        ttft, steps = inject(sim, 4096)
        assert ttft < 1.33 * 316.5
        assert max(step.duration_ms for step in steps) < 0.75 * 79.1


@pytest.mark.parametrize(
    "policy", [CADENCE, AUTO, PACED, TIMED, {"prefill_compute_share": 0.2}], ids=str
)
def test_a_prompt_alone_is_never_slowed(policy):
    _, steps = inject(SimulatedEngine(**policy), 4096)
    assert [(step.prefill_tokens, step.reason) for step in steps] == [(1024, "no_decode")] * 4


def test_cadence_yields_until_the_queue_has_started():
    sim = SimulatedEngine(**CADENCE)
    sim.start_decodes(1)
    for _ in range(3):
        sim.send(1024)
    reasons = [step.reason for step in sim.run(4)]
    assert reasons == ["cadence_open", "queue_not_draining", "queue_not_draining", "no_prompt"]


@pytest.mark.parametrize("length", [2048, 2050, 2049])
def test_cadence_defers_a_partly_cached_prompt_but_not_a_wholly_cached_one(length):
    sim, prompt = SimulatedEngine(**CADENCE), list(range(length))
    inject(sim, prompt)
    sim.start_decodes(1)
    sim.engine.step_counter = 1
    partly, wholly = sim.send(prompt + [5] * 40), sim.send(prompt)
    (step,) = sim.run(1)
    assert (step.prefill_budget, step.prefill_tokens, step.cached_tokens) == (0, 1, length - 1)
    assert wholly in sim.endings
    assert len(sim.run(until=partly)) == 7
    assert sim.endings[partly].cached_tokens == 2048


@pytest.mark.parametrize("share", [0.2, 0.5, 0.8])
@pytest.mark.parametrize("overlap", [False, True])
def test_the_share_is_realised(share, overlap):
    sim = SimulatedEngine(prefill_compute_share=share, overlap=overlap)
    sim.start_decodes(4)
    steps = [step for step in inject(sim, 32 * 1024)[1] if step.contended]
    prefill = sum(step.execute_ms for step in steps if step.prefill_tokens)
    assert prefill / sum(step.execute_ms for step in steps) == pytest.approx(share, abs=0.02)


def test_the_clocks_reset_when_contention_ends():
    sim = SimulatedEngine(prefill_compute_share=0.2)
    sim.start_decodes(4)
    for _ in range(2):
        assert [step.reason for step in inject(sim, 1024)[1]] == ["decode_turn", "prefill_turn"]
        sim.run(1)


def auto_shares(sim, name):
    steps = [step for step in sim.run(until=name) if step.contended]
    for before, after in pairwise(steps):
        elapsed = after.started_at - before.started_at
        assert abs(after.target_share - before.target_share) <= 0.05 * elapsed + 1e-9
    shares = [step.target_share for step in steps]
    assert shares[:2] == [0.4, 0.4]
    assert 0.2 <= min(shares) <= max(shares) <= 0.8
    return shares


def test_auto_gives_an_old_prompt_more_time():
    sim = SimulatedEngine(prefill_compute_share="auto")
    sim.start_decodes(4)
    shares = auto_shares(sim, sim.send(130_000, arrived_at=-3600))
    assert shares == sorted(shares)
    assert shares[-1] > 0.78


def test_auto_gives_stalled_decodes_more_time():
    sim = SimulatedEngine(prefill_compute_share="auto", chunk=8192)
    sim.start_decodes(4)
    name = sim.send(130_000)
    assert min(auto_shares(sim, name)) < 0.39
    fairness = sim.engine.status().fairness
    assert fairness.prefill_compute_share == "auto"
    assert fairness.local_prefill_backlog_tokens == 0


def test_one_step_timed_far_too_short_does_not_bend_the_fit():
    costs = MeasuredCosts()
    for decodes, start, tokens in [(1, 0, 0), (4, 0, 0), (0, 0, 16), (3, 0, 64), (0, 0, 64)] * 2 + [
        (4, 0, 1024),
        (4, 1024, 1024),
    ]:
        work = StepWork(decodes, 70 * decodes, tokens > 0, tokens, attended(start, tokens))
        costs.add(work, 10 + 0.2 * decodes + 0.1 * tokens)
    costs.add(StepWork(1, 65, 2, 128, 4096), 6.6)
    found = costs.prompt_cost(4, 280)
    assert (found.overhead, found.work(0, 1024)) == pytest.approx((10.8, 102.4), rel=0.06)


def test_a_prompt_token_has_a_cost_even_where_noise_has_swamped_the_fit():
    costs = MeasuredCosts()
    for tokens, duration_ms in [(0, 1.3), (16, 1.3), (64, 1.2), (128, 1.1)] * 4:
        costs.add(StepWork(1, 0, bool(tokens), tokens), duration_ms)
    cost = costs.prompt_cost(1, 0)
    assert cost.work(0, 1024) > 1
