"""Other tools' layouts, what a run says of its file, and what a cell may state."""

import json

import pytest

from engine_bridge.protocol.errors import BadInput
from recipes.load.workloads.prompts import Renderer
from recipes.runner.loads import Loads
from tests.recipes.shortcuts import COST, recipe, run, simulate


@pytest.fixture
def cell(tmp_path):
    def cell(kind, content, **keys):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / "file").write_text(text)
        return {"kind": kind, "path": str(tmp_path / "file")} | keys

    return cell


def load(cell):
    return Loads(None, None).of(recipe(cell).cells[0], 0)


def said(made):
    """Each request's own text, and its fixed length if it has one."""
    specs = [spec for conversation in made.conversations for spec in conversation.turns]
    texts = ["|".join([*spec.pieces, *(m.content for m in spec.messages)]) for spec in specs]
    return [
        (text, spec.output_tokens) if spec.output_tokens else text
        for text, spec in zip(texts, specs, strict=True)
    ]


PROSE = ["Sum this up.", "Be polite, prompt, and concise.", "A joke.", "List red, green, and blue."]
TWO = ["Why?", "Say:\nthis"]
ROWS = '1,Why?,4\n2,"Say:\nthis",x\n'
USER = {"role": "user", "content": "Why?"}
PROMPTS = {
    "prose with the word prompt": ("\n".join(PROSE), PROSE),
    "and in its first line": (
        "Be kind, prompt, brief\nWhy?\nHow?",
        ["Be kind, prompt, brief", "Why?", "How?"],
    ),
    "a comma in each line": ("Hello, world\nHi, there", ["Hello, world", "Hi, there"]),
    "a text column": ("id,text,n\n" + ROWS, TWO),
    "a question column": ("id,question,answer\n" + ROWS, TWO),
    "a long column name": ("id,prompt,expected answer from the model\n" + ROWS, TWO),
    "a title": ("Our prompts, May\n\nid,prompt,n\n" + ROWS, TWO),
    "one column": ('prompt\nWhy, oh why?\n"Say:\nthis"', ["Why, oh why?", "Say:\nthis"]),
    "a category named sum": ("category,prompt\nsum,2+2?\ntotal,Add\nTotal,", ["2+2?", "Add"]),
    "vLLM's custom": ([{"prompt": "Why?", "output_tokens": 6}], [("Why?", 6)]),
    "GuideLLM's table": ("prompt,output_tokens_count\nWhy?,5", [("Why?", 5)]),
    "GuideLLM's JSON": ([{"version": "1", "data": [{"prompt": "a"}, {"prompt": "b"}]}], ["a", "b"]),
    "GuideLLM's system": ([{"system_prompt": "Be brief", "question": "Why?"}], ["Be brief|Why?"]),
    "GuideLLM's turns": ("prompt_0,prompt_1,output_tokens_count_1\na,b,3", ["a", ("b", 3)]),
    "AIPerf's text": (
        [{"text_input": "Why?"}, {"text": "a", "output_length": 2}],
        ["Why?", ("a", 2)],
    ),
    "AIPerf's batch": ([{"texts": ["a", {"name": "n", "contents": ["b"]}]}], ["a", "b"]),
    "AIPerf's turns": (
        [{"turns": [{"text": "a"}, {"text": "b", "output_length": 3}]}],
        ["a", ("b", 3)],
    ),
    "AIPerf's inputs": ([{"data": [{"payloads": [{"messages": [USER]}]}]}], ["Why?"]),
    "MT-bench": ([{"question_id": 81, "turns": ["a", "b"], "reference": ["x"]}], ["a", "b"]),
    "Chatbot Arena": ([{"conversation_a": [USER], "turn": 1}], ["Why?"]),
    "Alpaca": (
        [{"instruction": "Add", "input": "2 2"}, {"instruction": "Go", "input": ""}],
        ["Add\n\n2 2", "Go"],
    ),
    "messages in a cell": (
        'id,messages\n1,"' + json.dumps([USER]).replace('"', '""') + '"',
        ["Why?"],
    ),
}


@pytest.mark.parametrize(("content", "expected"), PROMPTS.values(), ids=PROMPTS)
def test_prompt_files(cell, content, expected):
    turns = 2 if any(key in str(content) for key in ("turns", "prompt_1")) else 1
    assert said(load(cell("prompts", content, turns=turns))) == expected


def test_a_cell_can_state_what_a_prompt_file_is(cell):
    table = "id,frage,antwort\n" + ROWS
    with pytest.raises(BadInput, match="set prompt_column to one of id, frage, antwort"):
        load(cell("prompts", table))
    assert said(load(cell("prompts", table, prompt_column="Frage"))) == TWO
    assert said(load(cell("prompts", [{"a": "x", "text": "y"}], prompt_column="a"))) == ["x"]
    assert said(load(cell("prompts", 'id,text\n{"a": 1}', format="txt"))) == ["id,text", '{"a": 1}']


def rows(*times, **more):
    return [{"timestamp": at, "input_length": 40, "output_length": 2} | more for at in times]


