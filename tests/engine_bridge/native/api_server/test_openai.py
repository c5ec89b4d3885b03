import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from engine_bridge.protocol.events import StepEvent
from tests.engine_bridge.calls import Caller, refusal, stream_events

# The official client has deprecated its own completions call.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HI = [{"role": "user", "content": "Hi there"}]


@pytest.fixture
def official(engine):
    return openai.OpenAI(base_url=f"{engine.url}/v1", api_key="none", max_retries=0)


def test_the_official_client_completes_alike_streamed_and_whole(official):
    [model] = [card.id for card in official.models.list()]
    assert official.models.retrieve(model).id == model
    params = {"model": model, "prompt": "Once upon a time", "max_tokens": 6}
    whole = official.completions.create(**params)
    *chunks, last = official.completions.create(
        **params, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text != ""
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 5 + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 6)
    assert last.usage.total_tokens == whole.usage.total_tokens == whole.usage.prompt_tokens + 6


def test_the_official_client_chats_alike_streamed_and_whole(official):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi there"}]}]
    whole = official.chat.completions.create(model="", messages=HI, max_tokens=5)
    with official.chat.completions.stream(
        model="", messages=parts, max_completion_tokens=6, extra_body={"stop_after": 5}
    ) as stream:
        streamed = stream.get_final_completion().choices[0]
    assert streamed.message.content == whole.choices[0].message.content != ""
    assert (streamed.message.role, streamed.finish_reason) == ("assistant", "stop")


def test_the_official_client_understands_refusals(official):
    with pytest.raises(openai.NotFoundError, match="this engine serves 'simulated"):
        official.completions.create(model="another", prompt="x")
    with pytest.raises(openai.BadRequestError) as raised:
        official.completions.create(model="", prompt="x", logprobs=0)
    assert (raised.value.param, raised.value.code) == ("logprobs", "unsupported_parameter")


def test_token_ids_and_running_usage_come_with_each_token(engine):
    options = {"include_usage": True, "continuous_usage_stats": True}
    reply = engine.complete([7, 8], stream=True, return_token_ids=True, stream_options=options)
    *events, _ = stream_events(reply.text)
    choices = [event["choices"][0] for event in events]
    assert [token for choice in choices for token in choice["token_ids"]] == engine.tokens([7, 8])
    assert [choice.get("prompt_token_ids") for choice in choices] == [[7, 8], None, None, None]
    assert [event["usage"]["completion_tokens"] for event in events] == [1, 2, 3, 4]


def test_usage_is_streamed_only_with_include_usage(engine):
    def usages(**options):
        events = stream_events(engine.complete(stream=True, stream_options=options).text)
        return [event.get("usage", "absent") for event in events]

    assert usages(continuous_usage_stats=True) == ["absent"] * 4
    assert usages(include_usage=True)[:-1] == [None] * 4


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_gives_each_prompt_before_its_output(engine, max_tokens):
    prompts = ["Grüße aus Köln, " * 40, engine.client.tokenize("世界, " * 100)]
    plain = [choice["text"] for choice in engine.complete(prompts, max_tokens=3).json()["choices"]]
    expected = [
        start + output * bool(max_tokens)
        for start, output in zip((prompts[0], "世界, " * 100), plain, strict=True)
        for _ in range(2)
    ]
    body = {"echo": True, "max_tokens": max_tokens, "n": 2}
    whole, streamed, ends = engine.complete(prompts, **body).json(), [""] * 4, []
    for event in stream_events(engine.complete(prompts, **body, stream=True).text):
        [choice] = event["choices"]
        streamed[choice["index"]] += choice["text"]
        ends += filter(None, [choice["finish_reason"]])
    assert [choice["text"] for choice in whole["choices"]] == streamed == expected
    assert (ends, whole["usage"]["completion_tokens"]) == (["length"] * 4, 4 * max_tokens)


def test_a_refusal_names_every_parameter_in_one_order(engine):
    body = {"suffix": "x", "logprobs": 1, "best_of": 2, "nonsense": 1, "audio": {}}
    error = refusal(engine.complete(**body), 400)
    assert error == refusal(engine.complete(**dict(reversed(body.items()))), 400)
    assert (error["param"], error["message"]) == (
        "audio",
        "audio, best_of and suffix are not supported by this engine; logprobs is not supported by "
        "a simulated engine, which has no model; nonsense is unknown; leave them out",
    )


