import itertools
import threading
import time

import pytest

from engine_bridge.protocol.errors import BadInput, Unavailable
from engine_bridge.telemetry.metrics import METRICS
from tests.recipes.mock_server import DONE, event, mock_server, tokens
from tests.recipes.shortcuts import closed, gates, inject, rate, recipe, run


def test_client_metrics_are_given_and_step_metrics_are_missing(tmp_path):
    with mock_server(v1__models=lambda _: {"data": [{"id": "theirs"}]}) as server:
        result = run(tmp_path, recipe(closed(120, 1, 3)), url=server.url + "/v1/")
    [trial] = result.trials
    assert (trial.valid, trial.metrics["completed"], result.model) == (True, 3, "theirs")
    assert trial.metrics["ttft_p50_ms"] > 0
    of_steps = [name for name, metric in METRICS.items() if metric.source == "steps"]
    assert {trial.metrics[name] for name in ("tpot_p50_ms", "retractions", *of_steps)} == {None}
    last = server.bodies()[-1]
    assert (len(last["prompt"]), last["model"], last["ignore_eos"]) == (120, "theirs", True)


def test_a_server_that_only_fails_gives_a_report(tmp_path):
    with mock_server(lambda _: (503, "down"), status=lambda _: (503, "down")) as server:
        result = run(tmp_path, recipe(closed(count=5)), url=server.url)
    [trial] = result.trials
    assert (trial.metrics["failed"], trial.metrics["ttft_p50_ms"]) == (5, None)
    assert "HTTP 503 down" in trial.problems[0]
    assert result.exit_code == 3


def test_an_error_keeps_neither_the_key_nor_the_prompt(tmp_path):
    detail = [{"input": "private words", "msg": "key sk-secret is spent"}]
    with mock_server(lambda _: (422, {"detail": detail})) as server:
        [trial] = run(tmp_path, recipe(closed()), url=server.url, api_key="sk-secret").trials
    assert trial.problems[0].endswith("HTTP 422 key [key] is spent")


def test_the_run_goes_on_after_a_cut_stream(tmp_path):
    replies = iter([[event("a")] * 3, tokens({"max_tokens": 10})])
    with mock_server(lambda _: next(replies)) as server:
        [trial] = run(tmp_path, recipe(closed(output=10), warmup=False), url=server.url).trials
    assert (trial.metrics["failed"], trial.metrics["completed"]) == (1, 1)
    assert "truncated" in trial.problems[0]


def test_a_silent_server_times_out(tmp_path):
    released = threading.Event()
    with mock_server(lambda _: released.wait(60) and []) as server:
        [trial] = run(tmp_path, recipe(closed(timeout_s=0.05)), url=server.url).trials
        released.set()
    assert trial.metrics["timeout"] == 2


@pytest.mark.parametrize("streams", [150, 1000])
def test_nothing_caps_the_open_streams(tmp_path, streams):
    all_open = threading.Barrier(streams, timeout=200)

    def complete(body):
        all_open.wait()
        return tokens(body)

    with mock_server(complete) as server:
        chosen = recipe(closed(count=streams, concurrency=streams), warmup=streams < 1000)
        [trial] = run(tmp_path, chosen, url=server.url).trials
    assert trial.metrics["completed"] == trial.metrics["peak_concurrency"] == streams


def test_the_asked_and_the_achieved_rate_are_reported(tmp_path):
    with mock_server() as server:
        [trial] = run(tmp_path, recipe(rate(200, 200)), url=server.url).trials
    metrics = trial.metrics
    assert metrics["asked_qps"] == pytest.approx(200)
    # Each send is timed from the start, so the span can differ only by one send's own delay.
    assert abs(199 / metrics["achieved_qps"] - 0.995) <= metrics["send_delay_max_ms"] / 1000 + 1e-9
    assert metrics["send_delay_p50_ms"] >= 0


def test_a_strict_chat_server_is_asked_in_the_way_it_takes(tmp_path):
    def chat(body):
        return (400, {"error": "unknown field"}) if "ignore_eos" in body else tokens(body)

    with mock_server(lambda _: (404, {}), v1__chat__completions=chat) as server:
        result = run(tmp_path, recipe(closed(prompt=20)), url=server.url)
    assert result.trials[0].metrics["completed"] == 2
    assert len(server.bodies("/v1/chat/completions")[-1]["messages"][0]["content"].split()) == 20
    assert any("ignore_eos" in note for note in result.notes)


def endless(body):
    for _ in range(body["max_tokens"] - 1):
        yield event("a")
        time.sleep(0.002)
    yield event("a", "length") + DONE


def test_an_injection_and_an_early_stop_need_no_telemetry(tmp_path):
    cells = inject(2, 64, background_output_tokens=99_999), closed(output=3, max_tokens=99_999)
    with mock_server(endless) as server:
        injected, stopped = run(tmp_path, recipe(*cells), url=server.url).trials
    assert (injected.metrics["cancelled"], injected.metrics["completed"]) == (2, 1)
    assert injected.metrics["itl_max_ms"] > 0
    assert stopped.metrics["completed"] == 2
    assert stopped.output_lengths == {"load-0-0": 3, "load-1-0": 3}


def test_two_servers_that_write_different_amounts_cannot_be_compared(tmp_path):
    with mock_server() as one, mock_server(lambda _: tokens({"max_tokens": 2})) as two:
        arms = {"one": {"url": one.url}, "two": {"url": two.url, "model": "short"}}
        result = run(tmp_path, recipe(closed(), arms=arms, repeats=1))
    assert "unequal output lengths" in gates(result.trials[1])
    assert result.verdict == "invalid"
    assert two.bodies()[-1]["model"] == "short"


def test_a_share_is_switched_and_restored_through_prefill_fairness(tmp_path):
    state, served_under = {"prefill_compute_share": 0.5}, []

    def fairness(body):
        if body is not None:
            state["prefill_compute_share"] = body.get("prefill_compute_share")
        return dict(state)

    def complete(body):
        served_under.append(state["prefill_compute_share"])
        return tokens(body)

    arms = {"off": {"prefill_compute_share": "off"}, "low": {"prefill_compute_share": 0.2}}
    with mock_server(complete, prefill_fairness=fairness) as server:
        run(tmp_path, recipe(closed(count=1), arms=arms, repeats=2, warmup=False), url=server.url)
        with pytest.raises(BadInput, match=r"chunk cannot be set.*only its prefill_compute_share"):
            run(tmp_path, recipe(closed(), policy={"chunk": 8}), url=server.url)
    assert served_under == [None, 0.2, 0.2, None]
    assert state == {"prefill_compute_share": 0.5}


def test_the_servers_own_counter_shows_foreign_traffic(tmp_path):
    written = itertools.count(0, 500)

    def metrics(_):
        return f"vllm:num_requests_running 0\nvllm:generation_tokens_total {next(written)}\n"

    with mock_server(metrics=metrics) as server:
        [trial] = run(tmp_path, recipe(closed()), url=server.url).trials
    assert "foreign traffic" in gates(trial)


def test_a_missing_key_and_a_missing_server_are_told_apart(tmp_path):
    def locked(_):
        return 401, {"error": {"message": "Invalid API Key"}}

    with (
        mock_server(status=locked, v1__models=locked) as server,
        pytest.raises(BadInput, match=r"Invalid API Key.*--api-key"),
    ):
        run(tmp_path, recipe(closed()), url=server.url)
    with pytest.raises(Unavailable, match="no engine answers"):
        run(tmp_path, recipe(closed()), url=server.url)
