"""Gateways' logs and agents' traces: every clock, token, pause and tenant reaches the requests."""

import json

import pytest

from engine_bridge.protocol.errors import BadInput
from recipes.load.schema import load_recipe
from recipes.load.targets.dialect import RequestFormat
from recipes.runner.loads import Loads
from storage.history import History
from tests.recipes.shortcuts import COST, closed, recipe, run


@pytest.fixture
def cell(tmp_path):
    def cell(content, kind="trace", **keys):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / "file").write_text(text)
        return {"kind": kind, "path": str(tmp_path / "file")} | keys

    return cell


def load(cell, context=None):
    return Loads(context, None).of(recipe(cell).cells[0], 0)


def served(cell, form="tokens", reply_s=1.0, context=None):
    """Each request's time and HTTP body, from a server whose replies all take `reply_s`."""
    workload, sent = load(cell, context).workload(), []
    waiting = workload.start()
    while waiting:
        call = waiting.pop(0)
        request = RequestFormat(url="http://127.0.0.1", form=form).request(call)
        sent.append((round(call.send_at, 3), json.loads(request.partition(b"\r\n\r\n")[2])))
        call.output_tokens = call.spec.output_tokens or 1
        call.text = [" so"] * call.output_tokens
        call.end(call.send_at + reply_s, "completed")
        waiting[:0] = workload.ended(call, call.ended)
    return sent


def shared(one, other):
    pairs = zip(one, other, strict=False)
    return next((at for at, (a, b) in enumerate(pairs) if a != b), min(len(one), len(other)))


def turns(sent):
    """Each request's time, its length, and how much of it repeats the request before."""
    prompts = [body["prompt"] for _, body in sent]
    pairs = zip(sent, prompts, [[], *prompts], strict=False)
    return [(at, len(prompt), shared(prompt, before)) for (at, _), prompt, before in pairs]


AIPERF = [
    {"session_id": "a", "timestamp": 0, "input_length": 2000, "output_length": 100},
    {"session_id": "a", "delay": 1500, "input_length": 100, "output_length": 100},
    {"session_id": "a", "delay": 250, "input_length": 100, "output_length": 9},
]
TRACELAB = """session_id,arrival_time,round_idx,prefix_len,input_len,output_len,tool_wait_after_ms
s,0,1,2100,100,100,250
s,0,0,0,2000,100,1500
s,0,2,2300,100,9,0
"""


def events(*kinds_and_seconds):
    return [
        {"event_type": kind, "timestamp": f"2026-05-01T10:00:{second:06.3f}Z"}
        for kind, second in kinds_and_seconds
    ]


