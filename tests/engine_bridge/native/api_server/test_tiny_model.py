"""The routes on a tiny window model with a SentencePiece-style tokenizer and a small pool."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer

from tests.engine_bridge.calls import (
    Caller,
    engine_cores,
    eventually,
    finish,
    refusal,
    stream_events,
)
from tests.engine_bridge.native.runtime.tiny import CONFIGS, save_checkpoint
from tests.engine_bridge.native.text.kinds import saved

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %} w1{% endif %}{% if enable_thinking %} w2{% endif %}"
)
CHAT = [{"role": "user", "content": "w7 w8"}]
ROUTES = {"/v1/completions": {"prompt": "w7 w8"}, "/v1/chat/completions": {"messages": CHAT}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Half of the vocabulary is words. The other half is special, and only in the settings."""
    folder = save_checkpoint(tmp_path_factory.mktemp("model"), CONFIGS["mistral"])
    words = {word: i for i, word in enumerate(["<s>", *(f"▁w{i}" for i in range(1, 128))])}
    tokenizer = Tokenizer(models.WordLevel(words, "<s>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    added = {i: {"content": f"<|{i}|>", "special": True} for i in range(128, 257)}
    settings = {"added_tokens_decoder": added, "bos_token": "<s>", "chat_template": TEMPLATE}
    saved(
        folder,
        tokenizer,
        tokenizer_config=settings | {"tokenizer_class": "PreTrainedTokenizerFast"},
    )
    return folder


@pytest.fixture(scope="module")
def engine(start_module_engine, folder):
    flags = {"kv_tokens": 256, "max_model_len": 1024, "chunk": 32, "threads": 1, "device": "cpu"}
    return Caller(start_module_engine(model=str(folder), **flags))


@pytest.fixture(scope="module")
def theirs(folder):
    return AutoTokenizer.from_pretrained(folder)


def reply(engine, path, **more):
    """The prompt's tokens, and the output's tokens and text, which streaming must not change."""
    body = ROUTES[path] | {"max_tokens": 12, "seed": 1, "ignore_eos": True} | more
    whole = engine.post(path, json=body | {"return_token_ids": True}).json()
    events = stream_events(engine.post(path, json=body | {"stream": True}).text)

    def text_of(choice):
        return (
            choice["text"]
            if "text" in choice
            else (choice.get("message") or choice["delta"])["content"]
        )

    [choice] = whole["choices"]
    assert "".join(text_of(event["choices"][0]) for event in events) == text_of(choice)
    return (whole | choice)["prompt_token_ids"], choice["token_ids"], text_of(choice)


@pytest.mark.parametrize("skip", [True, False])
def test_a_completion_continues_its_prompt_and_a_chat_starts_anew(engine, theirs, skip):
    prompt, output, text = reply(engine, "/v1/completions", skip_special_tokens=skip)
    assert prompt == theirs.encode("w7 w8") == engine.client.tokenize("w7 w8")
    assert theirs.decode(prompt, skip) + text == theirs.decode(prompt + output, skip)
    prompt, output, text = reply(engine, "/v1/chat/completions", skip_special_tokens=skip)
    assert prompt == theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert text == theirs.decode(output, skip) != ""
    assert engine.client.detokenize(output) == theirs.decode(output)


@pytest.mark.parametrize(
    ("path", "change", "prompt"),
    [
        ("/v1/completions", {"add_special_tokens": False}, [7, 8]),
        ("/v1/chat/completions", {"add_special_tokens": True}, [0, 0, 7, 8, 1]),
        ("/v1/chat/completions", {"add_generation_prompt": False}, [0, 7, 8]),
        ("/v1/chat/completions", {"reasoning_effort": "none"}, [0, 7, 8, 1]),
        ("/v1/chat/completions", {"reasoning_effort": "low"}, [0, 7, 8, 1, 2]),
        ("/v1/chat/completions", {"continue_final_message": True}, [0, 7, 8]),
    ],
)
def test_the_prompt_is_made_as_asked_here_and_in_tokenize(engine, path, change, prompt):
    assert reply(engine, path, max_tokens=1, **change)[0] == prompt
    assert engine.post("/tokenize", json=ROUTES[path] | change).json()["tokens"] == prompt


@pytest.mark.parametrize("path", ROUTES)
def test_a_special_token_stops_the_request_there(engine, theirs, path):
    _, output, text = reply(engine, path)
    end = next(
        i for i, token in enumerate(output) if i > 2 and token >= 128 and token not in output[:i]
    )
    _, stopped, before = reply(engine, path, stop=[f"<|{output[end]}|>"])
    assert stopped == output[: end + 1]
    assert before.strip() == theirs.decode(stopped, True) and text.startswith(before)


def test_a_continued_message_keeps_its_next_space_and_can_be_echoed(engine, theirs):
    chat = [{"role": "assistant", "content": "w7 w8"}]
    more = {"messages": chat, "continue_final_message": True, "echo": True}
    prompt, output, text = reply(engine, "/v1/chat/completions", **more)
    assert text == theirs.decode(prompt + output, True) != "w7 w8"


def test_an_echo_scores_its_prompt_as_the_output_was_scored(engine):
    def scored(prompt, **more):
        body = {"echo": True, "logprobs": 2, "seed": 3, "ignore_eos": True} | more
        [choice] = engine.complete(prompt, **body).json()["choices"]
        events = stream_events(engine.complete(prompt, **body, stream=True).text)
        for key in ("tokens", "text_offset"):
            parts = [event["choices"][0]["logprobs"][key] for event in events]
            assert [each for part in parts for each in part] == choice["logprobs"][key]
        return choice

    words = " ".join(f"w{n % 100 + 1}" for n in range(300))
    first = scored(words, max_tokens=5, return_token_ids=True, skip_special_tokens=False)
    tokens, found = first["prompt_token_ids"] + first["token_ids"], first["logprobs"]
    assert (found["tokens"][:3], found["text_offset"][:3]) == (["<s>", " w1", " w2"], [0, 0, 2])
    assert found["text_offset"][301] == len(words)
    assert (found["token_logprobs"][0], found["top_logprobs"][0]) == (None, None)
    assert {len(top) for top in found["top_logprobs"][1:]} <= {2, 3}
    again = scored(tokens, max_tokens=0)
    assert again["text"] == f"<s> {first['text']}"
    assert again["logprobs"]["token_logprobs"] == pytest.approx(found["token_logprobs"], abs=0.05)
    [ranked] = engine.complete(tokens, prompt_logprobs=1).json()["choices"]
    assert ranked["prompt_logprobs"][0] is None
    for token, entries, logprob in list(
        zip(tokens, ranked["prompt_logprobs"], found["token_logprobs"], strict=True)
    )[1:]:
        assert entries[str(token)]["logprob"] == pytest.approx(logprob, abs=0.05)
        assert min(entry["rank"] for entry in entries.values()) == 1


def test_a_bias_and_a_penalty_reach_the_draws(engine):
    assert engine.tokens([7], logit_bias={"9": 100}) == [9] * 4
    fixed = {"logit_bias": {"9": 100, "10": 100, "11": 100}, "max_tokens": 12}
    assert len(set(engine.tokens([7], **fixed))) < 4
    assert set(engine.tokens([7], **fixed, frequency_penalty=2, presence_penalty=2)) == {9, 10, 11}


def test_a_token_that_only_the_tokenizer_has_is_refused(engine):
    assert "'<|256|>' is a token that" in refusal(engine.complete("w7<|256|>"), 400)["message"]


def test_a_top_p_of_0_is_greedy(engine):
    assert reply(engine, "/v1/completions", top_p=0) == reply(
        engine, "/v1/completions", temperature=0
    )


@pytest.mark.parametrize("change", [{"chunk": 1024}, {"chunk": 128, "overlap": True}])
def test_a_switch_that_shrinks_the_longest_request_says_so(engine, change):
    [notice] = engine.client.set_policy(change).notices
    assert notice.startswith("the longest request has shrunk from 1024 to 256 tokens")
    assert notice in engine.status().notices
    refusal(engine.complete([1] * 300), 400)
    assert not engine.client.set_policy({"chunk": 32, "overlap": False}).notices
    assert notice not in engine.status().notices
    assert engine.complete([1] * 300).status_code == 200


def test_logprobs_count_against_the_queues_bound(launch_engine, folder):
    local = launch_engine(model=str(folder), max_queued_tokens=100_000, threads=1, device="cpu")
    engine = Caller(local.url)
    many = {"prompt": [5] * 100, "n": 16, "max_tokens": 2}
    [engine_core] = engine_cores(local)
    engine_core.suspend()  # so that a request stays open
    try:
        connection = engine.send("/v1/completions", many | {"logprobs": 20})
        engine.until(idle=False)
        refused = refusal(engine.complete(**many, prompt_logprobs=20), 429)
    finally:
        engine_core.resume()
    assert "1600 queued tokens and this request's 102400" in refused["message"]
    assert finish(connection)[0] == 200
    # Over the bound, it passes only once those logprobs have left the count again.
    eventually(lambda: engine.complete(**many, prompt_logprobs=20).status_code == 200)
