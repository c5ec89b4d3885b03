import json

import pytest

from engine_bridge.native.text.markup import (
    LLAMA,
    MISTRAL_LIST,
    MISTRAL_NAMED,
    TAGGED,
    TAGGED_LIST,
    ReasoningFormat,
)
from engine_bridge.native.text.parser import ReplyFormat, ReplyParser

THINK = ReasoningFormat("<think>", "</think>")
FUNCTIONS = {
    "f": {
        "properties": {
            "s": {"type": "string"},
            "n": {"type": "number"},
            "on": {"type": "boolean"},
            "zip": {"anyOf": [{"$ref": "#/$defs/Zip"}, {"type": "null"}]},
        },
        "$defs": {"Zip": {"enum": ["123", "456"]}},
    },
    "g": {},
}
HARD = {"s": 'a "b" \\ }</tool_call> 世', "n": [1, {"x": None}]}


def parsed(text, **expected):
    """Reasoning, content and calls, which must not depend on how the text is cut into tokens."""
    results = []
    for size in (1, 3, len(text)):
        parser = ReplyParser(ReplyFormat(functions=FUNCTIONS, **expected))
        texts, calls = {"reasoning": "", "content": ""}, []
        for start in range(0, len(text), size):
            for part in parser.push(text[start : start + size], start + size >= len(text)):
                if part.kind == "call":
                    calls.append((part.text, ""))
                elif part.kind == "arguments":
                    calls[-1] = (calls[-1][0], calls[-1][1] + part.text)
                else:
                    texts[part.kind] += part.text
        results.append((*texts.values(), calls))
    assert results[0] == results[1] == results[2]
    return results[0]


@pytest.mark.parametrize("spelling", [TAGGED, TAGGED_LIST, LLAMA, MISTRAL_LIST, MISTRAL_NAMED])
def test_what_a_format_writes_is_read_back(spelling):
    calls = [("f", HARD), ("g", {})][: 2 if spelling.between else 1]
    text = spelling.write({"name": name, "arguments": arguments} for name, arguments in calls)
    _, content, found = parsed(text, calls=spelling)
    assert (content, [(name, json.loads(given)) for name, given in found]) == ("", calls)
    assert parsed(text, calls=spelling, parallel=False)[2] == found[:1]


def xml(**values):
    each = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{each}</function>\n</tool_call>"


G = [("g", "{}")]
CALLS = {
    "text around": (TAGGED, 'So:\n\n<tool_call>{"name":"g"}</tool_call>\nok', "So:ok", G),
    "name last": (TAGGED, '<tool_call>{"arguments": {}, "name": "g"}</tool_call>', "", G),
    "a string of JSON": (TAGGED, '<tool_call>{"name": "g", "arguments": "{}"}', "", G),
    "a brace short": (TAGGED, '<tool_call>{"name": "g", "arguments": {}</tool_call>', "", G),
    "an empty list": (TAGGED_LIST, "No. <tool_call>[]</tool_call>", "No.", []),
    "cut short": (
        TAGGED,
        '<tool_call>{"name": "f", "arguments": {"s": "a',
        "",
        [("f", '{"s": "a')],
    ),
    "an id": (MISTRAL_NAMED, "[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}", "", G),
    "two bare": (LLAMA, '{"type": "function", "name": "g"}; {"name": "g"}', "", G * 2),
    "XML": (
        TAGGED,
        xml(s='1\n"2"', n=2.5, on=True, zip=123, other="[1]") + "\n" + xml(s="", zip=None),
        "",
        [
            ("f", '{"s": "1\\n\\"2\\"", "n": 2.5, "on": true, "zip": "123", "other": [1]}'),
            ("f", '{"s": "", "zip": null}'),
        ],
    ),
    "XML on one line": (
        TAGGED,
        "<tool_call><function=f><parameter=s>a</parameter>b</parameter><parameter=n>1</parameter>"
        "</function></tool_call>ok",
        "ok",
        [("f", '{"s": "a</parameter>b", "n": 1}')],
    ),
    "XML with no closing tags": (
        TAGGED,
        xml(s="a", n=1).replace("</parameter>\n", ""),
        "",
        [("f", '{"s": "a", "n": 1}')],
    ),
    "XML cut after a value": (
        TAGGED,
        xml(s="a").partition("\n</f")[0],
        "",
        [("f", '{"s": "a\\n</parameter>')],
    ),
    "XML cut short": (TAGGED, xml(s="abc")[:42], "", [("f", '{"s": "abc')]),
}


