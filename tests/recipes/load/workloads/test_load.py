import json

import numpy as np
import pytest

from engine_bridge.protocol.errors import BadInput
from recipes.load.workloads.draws import Stream, arrival_times, lengths
from recipes.load.workloads.prompts import Renderer
from recipes.runner.loads import Loads
from tests.recipes.shortcuts import closed, inject, rate, recipe, simulate

AZURE = """\
TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 18:15:59.9970000,100,10
2023-11-16 18:15:59.9990000,900,200
2023-11-16 18:16:00.0040000,40,20
"""


def load(cell, seed=0, context=None):
    return Loads(context, None).of(recipe(cell).cells[0], seed)


def first_specs(made):
    return [conversation.turns[0] for conversation in made.conversations]


def prompts(made, **renderer):
    return [Renderer(**renderer).tokens(spec) for spec in first_specs(made)]


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "azure.csv").write_text(AZURE)
    return {"kind": "trace", "path": str(tmp_path / "azure.csv")}


def test_lengths_have_the_percentiles_asked_for():
    drawn = lengths({"p50": 691, "p90": 1730, "p99": 4096}, 2000, 0, Stream.OUTPUT_LENGTH)
    assert np.percentile(drawn, [50, 90, 99]) == pytest.approx([691, 1730, 4096], rel=0.02)
    assert max(drawn) == 4096
    assert np.mean(drawn) / 4096 == pytest.approx(0.235, abs=0.002)
    assert drawn != sorted(drawn)


def test_poisson_gaps_have_the_rate_and_spread_of_an_exponential():
    gaps = np.diff(arrival_times(4, 5000, "poisson", 0))
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.25, 0.25), rel=0.05)


def test_the_seed_and_the_salt_alone_decide_the_prompts():
    cell = closed(count=3)
    assert prompts(load(cell)) == prompts(load(cell))
    others = prompts(load(cell)) + prompts(load(cell, seed=1)) + prompts(load(cell), salt=1)
    assert len({tuple(prompt[:4]) for prompt in others}) == 9


def test_prompts_stay_inside_a_small_vocabulary():
    assert max(map(max, prompts(load(closed(prompt=5000)), vocab_size=256))) < 256


def test_a_shared_prefix_is_part_of_the_prompt():
    one, two = prompts(load(closed(prompt=50, shared_prefix_tokens=40)))
    assert (len(one), one[:40]) == (50, two[:40])
    assert one[40:] != two[40:]


def test_each_turn_continues_the_last_and_finds_it_cached():
    [trial] = simulate(closed(prompt=64, output=33, count=1, turns=3)).trials
    assert trial.metrics["requests"] == 3
    assert trial.metrics["prompt_tokens"] == 64 + 161 + 258
    assert trial.metrics["cached_tokens"] == 96 + 192  # whole pages of 16, less the last token


def test_a_request_held_by_the_limit_is_timed_from_when_it_was_due():
    flat = {"base_ms": 300, "decode_ms": 0, "prefill_base_ms": 0, "prefill_token_ms": 0}
    [trial] = simulate(rate(10, 5, output=1, concurrency=1), cost=flat).trials
    assert trial.metrics["send_delay_max_ms"] == pytest.approx(800)
    assert trial.metrics["e2e_max_ms"] == pytest.approx(1100)
    assert trial.metrics["peak_concurrency"] == 1


def test_an_injection_is_due_at_its_turn_or_at_the_previous_first_token():
    workload = load(inject(2, 8, qps=1, count=3)).workload()
    streams = workload.start()
    assert workload.reached(streams[0], 4.0) == []
    [first] = workload.reached(streams[1], 5.0)
    [second] = workload.reached(first, 5.2)
    [third] = workload.reached(second, 7.5)
    assert (first.due, second.due, third.due) == (5.0, 6.0, 7.5)
    assert [cancel.call for cancel in workload.reached(third, 8.0)] == streams


@pytest.mark.parametrize(("finish", "cancelled"), [(False, 2), (True, 0)])
def test_background_streams_are_cancelled_unless_they_may_finish(finish, cancelled):
    cell = inject(2, 64, background_output_tokens=64, background_finish=finish, turns=2, count=2)
    [trial] = simulate(cell).trials
    assert trial.valid
    assert (trial.metrics["cancelled"], trial.metrics["requests"]) == (cancelled, 6)


def test_a_trace_keeps_its_times_and_lengths(trace):
    made = load(trace)
    assert [each.at_s for each in made.conversations] == pytest.approx([0, 0.002, 0.007])
    assert [(a.prompt_tokens, a.output_tokens) for a in first_specs(made)] == [
        (100, 10),
        (900, 200),
        (40, 20),
    ]
    quick = load(trace | {"speed": 2, "since": 0.001, "count": 2})
    assert [each.at_s for each in quick.conversations] == pytest.approx([0, 0.0025])


def test_a_row_too_long_for_the_model_names_the_remedies(trace):
    with pytest.raises(BadInput, match=r'1 of 3 .* 512 tokens.* line 3.*"skip" or "clip".*scale'):
        load(trace, context=512)


@pytest.mark.parametrize(
    ("remedy", "expected"),
    [
        ({"too_long": "skip"}, [(100, 10), (40, 20)]),
        ({"too_long": "clip"}, [(100, 10), (312, 200), (40, 20)]),
        ({"scale": 0.4}, [(40, 4), (360, 80), (16, 8)]),
    ],
)
def test_remedies_for_long_rows(trace, remedy, expected):
    specs = first_specs(load(trace | remedy, context=512))
    assert [(spec.prompt_tokens, spec.max_tokens) for spec in specs] == expected


@pytest.mark.parametrize(("scale", "cached"), [(1, 1024), (0.25, 256)])
def test_a_mooncake_trace_keeps_its_shared_prefixes(tmp_path, scale, cached):
    rows = [
        {"timestamp": at, "input_length": 1300, "output_length": 4, "hash_ids": [7, 8, last]}
        for at, last in ((0, 1), (5000, 2))
    ]
    (tmp_path / "m.jsonl").write_text("\n".join(map(json.dumps, rows)))
    [trial] = simulate({"kind": "trace", "path": str(tmp_path / "m.jsonl"), "scale": scale}).trials
    assert trial.metrics["cached_tokens"] == cached


def test_a_conversation_is_played_turn_by_turn_with_the_files_replies(tmp_path):
    said = ["Hello", "x" * 40, "And then?", "y" * 80]
    turns = [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(said)]
    (tmp_path / "chat.json").write_text(json.dumps([{"conversations": turns}]))
    cell = {"kind": "prompts", "path": str(tmp_path / "chat.json"), "turns": 2}
    workload, sent = load(cell).workload(), []
    calls = workload.start()
    while calls:
        sent.append([message["content"] for message in Renderer().messages(calls[0].spec)])
        calls[0].ending = "completed"
        calls = workload.ended(calls[0], 0.0)
    assert sent == [said[:1], said[:3]]
    assert simulate(cell).trials[0].metrics["output_tokens"] == 10 + 20
