from random import Random

import pytest

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.scheduling.drafts import LONGEST_MATCH, Lookup
from engine_bridge.step.request import NewRequest, Request, Sampling
from engine_bridge.telemetry.lives import RequestLives
from tests.engine_bridge.ledger import LAYOUTS, LedgerExecutor, expected_output
from tests.engine_bridge.simulated import SimulatedEngine
from tests.storage.made import step_metrics

PROMPT = list(range(1, 31))


def request_of(tokens):
    return Request(NewRequest("", tokens, 1), 0.0, 16)


def drafting(acceptance=1.0, token_ms=0.1, drafts=7, **policy):
    cost = {"draft_acceptance": acceptance, "draft_token_ms": token_ms}
    return SimulatedEngine(cost, draft_tokens=drafts, **policy)


def ledger(layout="full", blocks=100, right=1.0, **policy):
    sim = SimulatedEngine(
        executor=lambda clock: LedgerExecutor(LAYOUTS[layout], blocks, clock, 7, right), **policy
    )
    sim.executor.checking = True
    return sim


LOOKUPS = {
    "nothing occurred before": ([1, 2, 3], None),
    "the latest occurrence": ([1, 5, 6, 7, 1, 7, 8, 9, 1], [7, 8, 9]),
    "a longer match beats a later one": ([1, 2, 5, 6, 7, 2, 8, 1, 2], [5, 6, 7]),
    "a loop goes on": ([9, 1, 2, 1, 2], [1, 2, 1]),
    "ids that are no characters": ([0xD800, 0, 250_000, 0xDC00, 0xD800], [0, 250_000, 0xDC00]),
}


@pytest.mark.parametrize(("tokens", "expected"), LOOKUPS.values(), ids=LOOKUPS)
def test_lookup(tokens, expected):
    guess = Lookup(request_of(tokens))(3)
    assert (guess and guess.tokens) == expected


def test_lookup_finds_the_latest_longest_match_as_a_request_grows():
    rng, request = Random(0), request_of([0])
    lookup, tokens = Lookup(request), request.tokens
    while len(tokens) < 300:
        tokens += rng.choices(range(2), k=rng.randint(1, 3))
        matches = [
            (length, end)
            for end in range(1, len(tokens))
            for length in range(1, min(end, LONGEST_MATCH) + 1)
            if tokens[end - length : end] == tokens[-length:]
        ]
        if guess := lookup(1):
            length, end = max(matches)
            assert (guess.matched, guess.tokens) == (length, [tokens[end]])
        assert bool(guess) == bool(matches)


@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "overlap"])
@pytest.mark.parametrize("acceptance", [0.6, 1.0])
def test_a_decode_yields_what_its_acceptance_predicts(acceptance, overlap):
    sim, plain = drafting(acceptance, drafts=4, overlap=overlap), SimulatedEngine()
    for each in (sim, plain):
        each.start_decodes(4, max_tokens=1000)
        each.run()
    assert sim.outputs == plain.outputs
    tokens = sum(step.decode_tokens for step in sim.steps)
    assert tokens == 4 * 999
    expected = sum(acceptance**depth for depth in range(5))
    assert tokens / sum(step.decode_reqs for step in sim.steps) == pytest.approx(expected, rel=0.05)
    step = sim.steps[20]
    assert (step.draft_reqs, step.draft_tokens, step.prefill_tokens) == (4, 16, 0)
    assert step.execute_ms == pytest.approx(10.7 + 4 * 0.27 + 16 * 0.1)


BACKING_OFF = {
    "cheap and likely": (0.9, 0.1, 1, 7),
    "never right": (0.0, 0.1, 1, 0),
    "dearer than a step": (1.0, 12.0, 1, 0),
    "worth it for one stream": (0.5, 2.0, 1, 2),
    "but not for sixteen": (0.5, 2.0, 16, 0),
}


@pytest.mark.parametrize(("chance", "ms", "streams", "most"), BACKING_OFF.values(), ids=BACKING_OFF)
def test_a_decode_carries_only_the_drafts_that_pay(chance, ms, streams, most):
    sim = drafting(chance, ms)
    sim.start_decodes(streams, max_tokens=8000)
    sim.run(400)
    assert round(sum(step.draft_tokens for step in sim.run(100)) / 100 / streams) == most


