"""The console never shows what is not so."""

import asyncio
import json
import re
import time

import psutil
import pytest

from console.screens import app, live
from console.widgets.timeline import step_bars
from console.widgets.trends import itl, throughput
from engine_bridge.protocol.samples import Sample
from recipes.monitor.view import Frame, View
from recipes.reports.render.lines import plain
from tests.recipes.monitor.test_reducer import reduced
from tests.storage.made import step

SLOW_PROMPTS = {"base_ms": 20, "decode_ms": 0.1, "prefill_base_ms": 1, "prefill_token_ms": 100}


async def test_a_busy_host_a_long_step_and_a_frozen_engine(
    console, launch_engine, clients, tmp_path, monkeypatch
):
    (cost := tmp_path / "slow.json").write_text(json.dumps(SLOW_PROMPTS))
    engine = launch_engine(simulate=cost)
    async with console(engine.url) as operator:
        await operator.sees("0/16 slots")
        with clients.decoding(engine.url, "chat"):
            # Each turn of the event loop now outlasts every pace that the screen keeps.
            with monkeypatch.context() as paces:
                paces.setattr(app, "TICK_S", 0.001)
                paces.setattr(app, "REDRAW_S", 0.0)
                paces.setattr(live, "CHARTS_EVERY_S", 0.0)
                paces.setattr(live, "OVERDUE_S", 0.1)
                hog = asyncio.create_task(hog_the_loop())
                await operator.sees(r"[1-9][\d.]* out[\s\S]*1/16 slots")
                hog.cancel()

            with clients.waiting(engine.url, prompt=1024):
                await operator.sees(
                    r"still running: [\d.]+ s so far, with 1,024 prompt tokens \+ 1 dec"
                )
                await operator.sees(r"▒▒[\s\S]*running  stall, [\d.]+ s so far")
                (api_server := psutil.Process(engine.pid)).suspend()
                try:
                    await operator.sees(r"STALE \d[\s\S]*These figures are [\d.]+ s old")
                finally:
                    api_server.resume()
                await operator.sees("● LIVE")
                for process in (*api_server.children(), api_server):
                    process.kill()  # rather than wait for the step


async def hog_the_loop():
    while True:
        time.sleep(0.02)
        await asyncio.sleep(0)


@pytest.mark.parametrize("ms", [0.04, 0.7, 149, 1400, 140_000])
@pytest.mark.parametrize("height", [7, 11, 13])
def test_no_label_shifts_its_row_of_bars(ms, height):
    rows = map(plain, step_bars(Frame(reduced([step(1, ms=ms)]), View()), height))
    labelled = [re.match(r"[ \d.]+(µs|ms|s)?┤|     │", row) for row in rows]
    assert {match.end() for match in labelled} == {6}
    assert sum("┤" in match[0] for match in labelled) == 3


def test_an_idle_server_reports_no_latency_and_an_old_one_shows_its_age():
    def shown(trend, seconds):
        first = Sample(time=0, output_tokens_total=50, itl_p50_ms=20)
        later = [Sample(time=at, output_tokens_total=50) for at in range(1, seconds + 1)]
        found = trend(Frame(reduced([first, *later]), View()))
        return f"{found.title}: {plain(found.figures[0])}"

    assert shown(throughput, 0) == "Throughput · tok/s: - out"
    assert shown(itl, 12) == "ITL · 12 s old: p50 20.0 ms"
    assert shown(itl, 40) == "ITL · /metrics: none in the last 30 s"
