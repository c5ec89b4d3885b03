import gzip
import json
import random

import pytest

from engine_bridge.protocol.errors import BadInput
from recipes.load.datasets import text
from recipes.load.datasets.prompts import read_prompts
from recipes.load.datasets.traces import read_trace

AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    "2024-03-14 09:59:59.9970000,1200,30\n"
    "2024-03-14 09:59:59.9990000,45,7\n"
    "2024-03-14 10:00:00.0040000,310,2\n"
)
VIDUR = "arrived_at,num_prefill_tokens,num_decode_tokens\n0.5,1200,30\n0.502,45,7\n0.507,310,2\n"
BURST = (
    "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "5,ChatGPT,1200,30,1230,Conversation log\n"
    "5.002,GPT-4,45,7,52,API log\n"
    "5.007,ChatGPT,310,2,312,API log\n"
)
MOONCAKE_ROWS = [
    {"timestamp": 10, "input_length": 1200, "output_length": 30, "hash_ids": [0, 1, 2]},
    {"timestamp": 12, "input_length": 45, "output_length": 7, "hash_ids": [3]},
    {"timestamp": 17, "input_length": 310, "output_length": 2, "hash_ids": [0]},
]
MOONCAKE = "".join(json.dumps(row) + "\n" for row in MOONCAKE_ROWS)
EXPECTED = [(0.0, 1200, 30), (0.002, 45, 7), (0.007, 310, 2)]


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "trace.dat"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path)

    return read


def rows(trace):
    return [(row.at_s, row.prompt_tokens, row.output_tokens) for row in trace]


def upside_down(table):
    header, *body = table.splitlines(keepends=True)
    return header + "".join(reversed(body))


@pytest.mark.parametrize(
    ("content", "name"),
    [(AZURE, "Azure"), (VIDUR, "Vidur"), (BURST, "BurstGPT"), (MOONCAKE, "Mooncake")],
)
def test_each_format_is_known_by_its_content(read, content, name):
    trace = read(content)
    assert (trace.reading.format, rows(trace)) == (f"a trace of the {name} format", EXPECTED)


