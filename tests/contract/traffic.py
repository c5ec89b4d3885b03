"""Traffic for any engine, and what its events must say of it."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from engine_bridge.protocol.events import RequestEvent, StepEvent
from tests.engine_bridge.calls import eventually


def mixed_load(engine, requests=24, longest_prompt=400, longest_output=40):
    """Prompts of all lengths at once, half of them with a shared start. Returns the total usage."""
    draw = random.Random(engine.status().last_seq)
    shared = draw.choices(range(2000, 9000), k=64)

    def body(number):
        # A prompt with one token to compute may run beyond a step's budget.
        own = draw.choices(range(2000, 9000), k=draw.randrange(2, longest_prompt))
        output = draw.randrange(longest_output // 2, longest_output)
        return {"prompt": shared * (number % 2) + own, "max_tokens": output, "ignore_eos": True}

    total = Counter()
    with ThreadPoolExecutor(requests) as pool:
        for reply in pool.map(
            lambda each: engine.complete(**each), list(map(body, range(requests)))
        ):
            assert reply.status_code == 200, reply.text
            total.update(
                {key: reply.json()["usage"][key] for key in ("prompt_tokens", "completion_tokens")}
            )
    engine.until(idle=True)
    return total


def assert_steps_account_for(usage, events, chunk, slots, pipelined=False):
    steps = [event for event in events if isinstance(event, StepEvent)]
    prompt = sum(s.prefill_tokens + s.cached_tokens - s.recomputed_tokens for s in steps)
    assert prompt == usage["prompt_tokens"]
    assert sum(step.output_tokens for step in steps) == usage["completion_tokens"]
    for step in steps:
        assert step.prefill_tokens <= min(chunk, step.prefill_budget), step
        assert step.running <= slots
        assert step.decode_tokens == step.decode_reqs + step.accepted_tokens
        assert step.accepted_tokens <= step.draft_tokens
        assert bool(step.draft_tokens) <= step.draft_reqs <= step.draft_tokens
    turns = [event for event in events if isinstance(event, RequestEvent)]
    assert sum(step.retracted for step in steps) == sum(t.phase == "retraction" for t in turns)
    if not pipelined:
        assert_every_ready_decode_runs(steps, turns)


def assert_every_ready_decode_runs(steps, turns):
    """A request that was never preempted decodes in each step from its first token to its last."""
    preempted = {turn.request_id for turn in turns if turn.phase == "retraction"}
    firsts = {turn.request_id: turn.step for turn in turns if turn.phase == "first_token"}
    due = Counter(
        (turn.replica, step)
        for turn in turns
        if turn.phase == "end" and turn.request_id not in preempted
        for step in range(firsts[turn.request_id] + 1, turn.step + 1)
    )
    for step in steps:
        assert step.decode_reqs >= due[step.replica, step.step], step


def assert_a_slow_step_shows_while_it_runs(engine, prompt):
    """`prompt` must make a step of about a second."""
    start = engine.status().last_seq
    with engine.open():
        eventually(lambda: engine.events(StepEvent, start))
        with engine.open(prompt=prompt):

            def slow_step():
                step = engine.status().step_in_progress
                return step and step.prefill_tokens and step.elapsed_ms > 300 and step

            shown = eventually(slow_step)
    assert engine.until(idle=True).step_in_progress is None
    step = max(engine.events(StepEvent, start), key=lambda each: each.prefill_tokens)
    assert (shown.decode_reqs, shown.prefill_reqs, shown.prefill_tokens) == (1, 1, len(prompt))
    assert shown.started_at < step.time


def steps_beside_a_decode(engine, prompt_tokens):
    """The contended steps of one cold prompt."""
    start = engine.status().last_seq
    with engine.open():
        eventually(
            lambda: any(
                getattr(e, "phase", "") == "first_token" for e in engine.events(after=start)
            )
        )
        prompt = random.Random(start).choices(range(2000, 9000), k=prompt_tokens)
        assert engine.complete(prompt, max_tokens=1).status_code == 200
    engine.until(idle=True)
    return [step for step in engine.events(StepEvent, start) if step.contended]
