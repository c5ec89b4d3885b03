import pytest

from engine_bridge.protocol.errors import BadInput
from engine_bridge.step.request import Sampling
from tests.engine_bridge.simulated import SimulatedEngine


def shapes(steps):
    return [(step.decode_reqs, [span.tokens for span in step.prefills]) for step in steps]


def test_prompts_in_progress_go_first_and_share_a_step_with_newcomers():
    sim = SimulatedEngine(chunk=100)
    for length in (150, 30, 60):
        sim.send(length, 2)
    assert shapes(sim.run()) == [(0, [100]), (0, [50, 30, 20]), (2, [40]), (1, [])]
    assert [step.output_tokens for step in sim.steps] == [0, 2, 3, 1]
    assert [step.contended for step in sim.steps] == [False, False, True, False]
    assert [step.reason for step in sim.steps] == [*["no_decode"] * 2, "unpaced", "no_prompt"]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [({"max_num_seqs": 1}, "no_seat"), ({"cost": {"kv_tokens": 128}}, "no_memory")],
)
def test_a_waiter_without_a_slot_or_memory_makes_no_contention(keys, reason):
    sim = SimulatedEngine(**keys)
    sim.send(10, 60), sim.send(10, 60)
    steps = sim.run()
    assert {(step.contended, step.reason, step.waiting) for step in steps[1:60]} == {
        (False, reason, 1)
    }
    assert steps[60].prefill_tokens == 10


def test_no_controller_is_built_with_pacing_off():
    assert SimulatedEngine().engine.scheduler.pacer.rule is None


def test_a_request_that_can_never_fit_is_refused_at_once_and_the_next_runs():
    sim = SimulatedEngine(cost={"kv_tokens": 128, "max_model_len": 512})
    with pytest.raises(BadInput, match=r"200 prompt tokens.*8 blocks of 16 tokens \(128 in all\)"):
        sim.send(200)
    small = sim.send(10, 118)
    sim.run()
    assert sim.endings[small].outcome == "length"
    assert sim.event("r0", "end").outcome == "rejected"


@pytest.mark.parametrize("overlap", [False, True])
def test_a_cancelled_request_gives_up_its_slot_and_pages(overlap):
    sim = SimulatedEngine(max_num_seqs=1, overlap=overlap)
    first, second = sim.send(100, 1000), sim.send(16, 16)
    sim.run(5)
    sim.engine.cancel(first)
    steps = sim.run()
    assert sim.endings[first].output_tokens == len(sim.outputs[first]) == 5
    assert steps[overlap].prefills[0].request_id == second
    assert steps[overlap + 1].kv_used_blocks == 2


@pytest.mark.parametrize(
    ("keys", "outcome", "length"),
    [
        ({}, "length", 9),
        ({"stop_after": 4}, "stop", 4),
        ({"sampling": Sampling(stop_tokens=frozenset({12}))}, "stop", 3),
        ({"sampling": Sampling(stop_tokens=frozenset({12, 15}), min_tokens=3)}, "stop", 6),
        ({"stop_check": lambda token: token == 14}, "stop", 5),
    ],
)
@pytest.mark.parametrize("overlap", [False, True])
def test_how_a_request_ends(keys, outcome, length, overlap):
    sim = SimulatedEngine(overlap=overlap)
    name = sim.send([0] * 11, 9, **keys)
    sim.run()
    assert sim.outputs[name] == list(range(10, 10 + length))
    assert sim.endings[name].outcome == outcome
    assert sum(step.output_tokens for step in sim.steps) == length


def test_overlap_hides_the_time_between_steps():
    times = {}
    for overlap in (False, True):
        sim = SimulatedEngine(cost={"gap_ms": 2}, overlap=overlap)
        sim.start_decodes(1)
        times[overlap] = sim.run(1)[0].duration_ms
    assert times == pytest.approx({False: 12.97, True: 10.97})


def test_the_drain_estimate_is_near_the_real_wait():
    sim = SimulatedEngine(max_num_seqs=4)
    for _ in range(12):
        sim.send(512, 200)
    sim.run(20)
    estimate, began = sim.engine.status().drain_estimate_s, sim.clock()
    sim.run()
    assert estimate == pytest.approx(sim.clock() - began, rel=0.1)
