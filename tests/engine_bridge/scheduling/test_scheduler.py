import pytest

from engine_bridge.protocol.errors import BadInput
from engine_bridge.step.request import Sampling
from tests.engine_bridge.simulated import Bench


def shapes(steps):
    return [(step.decode_reqs, [span.tokens for span in step.prefills]) for step in steps]


def test_prompts_in_progress_go_first_and_share_a_step_with_newcomers():
    bench = Bench(chunk=100)
    for length in (150, 30, 60):
        bench.send(length, 2)
    assert shapes(bench.run()) == [(0, [100]), (0, [50, 30, 20]), (2, [40]), (1, [])]
    assert [step.output_tokens for step in bench.steps] == [0, 2, 3, 1]
    assert [step.contended for step in bench.steps] == [False, False, True, False]
    assert [step.reason for step in bench.steps] == [*["no_decode"] * 2, "unpaced", "no_prompt"]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [({"max_num_seqs": 1}, "no_seat"), ({"cost": {"kv_tokens": 128}}, "no_memory")],
)
def test_a_waiter_without_a_seat_or_memory_makes_no_contention(keys, reason):
    bench = Bench(**keys)
    bench.send(10, 60), bench.send(10, 60)
    steps = bench.run()
    assert {(step.contended, step.reason, step.waiting) for step in steps[1:60]} == {
        (False, reason, 1)
    }
    assert steps[60].prefill_tokens == 10


def test_no_controller_is_built_with_pacing_off():
    assert Bench().engine.scheduler.pacer.rule is None


def test_a_request_that_can_never_fit_is_refused_at_once_and_the_next_runs():
    bench = Bench(cost={"kv_tokens": 128, "max_model_len": 512})
    with pytest.raises(BadInput, match=r"200 prompt tokens.*8 blocks of 16 tokens \(128 in all\)"):
        bench.send(200)
    small = bench.send(10, 118)
    bench.run()
    assert bench.endings[small].outcome == "length"
    assert bench.mark("r0", "end").outcome == "rejected"


@pytest.mark.parametrize("overlap", [False, True])
def test_a_cancelled_request_gives_up_its_seat_and_pages(overlap):
    bench = Bench(max_num_seqs=1, overlap=overlap)
    first, second = bench.send(100, 1000), bench.send(16, 16)
    bench.run(5)
    bench.engine.cancel(first)
    steps = bench.run()
    assert bench.endings[first].output_tokens == len(bench.outputs[first]) == 5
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
    bench = Bench(overlap=overlap)
    name = bench.send([0] * 11, 9, **keys)
    bench.run()
    assert bench.outputs[name] == list(range(10, 10 + length))
    assert bench.endings[name].outcome == outcome
    assert sum(step.output_tokens for step in bench.steps) == length


def test_overlap_hides_the_time_between_steps():
    times = {}
    for overlap in (False, True):
        bench = Bench(cost={"gap_ms": 2}, overlap=overlap)
        bench.start_decodes(1)
        times[overlap] = bench.run(1)[0].duration_ms
    assert times == pytest.approx({False: 12.97, True: 10.97})


def test_the_drain_estimate_is_near_the_real_wait():
    bench = Bench(max_num_seqs=4)
    for _ in range(12):
        bench.send(512, 200)
    bench.run(20)
    estimate, began = bench.engine.status().drain_estimate_s, bench.clock()
    bench.run()
    assert estimate == pytest.approx(bench.clock() - began, rel=0.1)
