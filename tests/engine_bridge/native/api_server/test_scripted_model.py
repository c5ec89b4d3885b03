"""Reasoning and free calls over HTTP, on a model whose weights make it say one thing."""

import json
from itertools import pairwise

import openai
import pytest
import torch
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from safetensors.torch import load_file, save_file

from engine_bridge.native.api_server.responses_input import as_chat
from engine_bridge.native.api_server.schemas import Responses
from tests.engine_bridge.calls import Caller, refusal
from tests.engine_bridge.native.runtime.tiny import CONFIGS, save_checkpoint
from tests.engine_bridge.native.text.families import family_tokenizer

SCRIPT = [
    *("<think>", "Hm.", "</think>", "\n\n", "Looking.", "<tool_call>"),
    *('\n{"name": "weather", "arguments": {"city": "', "Oslø", '"}}\n', "</tool_call>"),
    *('\n<tool_call>\n{"name": "time"}\n</tool_call>\n', "</s>"),
]
CALLS = [("weather", '{"city": "Oslø"}'), ("time", "{}")]
WEATHER = {"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": WEATHER}]
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def engine(start_module_engine, tmp_path_factory):
    """Its layers add nothing, so each token picks the next: the script's, or else the end."""
    config = CONFIGS["qwen3"] | {"vocab_size": 288, "num_hidden_layers": 1, "eos_token_id": 260}
    folder = save_checkpoint(tmp_path_factory.mktemp("scripted"), config)
    tokenizer = family_tokenizer(folder, "qwen3", [*SCRIPT[:7], *SCRIPT[8:-1]])
    chain = [token for piece in (":", *SCRIPT) for token in tokenizer.encode(piece)]
    weights = load_file(folder / "model.safetensors")
    weights = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    weights["model.norm.weight"] += 1
    embedding[:, 0], head[chain[-1], 0] = 1, 5
    for row, (token, following) in enumerate(pairwise(chain), 1):
        embedding[token, 0], embedding[token, row], head[following, row] = 0, 1, 5
    save_file(weights, folder / "model.safetensors")
    flags = {"kv_tokens": 2048, "threads": 1, "device": "cpu", "served_model_name": "script"}
    return Caller(start_module_engine(model=str(folder), **flags))


@pytest.fixture(scope="module")
def official(engine):
    return openai.OpenAI(base_url=f"{engine.url}/v1", api_key="none", max_retries=0)


def function(**keys):
    return {"tools": [{"type": "function", "function": keys}]}


def chat(official, **body):
    """What each choice says, which streaming must not change."""

    def said(choice):
        message = choice.message
        calls = [(c.function.name, c.function.arguments) for c in message.tool_calls or ()]
        assert len({call.id for call in message.tool_calls or ()}) == len(calls)
        return getattr(message, "reasoning", None), message.content, calls, choice.finish_reason

    body = {"model": "script", "messages": HI, "seed": 1} | body
    whole = official.chat.completions.create(**body)
    ChatCompletion.model_validate(whole.to_dict())
    state, chunks = openai.lib.streaming.chat.ChatCompletionStreamState(), 0
    for chunk in official.chat.completions.create(**body, stream=True):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
        chunks += 1
    assert chunks == whole.usage.completion_tokens
    streamed = state.current_completion_snapshot.choices
    assert list(map(said, streamed)) == list(map(said, whole.choices))
    return list(map(said, whole.choices))


def test_the_served_name_is_the_models_name_everywhere(engine, official):
    assert [card.id for card in official.models.list()] == [engine.status().model] == ["script"]
    assert 'model_name="script"' in engine.get("/metrics").text
    assert engine.complete().json()["model"] == "script"


def test_reasoning_content_and_calls_each_have_their_field(official):
    said = ("Hm.", "Looking.", CALLS, "tool_calls")
    assert chat(official, tools=TOOLS, n=2) == [said] * 2
    assert chat(official, tools=TOOLS, reasoning_effort="low") == [said]  # the prompt opens it
    hidden = {"extra_body": {"include_reasoning": False}, "parallel_tool_calls": False}
    assert chat(official, tools=TOOLS, **hidden) == [(None, "Looking.", CALLS[:1], "tool_calls")]
    cut = [("weather", '{"city": "Os')]
    assert chat(official, tools=TOOLS, max_tokens=9) == [("Hm.", "Looking.", cut, "length")]


def test_a_stop_string_ends_the_answer_and_not_the_reasoning(official):
    assert chat(official, stop=".") == [("Hm.", "Looking", [], "stop")]
    assert chat(official, stop="\n", reasoning_effort="low")[0][:2] == (
        "Hm.",
        "Looking.<tool_call>",
    )


