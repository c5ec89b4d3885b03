import gzip
import json
import os
import random
from datetime import UTC, datetime, timedelta

import pytest

from engine_bridge.protocol.errors import BadInput
from storage.exchange.importing import import_vllm_log
from storage.exchange.vllm_log import VllmLog
from storage.inspect.gaps import longest_gaps
from tests.storage.made import rows, stored_metrics

START = datetime(2025, 12, 31, 23, 59, 58)
CORE = "(EngineCore_DP{engine} pid=7) INFO {stamp} [core.py:349] {body}"
FRONT = "(APIServer pid=7) INFO {stamp} [loggers.py:185] Engine {engine:03}: {body}, GPU KV cache usage: 3.5%"  # noqa: E501


def line(index, ended_s, ms=10.0, prompt=0, decodes=4, engine=0, form=CORE):
    body = (
        f"Iteration({index}): {int(prompt > 0)} context requests, {prompt} context tokens, "
        f"{decodes} generation requests, {decodes} generation tokens, "
        f"iteration elapsed time: {ms:.2f} ms"
    )
    stamp = f"{START + timedelta(seconds=ended_s):%m-%d %H:%M:%S}"
    return form.format(engine=engine, stamp=stamp, body=body)


@pytest.fixture
def load(history, tmp_path):
    def load(lines, encode=str.encode):
        (path := tmp_path / "vllm.log").write_bytes(encode("\n".join(lines) + "\n"))
        os.utime(path, (written := (START + timedelta(days=3)).timestamp(), written))
        return import_vllm_log(history, path)

    return load


