"""The official client's usual uses, on the default model."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from engine_bridge.protocol.options import DEFAULT_MODEL

pytestmark = pytest.mark.real_model

QUESTION = "What is the capital of France?"
CHAT = {"model": DEFAULT_MODEL, "messages": [{"role": "user", "content": QUESTION}]}


class Capital(BaseModel):
    city: str
    size: Literal["small", "large"]


TOOL = openai.pydantic_function_tool(Capital, name="save")


@pytest.fixture(scope="module")
def client(start_module_engine):
    url = start_module_engine(model=DEFAULT_MODEL, kv_tokens=2048, max_model_len=512)
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def test_a_chat_streams_stops_and_repeats_with_its_seed(client):
    def ask(**more):
        return client.chat.completions.create(**CHAT, **more)

    whole = ask(temperature=0).choices[0]
    text = whole.message.content
    assert ("Paris" in text, "<|" in text, whole.finish_reason) == (True, False, "stop")
    chunks = ask(temperature=0, stream=True, stop="aris")
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text.partition("aris")[0]
    drawn = [ask(seed=5, temperature=2, max_tokens=6, n=2).choices for _ in range(2)]
    assert drawn[0] == drawn[1]
    assert drawn[0][0].message != drawn[0][1].message


def test_parse_gives_the_model_class_on_both_routes(client):
    chat = client.chat.completions.parse(**CHAT, response_format=Capital, temperature=0)
    response = client.responses.parse(
        model=DEFAULT_MODEL, input=QUESTION, text_format=Capital, temperature=0
    )
    assert chat.choices[0].message.parsed == response.output_parsed
    assert response.output_parsed.city == "Paris"


def test_a_call_is_streamed_and_its_result_is_read(client):
    forced = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
    with client.chat.completions.stream(**CHAT, **forced, temperature=0) as stream:
        deltas = [e for e in stream if e.type == "tool_calls.function.arguments.delta"]
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.parsed_arguments == Capital(**json.loads(call.function.arguments))
    assert len(deltas) > 3
    result = {"role": "tool", "tool_call_id": call.id, "content": "Saved."}
    messages = [*CHAT["messages"], choice.message, result]
    answer = client.chat.completions.create(
        **CHAT | {"messages": messages}, tools=[TOOL], tool_choice="none", max_tokens=2, seed=0
    )
    assert answer.choices[0].message.content and not answer.choices[0].message.tool_calls


def test_a_response_calls_the_named_function(client):
    named = {"type": "function", "name": "save"}
    response = client.responses.parse(
        model=DEFAULT_MODEL, input=QUESTION, tools=[TOOL], tool_choice=named, temperature=0
    )
    [call] = response.output
    assert (call.name, type(call.parsed_arguments)) == ("save", Capital)
