import pytest

from tests.engine_bridge.ledger import LAYOUTS, LedgerExecutor, expected_output
from tests.engine_bridge.simulated import SimulatedEngine


def ratio(sim):
    return sim.engine.scheduler.admission.new_token_ratio


def test_the_ratio_falls_over_600_decode_steps_and_resets_when_idle():
    sim = SimulatedEngine(admission="estimate")
    sim.send(16, 800)
    sim.run(301)
    assert ratio(sim) == pytest.approx((0.7 + 0.098) / 2)
    sim.run(400)
    assert ratio(sim) == 0.098
    sim.run()
    assert ratio(sim) == 0.7


# The first takes 63 blocks whole, or 45 at 70% of its output. The second needs 51 of 100.
@pytest.mark.parametrize(
    ("admission", "ignore_eos", "running"),
    [("reserve", False, 1), ("estimate", False, 2), ("estimate", True, 1)],
)
def test_only_a_request_that_may_stop_early_is_discounted(admission, ignore_eos, running):
    sim = SimulatedEngine(cost={"kv_tokens": 1600}, admission=admission)
    sim.send(16, 992, ignore_eos=ignore_eos)
    sim.run(1)
    sim.send(16, 800)
    assert sim.run(1)[0].running == running


def test_a_newcomer_is_not_discounted():
    sim = SimulatedEngine(cost={"kv_tokens": 1600}, admission="estimate")
    sim.send(16, 800), sim.send(16, 800)
    assert [step.running for step in sim.run(2)] == [1, 2]


def test_the_least_advanced_is_preempted_and_comes_back_first():
    sim = SimulatedEngine(cost={"kv_tokens": 1600}, admission="estimate", prefix_caching=False)
    old = sim.send(16, 900)
    sim.run(1)
    young = sim.send(16, 900)
    sim.run(1)
    late = sim.send(16, 900)
    while not sim.run(1)[0].retracted:
        pass
    preemption = sim.event(young, "retraction")
    generated = len(sim.outputs[old]) - 1
    assert ratio(sim) == pytest.approx((generated + 20) / 900 - 0.602 / 600)
    sim.run()
    admitted = [event.request_id for event in sim.request_events if event.phase == "admission"]
    assert admitted[:4] == [old, young, young, late]
    assert sum(step.recomputed_tokens for step in sim.steps) >= 16 + preemption.output_tokens
    assert {len(tokens) for tokens in sim.outputs.values()} == {900}


def test_the_least_urgent_is_preempted_first():
    sim = SimulatedEngine(cost={"kv_tokens": 1600}, admission="estimate")
    old = sim.send(16, 900, priority=1)
    sim.run(5)
    sim.send(16, 900)
    sim.run()
    assert {event.request_id for event in sim.request_events if event.phase == "retraction"} == {
        old
    }


@pytest.mark.parametrize("admission", ["reserve", "estimate"])
@pytest.mark.parametrize("context", [512, 8192])
def test_chats_with_no_max_tokens_share_a_pool_of_one_context(admission, context):
    sim = SimulatedEngine(cost={"kv_tokens": context}, admission=admission)
    for _ in range(6):
        sim.send(16, context - 16, stop_after=40, open_ended=True)
    steps = sim.run()
    assert (steps[0].running, len(steps)) == (6, 40)


@pytest.mark.parametrize("overlap", [False, True])
def test_under_reserve_only_a_chat_with_no_max_tokens_is_preempted(overlap):
    sim = SimulatedEngine(
        executor=lambda clock: LedgerExecutor(LAYOUTS["full"], 20, clock), overlap=overlap
    )
    sim.executor.checking = True
    chats = [sim.send([first] * 14, 306, open_ended=True, priority=-1) for first in range(2)]
    sim.run(3)
    limited = sim.send([9] * 14, 150)
    sim.run()
    preempted = {event.request_id for event in sim.request_events if event.phase == "retraction"}
    assert preempted == set(chats)
    assert next(iter(sim.endings)) == limited
    assert [sim.outputs[name] for name in chats] == [expected_output([n] * 14, 306) for n in (0, 1)]
    assert sim.executor.faults == []


@pytest.mark.parametrize("share", [0.05, 0.95, "auto"])
@pytest.mark.parametrize("admission", ["reserve", "estimate"])
@pytest.mark.parametrize("overlap", [False, True])
def test_compute_share_with_a_full_pool_never_stops(share, admission, overlap):
    keys = {"admission": admission, "overlap": overlap, "prefill_compute_share": share}
    sim = SimulatedEngine(cost={"kv_tokens": 1024}, chunk=64, short_first=3, **keys)
    for number in range(12):
        sim.send(20 + number % 3 * 250, 400, open_ended=number % 2 == 0, stop_after=250)
    steps = sim.run(5000)
    assert [len(output) for output in sim.outputs.values()] == [250] * 12
    assert {"no_memory", "prefill_turn", "decode_turn"} <= {step.reason for step in steps}
    assert all(step.decode_reqs or step.prefill_tokens for step in steps)


@pytest.mark.parametrize("layout", ["full", "window and full", "all three"])
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("prefix_caching", [False, True])
@pytest.mark.parametrize(
    "pacing",
    [
        {},
        {"prefill_schedule_interval": 4},
        {"prefill_compute_share": "auto"},
        {"decode_priority": "auto"},
        {"decode_priority": "paced"},
    ],
    ids=str,
)
def test_forced_preemptions_change_no_token(layout, overlap, prefix_caching, pacing):
    blocks = 2 * LAYOUTS[layout].peak_blocks(14 + 160, chunk=12 * (1 + overlap)) - 2
    sim = SimulatedEngine(
        executor=lambda clock: LedgerExecutor(LAYOUTS[layout], blocks, clock),
        admission="estimate",
        chunk=12,
        overlap=overlap,
        prefix_caching=prefix_caching,
        **pacing,
    )
    sim.executor.checking = True
    prompts = [[first] * 14 for first in range(3)]
    names = [sim.send(prompt, 160) for prompt in prompts]
    steps = sim.run()
    assert sum(step.retracted for step in steps) > 0
    assert sim.executor.faults == []
    assert [sim.outputs[name] for name in names] == [expected_output(p, 160) for p in prompts]
    fresh = sum(s.prefill_tokens + s.cached_tokens - s.recomputed_tokens for s in steps)
    assert fresh == 3 * 14
