"""What the warm-up finds out about another server, and what a run then sends it."""

import itertools
import json
import ssl
import subprocess

import pytest

from engine_bridge.protocol.errors import BadInput, Unavailable
from recipes.kinds.recipe import resume_run
from recipes.runner.testbed import RunConfig
from storage.history import History
from tests.recipes.mock_server import DONE, event, mock_server, tokens
from tests.recipes.shortcuts import closed, gates, inject, recipe, run

TWO_ARMS = {"arms": {"a": {}, "b": {}}, "repeats": 1}


def noted(result, words):
    return any(words in note for note in result.notes)


def four_a_chunk(counts):
    def complete(body):
        for done in range(4, body["max_tokens"] + 1, 4):
            chunk = {"choices": [{"text": "a b c d"}]}
            if counts == "ids" and body.get("return_token_ids"):
                chunk["choices"][0]["token_ids"] = [1, 2, 3, 4]
            if counts == "usage" and body["stream_options"].get("continuous_usage_stats"):
                chunk["usage"] = {"completion_tokens": done}
            yield f"data: {json.dumps(chunk)}\n\n".encode()
        yield event("", "length") + event(usage={"completion_tokens": body["max_tokens"]}) + DONE

    return complete


@pytest.mark.parametrize(("counts", "limit"), [("ids", 400), ("usage", 400), ("at the end", 40)])
def test_an_early_stop_is_by_tokens_however_they_are_counted(tmp_path, counts, limit):
    with mock_server(four_a_chunk(counts)) as server:
        result = run(tmp_path, recipe(closed(output=40, max_tokens=400)), url=server.url)
    [trial] = result.trials
    assert (trial.metrics["output_tokens"], trial.metrics["tokens_per_chunk"]) == (80, 4)
    assert (gates(trial), server.bodies()[-1]["max_tokens"]) == (["chunks"], limit)
    assert noted(result, "max_tokens is the output's length") == (limit == 40)


def test_a_cancelled_stream_is_not_counted_by_its_chunks(tmp_path):
    cell = inject(1, 8, output_tokens=4, background_output_tokens=2**24)
    with mock_server(four_a_chunk("at the end")) as server:
        [trial] = run(tmp_path, recipe(cell), url=server.url).trials
    assert (trial.metrics["output_tokens_per_s"], trial.metrics["cancelled"]) == (None, 1)
    assert "uncounted tokens" in gates(trial)


def test_ignore_eos_that_is_ignored_is_noticed_by_the_warm_up(tmp_path):
    def complete(body):
        count = min(body["max_tokens"], 10 if isinstance(body["prompt"], str) else 99)
        finish = "length" if count == body["max_tokens"] else "stop"
        return [event("a") * count, event("", finish, usage={"completion_tokens": count}), DONE]

    with mock_server(complete) as server:
        assert noted(run(tmp_path, recipe(closed(output=30)), url=server.url), "ignores it")
        assert not noted(run(tmp_path, recipe(closed(output=9)), url=server.url), "ignores it")


@pytest.mark.parametrize(
    ("caches", "emptied", "reports", "salted"),
    [(1, True, True, False), (1, False, True, True), (2, True, True, True), (1, True, False, True)],
    ids=["cold", "an outside cache", "two servers", "no word of its cache"],
)
def test_prompts_stay_salted_unless_a_repeat_is_seen_to_be_cold(
    tmp_path, caches, emptied, reports, salted
):
    turns = itertools.cycle([set() for _ in range(caches)])

    def complete(body):
        cache, prompt = next(turns), tuple(body["prompt"])
        usage = {"prompt_tokens": len(prompt), "completion_tokens": body["max_tokens"]}
        if reports and prompt in cache:  # as vLLM, which says nothing of a miss
            usage["prompt_tokens_details"] = {"cached_tokens": len(prompt) - 1}
        cache.add(prompt)
        return [*tokens(body)[:-1], event(usage=usage), DONE]

    def reset(_):
        if emptied:
            next(turns).clear()
        return {"success": True}

    with mock_server(complete, reset_prefix_cache=reset) as server:
        result = run(tmp_path, recipe(closed(), **TWO_ARMS), url=server.url)
    assert len({tuple(body["prompt"]) for body in server.bodies()[-4:]}) == (4 if salted else 2)
    assert noted(result, "salted") == salted


def strict_chat(refused=(), complaint=None):
    def chat(body):
        if "max_tokens" in body:
            return 400, {"error": {"message": "Use 'max_completion_tokens' instead."}}
        if unknown := [name for name in refused if name in body]:
            return 422, {"detail": [{"loc": ["body", unknown[0]], "msg": "is not permitted"}]}
        if complaint:
            return 400, {"error": {"message": complaint}}
        return tokens({"max_tokens": body["max_completion_tokens"]})

    return {"complete": lambda _: (404, {}), "v1__chat__completions": chat}


