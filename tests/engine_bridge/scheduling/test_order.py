import random

import pytest

from engine_bridge.protocol.policy import Policy
from tests.engine_bridge.simulated import SimulatedEngine


def served(steps):
    return [[(span.request_id, span.tokens) for span in step.prefills] for step in steps]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("short_first", "priorities", "passes"),
    [(0, (0, 0), False), (3, (0, 0), True), (0, (0, -1), True), (3, (0, 1), False)],
)
def test_who_passes_a_started_prompt(short_first, priorities, passes, overlap):
    sim = SimulatedEngine(short_first=short_first, overlap=overlap)
    long = sim.send(4096, priority=priorities[0])
    sim.run(1)
    short = sim.send(100, priority=priorities[1])
    steps = sim.run()[overlap:]
    assert served(steps)[0] == ([(short, 100), (long, 924)] if passes else [(long, 1024)])
    assert [step.passed_id for step in steps if step.passed_id] == [long] * passes
    assert sim.event(short, "end").priority == priorities[1]


def test_a_prompt_near_its_end_is_not_passed():
    sim = SimulatedEngine(short_first=3)
    long = sim.send(2048 + 700)
    sim.run(2)
    short = sim.send(100)  # 2048 + 3 * 100 is more than 3 * 700
    assert served(sim.run()) == [[(long, 700), (short, 100)]]


def test_a_cached_prompt_ranks_by_what_is_left_to_compute():
    sim, prefix = SimulatedEngine(short_first=3), list(range(100, 8292))
    sim.send(prefix)
    sim.run()
    cold, warm = sim.send(2000), sim.send(prefix + [7] * 50)
    assert served(sim.run(1)) == [[(warm, 50), (cold, 974)]]


@pytest.mark.parametrize("keys", [{"max_num_seqs": 1}, {"cost": {"kv_tokens": 4608}}], ids=str)
def test_the_best_waiter_is_not_passed_for_lack_of_room_and_started_prompts_go_on(keys):
    sim = SimulatedEngine(short_first=3, **keys)
    long = sim.send(4096)
    sim.run(1)
    best, next_best = sim.send(100, 1000), sim.send(200)
    assert served(sim.run(4)) == [[(long, 1024)]] * 3 + [
        [(best, 100), (next_best, 200)][: keys.get("max_num_seqs")]
    ]


def test_a_preempted_request_stays_ahead_of_shorter_and_more_urgent_ones():
    sim = SimulatedEngine(cost={"kv_tokens": 1600}, admission="estimate", short_first=3)
    sim.send(16, 900)
    sim.run(1)
    young = sim.send(16, 900)
    while not sim.run(1)[0].retracted:
        pass
    urgent = sim.send(4, priority=-1)
    sim.run()
    admitted = [event.request_id for event in sim.request_events if event.phase == "admission"]
    assert admitted[-2:] == [young, urgent]


def test_a_live_switch_ranks_the_waiters_anew():
    sim = SimulatedEngine(max_num_seqs=1)
    names = [sim.send(length) for length in (900, 500, 300, 100)]
    sim.run(1)
    sim.engine.switch(Policy(max_num_seqs=1, short_first=3), 1, live=True)
    sim.run(1)
    sim.engine.switch(Policy(max_num_seqs=1), 2, live=True)
    sim.run()
    assert list(sim.endings) == [names[place] for place in (0, 3, 1, 2)]


@pytest.mark.parametrize("started", [False, True])
def test_a_less_urgent_priority_can_starve_and_its_wait_is_shown(started):
    sim = SimulatedEngine()
    starved = sim.send(4096, priority=5)
    sim.run(int(started))
    for _ in range(20):
        sim.send(1024)
        assert sim.run(1)[0].passed_id == starved
    status = sim.engine.status()
    waited = sim.clock() - sim.event(starved, "arrival").time
    assert (status.oldest_wait_s, status.oldest_wait_priority) == (pytest.approx(waited), 5)


@pytest.mark.parametrize("seed", range(6))
def test_the_bound_on_waiting(seed):
    """Under overload, with prefix hits, preemptions and cancellations."""
    draw, weight = random.Random(seed), 3
    sim = SimulatedEngine(
        cost={"kv_tokens": 1024},
        short_first=weight,
        chunk=64,
        max_num_seqs=draw.choice([4, 16]),
        admission="estimate",
        overlap=seed % 2 == 1,
        step_ms=draw.choice([None, 18, "auto"]),
    )
    tickets, lengths, priorities = {}, {}, {}
    for _ in range(150):
        length, priority = draw.choice([9, 9, 40, 90, 400]), draw.choice([0, 0, 0, 1])
        prompt = [1] * draw.choice([0, length // 2]) + draw.choices(range(2, 9999), k=length)
        name = sim.send(
            prompt, draw.choice([2, 9, 9, 9, 9, 9, 9, 9, 300]), priority=priority, open_ended=True
        )
        tickets[name] = sum(step.prefill_tokens for step in sim.steps)
        lengths[name], priorities[name] = len(prompt), priority
        if draw.random() < 0.1:
            sim.engine.cancel(draw.choice(list(tickets)))
        sim.run(draw.randrange(4))
    sim.run()

    began, done = {}, {}
    for step in sim.steps:
        for span in step.prefills:
            if span.start + span.tokens == lengths[span.request_id]:
                done.setdefault(span.request_id, step.step)
    for event in sim.request_events:
        if event.phase == "admission":
            began.setdefault(event.request_id, event.step)
        elif event.phase in ("retraction", "end"):
            done[event.request_id] = min(event.step, done.get(event.request_id, event.step))
    in_flight = 64 * (seed % 2)  # tokens that a ticket counts, and no step event yet
    overdue = [
        (early, late)
        for early in tickets
        for late in began
        if priorities[early] == priorities[late]
        and tickets[late] >= tickets[early] + weight * lengths[early] + in_flight
    ]
    assert all(began[late] >= done[early] for early, late in overdue)
    arrived = {name: sim.event(name, "arrival").step for name in tickets}
    assert any(arrived[late] < done[early] for early, late in overdue)
    for field in ("passed_id", "cached_tokens", "retracted"):
        assert any(getattr(step, field) for step in sim.steps), field