def test_drafting_resumes_when_guesses_come_right_again():
    sim = ledger(right=0.0)
    for right, drafted in ((0.0, False), (1.0, True)):
        sim.executor.right = right
        for seed in range(2):
            sim.send([seed], 500)
        assert any(step.draft_tokens for step in sim.run()[-20:]) == drafted


@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "overlap"])
def test_a_stop_inside_the_kept_tokens_ends_the_request_there(overlap):
    sim, expected = ledger(overlap=overlap), expected_output(PROMPT, 5)
    names = [
        sim.send(PROMPT, 99, sampling=Sampling(stop_tokens=frozenset(expected[-1:]))),
        sim.send(PROMPT, 99, stop_check=lambda token: token == expected[-1]),
        sim.send(PROMPT, 99, stop_after=5),
        sim.send(PROMPT, 5),
    ]
    _, step = sim.run()
    assert [sim.outputs[name] for name in names] == [expected] * 4
    assert (step.draft_tokens, step.accepted_tokens, step.decode_tokens) == (3 * 7 + 3, 12, 16)
    # The drafts past the stop were right too, but what nobody was sent is not cached.
    again = sim.send(PROMPT + expected_output(PROMPT, 30), 1)
    sim.run()
    assert sim.endings[again].cached_tokens == 32


def test_pages_go_back_after_a_miss():
    sim = ledger("window and full", right=0.0, admission="estimate")
    sim.send(PROMPT, 99)
    _, step = sim.run(2)
    assert (step.draft_tokens, step.accepted_tokens, step.kv_used_blocks) == (7, 0, 3 * 3)
    assert sim.engine.scheduler.allocator.pool.held == sim.engine.status().kv_used_blocks == 3 * 2


def test_drafts_take_only_spare_blocks():
    sim = ledger(blocks=4, admission="estimate")
    sim.engine.scheduler.admission.MOST_EXPECTED = 0
    names = [sim.send([seed, *PROMPT[2:]], 20) for seed in (50, 51)]
    _, step = sim.run(2)
    assert (step.draft_tokens, step.retracted) == (2 * 2, 0)
    assert sum(step.retracted for step in sim.run()) == 1
    assert sim.outputs[names[1]] == expected_output([51, *PROMPT[2:]], 20)


def test_step_ms_leaves_time_for_the_drafts():
    sim = drafting(token_ms=0.2, step_ms=50)
    sim.start_decodes(8)
    stalls = sim.run(until=sim.send(4096))[:-1]
    assert {step.draft_tokens for step in stalls} == {56}
    assert all(49.9 < step.duration_ms <= 50 for step in stalls)


def test_rules_and_the_drain_estimate_count_accepted_tokens():
    sim = drafting(decode_priority="paced")
    sim.start_decodes(1, max_tokens=8 * 106)
    sim.run(94)
    assert sim.engine.status().drain_estimate_s == pytest.approx(5 * 0.01167, rel=0.05)
    sim.send(4096)
    assert sim.run(1)[0].reason == "decode_ends_first"


def test_telemetry_counts_accepted_tokens():
    sim, lives = drafting(0.7), RequestLives()
    (name,) = sim.start_decodes(1)
    first, *steps = sim.steps
    lives.on_step(first)
    for event in sim.request_events:
        lives.on_event(event)
    for step in steps:
        lives.on_step(step)
    assert lives.live[name].output_tokens == len(sim.outputs[name]) > 8
    metrics = step_metrics(sim.steps)
    assert metrics["tokens_per_decode"] == (len(sim.outputs[name]) - 1) / 7
    assert metrics["acceptance_rate"] == (len(sim.outputs[name]) - 8) / (7 * 7)


def test_what_cannot_draft_says_so():
    with pytest.raises(BadInput, match=r"--speculative-config .*\"num_speculative_tokens\": 4"):
        EngineOptions.parse({"vllm": "vllm", "draft_tokens": 4})
    with pytest.raises(BadInput, match="needs a cost model with draft_acceptance"):
        SimulatedEngine(draft_tokens=4)
