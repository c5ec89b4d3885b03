import random

import pytest

from engine_bridge.protocol.errors import BadInput
from engine_bridge.telemetry.limits import Limit
from recipes.judge.goals import DEFAULT_GOAL, parse_goal
from recipes.kinds.tuning.goals import goal_of_cells, with_slo
from recipes.load.schema import Slo
from recipes.reports.content.tuning import goal_text
from recipes.results.tuning import Goal
from tests.recipes.shortcuts import closed, recipe

USUAL = Goal("goodput_per_s", (Limit("ttft_p99_ms", 2000), Limit("itl_p99_ms", 100)))
READ = {
    DEFAULT_GOAL: USUAL,
    "Maximise goodput, p99 TTFT < 2000ms; itl_p99_ms <= 0,1 s.": USUAL,
    "time to first token p99 within 2 seconds and p99 inter-token latency at most 100 ms": USUAL,
    "most throughput": Goal("output_tokens_per_s"),
    "highest request rate with longest stall below 80 ms": Goal(
        "requests_per_s", (Limit("stall_max_ms", 80),)
    ),
    "lowest median TTFT while keeping throughput over 500 tok/s": Goal(
        "ttft_p50_ms", (Limit("output_tokens_per_s", 500, is_ceiling=False),)
    ),
}
REFUSED = {
    " ": "it is empty",
    "most godput": "did you mean 'goodput'",
    "most TTFT p99": "asks for the worst",
    "most goodput with TTFT under 2 s": "a percentile such as p95",
    "most goodput with TTFT p100 under 2 s": "a percentile such as p95",
    "most goodput with TTFT p99 under 2": "needs a unit",
    "most goodput with TTFT p99 over 2 s": "limits the good side",
    "most goodput with TTFT p99 under 1,500 ms": "no thousands mark",
    "most goodput with TTFT p99 under 0 s": "above 0",
    "most goodput with TTFT p99 under 1 s and p99 TTFT under 2 s": "limited twice",
    "most goodput and lowest TTFT p99": "is not a limit",
}


@pytest.mark.parametrize(("text", "goal"), READ.items(), ids=READ)
def test_goals_are_read_and_written_back(text, goal):
    assert parse_goal(text) == goal == parse_goal(goal_text(goal))


@pytest.mark.parametrize(("text", "cause"), REFUSED.items(), ids=REFUSED)
def test_a_doubtful_goal_is_refused(text, cause):
    with pytest.raises(BadInput, match=cause):
        parse_goal(text)


def test_any_words_are_read_or_refused():
    chance, words = random.Random(0), [*" ".join([*READ, *REFUSED]).split(), ".", "²", "1..", "٣"]
    for _ in range(2000):
        try:
            assert parse_goal(" ".join(chance.choices(words, k=chance.randint(1, 8)))).objective
        except BadInput as error:
            assert DEFAULT_GOAL in str(error)


def test_goodput_counts_the_goal_s_limits_and_the_cell_s_others():
    plain, limited = recipe(closed(name="a"), closed(slo={"ttft_ms": 9, "tpot_ms": 50})).cells
    [growing] = recipe(closed(slo={"ttft_ms": 9, "ttft_ms_per_token": 1, "itl_ms": 50})).cells
    assert goal_of_cells([growing]).limits == (
        Limit("itl_p99_ms", 50),
        Limit("goodput_share", 0.99, False),
    )
    assert with_slo(growing, goal_of_cells([growing])) == growing
    assert with_slo(growing, USUAL).slo == Slo(ttft_ms=2000, itl_ms=100)
    assert with_slo(limited, USUAL).slo == Slo(ttft_ms=2000, tpot_ms=50, itl_ms=100)
    assert goal_of_cells([plain]) == USUAL
    assert goal_of_cells([limited]).limits == (Limit("ttft_p99_ms", 9), Limit("tpot_p99_ms", 50))
    with pytest.raises(BadInput, match="goodput needs latency limits"):
        with_slo(plain, parse_goal("most goodput"))