ROUNDS = [
    {"session_id": "s", "input_tokens_total": total, "prefix_tokens": prefix}
    | {"output_tokens": 100, "timing_events": events(*timing)}
    for total, prefix, timing in (
        (2000, 0, [("user_message", 0), ("text", 4), ("tool_call", 8)]),
        (2200, 2100, [("tool_result", 9), ("tool_result", 9.5), ("text", 20)]),
        (2400, 2300, [("user_message", 20.25), ("text", 30)]),
    )
]
WHOLE = [(0, 2000, 0), (2.5, 2200, 2000), (3.75, 2400, 2200)]
SESSIONS = {
    "AIPerf": (AIPERF, {}, WHOLE),
    "with no times": (
        [{k: v for k, v in r.items() if k != "timestamp"} for r in AIPERF],
        {},
        WHOLE,
    ),
    "TraceLab's table": (TRACELAB, {}, WHOLE),
    "as a spreadsheet saves it": (TRACELAB.replace("1500", '"1,500.0"'), {}, WHOLE),
    "named pauses": (
        TRACELAB.replace("tool_wait_after", "idle"),
        {"columns": {"pause_after": "idle_ms"}},
        WHOLE,
    ),
    "TraceLab's rounds": (ROUNDS, {}, WHOLE),
    "our own pauses": (
        "conversation_id,prompt_tokens,output_tokens,think_s\n1,2000,100,\n1,2200,100,1.5\n1,2400,9,.25",
        {},
        WHOLE,
    ),
    "named columns": (
        "um,neu,aus,alt,wer\n0,2000,100,0,1\n2.5,100,100,2100,1\n3.75,100,9,2300,1",
        {
            "columns": {
                "time": "um",
                "prompt": "neu",
                "output": "aus",
                "cached": "alt",
                "session": "wer",
            }
        },
        WHOLE,
    ),
    "a slow reply holds a timed turn": (
        "session_id,start_time,prompt_tokens,output_tokens\n1,0,50,5\n1,0.2,60,5\n1,7,20,5",
        {},
        [(0, 50, 0), (1, 60, 50), (7, 20, 0)],
    ),
    "a compacted context": (
        TRACELAB.replace("2300,100", "700,50"),
        {},
        [*WHOLE[:2], (3.75, 750, 700)],
    ),
    "whole prompts in blocks": (
        [
            AIPERF[0] | {"input_length": 600, "hash_ids": [1, 2]},
            AIPERF[1] | {"input_length": 900, "hash_ids": [1, 3]},
        ],
        {},
        [(0, 600, 0), (2.5, 900, 512)],
    ),
    "a window inside a session": (AIPERF, {"since": 1}, [(0, 2200, 0), (1.25, 2400, 2200)]),
    "speed and scale": (
        AIPERF,
        {"speed": 2, "scale": 0.1},
        [(0, 200, 0), (1.75, 220, 200), (2.875, 240, 220)],
    ),
}


@pytest.mark.parametrize(("content", "keys", "expected"), SESSIONS.values(), ids=SESSIONS)
def test_a_turn_has_its_whole_context_and_waits_for_the_reply_and_its_pause(
    cell, content, keys, expected
):
    assert turns(served(cell(content, **keys))) == expected


def test_a_server_that_takes_only_text_gets_the_same_sharing(cell):
    sent = served(cell(TRACELAB.replace("2300,100", "700,50")), "text")
    words = [(at, {"prompt": body["prompt"].split()}) for at, body in sent]
    assert turns(words) == [*WHOLE[:2], (3.75, 750, pytest.approx(700, abs=2))]


def test_a_prompt_file_keeps_its_turns_delays(cell):
    chat = {"turns": [{"text": "a"}, {"text": "b", "delay": 1500}]}
    assert [at for at, _ in served(cell([chat], "prompts", turns=2))] == [0, 2.5]


def test_a_clipped_turn_keeps_its_new_tokens(cell):
    assert turns(served(cell(AIPERF, too_long="clip"), context=2109))[1:] == [
        (2.5, 2009, 1909),
        (3.75, 2100, 2000),
    ]


def requests(tmp_path, chosen):
    run(tmp_path, chosen, simulate=COST)
    with History(tmp_path / "history.db") as history, history.database.connection() as connection:
        columns = "prompt_tokens, cached_tokens, user, due_s, e2e_ms"
        return connection.execute(f"SELECT {columns} FROM requests ORDER BY due_s").fetchall()


@pytest.mark.parametrize("source", ["recipe", "trace"])
def test_a_simulated_session_pauses_and_hits_the_cache(tmp_path, cell, source):
    rows = [AIPERF[0], AIPERF[1], AIPERF[1]]
    chosen = {
        "recipe": closed(100, 100, 1, system_tokens=1900, turns=3, think_s=1.5, tenants=2),
        "trace": cell([row | {"user": "tenant-1"} for row in rows]),
    }[source]
    prompts, cached, users, due_s, e2e_ms = zip(*requests(tmp_path, recipe(chosen)), strict=True)
    assert (prompts, set(users)) == ((2000, 2200, 2400), {"tenant-1"})
    assert cached[0] == 0 and cached[1] >= 1900 and cached[2] >= 2000
    assert due_s[2] - due_s[1] - e2e_ms[1] / 1000 == pytest.approx(1.5, abs=1e-3)


