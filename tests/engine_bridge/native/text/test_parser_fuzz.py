"""A seeded fuzz of the reply parser: splits into tokens, markers inside values, and cuts."""

import json
import random
from itertools import pairwise

import pytest

from engine_bridge.native.text import markup
from engine_bridge.native.text.parser import ReplyFormat, ReplyParser

KEYS = ("path", "text", "note")
SCHEMA = {"properties": {key: {"type": "string"} for key in KEYS} | {"n": {"type": "integer"}}}
FUNCTIONS = {"write": SCHEMA, "write_all": SCHEMA}
FORMATS = ["XML", "TAGGED", "TAGGED_LIST", "LLAMA", "MISTRAL_LIST", "MISTRAL_NAMED"]
REASONING = [markup.ReasoningFormat(*m) for m in (("<think>", "</think>"), ("[THINK]", "[/THINK]"))]
PIECES = [
    *("</parameter>", "\n</parameter>", "<parameter=", "<parameter=path>", "\n<parameter=text>"),
    *("<function=write>", "</function>", "\n</function>", "<tool_call>", "</tool_call>"),
    *("<think>", "</think>", "[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    *("\n", "\n", " ", "word", "世", '"', "\\", "{", "}", "]", ",", "<", ">", '{"name": "write"}'),
]
# XML has no escapes: a value that holds its own end and the next one's start has two readings.
TWO_READINGS = "\n</parameter>\n<parameter="


def random_value(draw):
    value = "".join(draw.choices(PIECES, k=draw.randrange(7)))
    return random_value(draw) if TWO_READINGS in f"\n{value}" else value


def written(name, calls):
    if name != "XML":
        return getattr(markup, name).write({"name": n, "arguments": given} for n, given in calls)
    return "\n".join(
        f"<tool_call>\n<function={function}>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in given.items())
        + "</function>\n</tool_call>"
        for function, given in calls
    )


def random_reply(draw, name):
    """A reply's text, what the parser expects, and the reasoning, content and calls that it has."""
    spelling, marks = getattr(markup, name, markup.TAGGED), draw.choice(REASONING)
    calls = [
        (draw.choice(list(FUNCTIONS)), {key: random_value(draw) for key in KEYS} | {"n": 12})
        for _ in range(draw.randint(1, 2) if spelling.between else 1)
    ]
    draft = written(name, [("write", {"path": "draft"})])
    ways = [("", "", ""), ("Hm.", marks.closing, ""), (f"{draft} No.", marks.closing, "")]
    if spelling.opening:
        ways += [("Hm.", "", ""), ("Hm.", marks.closing, "So:")]
    thought, closing, content = draw.choice(ways)
    thinking = bool(thought) and draw.random() < 0.5
    opening = marks.opening if thought and not thinking else ""
    start = f"{opening}\n{thought}\n{closing}\n{content}" if closing else opening + thought
    expected = ReplyFormat(marks, thinking, spelling, FUNCTIONS)
    return start + written(name, calls), expected, (thought, content, calls)


def read(text, expected, cuts, truncated=False):
    parser, texts, calls = ReplyParser(expected), {"reasoning": "", "content": ""}, []
    parts = [p for a, b in pairwise([0, *cuts, len(text)]) for p in parser.push(text[a:b])]
    for part in parts + parser.push("", True, truncated):
        if part.kind == "call":
            calls.append([part.text, ""])
        elif part.kind == "arguments":
            calls[-1][1] += part.text
        else:
            texts[part.kind] += part.text
    return *texts.values(), calls, parser.unfinished


def splits(draw, text):
    places = range(1, len(text))
    return [], places, sorted(draw.sample(places, len(places) // 5))


@pytest.mark.parametrize("name", FORMATS)
def test_no_split_and_no_marker_in_a_value_changes_the_calls(name):
    draw = random.Random(name)
    for _ in range(300 if name == "XML" else 50):
        text, expected, meant = random_reply(draw, name)
        for cuts in splits(draw, text):
            thought, content, calls, unfinished = read(text, expected, cuts)
            assert not unfinished, text
            assert (thought, content, [(n, json.loads(a)) for n, a in calls]) == meant, text


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_is_cut_short_never_looks_valid(name):
    draw = random.Random(name)
    for _ in range(100):
        text, expected, (_, _, meant) = random_reply(draw, name)
        text = text[: draw.randrange(1, len(text))]
        first, *others = (read(text, expected, cuts, True) for cuts in splits(draw, text))
        assert others == [first, first], text
        for index, (function, arguments) in enumerate(first[2]):
            if index in first[3]:
                assert arguments.startswith("{"), text
                with pytest.raises(json.JSONDecodeError):
                    json.loads(arguments)
            else:
                assert (function, json.loads(arguments)) == meant[index], text
