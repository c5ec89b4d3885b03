import json

import pytest

from engine_bridge.protocol.errors import BadInput
from recipes.load.datasets.prompts import read_prompts
from recipes.load.datasets.rows import Message

TIDE, MOON, WHY = "What is a tide?", "The Moon pulls the sea.", "Why twice a day?"


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "prompts.dat"
        if not isinstance(content, str | bytes):
            content = json.dumps(content, indent=1)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompts(path, **options)

    return read


def talk(*pairs):
    return {"conversations": [{"from": who, "value": what} for who, what in pairs]}


def test_sharegpt_gives_a_turn_for_each_question(read):
    found = read(
        [
            talk(("gpt", "...and so on."), ("Human", TIDE), ("gpt", MOON), ("human", WHY)),
            talk(("gpt", "Nobody asked.")),
            talk(),
        ]
    )
    asked, answered = Message("user", TIDE), Message("assistant", MOON)
    assert (found.reading.format, len(found.skipped_at)) == ("ShareGPT", 2)
    assert [turn.messages for turn in found.prompts[0].turns] == [
        (asked,),
        (answered, Message("user", WHY)),
    ]


def test_a_batch_line_is_one_request(read):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": TIDE},
        {"role": "assistant", "content": MOON},
        {"role": "user", "content": [{"type": "text", "text": WHY}]},
    ]
    bodies = [
        {"messages": messages, "max_completion_tokens": 40},
        {"prompt": TIDE, "max_tokens": 9.0},
        {"input": WHY},
    ]
    found = read("\n".join(json.dumps({"custom_id": "a", "body": body}) for body in bodies))
    chat, completion, response = found.prompts
    assert found.reading.format == "OpenAI batch"
    assert [[message.role for message in turn.messages] for turn in chat.turns] == [
        ["system", "user", "assistant", "user"]
    ]
    assert (chat.turns[0].messages[-1].content, chat.max_tokens) == (WHY, 40)
    assert (completion.text, completion.max_tokens) == (TIDE, 9)
    assert response.turns[0].messages == (Message("user", WHY),)


TEXTS = ["[INST] Un café, s'il vous plaît", "# Why, oh why"]
SAVED = {
    "lines": "\n".join(TEXTS),
    "mark, CRLF and blank lines": "\ufeff" + " \r\n\r\n".join(TEXTS) + "\r\n",
    "UTF-16": "\n".join(TEXTS).encode("utf-16"),
    "Windows-1252": "\n".join(TEXTS).encode("cp1252"),
    "an array of strings": TEXTS,
    "JSON Lines": "\n".join(json.dumps({"Prompt": text}) for text in TEXTS),
    "a table": "id;Prompt\n" + "\n".join(f'1;"{text}"' for text in TEXTS),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_plain_prompts(read, content):
    assert [prompt.text for prompt in read(content).prompts] == TEXTS


def test_a_count_leaves_the_rest_unread(read):
    assert len(read('{"prompt": "a"}\n{"prompt": "b"}\n{"prompt', count=2).prompts) == 2


def test_half_a_surrogate_pair_can_be_sent(read):
    assert read('{"prompt": "a\\ud83d"}').prompts[0].text.encode() == b"a?"


REFUSED = {
    "a misspelt role": ([talk(("humna", TIDE))], "line 2: message 1: .*did you mean 'human'"),
    "the place in a minified array": ('[{"text": "a"}, {"text": 5}]', "line 1, item 2: text must"),
    "an image": (
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        "line 1: message 1 has a part that is not text",
    ),
    "embeddings": ({"url": "/v1/embeddings", "body": {"input": "a"}}, "embeddings"),
    "other keys": ({"id": 1, "Ask": TIDE}, "set prompt_column to one of: id, Ask"),
    "Python's quotes": ("{'prompt': 'a'}", "line 1: not valid JSON"),
    "a trace": ("TIMESTAMP,ContextTokens,GeneratedTokens\n", 'kind "trace"'),
    "a column of numbers": (
        "output_tokens\n12\n\n300\n",
        "prompt_column to one of .?output_tokens",
    ),
    "a trace in JSON": ({"input_length": 5, "output_length": 1}, 'kind "trace"'),
    "only empty prompts": ([{"prompt": " "}], "has no prompts"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_refusals(read, content, message):
    with pytest.raises(BadInput, match=f"prompts.dat.*{message}"):
        read(content)