SAVED = {
    "byte-order mark": "\ufeff" + AZURE,
    "CRLF": AZURE.replace("\n", "\r\n"),
    "CR": AZURE.replace("\n", "\r"),
    "UTF-16 with tabs": AZURE.replace(",", "\t").encode("utf-16"),
    "Windows-1252 title": ("Données de mars\n" + AZURE).encode("cp1252"),
    "gzip": gzip.compress(AZURE.encode()),
    "semicolons and decimal commas": VIDUR.replace(",", ";").replace(".", ","),
    "decimal commas in dates": AZURE.replace(",", ";").replace(".", ","),
    "letter case and words": AZURE.replace("TIMESTAMP,ContextT", "Timestamp , context t"),
    "title and blank rows": "sep=,\nMarch, by request\n\n" + AZURE.replace("30\n", "30\n,,\n \n"),
    "units and totals": VIDUR.replace("tokens\n", "tokens\ns,tok,tok\n") + "Total,1555,39\n",
    "two files joined": AZURE.replace("30\n", "30\nTIMESTAMP,ContextTokens,GeneratedTokens\n"),
    "code fence": f"```csv\n{VIDUR}```\n",
    "unsorted": upside_down(AZURE),
    "day first": AZURE.replace("2024-03-14", "14/03/2024"),
    "month first with AM": AZURE.replace("2024-03-14", "3/14/24").replace("0000,", "0000 AM,"),
    "one day that reads both ways": AZURE.replace("2024-03-14", "03/04/2024"),
    "month name": AZURE.replace("2024-03-14", "14 March 2024"),
    "time zones": AZURE.replace("0000,", "Z,").replace("10:00:00.004Z", "11:00:00.004+01:00"),
    "thousands": AZURE.replace("1200", '"1,200"'),
    "thousands with a point": AZURE.replace(",", ";").replace("1200", "1.200"),
    "exponent and point": VIDUR.replace("1200", "1.2E+03").replace(",45,", ",45.000,"),
    "JSON array": json.dumps(MOONCAKE_ROWS, indent=1),
    "JSON with a comment and other case": "// sample\n" + MOONCAKE.upper(),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them(read, content):
    assert rows(read(content)) == EXPECTED


def table(*times, separator=";"):
    header = separator.join(("arrived_at", "num_prefill_tokens", "num_decode_tokens"))
    return "\n".join([header, *(separator.join((time, "10", "1")) for time in times)])


SETTLED = {
    "a later row shows the comma is decimal": (["1,250", "2,5"], [0, 1.25]),
    "a later row shows it groups thousands": (["1,250", "1,251.5"], [0, 1.5]),
    "a later row puts the day first": (["12/01/2024 0:00", "13/01/2024 0:00"], [0, 86400]),
    "a later row puts the month first": (["01/12/2024 0:00", "01/13/2024 0:00"], [0, 86400]),
    "points put the day first": (["01.02.2024 0:00", "02.02.2024 0:00"], [0, 86400]),
    "a leading year has the month next": (["2024/02/01 0:00", "2024/02/02 0:00"], [0, 86400]),
    "a month's name": (["Thursday, February 1, 2024 0:00", "02-Feb-24 0:00"], [0, 86400]),
    "noon and midnight": (["1/13/2024 12:00 AM", "1/13/2024 12:00 PM"], [0, 43200]),
}


@pytest.mark.parametrize(("times", "offsets"), SETTLED.values(), ids=SETTLED)
def test_other_rows_settle_a_doubt(read, times, offsets):
    assert [row.at_s for row in read(table(*times))] == offsets


REFUSED = {
    "day or month": (table("01/02/2024 9:00", "01/03/2024 9:00"), "line 2: .* ambiguous.* day and"),
    "both orders": (table("13/01/2024 9:00", "01/14/2024 9:00"), "line 3: .* does not agree"),
    "a date with no year": (table("14 March 9:00"), "line 2: arrived_at must"),
    "a date with no day": (table("March 2024 9:00"), "line 2: arrived_at must"),
    "a date run together": (table("240314 9:00"), "line 2: arrived_at must"),
    "decimals or thousands": (table("0", "1,250"), "line 3: .*'1,250' is ambiguous"),
    "both decimal marks": (table("0,5", "0.75"), "line 3: .* does not agree"),
    "a count of 2 or 2000": (table("0").replace(";10;", ";2.000;"), "line 2: .* 2 or 2000"),
    "some times with a zone": (AZURE.replace("9990000", "999Z"), "line 3: .* with a time zone"),
    "a spreadsheet ate the date": (AZURE.replace("2024-03-14 09:", ""), "line 2: TIMESTAMP must"),
    "unquoted decimal commas": (VIDUR.replace("0.502", "0,502"), "line 3: 4 cells under 3"),
    "a misspelt column": (VIDUR.replace("arrived", "arived"), "did you mean 'arrived_at'"),
    "a missing column": ("TIMESTAMP,ContextTokens\n", "needs the column 'GeneratedTokens'"),
    "a doubled column": (AZURE.replace("TIMESTAMP", "TIMESTAMP,timestamp"), "2 columns named"),
    "a negative length": (AZURE.replace(",45,", ",-45,"), "line 3: ContextTokens must be a whole"),
    "half a token": (AZURE.replace(",45,", ",4.5,"), "line 3: ContextTokens must be a whole"),
    "a cut row": (AZURE[:-3], "line 4: GeneratedTokens has no value"),
    "an open quote": (BURST.replace("API", '"API', 1), "line 3: a quotation mark"),
    "a cut line of JSON": (MOONCAKE[:-9], "line 3: not valid JSON"),
    "a cut array": (json.dumps(MOONCAKE_ROWS)[:-1], "no closing"),
    "deep nesting": ('{"timestamp":' + "[" * 100_000, "nested too deeply"),
    "smaller blocks": (MOONCAKE.replace("[3]", "[3, 4, 5]"), "line 2: there are 3 hash_ids"),
    "prompts": ("What is a tide?\n", 'is not a trace.*kind "prompts"'),
    "no rows": (AZURE.splitlines()[0], "has no requests"),
    "nothing": ("", "is empty"),
    "a workbook": (b"PK\3\4\0\0", "workbook"),
    "a cut gzip file": (gzip.compress(AZURE.encode())[:-12], "damaged or cut"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_refusals_name_the_file_the_line_and_the_cause(read, content, message):
    with pytest.raises(BadInput, match=f"trace.dat.*{message}"):
        read(content)


def test_lengths_without_times(read):
    trace = read("num_prefill_tokens,num_decode_tokens,pd_ratio\n90,3,30.0\n8,4,2.0\n")
    assert rows(trace) == [(None, 90, 3), (None, 8, 4)]
    with pytest.raises(BadInput, match="has no times"):
        trace.window(since=1)


def test_failed_requests_are_counted_and_left_out(read):
    trace = read(BURST.replace("45,7", "45,0"))
    assert (trace.skipped, [row.line for row in trace]) == (1, [2, 4])


def test_prefixes_stay_with_their_rows(read):
    trace = read(json.dumps(MOONCAKE_ROWS[::-1]))
    assert [row.block_ids for row in trace] == [(0, 1, 2), (3,), (0,)]
    assert [row.block_ids for row in trace.window(since="5ms")] == [(0,)]


@pytest.mark.parametrize(
    "since", [0.001, "0.002", "2 ms", "9:59:59.998", "2024-03-14T10:59:59.998+01:00"]
)
def test_a_window_is_timed_from_its_first_request(read, since):
    assert rows(read(AZURE).window(since)) == [(0.0, 45, 7), (0.005, 310, 2)]
    assert rows(read(AZURE).window(since, until="10:00")) == [(0.0, 45, 7)]
    assert rows(read(AZURE).window(since, count=1)) == [(0.0, 45, 7)]


def test_an_empty_window_says_what_the_trace_covers(read):
    with pytest.raises(BadInput, match=r"covers 0\.007 s from 2024-03-14 09:59:59"):
        read(AZURE).window("1h")


@pytest.mark.parametrize("content", [AZURE, MOONCAKE, SAVED["JSON with a comment and other case"]])
def test_chunk_ends_fall_anywhere(read, monkeypatch, content):
    for size in range(41, 120):
        monkeypatch.setattr(text, "_CHUNK_CHARS", size)
        trace = read(content)
        assert rows(trace) == EXPECTED
        assert trace.lines[-1] == content.count("\n")


def test_limits(read, monkeypatch):
    monkeypatch.setattr(text, "_CHUNK_CHARS", 100)
    monkeypatch.setattr(text, "MAX_RECORD_CHARS", 500)
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 5000)
    for content in (AZURE + "7" * 2000, MOONCAKE + "\n" + '{"a": "' + "7" * 2000):
        with pytest.raises(BadInput, match="line 5: longer than the limit"):
            read(content)
    for content in (AZURE * 50, gzip.compress(AZURE.encode() * 50)):
        with pytest.raises(BadInput, match="larger than the limit"):
            read(content)


def test_damaged_files_are_read_or_refused(tmp_path):
    chance = random.Random(0)
    samples = [
        *(content for content in SAVED.values() if isinstance(content, str)),
        BURST,
        "unix_time,prompt_tokens,output_tokens,trial_id,e2e_ms,due_s\n1.5,4,2,1,9,\n,4,2,2,9,3\n",
        '[{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]}]',
        '{"body": {"messages": [{"role": "user", "content": [{"text": "Hi"}]}], "max_tokens": 5}}',
    ]
    pieces = [*'",;:{}[]\n\0-+.e/ 09²', "null", "1e999", "NaN", "true", "9" * 30, "\\ud800", "0001"]
    path = tmp_path / "damaged"
    outcomes = set()
    for _ in range(3000):
        content = chance.choice(samples)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(content))
            content = content[:at] + chance.choice(pieces) + content[at + chance.randint(0, 6) :]
        path.write_text(content, encoding="utf-8")
        for reader in (read_trace, read_prompts):
            try:
                result = reader(path)
            except BadInput as error:
                assert str(path) in str(error)
                outcomes.add("refused")
                continue
            outcomes.add("read")
            if reader is read_trace and result.timed:
                times = [row.at_s for row in result]
                assert times[0] == 0 and times == sorted(times)
    assert outcomes == {"read", "refused"}


def test_a_late_windows_character_in_another_column_does_no_harm(read):
    rows = "arrived_at,prompt_tokens,output_tokens,user\n" + f"1,2,3,{'x' * 1000}\n" * 1100
    assert len(read((rows + "2,3,4,José\n").encode("cp1252"))) == 1101