def test_a_call_that_a_stop_string_cuts_is_not_offered_as_whole(official):
    cut = [("weather", '{"city": "O')]
    assert chat(official, tools=TOOLS, stop="sl") == [("Hm.", "Looking.", cut, "stop")]
    body = {"model": "", "input": "Hi", "tools": [{"type": "function", **WEATHER}]}
    call = official.responses.create(**body, extra_body={"stop": "sl"}).output[-1]
    assert (call.arguments, call.status) == (cut[0][1], "incomplete")


def test_a_namespaces_call_comes_with_its_namespace_and_is_taken_back(engine, official):
    city = {"properties": {"city": {"const": "Rome"}}, "required": ["city"]}
    member = {"type": "function", "name": "weather", "parameters": city}
    tools = [{"type": "namespace", "name": "sky", "description": "Forecasts", "tools": [member]}]
    body = {
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "client_metadata": {"window": "1"},
        "reasoning": {"context": "auto", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
    }
    added = {"type": "additional_tools", "role": "developer", "tools": tools}
    for given in ({"input": HI, "tools": tools}, {"input": [added, *HI]}):
        reply = engine.post("/v1/responses", json=body | given).json()
        call = Response.model_validate(reply).output[-1]
        assert (call.namespace, call.name, call.status) == ("sky", "weather", "completed")
    chat = as_chat(Responses(input=[*HI, call.to_dict()], tools=tools))
    assert chat.messages[-1]["tool_calls"][0]["function"]["name"] == "sky__weather"
    assert chat.tools[0]["function"]["name"] == "sky__weather"


def test_reasoning_context_says_whose_reasoning_the_model_sees(official):
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "abc"}]}
    items = [*HI, thought, {"role": "assistant", "content": "Yes"}, *HI]
    auto, current, every = (
        official.responses.create(model="", input=items, reasoning={"context": context}).usage
        for context in ("auto", "current_turn", "all_turns")
    )
    assert auto.input_tokens == every.input_tokens > current.input_tokens


def test_with_no_call_allowed_none_is_read(official):
    said = [("Hm.", "".join(SCRIPT[4:-1]), [], "stop")]
    assert chat(official) == chat(official, tools=TOOLS, tool_choice="none") == said


def test_a_model_thinks_before_its_forced_call_or_format(official):
    named = {"type": "function", "function": {"name": "weather"}}
    rome = {"properties": {"city": {"const": "Rome"}}, "required": ["city"]}
    [said] = chat(official, **function(name="weather", parameters=rome), tool_choice=named)
    thought, content, [(_, arguments)], end = said
    assert (thought, content, json.loads(arguments), end) == ("Hm.", None, {"city": "Rome"}, "stop")
    choice = {"structured_outputs": {"choice": ["yes"]}}
    assert chat(official, extra_body=choice) == [("Hm.", "yes", [], "stop")]


def test_chat_logprobs_spell_each_token(official):
    body = {"model": "", "messages": HI, "logprobs": True, "top_logprobs": 2}
    found = official.chat.completions.create(**body).choices[0].logprobs.content
    chunks = official.chat.completions.create(**body, stream=True)
    assert [chunk.choices[0].logprobs.content[0] for chunk in chunks] == found
    assert b"".join(bytes(entry.bytes) for entry in found).decode() == "".join(SCRIPT)
    assert "bytes:\\xc3" in [entry.token for entry in found]
    for entry in found:
        best, second = entry.top_logprobs
        assert (best.token, best.logprob) == (entry.token, entry.logprob)
        assert (entry.logprob, second.logprob) == pytest.approx((0, -40), abs=0.5)


def events_of(reply):
    events = []
    for block in reply.text.strip().split("\n\n"):
        name, data = block.split("\ndata: ")
        events.append(TypeAdapter(ResponseStreamEvent).validate_json(data))
        assert (name, events[-1].sequence_number) == (f"event: {events[-1].type}", len(events) - 1)
    return events