def test_an_error_carries_the_clients_id_or_else_the_recorded_one(engine):
    for path, body in (("/v1/completions", {}), ("/nothing", {}), ("/policy", {"chunk": 0})):
        reply = engine.post(path, json=body, headers={"X-Request-Id": "mine"})
        assert (reply.is_error, reply.headers["x-request-id"]) == (True, "mine")
    reply = engine.complete(max_tokens=10**9)
    assert reply.headers["x-request-id"] == engine.endings()[-1].request_id


def test_tools_reach_a_template_that_knows_none(engine):
    tools = [{"type": "function", "function": {"name": "tell_time"}}]
    body = {"messages": HI, "tools": tools}
    chat = body | {"max_tokens": 2, "return_token_ids": True}
    prompt = engine.post("/v1/chat/completions", json=chat).json()["prompt_token_ids"]
    assert prompt == engine.post("/tokenize", json=body).json()["tokens"]
    assert '{"name": "tell_time"}' in engine.client.detokenize(prompt)


def test_several_prompts_and_draws_give_a_choice_each(engine):
    whole = engine.complete([[1], [500, 2]], n=2).json()
    streamed = [""] * 4
    for event in stream_events(engine.complete([[1], [500, 2]], n=2, stream=True).text):
        streamed[event["choices"][0]["index"]] += event["choices"][0]["text"]
    alone = [engine.complete(prompt).json()["choices"][0]["text"] for prompt in ([1], [500, 2])]
    assert [choice["text"] for choice in whole["choices"]] == streamed
    assert streamed == [alone[0], alone[0], alone[1], alone[1]]
    assert (whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"]) == (6, 16)


def test_a_stop_string_ends_the_request_on_its_very_token(engine):
    tokens = engine.tokens([900], max_tokens=12)
    text = engine.client.detokenize(tokens)
    stop = engine.client.detokenize(tokens[4:7])[1:-1]
    whole = engine.complete([900], max_tokens=12, stop=["never", stop]).json()
    events = stream_events(engine.complete([900], max_tokens=12, stop=stop, stream=True).text)
    assert whole["choices"][0]["text"] == text[: text.index(stop)]
    assert "".join(event["choices"][0]["text"] for event in events) == text[: text.index(stop)]
    assert (whole["choices"][0]["finish_reason"], whole["usage"]["completion_tokens"]) == (
        "stop",
        7,
    )
    assert engine.tokens([900], max_tokens=12, stop=stop, min_tokens=8) == tokens


def test_a_stop_token_counts_but_gives_no_text(engine):
    tokens = engine.tokens([900])
    reply = engine.complete([900], stop_token_ids=[tokens[2]]).json()
    assert reply["choices"][0]["text"] == engine.client.detokenize(tokens[:2])
    assert reply["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize("overlap", [False, True])
def test_usage_adds_up_to_the_steps_tokens_exactly(engine, overlap):
    engine.client.set_policy({"overlap": overlap, "chunk": 48, "max_num_seqs": 4})
    stop = engine.client.detokenize(engine.tokens([5] * 100)[2:3])
    start = engine.until(idle=True).last_seq
    bodies = [{}, {"stop": stop}, {"stop_after": 2}, {"n": 2}] * 6

    def usage(body):
        return engine.complete([5] * 100, max_tokens=9, **body).json()["usage"]

    with ThreadPoolExecutor(8) as pool:
        usages = list(pool.map(usage, bodies))
    engine.until(idle=True)
    steps = engine.events(StepEvent, after=start)
    assert sum(u["completion_tokens"] for u in usages) == 6 * (9 + 3 + 2 + 18)
    assert sum(u["completion_tokens"] for u in usages) == sum(s.output_tokens for s in steps)
    assert sum(u["prompt_tokens"] for u in usages) == sum(
        s.prefill_tokens + s.cached_tokens - s.recomputed_tokens for s in steps
    )
    cached = sum(u["prompt_tokens_details"]["cached_tokens"] for u in usages)
    assert cached == sum(step.cached_tokens for step in steps) > 0


@pytest.mark.parametrize(
    ("name", "encoding"), [("请" * 200, "utf-8"), ("café", "latin-1")], ids=["utf-8", "latin-1"]
)
def test_the_clients_id_is_echoed_and_recorded_beside_the_engines(engine, name, encoding):
    headers = {"X-Request-Id": name.encode(encoding)}
    reply = engine.post("/v1/completions", json={"prompt": "a"}, headers=headers)
    ending = engine.endings()[-1]
    assert reply.headers["x-request-id"] == ending.client_id == name
    assert (ending.request_id, ending.output_tokens) == (reply.json()["id"], 16)


def test_tokenize_gives_what_a_request_reads(engine):
    text = "Grüße, 世界!\u2028"
    assert engine.client.detokenize(engine.client.tokenize(text)) == text
    chat = engine.post("/v1/chat/completions", json={"messages": HI, "return_token_ids": True})
    assert chat.json()["prompt_token_ids"] == engine.client.tokenize(HI)
    assert refusal(engine.post("/tokenize", json={}), 400)["message"].startswith("give either")


def test_a_stream_is_ascii_so_no_client_splits_it_wrongly(engine):
    [next_line] = engine.client.tokenize("\x85")[1:]
    reply = engine.complete([next_line], stream=True)
    assert reply.text.isascii()
    assert stream_events(reply.text)[0]["choices"][0]["text"] == "\x85"


def test_defaults_that_ask_for_nothing_pass(engine):
    harmless = {"n": 1, "best_of": 1, "echo": False, "logprobs": None, "presence_penalty": 0}
    harmless |= {"frequency_penalty": 0.0, "logit_bias": {}, "user": "u", "stop": None, "top_k": -1}
    assert engine.complete(**harmless, tools=[], stream_options=None).status_code == 200


VALID = [
    {"top_p": 0},
    {"stop": ""},
    {"stop": ["", "never"]},
    {"reasoning_effort": "none", "verbosity": "medium"},
    {"add_generation_prompt": True, "add_special_tokens": False},
    {"max_tokens": 2.0, "top_k": 40.0, "seed": -1},
    {"n": 2, "best_of": 2},
    {"presence_penalty": 0.5, "frequency_penalty": -1, "min_p": 0.1},
    {"logprobs": False, "top_logprobs": 0, "response_format": {"type": "text"}},
    {"length_penalty": 1.0, "bad_words": [], "spaces_between_special_tokens": False},
    {"include_stop_str_in_output": True, "skip_special_tokens": False},
]


@pytest.mark.parametrize("change", VALID, ids=str)
def test_what_the_specs_allow_passes_on_both_routes(engine, change):
    assert engine.complete(**change).status_code == 200
    chat = {"messages": HI, "max_tokens": 2} | change
    assert engine.post("/v1/chat/completions", json=chat).status_code == 200


def test_every_kind_of_text_message_passes(engine):
    parts = ["a", {"type": "refusal", "refusal": "b"}, {"type": "output_text", "text": "c"}]
    chat = [{"role": "assistant", "content": parts}, {"role": "function", "content": None}]
    reply = engine.post("/tokenize", json={"messages": chat, "add_generation_prompt": False})
    prompt = engine.client.detokenize(reply.json()["tokens"])
    assert prompt.startswith("assistant: a\nb\nc\nuser: The function returned: \n")


def test_an_effort_that_the_template_would_ignore_is_refused(engine):
    reply = engine.post("/v1/chat/completions", json={"messages": HI, "reasoning_effort": "high"})
    assert refusal(reply, 400)["param"] == "reasoning_effort"


REFUSED = [
    ({"presence_penalty": 2.5}, "presence_penalty: expected float <= 2"),
    ({"logit_bias": {"1": 5}}, "logit_bias is not supported by a simulated engine"),
    ({"structured_outputs": {"regex": "a"}}, "structured_outputs is not supported"),
    ({"response_format": {"type": "json_object"}}, "response_format is not supported"),
    ({"tools": [{"type": "function"}]}, "tools is not supported"),
    ({"max_token": 3}, "did you mean 'max_tokens'"),
    ({"max_tokens": 0}, "max_tokens: expected int >= 1"),
    ({"max_tokens": True}, "max_tokens: expected int"),
    ({"max_tokens": 10**30}, "max_tokens"),
    ({"max_tokens": 2, "max_completion_tokens": 3}, "differ"),
    ({"max_tokens": 2, "min_tokens": 3}, "min_tokens 3 is more than max_tokens"),
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": -1}, "temperature"),
    ({"top_p": -0.1}, "top_p"),
    ({"top_k": 1.5}, "top_k: expected int"),
    ({"n": 1e308}, "n: expected int"),
    ({"best_of": 3, "n": 2}, "best_of is not supported"),
    ({"cache_salt": "mine"}, "cache_salt is not supported"),
    ({"stream_options": {"usage": True}}, "unknown field usage"),
    ({"prompt": ""}, "must not be empty"),
    ({"prompt": []}, "must not be empty"),
    ({"prompt": None}, "missing required field prompt"),
    ({"prompt": [1, -1]}, "-1 is no token id"),
    ({"prompt": [32_000]}, "they run from 0 to 31999"),
    ({"prompt": [1, 2.5]}, "a list of token ids"),
    ({"prompt": ["a", 1]}, "a list of token ids"),
    ({"prompt": ["a"] * 65, "n": 2}, "the limit is 128"),
    ({"prompt": "\ud800"}, "surrogate"),
    ({"stop": ["x"] * 65}, "length <= 64"),
    ({"stop": "x" * 1025}, "length <= 1024"),
    ({"stop_token_ids": [32_000]}, "stop_token_ids"),
]


@pytest.mark.parametrize(("change", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_bad_completion_is_refused_by_name(engine, change, cause):
    content = json.dumps({"prompt": "x", "stream": True} | change)
    reply = engine.post(
        "/v1/completions", content=content, headers={"Content-Type": "application/json"}
    )
    assert cause in refusal(reply, 400)["message"]


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        ([], "messages"),
        (["hi"], "messages[0]"),
        ([{"role": "wizard", "content": "x"}], "messages[0].role"),
        ([*HI, {"role": "user"}], "messages[1].content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "messages[0].content"),
        ([{"role": "user", "content": [{"type": "text", "text": 1}]}], "messages[0].content"),
    ],
)
def test_a_bad_chat_is_refused_by_place(engine, messages, param):
    reply = engine.post("/v1/chat/completions", json={"messages": messages})
    assert refusal(reply, 400)["param"] == param


def test_a_prompt_beyond_the_context_is_refused_with_the_numbers(start_engine, fast_cost):
    engine = Caller(start_engine(simulate=fast_cost, max_model_len=128))
    assert refusal(engine.complete([1] * 140, max_tokens=None), 400)["message"] == (
        "the prompt has 140 tokens, but the model's context is 128 tokens, output included"
    )
    assert engine.complete([1] * 120, max_tokens=8).json()["usage"]["total_tokens"] == 128
    assert engine.complete([1] * 120, max_tokens=None).json()["usage"]["total_tokens"] == 128
    assert refusal(engine.complete([1] * 120, max_tokens=9, stream=True), 400)["message"] == (
        "120 prompt tokens and max_tokens 9 make 129, but the model's context is 128 tokens"
    )
    assert "first 262144 characters" in refusal(engine.complete("word" * 300_000), 400)["message"]
    unread = engine.complete(["word" * 100, [-1]])  # the second prompt is never looked at
    assert refusal(unread, 400)["code"] == "context_length_exceeded"
    outcomes = [(end.outcome, end.prompt_tokens) for end in engine.endings()]
    assert outcomes[:4] == [("rejected", 140), ("length", 120), ("length", 120), ("rejected", 120)]
    assert outcomes[4][0] == "rejected"


def test_a_prompt_beyond_the_pool_is_refused_at_once_and_the_next_runs(start_engine, fast_cost):
    engine = Caller(start_engine(simulate=fast_cost, max_model_len=512, kv_tokens=128))
    message = refusal(engine.complete([1] * 200, stream=True), 400)["message"]
    assert "200 tokens" in message
    assert "capacity (8 blocks of 16) is 128 tokens" in message
    assert len(engine.tokens([1] * 10)) == 4
    chat = engine.post("/v1/chat/completions", json={"messages": HI})
    assert chat.json()["usage"]["total_tokens"] == 128
