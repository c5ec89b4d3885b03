"""Each family's chats with tools: the prompt, the grammar of the reply, and its reading."""

import json
import random

import pytest
from llguidance import LLMatcher, LLTokenizer

from engine_bridge.native.api_server.chats import Chats
from engine_bridge.native.api_server.grammars import read_format, reply_grammar
from engine_bridge.native.api_server.schemas import Chat
from engine_bridge.native.api_server.tools import read_toolset
from engine_bridge.native.api_server.unsupported import Unsupported, parse
from engine_bridge.native.text.parser import ReplyParser
from engine_bridge.native.text.stream import TextStream
from engine_bridge.step.request import Detokenizing, NewRequest
from tests.engine_bridge.native.text.families import FAMILIES, family_tokenizer

CITY = {"properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "weather_map"}},
]
VALID = [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"}), ("weather_map", {})]
HI = [{"role": "user", "content": "Hi"}]
CALL = {"id": "call_1", "function": {"name": "weather", "arguments": '{"city": "Paris"}'}}


class Model:
    def __init__(self, folder, family):
        self.family, self.tokenizer = family, family_tokenizer(folder, family)
        self.chats, self.end = Chats(self.tokenizer), self.tokenizer.added_tokens["</s>"]
        self.vocabulary = LLTokenizer(str(folder / "tokenizer.json"), eos_token=self.end)

    async def ask(self, **body):
        params = parse({"messages": HI, "tools": TOOLS} | body, Chat)
        tools = read_toolset(params, simulated=False)
        self.expected = self.chats.expected(params, self.chats.render(params), tools)
        self.markers = self.chats.markers(self.expected)
        content = read_format(params, "response_format")
        self.grammar = await reply_grammar(content, tools, self.expected, self.markers)

    def allows(self, text):
        matcher = LLMatcher(self.vocabulary, self.grammar, log_level=0)
        return matcher.consume_tokens(self.tokenizer.encode(text)) and matcher.is_accepting()

    def babble(self, seed):
        """Random tokens that the grammar allows, with a leaning to markers, so that it ends."""
        draw, matcher = random.Random(seed), LLMatcher(self.vocabulary, self.grammar)
        tokens, leaning = [], dict.fromkeys(self.markers.values(), 20) | {self.end: 2}
        while self.end not in tokens:
            allowed = [token for token, on in enumerate(matcher.compute_logit_bias()) if on]
            weights = [leaning.get(token, 1) for token in allowed]
            tokens += draw.choices(allowed, weights)
            assert matcher.consume_token(tokens[-1]) and len(tokens) < 2000
        return tokens

    def read(self, tokens):
        rules = Detokenizing(False, kept_tokens=frozenset(self.markers.values()))
        text = TextStream(self.tokenizer, NewRequest("", [], 1, detokenizing=rules))
        parts = ReplyParser(self.expected).push("".join(map(text.push, tokens)), last=True)
        calls = []
        for part in parts:
            if part.kind == "call":
                calls.append([part.text, ""])
            elif part.kind == "arguments":
                calls[-1][1] += part.text
        content = "".join(part.text for part in parts if part.kind == "content")
        return content, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp(request.param), request.param)


async def test_no_part_of_a_round_is_dropped_and_the_calls_in_it_read_back(model):
    messages = [
        *HI,
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Sunny"},
        {"role": "user", "content": "Thanks"},
    ]
    prompt = model.chats.render(Chat(messages=messages, tools=TOOLS))
    assert all(text in prompt for text in (json.dumps(CITY), "weather_map", "Sunny", "Thanks"))
    assert ("functions to call" in prompt) == (model.family == "gemma3")
    assert "Now answer" not in prompt  # the user's own words follow the result
    await model.ask()
    turn = prompt.partition("assistant: ")[2].partition("\nuser")[0].partition("\ntool")[0]
    assert model.read(model.tokenizer.encode(turn)) == ("", [("weather", {"city": "Paris"})])


async def test_a_forced_reply_is_valid_calls_whatever_is_drawn(model):
    await model.ask(tool_choice="required")
    replies = [model.read(model.babble(seed)) for seed in range(12)]
    assert all(not text and calls and all(c in VALID for c in calls) for text, calls in replies)
    assert (max(len(calls) for _, calls in replies) > 1) == (model.family != "llama")
    await model.ask(tool_choice={"type": "function", "function": {"name": "weather_map"}})
    assert all(model.read(model.babble(seed)) == ("", VALID[2:]) for seed in range(4))


async def test_a_strict_tool_leaves_text_free_and_holds_calls_to_their_schema(model):
    await model.ask()
    assert model.grammar is None
    await model.ask(tools=[{"function": TOOLS[0]["function"] | {"strict": True}}])

    def call(city):
        return model.expected.calls.write([{"name": "weather", "arguments": {"city": city}}])

    assert model.allows("It is <b>warm</b>.") and model.allows(call("Oslo"))
    assert not model.allows(call("Paris"))


@pytest.mark.parametrize(
    ("kind", "good"),
    [
        ({"json_object": True}, '{"a": 1}'),
        ({"regex": "a/+"}, "a//"),
        ({"choice": ["yes", "no"]}, "no"),
        ({"grammar": 'root ::= "n" [0-9]+'}, "n12"),
    ],
)
async def test_a_format_binds_the_content_but_not_reasoning_or_calls(model, kind, good):
    if model.family == "llama":
        with pytest.raises(Unsupported, match="bare JSON"):
            await model.ask(structured_outputs=kind)
        return
    await model.ask(structured_outputs=kind)
    assert model.allows(good) and not model.allows("maybe")
    assert model.allows(model.expected.calls.write([{"name": "weather_map", "arguments": {}}]))
    if marks := model.expected.reasoning:
        await model.ask(structured_outputs=kind, tools=[])
        thought = f"{marks.opening}\nHm.\n{marks.closing}\n\n"
        assert model.allows(thought + good) and not model.allows(thought + "maybe")


def test_a_tokens_bytes_add_up_to_the_text(model):
    tokens = model.tokenizer.encode("é a 世\n")
    assert b"".join(map(model.tokenizer.token_bytes, tokens)).decode() == "é a 世\n"


def test_every_system_and_developer_message_reaches_the_model(model):
    def prompt(*roles):
        messages = [{"role": role, "content": f"<{i}>"} for i, role in enumerate(roles)]
        return model.chats.render(Chat(messages=messages))

    assert "<0>\n\n<1>" in prompt("system", "developer", "user")
    assert "<0>\n\n<3>" in prompt("system", "user", "assistant", "developer", "user")
    later = prompt("system", "user", "assistant", "system", "user")
    assert all(f"<{i}>" in later for i in range(5))
    stays = model.family in ("qwen3", "llama", "mistral")
    assert (later.index("<3>") > later.index("<2>")) == stays