def test_the_bundled_agents_share_a_system_prompt_among_four_tenants():
    sent = served(load_recipe("agents").cells[0].model_dump(exclude_none=True) | {"count": 5})
    openings = [body for _, body in sent[::12]]
    assert [body["user"] for body in openings] == [f"tenant-{n}" for n in (1, 2, 3, 4, 1)]
    assert shared(openings[0]["prompt"], openings[1]["prompt"]) == 4096


def test_cached_tokens_repeat_an_earlier_prompt_of_the_tenant(cell):
    table = "prompt_tokens,output_tokens,cached_tokens,user\n900,5,0,a\n800,5,0,b\n1000,5,768,a"
    a, b, again = (body for _, body in served(cell(table)))
    assert [body["user"] for body in (a, b, again)] == ["a", "b", "a"]
    assert (shared(a["prompt"], again["prompt"]), shared(a["prompt"], b["prompt"])) == (768, 0)


def log(name, *times, **more):
    return [{name: at, "prompt_tokens": 40, "completion_tokens": 2} | more for at in times]


LOGS = {
    "LiteLLM's Unix times": (
        log("startTime", 1.75e9, 1.75e9 + 2, endTime=1.76e9, total_tokens=42),
        {},
    ),
    "its dates": (log("startTime", "2026-05-01T10:00:00Z", "2026-05-01T10:00:02Z"), {}),
    "a duration called time": (
        "time,start_time,input_tokens,output_tokens\n9,0,40,2\n3,2,40,2",
        {},
    ),
    "a start beside the log's own time": (log("started_at", 5, 7, timestamp=9), {}),
    "a unit in brackets": ("Start (ms),Tokens In,Tokens Out\n0,40,2\n2000,40,2", {}),
    "OpenAI's replies": (
        [
            {
                "created": 1_750_000_000 + at,
                "usage": {
                    "prompt_tokens": 40,
                    "completion_tokens": 2,
                    "prompt_tokens_details": {"cached_tokens": 0},
                },
            }
            for at in (0, 2)
        ],
        {},
    ),
    "Anthropic's usage": (
        [
            {
                "ts": at,
                "usage": {
                    "input_tokens": 5,
                    "cache_read_input_tokens": 25,
                    "cache_creation_input_tokens": 10,
                    "output_tokens": 2,
                },
            }
            for at in (0, 2)
        ],
        {},
    ),
    "nested names": (
        [{"when": {"s": at}, "n": {"i": 40, "o": 2}} for at in (0, 2)],
        {"columns": {"time": "when.s", "prompt": "n.i", "output": "n.o"}},
    ),
    "a column left out": (
        log("ts", 0, 2, image_tokens=9),
        {"columns": {"prompt": "prompt_tokens"}},
    ),
}


@pytest.mark.parametrize(("content", "keys"), LOGS.values(), ids=LOGS)
def test_a_log_keeps_its_own_rate_and_lengths(cell, content, keys):
    assert [turn[:2] for turn in turns(served(cell(content, **keys)))] == [(0, 40), (2, 40)]


def test_a_key_that_only_late_rows_have_is_used(cell):
    made = load(cell(log("ts", *range(150)) + log("ts", 150, user="late")))
    assert made.conversations[-1].turns[0].user == "late"


