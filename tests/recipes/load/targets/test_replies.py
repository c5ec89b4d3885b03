import json
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recipes.judge.observation import Observation
from recipes.judge.trial import measure
from recipes.load.targets.dialect import RequestFormat
from recipes.load.targets.replies import ReplyReader
from recipes.load.workloads.calls import Call, CallEnding
from recipes.load.workloads.prompts import Filler, RequestSpec
from tests.recipes.mock_server import DONE, event
from tests.recipes.shortcuts import closed, gates, recipe


def read(
    *timed_chunks, status=200, content_type="text/event-stream", output=4, limit=None, **dialect
):
    """Each chunk comes with its time in milliseconds."""
    call = Call(
        0, 0, RequestSpec((Filler((0,), 120),), limit or output, output), "load", 0.0, 0.0, sent=0.0
    )
    reader = ReplyReader(call, RequestFormat(url="", **dialect), status, content_type)
    for at_ms, chunk in timed_chunks:
        reader.feed(chunk, at_ms / 1000)
    ending = reader.close(None, at_ms / 1000)
    reader.counter.close(at_ms / 1000)
    call.end(at_ms / 1000, *ending)
    return call


def trial(*calls):
    observed = Observation(cell=recipe(closed()).cells[0], calls=list(calls))
    return measure(observed, arm="a", repeat=0, seed=0)


def delta(**fields):
    return b"data: " + json.dumps({"choices": [{"delta": fields}]}).encode() + b"\n\n"


def test_a_role_and_an_empty_delta_are_no_tokens():
    call = read(
        (0, delta(role="assistant", content=None)),
        (10, delta(content="")),
        (200, delta(content="Hi") + event(usage={"completion_tokens": 1}) + DONE),
    )
    metrics = trial(call).metrics
    assert (metrics["ttft_p50_ms"], metrics["output_tokens"]) == (200, 1)
    assert metrics["itl_max_ms"] is metrics["tpot_p50_ms"] is None


def test_chunks_of_several_tokens_are_counted_by_usage_and_labelled():
    chunks = [(40 * n, event("a b c d")) for n in range(5)]
    found = trial(read(*chunks, (160, event(usage={"completion_tokens": 20}) + DONE), output=20))
    assert found.metrics["output_tokens"] == 20
    assert found.metrics["tpot_p50_ms"] == pytest.approx(160 / 19)
    assert found.metrics["itl_p50_ms"] == 40
    assert "gap between chunks" in found.problems[0]


def test_asked_and_observed_lengths_are_both_given():
    found = trial(read((1, event("a", "length", usage={"prompt_tokens": 131})), output=1))
    assert (found.metrics["asked_prompt_tokens"], found.metrics["prompt_tokens"]) == (120, 131)
    assert found.valid
    assert gates(found) == ["lengths"]


@pytest.mark.parametrize(
    "error",
    [
        b'data: {"error": {"message": "the GPU fell off"}}\n\n',
        b'data: {"error": "the GPU fell off"}\n\n',
        b'data: {"object": "error", "message": "the GPU fell off"}\n\n',
        b'event: error\ndata: {"message": "the GPU fell off"}\n\n',
        b"event: error\ndata: the GPU fell off\n\n",
        b'error: {"message": "the GPU fell off"}\n\n',
    ],
)
def test_an_error_inside_a_200_is_a_failure_whose_first_token_still_counts(error):
    failed = read((900, event("a") * 2), (990, error + DONE))
    assert (failed.ending, failed.error) == ("failed", "the GPU fell off")
    metrics = trial(failed, read((5, event("a", "length")))).metrics
    assert (metrics["failed"], metrics["completed"], metrics["ttft_max_ms"]) == (1, 1, 900)
    assert metrics["e2e_max_ms"] == 990  # it was cut short, and would have been longer


def test_a_stream_that_just_ends_is_truncated():
    call = read((1, event("a") * 3), output=10)
    assert call.ending == "failed"
    assert call.error.startswith("truncated")


PLAIN = b"".join(map(event, "abcd")) + DONE
FRAMINGS = {
    "LF": PLAIN,
    "CRLF": PLAIN.replace(b"\n", b"\r\n"),
    "CR": PLAIN.replace(b"\n", b"\r"),
    "pings": PLAIN.replace(b"data:", b": ping\n\nid: 1\ndata:"),
    "named events": PLAIN.replace(b"data:", b"event: ping\ndata: 12:00 {\n\nevent: message\ndata:"),
    "a name after its data": PLAIN.replace(b"data:", b"data: hello\nevent: ping\n\ndata:"),
    "no space": PLAIN.replace(b"data: ", b"data:"),
    "no blank lines": PLAIN.replace(b"\n\n", b"\n").rstrip(),
    "data over two lines": PLAIN.replace(b'"choices":', b'"choices":\ndata: '),
    "a BOM": b"\xef\xbb\xbf" + PLAIN,
}


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize("body", FRAMINGS.values(), ids=FRAMINGS)
def test_framing_and_packet_size_change_nothing(body, size):
    call = read(*((1, body[start : start + size]) for start in range(0, len(body), size)))
    assert (call.ending, "".join(call.text), call.output_tokens) == ("completed", "abcd", 4)


def test_a_reply_that_was_not_streamed_is_one_chunk():
    reply = {
        "choices": [{"message": {"content": "a b"}, "finish_reason": "stop"}],
        "usage": {"completion_tokens": 2},
    }
    call = read((7, json.dumps(reply, indent=1).encode()), content_type="application/json")
    assert (call.ending, call.output_tokens, *call.chunk_times) == ("completed", 2, 0.007)


@pytest.mark.parametrize(
    ("status", "body", "ending"),
    [
        (429, b"{}", "rejected"),
        (400, b'{"error": {"message": "too long"}}', "unsupported"),
        (503, b"<html>down</html>", "failed"),
        (500, b'{"detail": "CUDA out of memory"}', "oom"),
        (200, b'data: {"error": {"code": "oom"}}\n\n', "oom"),
        (200, b'data: {"error": {"code": "rejected"}}\n\n', "rejected"),
        (200, event("", "stop") + DONE, "zero_output"),
        (200, event("a", "abort") + DONE, "failed"),
        (200, b"data: {not json\n\n" + DONE, "failed"),
    ],
)
def test_each_bad_ending_is_counted_as_what_it_is(status, body, ending):
    found = trial(read((1, body), status=status))
    assert found.metrics[ending] == found.metrics["requests"] == 1
    assert not found.valid


PARTS = [event("a"), DONE, b"data:", b"error:", b"event: error", b"\n", b"\r", b"{", b"[" * 2000]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(PARTS) | st.binary(max_size=6), min_size=1),
    st.sampled_from([200, 500]),
    st.sampled_from(["text/event-stream", "application/json"]),
)
def test_any_bytes_end_in_one_known_way(parts, status, content_type):
    metrics = trial(read(*enumerate(parts), status=status, content_type=content_type)).metrics
    assert sum(metrics[ending] for ending in get_args(CallEnding)) == 1