@pytest.mark.parametrize(("spelling", "text", "content", "calls"), CALLS.values(), ids=CALLS)
def test_free_calls(spelling, text, content, calls):
    assert parsed(text, calls=spelling) == ("", content, calls)


@pytest.mark.parametrize(
    ("spelling", "text"),
    [
        (TAGGED, " a <tool b \n"),
        (TAGGED, "Use <tool_call> tags, or <tool_call>[{1}]</tool_call>."),
        (TAGGED, 'a\n<tool_call>\n{"nam'),
        (TAGGED, '<tool_call>{"name": "\\ud800", "arguments": {}}'),
        (LLAMA, '{"name": "Alice", "parameters": {}}'),
        (LLAMA, ' {"age": 3, "name": "g"}'),
        (LLAMA, "[]"),
        (MISTRAL_NAMED, "[TOOL_CALLS] nothing"),
        (MISTRAL_NAMED, "[TOOL_CALLS]f[ARGS]"),
        (TAGGED, '<tool_call>{"name": "f", "args": {"s": "a"}}</tool_call>'),
    ],
)
def test_what_is_no_call_stays_content_to_the_letter(spelling, text):
    assert parsed(text, calls=spelling, reasoning=THINK) == ("", text, [])


@pytest.mark.parametrize(
    ("text", "thinking", "expected"),
    [
        ("\n<think>\na\n\nb\n</think>\n\n c", False, ("a\n\nb", " c")),
        ("a</think>b", True, ("a", "b")),
        ("<think>a</thi", False, ("a</thi", "")),
        ("a <think>b</think>", False, ("", "a <think>b</think>")),
        ('<think><tool_call>{"name": "g"}</think>', False, ('<tool_call>{"name": "g"}', "")),
    ],
)
def test_reasoning_comes_first_or_not_at_all(text, thinking, expected):
    assert parsed(text, reasoning=THINK, thinking=thinking, calls=TAGGED) == (*expected, [])


@pytest.mark.parametrize(
    "start", ['{"name": "f", "arguments": {"s": "', "<function=f><parameter=s>"]
)
def test_arguments_come_as_they_are_written(start):
    parser = ReplyParser(ReplyFormat(calls=TAGGED, functions=FUNCTIONS))
    assert parser.push(f"<tool_call>{start}")[0] == ("call", "f")
    assert parser.push("Os") == [("arguments", "Os")]


@pytest.mark.parametrize(
    "value",
    [
        'end = "</parameter>"; more',
        "<parameter=a>1</parameter>\n<parameter=b>2</parameter>\n</function>",
        "a\n</parameter>\nb",
        "a\n</parameter>\n</function>\n</tool_call>\nb",
        f"Write:\n{xml(n=1, on=True)}\n{xml(s='a')}\nand wait.",
        xml(s="a"),
    ],
)
def test_a_value_may_quote_the_format(value):
    for given in ({"s": value, "n": 2}, {"n": 2, "s": value}):
        _, content, calls = parsed(f"{xml(**given)}\n{xml(n=3)}", calls=TAGGED)
        assert (content, [json.loads(each) for _, each in calls]) == ("", [given, {"n": 3}])


@pytest.mark.parametrize("after", ["", "\n</think>\n\n"])
@pytest.mark.parametrize("call", [xml(n=1), TAGGED.write([{"name": "f", "arguments": {"n": 1}}])])
def test_a_call_counts_in_reasoning_that_no_answer_follows(call, after):
    expected = {"reasoning": THINK, "thinking": True, "calls": TAGGED}
    assert parsed(f"Hm.\n{call}{after}", **expected) == ("Hm.", "", [("f", '{"n": 1}')])
    assert parsed(f"{call}</think>No.", **expected) == (call, "No.", [])
    assert parsed(f"{call}{after}", **expected, held=True) == (call, "", [])


def test_a_draft_that_breaks_off_does_not_swallow_the_real_call():
    draft = "<tool_call>\n<function=f>\n<parameter=s>\nno"
    found = parsed(f"<think>{draft}</think>{xml(s='a')}", reasoning=THINK, calls=TAGGED)
    assert found == (draft, "", [("f", '{"s": "a"}')])


def test_reasoning_streams_on_past_a_mention_of_the_marker():
    parser = ReplyParser(ReplyFormat(THINK, True, TAGGED, FUNCTIONS))
    assert (
        "".join(part.text for part in parser.push("Use <tool_call> tags")) == "Use <tool_call> tags"
    )