def test_a_response_has_an_item_for_each_part_and_takes_them_back(engine, official):
    body = {"model": "script", "input": "Hi", "tools": [{"type": "function", **WEATHER}]}
    whole = Response.model_validate(engine.post("/v1/responses", json=body).json())
    with official.responses.stream(**body) as stream:
        deltas = [event for event in stream if event.type.endswith(".delta")]
        streamed = stream.get_final_response()
    texts = ["".join(d.delta for d in deltas if d.output_index == index) for index in range(4)]
    assert texts == ["Hm.", "Looking.", CALLS[0][1], CALLS[1][1]]
    for response in (whole, streamed):
        thought, message, *calls = response.output
        assert [thought.content[0].text, message.content[0].text] == texts[:2]
        assert [(call.name, call.arguments) for call in calls] == CALLS
        assert response.status == "completed"
        assert response.usage.output_tokens_details.reasoning_tokens == 3
    assert engine.endings()[-1].request_id == streamed.id

    results = [{"call_id": call.call_id, "output": "Sunny"} for call in whole.output[2:]]
    items = [*HI, *whole.output, *({"type": "function_call_output"} | each for each in results)]
    usage = official.responses.create(**body | {"input": items}, instructions="Be brief").usage
    made = [{"function": {"name": name, "arguments": arguments}} for name, arguments in CALLS]
    messages = [
        *({"role": "system", "content": "Be brief"}, *HI),
        {"role": "assistant", "reasoning": "Hm.", "content": "Looking.", "tool_calls": made},
        *[{"role": "tool", "content": "Sunny"}] * 2,
    ]
    tokenized = engine.post("/tokenize", json={"messages": messages, "tools": TOOLS}).json()
    assert usage.input_tokens == tokenized["count"]


def test_a_responses_events_follow_the_spec_to_an_incomplete_end(engine):
    body = {"input": "Hi", "max_output_tokens": 5, "top_logprobs": 1, "stream": True}
    events = events_of(engine.post("/v1/responses", json=body))
    item = "output_item.added content_part.added {0}.delta {0}.done content_part.done"
    items = [item.format(kind) + " output_item.done" for kind in ("reasoning_text", "output_text")]
    names = [event.type.removeprefix("response.") for event in events]
    assert " ".join(names) == f"created in_progress {' '.join(items)} incomplete"
    response = events[-1].response
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.output[1].content[0].logprobs[-1].token == "Looking."


BAD_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}
REFUSED_CHATS = [
    ({"tool_choice": "required"}, "tool_choice"),
    (
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}},
        "tool_choice",
    ),
    ({"tools": TOOLS * 2}, "tools[1]"),
    ({"tools": [{"type": "custom"}]}, "tools[0]"),
    (function(name='a"b'), "tools[0]"),
    (function(name="a", parameters={"type": "colour"}) | {"tool_choice": "required"}, "tools"),
    ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0]"),
    ({"response_format": BAD_SCHEMA}, "response_format"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    ({"structured_outputs": {"regex": "(", "choice": ["a"]}}, "structured_outputs"),
    ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
    ({"structured_outputs": {"json": "{"}}, "structured_outputs"),
    ({"logit_bias": {"the": 1}}, "logit_bias"),
    ({"logit_bias": {"288": 1}}, "logit_bias"),
    ({"top_logprobs": 1}, "top_logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
    (
        function(name="f", description="x" * 800) | {"prompt_logprobs": 20, "n": 128},
        "prompt_logprobs",
    ),
    ({"stream_options": {"include_usage": True}}, "stream_options"),
    ({"max_tokens": 0, "echo": True}, "max_tokens"),
    ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
]
REFUSED_RESPONSES = [
    ({"previous_response_id": "resp_1"}, "previous_response_id"),
    ({"store": True, "background": True}, "background"),
    ({"input": [{"id": "msg_1"}]}, "input[0]"),
    ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content"),
    ({"tools": [{"type": "web_search"}]}, "tools[0]"),
    ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format"),
    ({"text": {"verbosity": "low"}}, "text.verbosity"),
    ({"truncation": "auto"}, "truncation"),
    ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
    ({"tools": [{"type": "namespace", "name": "a", "tools": [7]}]}, "tools[0].tools[0]"),
    ({"input": [{"type": "function_call", "name": "f"}] * 60_000}, "input"),
]


def test_bad_requests_are_refused_by_name(engine):
    for path, base, cases in (
        ("/v1/chat/completions", {"messages": HI}, REFUSED_CHATS),
        ("/v1/responses", {"input": "Hi"}, REFUSED_RESPONSES),
    ):
        for change, param in cases:
            error = refusal(engine.post(path, json=base | change), 400)
            assert error["param"] == param and param in error["message"], json.dumps(change)
    reference = {"input": [{"type": "item_reference", "id": "rs_1"}]}
    assert "store: false" in refusal(engine.post("/v1/responses", json=reference), 400)["message"]
    assert "stores no replies" in refusal(engine.get("/v1/responses/resp_1"), 404)["message"]