REFUSED = {
    "an unknown clock": (log("wann", "2026-05-01 10:00:00"), {}, 'columns = {time = "wann"}'),
    "times with no unit": (log("start", 0, 500, 1200), {}, "set time_unit"),
    "unknown pauses": (log("ts", 0, session=1, idle_ms=5), {}, '{pause = "idle_ms"}'),
    "only an end": (log("end_time", 3, 4), {}, 'columns = {time = "end_time"}'),
    "durations alone": (log("time", 0.9, 0.2), {}, "'time' may hold durations"),
    "durations beside dates": (log("time", 1, 2, logged=1.75e9), {}, 'time = "logged"'),
    "unknown tokens": (log("ts", 0, history_len=9000), {}, '{cached = "history_len"}'),
    "a far larger total": (log("ts", 0, total_tokens=9000), {}, '{prompt = "total_tokens"}'),
    "unknown lengths": ("a,b\n1,2", {}, "Name others with columns"),
    "a missing column": (log("ts", 0), {"columns": {"user": "team"}}, "names 'team', but"),
    "a misspelt key": (log("ts", 0), {"columns": {"sesion": "a"}}, "did you mean 'session'"),
    "a pause with no unit": (log("ts", 0, session=1, think_time=2), {}, "has no unit"),
    "a negative pause": ([AIPERF[1] | {"delay": -1}], {}, "line 1: delay must be"),
    "turns of turns": (AIPERF, {"turns": 2}, "sessions of its own"),
    "a pause with no turns": (AIPERF, {"think_s": 2}, "needs turns above 1"),
}


@pytest.mark.parametrize(("content", "keys", "message"), REFUSED.values(), ids=REFUSED)
def test_refusals(cell, content, keys, message):
    with pytest.raises(BadInput, match=message):
        load(cell(content, **keys))


NIGHT = log("ts", *(f"2026-05-0{at}:00Z" for at in ("1T22:30", "1T23:30", "2T00:30", "2T01:30")))


@pytest.mark.parametrize(
    ("keys", "lines"),
    [
        ({"since": "23:00", "until": "01:00"}, [2, 3]),
        ({"since": "00:15"}, [3, 4]),
        ({"since": "22:00"}, [1, 2, 3, 4]),
        ({"until": "00:15"}, [1, 2]),
        ({"since": "00:15", "until": "01:00"}, [3]),
        ({"since": "10:00 Asia/Tokyo"}, [4]),
        ({"since": "19:00 America/New_York", "until": "21:00 America/New_York"}, [2, 3]),
    ],
)
def test_a_window_in_another_zone_or_over_midnight(cell, keys, lines):
    assert list(load(cell(NIGHT, **keys)).source.lines) == lines


TOOLS = [{"type": "function", "function": {"name": "grep", "description": "DESCRIBED"}}]
ASK = {"role": "user", "content": "ASKED"}
CHAT = [
    ASK,
    {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": "CALLED"}}]},
    {"role": "tool", "tool_call_id": "1", "content": "FOUND"},
]
ANTHROPIC = [
    ASK,
    {"role": "assistant", "content": [{"type": "tool_use", "input": {"for": "CALLED"}}]},
    {"role": "user", "content": [{"type": "tool_result", "content": "FOUND"}]},
]
ITEMS = [
    ASK,
    {"type": "reasoning", "summary": []},
    {"type": "function_call", "arguments": "CALLED"},
    {"type": "function_call_output", "output": "FOUND"},
]
CHATS = {
    "a chat": ("prompts", {"messages": CHAT, "tools": TOOLS}),
    "a batch line": ("prompts", {"body": {"messages": CHAT, "tools": TOOLS}}),
    "Anthropic's": ("prompts", {"system": "Be brief", "messages": ANTHROPIC, "tools": TOOLS}),
    "Responses": ("prompts", {"body": {"input": ITEMS, "instructions": "Go", "tools": TOOLS}}),
    "AIPerf's trace": (
        "trace",
        {"timestamp": 0, "messages": CHAT, "tools": TOOLS, "output_length": 4},
    ),
    "its payloads": ("trace", {"timestamp": 0, "payload": {"messages": CHAT, "tools": TOOLS}}),
}


@pytest.mark.parametrize(("kind", "row"), CHATS.values(), ids=CHATS)
def test_a_chat_is_sent_with_its_tools_calls_and_results(cell, kind, row):
    [(_, body)] = served(cell([row], kind))
    wanted = [
        ("system", "DESCRIBED"),
        ("user", "ASKED"),
        ("assistant", "CALLED"),
        ("user", "FOUND"),
    ]
    for message, (role, word) in zip(body["messages"], wanted, strict=True):
        assert message["role"] == role and word in message["content"]
