import re

import pytest

from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.samples import Sample
from recipes.judge.result import compare_results
from recipes.reports.content.results import result_report
from recipes.reports.content.runs import run_report
from recipes.reports.render.markdown import render_markdown
from recipes.reports.render.page import render_html
from recipes.stored import StoredRun
from storage.exchange.importing import import_vllm_log
from storage.history import History
from tests.recipes.reports.screen import terminal
from tests.recipes.shortcuts import COST, inject, recipe, run


@pytest.fixture
def history(tmp_path):
    with History(tmp_path / "history.db") as history:
        yield history


def captions(history, run_id):
    return re.findall(r"<figcaption>([\w -]+)", render_html(run_report(StoredRun(history, run_id))))


def import_log(history, folder, prompt_steps):
    line = (
        "INFO 03-14 10:00:00 Iteration({}): {} context requests, {} context tokens, 4 generation "
        "requests, 4 generation tokens, iteration elapsed time: {} ms\n"
    )
    steps = [(0, 0, 10.0)] * 30 + prompt_steps + [(0, 0, 10.0)] * 30
    (folder / "log").write_text("".join(line.format(n, *step) for n, step in enumerate(steps)))
    import_vllm_log(history, folder / "log")
    return history.runs.get("last").run_id


def test_a_recording_shows_its_requests_and_what_filled_its_longest_gap(history, tmp_path):
    run(
        tmp_path,
        recipe(inject(2, 900, background_prompt_tokens=16, after_tokens=40)),
        simulate=COST,
    )
    [span] = history.events.ranges(1)
    recording = history.runs.create("recording", "live", simulated=True)
    events = list(history.events.scan(span))
    history.events.store(recording, history.events.boot(span.boot_id), events, 0)
    text = terminal(run_report(StoredRun(history, recording)))
    assert "3 requests: " in text and "At the start: chunk=1024" in text
    assert re.search(r"69\.9 ms +2 +900 prompt tokens of injected", text)
    assert {"Longest step ", "Queue ", "KV pool "} <= {*captions(history, recording)}


def test_an_imported_log_is_reported_and_compared(history, tmp_path):
    whole = import_log(history, tmp_path, [(1, 2048, 200.0)])
    pieces = import_log(history, tmp_path, [(1, 512, 60.0)] * 4)
    text = terminal(run_report(StoredRun(history, whole)))
    assert re.search(r"longest stall +200 ms", text) and "peak waiting" not in text
    assert "Longest step " in captions(history, whole) and "KV pool " not in captions(
        history, whole
    )
    compared = compare_results(
        StoredRun(history, whole).result(), StoredRun(history, pieces).result()
    )
    accounting = r"stall \(both\) +1 × 200 ms +4 × 60\.0 ms +\+40\.0 ms"
    assert re.search(accounting, terminal(result_report(compared)))


def test_another_server_s_recording_has_only_what_it_reported(history):
    recording = history.runs.create("recording", "other")
    writer = history.events.writer(recording, Boot(boot_id="b", started_unix=0, engine="llama.cpp"))
    writer.add(Sample(time=n, running=n, output_tokens_total=30 * n) for n in range(5))
    writer.flush()
    text = terminal(run_report(StoredRun(history, recording)))
    assert re.search(r"throughput +30\.0 tok/s", text) and re.search("KV use +not reported", text)
    assert captions(history, recording) == ["Queue "]


@pytest.mark.parametrize(
    ("kind", "words"), [("recording", "Nothing was"), ("recipe", "no finished")]
)
def test_an_empty_run_says_so(history, kind, words):
    report = run_report(
        StoredRun(history, history.runs.create(kind, "new", recipe=recipe(inject(1, 8)).dump()))
    )
    assert all(words in render(report) for render in (terminal, render_markdown, render_html))