@pytest.mark.parametrize("refused", [(), ("ignore_eos", "temperature"), ("stream_options",)])
def test_a_chat_server_gets_every_field_that_it_takes_and_no_other(tmp_path, refused):
    with mock_server(**strict_chat(refused)) as server:
        [trial] = run(tmp_path, recipe(closed()), url=server.url).trials
    assert (trial.metrics["completed"], trial.metrics["output_tokens"]) == (2, 8)
    usual = {"ignore_eos", "temperature", "stream_options"}
    assert server.bodies("/v1/chat/completions")[-1].keys() & usual == usual - set(refused)


def test_a_failure_quotes_the_real_complaint(tmp_path):
    with mock_server(**strict_chat(["ignore_eos"], "The quota is spent.")) as server:
        [trial] = run(tmp_path, recipe(closed()), url=server.url).trials
    assert trial.problems[0].endswith("HTTP 400 The quota is spent.")


def test_a_chat_file_is_probed_on_the_chat_route(tmp_path):
    (path := tmp_path / "chat.json").write_text('{"turns": ["Hi", "Again"]}')
    cells = closed(), {"kind": "prompts", "path": str(path), "turns": 2, "max_tokens": 3}
    with mock_server(**strict_chat() | {"complete": tokens}) as server:
        result = run(tmp_path, recipe(*cells), url=server.url)
    assert [trial.metrics["completed"] for trial in result.trials] == [2, 2]
    said = [message["content"] for message in server.bodies("/v1/chat/completions")[-1]["messages"]]
    assert said[0].endswith("Hi") and said[1:] == ["aaa", "Again"]


@pytest.mark.parametrize(
    ("typed", "route"),
    [
        ("/v1beta/openai/", "/v1beta/openai/chat/completions"),
        ("/v2/abc/openai", "/v2/abc/openai/v1/completions"),
        ("/proxy", "/proxy/v1/completions"),
        ("/deployments/a?api-version=1", "/deployments/a/chat/completions?api-version=1"),
        ("/api/v1/chat/completions", "/api/v1/chat/completions"),
    ],
)
def test_a_base_url_may_have_any_path_and_a_query(tmp_path, typed, route):
    with mock_server() as server:
        server.routes = {route: tokens}
        [trial] = run(tmp_path, recipe(closed()), url=server.url + typed).trials
    assert trial.metrics["completed"] == 2


def test_https_is_trusted_through_ssl_cert_file(tmp_path, monkeypatch):
    pem = tmp_path / "own.pem"
    make = (
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*make.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem)
    with mock_server(tls=tls) as server:
        with pytest.raises(Unavailable, match=r"is not trusted.*SSL_CERT_FILE$"):
            run(tmp_path, recipe(closed()), url=server.url)
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        [trial] = run(tmp_path, recipe(closed()), url=server.url).trials
    assert trial.metrics["completed"] == 2


def test_a_server_that_restarts_or_changes_ends_the_run(tmp_path):
    state = {"written": 500, "max_model_len": 4096, "prefill_compute_share": 0.5}

    def fairness(body):
        state.update(body or {})
        return {"prefill_compute_share": state["prefill_compute_share"]}

    def restart(progress):
        if progress.trials_done and state["written"]:
            state.update(written=0, prefill_compute_share=0.9)

    arms = {"a": {"prefill_compute_share": 0.2}, "b": {}}
    with mock_server(
        prefill_fairness=fairness,
        metrics=lambda _: f"vllm:generation_tokens_total {state['written']}",
        v1__models=lambda _: {"data": [{"id": "m", "max_model_len": state["max_model_len"]}]},
    ) as server:
        with pytest.raises(Unavailable, match="has restarted, so the run stops"):
            run(tmp_path, recipe(closed(), arms=arms), restart, url=server.url)
        assert state["prefill_compute_share"] == 0.9
        state["max_model_len"] = 400
        with (
            History(tmp_path / "history.db") as history,
            pytest.raises(BadInput, match="max_model_len was 4096 and is 400"),
        ):
            resume_run("last", history, RunConfig())


def test_a_refused_resume_changes_nothing_and_keeps_no_key(tmp_path):
    (path := tmp_path / "lines.txt").write_text("One\n")
    cells = {"kind": "prompts", "path": str(path)}, closed(prompt=33)
    config = RunConfig(api_key="sk-live/0123456789abcdef")

    def complete(body):
        return (500, f"{'x' * 285} {config.api_key}") if len(body["prompt"]) == 33 else tokens(body)

    with mock_server(complete) as server:
        run(tmp_path, recipe(*cells, warmup=False), url=server.url, api_key=config.api_key)
        with History(tmp_path / "history.db") as history:
            before = history.runs.get(1)
            path.write_text("Another\n")
            with pytest.raises(BadInput, match="the file of cell 'prompts' has changed"):
                resume_run(1, history, config)
            server.routes["/v1/models"] = lambda _: (401, {"error": f"bad key {config.api_key}"})
            with pytest.raises(BadInput, match=r"bad key \[key\]"):
                resume_run(1, history, config)
            assert (history.runs.get(1), before.state) == (before, "finished")
    assert not any(
        b"sk-live" in file.read_bytes() for file in tmp_path.glob("history.db*") if file.is_file()
    )