WEKA = {
    "hash_id_scope": "local",
    "requests": [
        {"t": 0, "in": 130, "out": 2, "hash_ids": [1, 2]},
        {"t": 5, "type": "subagent", "requests": [{"t": 1, "in": 70, "out": 2, "hash_ids": [3]}]},
    ],
}
TIMES = {
    "GuideLLM's seconds": (rows(7000.0, 7000.5, 7001.25, 7002.0), {}, [0, 0.5, 1.25, 2]),
    "whole milliseconds": (rows(7000, 7500), {}, [0, 0.5]),
    "and as a spreadsheet saves them": (rows(7000.0, 7500.0), {}, [0, 0.5]),
    "Mooncake's, with decimals": (rows(0.0, 500.5, hash_ids=[1]), {}, [0, 0.5005]),
    "Bailian's seconds": (rows(1, 3, parent_chat_id=-1, hash_ids=[1, 2, 3]), {}, [0, 2]),
    "Unix seconds": (rows(1_750_000_000, 1_750_000_002), {}, [0, 2]),
    "Unix milliseconds": (
        "arrived_at,prompt_tokens,output_tokens\n1750000000000,4,2\n1750000000500,4,2",
        {},
        [0, 0.5],
    ),
    "a stated unit": (rows(0, 2), {"time_unit": "Seconds"}, [0, 2]),
    "a stated format": (rows(0, 2), {"format": "GuideLLM"}, [0, 2]),
    "and the other way": (rows(0.0, 0.5), {"format": "mooncake"}, [0, 0.0005]),
    "a row of units": ("arrived_at,prompt_tokens,output_tokens\nmin,,\n0,4,2\n1,4,2", {}, [0, 60]),
    "a unit in the name": ("timestamp_ms,input_tokens,output_tokens\n0,4,2\n5,4,2", {}, [0, 0.005]),
    "no times": ("input_length,output_length\n4,2\n4,2", {"concurrency": 1}, [None, None]),
    "text": ([{"text_input": "Why?", "timestamp": 0}, *rows(500)], {}, [0, 0.5]),
    "text alone": ([{"text_input": "Why is snow white?"}], {}, [None]),
    "WEKA": ([WEKA, WEKA], {}, [0, 0, 6, 6]),
    "a label named sum": (
        "kind,prompt_tokens,output_tokens\nsum,4,2\nsum,5,2\nTotal,9,4",
        {},
        [None] * 2,
    ),
}


@pytest.mark.parametrize(("content", "keys", "times"), TIMES.values(), ids=TIMES)
def test_trace_times(cell, content, keys, times):
    assert [each.at_s for each in load(cell("trace", content, **keys)).conversations] == times


@pytest.mark.parametrize(("keys", "shared"), [({}, 32), ({"block_tokens": 18}, 36)])
def test_the_size_of_a_block_is_found_or_stated(cell, keys, shared):
    content = rows(0, hash_ids=[1, 2, 3]) + rows(9, hash_ids=[1, 2, 4])
    made = load(cell("trace", content, **keys))
    one, two = (Renderer().tokens(each.turns[0]) for each in made.conversations)
    assert [a == b for a, b in zip(one, two, strict=True)] == [True] * shared + [False] * (
        40 - shared
    )


def test_a_title_or_a_blank_row_changes_no_output(cell):
    table = "arrived_at,prompt_tokens,output_tokens\n0,40,3\n1,50,3\n"
    saved = (table, "March\n\n" + table, table.replace("3\n1", "3\n\n1"))
    assert (
        len({simulate(cell("trace", text, turns=2)).trials[0].output_hash for text in saved}) == 1
    )


def test_a_run_says_what_it_took_its_file_for(cell, tmp_path):
    content = rows(7000.0, 7000.5, 7001.25, 7002.0, model="m") + rows(7003.0, output_length=0)
    assert run(tmp_path, recipe(cell("trace", content)), simulate=COST).notes == [
        "file was read as a trace of the GuideLLM format in JSON; columns: timestamp (seconds, by "
        "the look of them; time_unit can say otherwise), input_length, output_length; ignored: "
        "model; 4 of 5 rows used, which came at 1.50 a second; left out: 1 with no prompt or no "
        "output"
    ]
    table = "Ours\nid,Question,max_tokens\n1,Why?,2\n2,,2\n# a note"
    assert run(tmp_path, recipe(cell("prompts", table)), simulate=COST).notes == [
        "file was read as prompts in a table whose header is line 2; columns: max_tokens, "
        "Question; ignored: id; all 1 prompts used; left out: 1 with no prompt or no output and 1 "
        "of notes or totals"
    ]


REFUSED = {
    "an unknown format": ("trace", rows(0), {"format": "moncake"}, "did you mean 'mooncake'"),
    "another format": ("trace", rows(0), {"format": "azure"}, "needs the column 'ContextTokens'"),
    "a unit of no times": ("trace", [{"input_length": 4}], {"time_unit": "s"}, "cannot apply"),
    "a unit of dates": ("trace", rows("2024-01-01T00:00:00"), {"time_unit": "s"}, "cannot apply"),
    "blocks of no ids": ("trace", rows(0), {"block_tokens": 16}, "block_tokens cannot apply"),
    "too many ids": ("trace", rows(0, hash_ids=[1, 2]), {"block_tokens": 64}, "1 blocks of 64"),
    "a missing column": (
        "prompts",
        "id,text\n1,a",
        {"prompt_column": "q"},
        "no column 'q', only id",
    ),
    "JSON under a title": ("prompts", 'Ours\n{"text": "a"}\n{"text": "b"}', {}, "above the JSON"),
    "a huge scale": ("trace", rows(0), {"scale": 1e18}, "scale: must be less than"),
    "a scale past any context": ("trace", rows(0), {"scale": 1e7}, "longer than"),
    "too many turns": ("prompts", "a\n" * 3000, {"turns": 1000}, "3,000,000 requests"),
}


@pytest.mark.parametrize(("kind", "content", "keys", "message"), REFUSED.values(), ids=REFUSED)
def test_refusals(cell, kind, content, keys, message):
    with pytest.raises(BadInput, match=message):
        load(cell(kind, content, **keys))