SAVED_AS = {
    "plain": str.encode,
    "gzip": lambda text: gzip.compress(text.encode()),
    "UTF-16 and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "colours": lambda text: text.replace("INFO", "\x1b[32mINFO\x1b[0m").encode(),
    "stray bytes": lambda text: b"\0\x81\xff\xe2\x96 from a library\n" + text.encode(),
    "pasted": lambda text: text.replace(", ", ",\N{NO-BREAK SPACE} ").encode(),
    "doubled": lambda text: "".join(one * 2 for one in text.splitlines(True)).encode(),
}


@pytest.mark.parametrize("form", [CORE, FRONT], ids=["core", "front end"])
@pytest.mark.parametrize("encode", SAVED_AS.values(), ids=SAVED_AS)
def test_lines_become_steps(history, load, form, encode):
    lines = [
        "INFO Initializing a V1 LLM engine (v0.15.0) with config: model='org/tiny', dtype=bf16",
        line(0, 0, 70.5, prompt=1024, form=form),
        'INFO:     127.0.0.1:41234 - "POST /v1/completions HTTP/1.1" 200 OK',
        line(0, 0, 11, engine=1, form=form),
        line(1, 0, 0.5, decodes=0, engine=1, form=form) + " (dummy)",
    ]
    assert load(lines, encode).steps == 2
    sql = "SELECT replica, step_class, duration_ms, prefill_tokens, decode_reqs FROM steps"
    assert rows(history, sql) == [(1, "decode", 11, 0, 4), (0, "stall", 70.5, 1024, 4)]
    assert history.runs.get("last").model == "org/tiny"


def test_what_the_log_does_not_say_is_missing_and_not_zero(history, load):
    run_id = load([line(0, 0, 70.5, prompt=1024)]).run_id
    assert rows(history, "SELECT waiting, output_tokens, reason FROM steps") == [(None,) * 3]
    metrics = stored_metrics(history, run_id)
    assert (metrics["stall_max_ms"], metrics["retractions"]) == (70.5, None)
    (gap,) = longest_gaps(history, history.events.ranges(run_id))
    assert (gap.filled_by, gap.delayed_count) == ("1,024 prompt tokens", 4)


def test_a_coarse_clock_makes_no_false_gaps_but_shows_a_real_pause(history, load):
    """Steps of 10 ms come every 12 ms over New Year, with an idle minute and then a 5 s hang."""
    lines, ends, now = [], [], 0.4
    for index in range(1500):
        now += {500: 60.3, 1000: 5}.get(index, 0.012)
        first = {"prompt": 9, "decodes": 0} if index in (0, 500) else {}
        lines.append(line(index, now, **first))
        ends.append(START.timestamp() + now)
    imported = load(lines)
    placed = [moment for (moment,) in rows(history, "SELECT unix_time FROM steps")]
    assert placed == pytest.approx(ends, abs=1, rel=0)
    hang, usual = longest_gaps(history, history.events.ranges(imported.run_id), limit=2)
    assert (hang.step, hang.cause) == (1000, "between_steps")
    assert hang.gap_ms == pytest.approx(5000, abs=1000) and usual.gap_ms < 25
    assert imported.notes == []


@pytest.mark.parametrize("late", [1, 2])
@pytest.mark.parametrize("other_is_busy", [False, True])
def test_iterations_printed_after_an_idle_time_belong_before_it(history, load, late, other_is_busy):
    lines = [line(n, n / 100) for n in range(10 - late)]
    if other_is_busy:
        lines += [line(n, n, ms=1000, engine=1) for n in range(1, 300)]
    lines += [line(n, 300) for n in range(10 - late, 10)]
    lines += [line(10, 300, prompt=9, decodes=0), line(11, 300)]
    imported = load(lines)
    [(steps, longest)] = rows(history, "SELECT count(*), max(gap_ms) FROM steps WHERE replica = 0")
    assert (steps, longest) == (12, pytest.approx(10))
    gaps = longest_gaps(history, history.events.ranges(imported.run_id))
    assert all(gap.gap_ms < 2000 for gap in gaps)


def test_times_that_miss_most_of_each_step_are_refused(history, load):
    with pytest.raises(BadInput, match="--no-async-scheduling"):
        load([line(index, index * 0.02, ms=0.02) for index in range(300)])
    assert rows(history, "SELECT count(*) FROM steps") == [(0,)]


def test_a_count_that_starts_again_is_a_new_boot(history, load):
    imported = load([line(7, 0), line(8, 0), line(0, 50), line(1, 50)[:90]])
    assert rows(history, "SELECT count(*) FROM steps GROUP BY boot_id ORDER BY 1") == [(1,), (2,)]
    assert imported.notes == ["Skipped 1 damaged iteration lines, the first at line 4."]


@pytest.mark.parametrize(
    ("lines", "encode", "cause"),
    [
        (["nothing here"], str.encode, "--enable-logging-iteration-details"),
        (
            [line(0, 0, form=FRONT).replace(", iteration elapsed time: 10.00 ms, GPU", ", CPU")],
            str.encode,
            "1 iterations but no elapsed time.*only on CUDA",
        ),
        ([line(0, 0)[:90]], str.encode, "none is whole"),
        ([line(0, 0), line(1, 0).replace("12-31", "31-12")], str.encode, "line 2: its time"),
        (
            [line(n, n) for n in range(999)],
            lambda t: gzip.compress(t.encode())[:-99],
            "damaged or cut",
        ),
    ],
)
def test_a_log_that_cannot_be_read_leaves_no_run(history, load, lines, encode, cause):
    with pytest.raises(BadInput, match=cause):
        load(lines, encode)
    assert history.runs.list() == rows(history, "SELECT * FROM step_events") == []


def test_mangled_logs_are_read_or_refused_but_never_crash(load):
    draw, outcomes = random.Random(0), set()
    for _ in range(60):
        text = list("\n".join(line(n, n / 2, engine=n % 2) for n in range(6)))
        for _ in range(draw.randrange(1, 30)):
            text[draw.randrange(len(text))] = draw.choice(["", "0", "9", "9" * 30, "\n", "\0", "٣"])
        try:
            outcomes.add(load(["".join(text)]).steps <= 6)
        except BadInput:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def _json(**fields):
    return json.dumps(fields)


_NOON = datetime(2026, 5, 1, 12, tzinfo=UTC).timestamp()
CLOCKS = {
    "after the message": lambda text, s: _json(
        message=text, asctime=f"2026-05-01 21:00:{s:02},250+0900"
    ),
    "Unix milliseconds": lambda text, s: _json(msg=text, ts=int(_NOON + s) * 1000),
    "Docker's": lambda text, s: _json(
        log=f"INFO 05-01 05:00:{s:02} {text}\n", time=f"2026-05-01T12:00:{s:02}.123456789Z"
    ),
    "JSON in Docker's": lambda text, s: _json(
        log=_json(message=text), time=f"2026-05-01T12:00:{s:02}Z"
    ),
    "kubectl's": lambda text, s: f"2026-05-01T14:00:{s:02}.5+02:00 INFO 05-01 12:00:{s:02} {text}",
}
_STEP = (
    "Iteration({}): 0 context requests, 0 context tokens, 3 generation requests, "
    "3 generation tokens, iteration elapsed time: 250.00 ms"
)


@pytest.mark.parametrize("line", CLOCKS.values(), ids=CLOCKS)
def test_a_log_keeps_its_own_times_and_zone(tmp_path, line):
    path = tmp_path / "log"
    path.write_text("\n".join(line(_STEP.format(n), s) for n, s in enumerate((0, 20))))
    assert [each.logged_unix for each in VllmLog(path)] == [_NOON, _NOON + 20]


def test_vllms_json_names_the_engine_after_the_message_and_an_odd_clock_is_refused(tmp_path):
    path = tmp_path / "log"
    path.write_text(
        _json(
            asctime="2026-05-01 12:00:00,123",
            message=_STEP.format(0),
            vllm_process_name="EngineCore_DP1",
        )
    )
    assert [(each.engine, each.logged_unix) for each in VllmLog(path)] == [
        (1, datetime(2026, 5, 1, 12).timestamp())
    ]
    path.write_text(_json(message=_STEP.format(0), time="noon"))
    with pytest.raises(BadInput, match="line 1: its time 'noon'"):
        list(VllmLog(path))


def test_a_log_exported_as_an_array_keeps_its_times(tmp_path):
    records = [{"textPayload": _STEP.format(n), "timestamp": _NOON + 20 * n} for n in range(2)]
    (tmp_path / "log").write_text(json.dumps(records, indent=1))
    assert [each.logged_unix for each in VllmLog(tmp_path / "log")] == [_NOON, _NOON + 20]
