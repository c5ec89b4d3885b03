"""Tokens are counted and timed, whatever chunks and text they come in. Times are made up."""

import json

import pytest

from recipes.load.targets.dialect import USUAL_OPTIONS
from tests.recipes.load.targets.test_replies import delta, read, trial
from tests.recipes.mock_server import DONE, event
from tests.recipes.shortcuts import gates


def usage(count, **more):
    return {"usage": {"completion_tokens": count, **more}}


def every_40_ms(*chunks, last=b""):
    timed = [(40 * n, chunk) for n, chunk in enumerate(chunks, 1)]
    return [*timed, (timed[-1][0], last + DONE)]


def with_ids(*ids):
    return b"data: " + json.dumps({"choices": [{"text": "", "token_ids": ids}]}).encode() + b"\n\n"


TEXT, BLANK, END = event("a"), event(""), event("", "length")
TWENTY = event(**usage(20))
SAME_TWENTY_TOKENS = {
    "text in all": every_40_ms(*[TEXT] * 20, last=END + TWENTY),
    "text in the first four": every_40_ms(*[TEXT] * 4, *[BLANK] * 15, END, last=TWENTY),
    "and a finish of its own": every_40_ms(*[TEXT] * 4, *[BLANK] * 16, last=END + TWENTY),
    "text in the last four": every_40_ms(*[BLANK] * 16, *[TEXT] * 4, last=END + TWENTY),
    "no text at all": every_40_ms(*[BLANK] * 20, last=END + TWENTY),
    "no chunk for a token with no text": [
        *every_40_ms(*[TEXT] * 4)[:4],
        (800, END + TWENTY + DONE),
    ],
    "no usage, but the limit was reached": every_40_ms(*[TEXT] * 4, *[BLANK] * 15, END),
    "ids": every_40_ms(*map(with_ids, range(20)), last=END),
    "a running usage": every_40_ms(*(event("", **usage(n + 1)) for n in range(20)), last=END),
    "a ping first": [(1, BLANK), *every_40_ms(*[TEXT] * 20, last=END + TWENTY)],
    "an unseen last token": every_40_ms(*[TEXT] * 19, event("", "stop"), last=TWENTY),
    "a chat": [
        (1, delta(role="assistant", content="")),
        *every_40_ms(
            delta(reasoning="a"),
            delta(content=[{"type": "text", "text": "a"}]),
            delta(tool_calls=[{"index": 0}]),
            *[delta(content="")] * 17,
            last=END + TWENTY,
        ),
    ],
}


@pytest.mark.parametrize("chunks", SAME_TWENTY_TOKENS.values(), ids=SAME_TWENTY_TOKENS)
def test_equally_fast_servers_get_equal_figures(chunks):
    metrics = trial(read(*chunks, output=20)).metrics
    names = ("output_tokens", "ttft_p50_ms", "tpot_p50_ms", "e2e_p50_ms")
    assert [metrics[name] for name in names] == pytest.approx([20, 40, 40, 800])


def test_reasoning_that_was_not_streamed_does_not_shorten_tpot():
    total = event(**usage(105, completion_tokens_details={"reasoning_tokens": 100}))
    metrics = trial(read(*every_40_ms(*[TEXT] * 5, last=END + total), output=105)).metrics
    assert (metrics["output_tokens"], metrics["tpot_p50_ms"]) == (105, pytest.approx(40))


@pytest.mark.parametrize(
    "chunk", [lambda _: with_ids(1, 2, 3, 4), lambda n: event("abcd", **usage(4 * n))]
)
def test_the_client_hangs_up_by_tokens(chunk):
    options = USUAL_OPTIONS | {"return_token_ids"}
    call = read(*every_40_ms(*map(chunk, range(1, 101))), output=40, limit=400, options=options)
    assert (call.output_tokens, call.chunk_times[-1]) == (40, pytest.approx(0.4))


def test_tokens_that_nobody_counted_give_no_figure():
    chunks = every_40_ms(*[event("a b c d")] * 10, last=END)
    found = trial(read(*chunks, output=40))
    unknown = ("output_tokens", "output_tokens_per_s", "tpot_p50_ms", "tokens_per_chunk")
    assert {found.metrics[name] for name in unknown} == {None}
    assert (found.metrics["e2e_p50_ms"], gates(found)) == (400, ["uncounted tokens"])
    assert found.output_lengths == {"load-0-0": None}
