"""Watching a live simulated engine: dashboard, requests, stalls, and losing the engine."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
from msgspec.structs import replace

from console.cli import main
from console.widgets.details import details
from console.widgets.findings import finding_lines
from engine_bridge.client import EngineClient
from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.errors import Unavailable
from engine_bridge.protocol.status import GpuStatus, GroupUse
from recipes.monitor.findings import Finding
from recipes.monitor.state import State
from recipes.monitor.updates import Begin, Page
from recipes.monitor.view import Frame, View
from recipes.reports.render.lines import plain
from storage.history import History
from tests.engine_bridge.calls import free_port
from tests.storage.made import step

MARKUP = "[b]x[/b][@click=app.quit]$y"


@pytest.fixture(scope="module")
def stalled(start_module_engine, clients):
    """An idle engine on which a long prompt has held a decode up."""
    url = start_module_engine(chunk=4096)
    with clients.decoding(url, "victim"):
        clients.complete(url, "culprit", prompt=12_000)
    clients.complete(url, MARKUP)
    return url


async def test_first_minute_on_an_engine_of_its_own(console, db):
    async with console(simulate="rtx5090-qwen35", port=0) as operator:
        url = (await operator.sees(r"curl (http://127.0.0.1:\d+)/v1/completions"))[1]
        await operator.sees(r"IDLE  ● LIVE[\s\S]*rec 1[\s\S]*d starts demo traffic")
        await operator.press("d", then=r"BUSY[\s\S]*demo[\s\S]*[1-9][\d.k]* steps")
        await operator.sees(r"[1-9]/16 slots")
        await operator.press("d", then="IDLE")
        steps = operator.workspace.source.state.steps
    with pytest.raises(Unavailable):
        EngineClient(url).status()
    with History(db) as history:
        assert history.runs.get(1).state == "finished"
        assert history.database.value("SELECT count(*) FROM steps") >= steps > 0


async def test_see_a_stall_find_its_cause_and_be_offered_the_fix(console, stalled):
    async with console(stalled) as operator:
        await operator.sees(r"chunk 4096 · 16 slots")
        await operator.press("minus", "minus", then=r"\d min in view[\s\S]*│ *.*S")
        await operator.press("3", then=r"prompt +culprit, tokens \d")
        assert re.search(
            r"budget +4,096 tok: no pacing rule is on[\s\S]*delayed +victim", operator.text
        )
        await operator.press("p", then=r"culprit  length[\s\S]*prefill .* 3 chunks")
        await operator.press("escape", "v", then=r"Stalled by *\n.* culprit at .*12,000 tok in 3")
        await operator.press("escape", "enter", then=r"PAUSED[\s\S]*prompt tokens \+ 1 decoding")
        await operator.sees(
            r"This stall: \d+ ms.*\n.*a tests decode_priority=paced.*Decodes starved"
        )
        await operator.press("a", then=r"The change: decode_priority=paced[\s\S]*r  Replay")
        assert re.search(r"Not now: .*--live-switch", operator.text.replace("\n", ""))
        await operator.sees("i  A recipe")  # once the engine has been quiet for a while
        await operator.press("i", then=r"│ decode_priority=paced[\s\S]*Enter starts it on http")
        await operator.press("escape", "1", "enter", then=r"Longest step at[\s\S]*from\s+culprit")
        assert "KV pool by group" in operator.text
    assert EngineClient(stalled).status().idle  # quitting left it running


async def test_pause_scroll_zoom_and_the_mouse(console, stalled):
    async with console(stalled, size=(200, 50)) as operator:
        await operator.sees(r"35 s in view[\s\S]*Prefill share")
        view = operator.workspace.source.view
        await operator.press("space", then="PAUSED")
        paused_at = view.cursor
        await operator.until(lambda: operator.workspace.source.state.now > paused_at + 0.5)
        await operator.press("left")
        assert view.cursor == pytest.approx(paused_at - 0.25)
        await operator.press("minus", "minus", "N", then=r"ms stall .*budget 4,096")
        await operator.press("n", then="No later stall")
        await operator.press("space", "plus", then=r"● LIVE[\s\S]*2 min in view")
        await operator.pilot.click("Timeline", offset=(145, 5))
        await operator.sees("PAUSED")
        await operator.click("2 Requests")
        await operator.sees("3 ended")
        await operator.click("prompt ")
        await operator.sees(r"prompt↓.*\n.▸culprit[\s\S]*Waterfall · culprit")
        await operator.click("victim", times=2)
        await operator.sees("Stalled by")


async def test_requests_sort_filter_and_stay_plain_text(console, stalled):
    async with console(stalled) as operator:
        await operator.press("2", then=r"0 live · 3 ended")
        await operator.press("s", "s", "s", then=r"prompt↓.*\n▸culprit")
        await operator.press("S", then=r"prompt↑.*\n.*\n.*\n culprit")
        await operator.press(
            "slash", *"canc", "enter", then=r"1 ended · filter: canc.*\n.*\n▸victim"
        )
        await operator.press("slash", *"nope", "enter", then="Nothing matches. esc clears")
        await operator.press("escape", "slash")
        await operator.answer("[b]")
        await operator.press("enter", then=re.escape("filter: [b]"))
        await operator.press("enter", then=re.escape(f" {MARKUP}  length"))


async def test_help_palette_and_themes(console, stalled):
    async with console(stalled) as operator:
        await operator.sees(r"[\dk] steps")
        await operator.press("question_mark", then=r"longest step in its time[\s\S]*Zoom in or out")
        assert "Slower or faster" not in operator.text  # that key works only in a replay
        await operator.press("escape", "colon", *"policy", then=r"key 4")
        await operator.loses("key 1")
        await operator.press("enter", then="prefix_caching")
        dark = operator.app.console.get_style("stall")
        await operator.press("t")
        await operator.until(lambda: operator.app.console.get_style("stall") != dark)
        assert not operator.app.current_theme.dark


async def test_it_waits_for_an_engine_loses_it_and_finds_it_again(console, launch_engine, clients):
    port = free_port()
    async with console(f"http://127.0.0.1:{port}") as operator:
        await operator.sees(r"CONNECTING[\s\S]*no engine answers")
        engine = launch_engine(port=port)
        clients.complete(engine.url, "before")
        await operator.press("2", then=r"● LIVE[\s\S]*before")
        engine.stop()
        await operator.sees(r"DISCONNECTED \d[\s\S]*before")
        await operator.press("1", then="History is kept")
        clients.complete(launch_engine(port=port, chunk=77).url, "after")
        await operator.sees(r"chunk 77.*● LIVE")
        await operator.press("enter", then="» the engine restarted")
        await operator.press("2", then=r"after.*\n before")


async def test_each_replica_the_total_and_a_dead_one(console, launch_engine, clients):
    engine = launch_engine(replicas=2)
    async with console(engine.url) as operator:
        with clients.decoding(engine.url, "one"), clients.decoding(engine.url, "two"):
            await operator.sees(r"2/2 up[\s\S]*all 2 replicas[\s\S]*2/32 slots")
            await operator.press("r", "r", then=r"replica 1 ·[\s\S]*1/16 slots")
            await operator.press("2", then="on replica 1 · 1 live")
            await operator.press(
                "1", "r", "enter", then=r"  0 .* 1/16 .*\n.* 1 .* 1/16 .*\n.*total.* 2/32"
            )
        psutil.Process(engine.pid).children()[-1].kill()
        await operator.sees(r"1/2 up[\s\S]*DOWN")
        await operator.press("escape", then=r"✗ Replica \d is down")


async def test_another_server_shows_what_it_has_and_names_what_it_lacks(console, db, capsys):
    scrapes = []

    class Metrics(BaseHTTPRequestHandler):
        def do_GET(self):
            scrapes.append(self.path)
            labels = '{model_name="[red]m\x1b[2J"}'
            body = f"vllm:num_requests_running{labels} 3\nvllm:num_requests_waiting{labels} 1\n"
            body += f"vllm:generation_tokens_total{labels} {100 * len(scrapes)}\n"
            for bound, count in (("30.0", 1), ("+Inf", 9)):
                body += f'vllm:time_to_first_token_seconds_bucket{{le="{bound}"}} {count}\n'
            self.send_response(200 if self.path == "/metrics" else 404)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Metrics) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        async with console(url := f"http://127.0.0.1:{server.server_port}") as operator:
            await operator.sees(r"[1-9][\d.]*k? out.*p50 over 30.0 s.*not reported[\s\S]*3 running")
            assert re.search(r"3 running  1 waiting +not reported", operator.text)
            assert "[red]m\\x1b[2J · vllm" in operator.text
            assert "Step time" not in operator.text and "demo" not in operator.text
            await operator.press("2", then="does not report its requests")
            await operator.press("3", then=r"does not report its steps[\s\S]*--vllm PATH")
            await operator.press("4", then="has no policy to show")
            await operator.until(lambda: operator.workspace.recording.run_id)
        with pytest.raises(SystemExit):
            main(["record", "--duration=0", f"--url={url}", f"--db={db.with_name('other.db')}"])
        assert "--vllm PATH" in " ".join(capsys.readouterr().err.split())
        server.shutdown()
    async with console(run="last") as operator:
        await operator.sees(r"vllm.*REPLAY[\s\S]*3 running")


def test_details_show_each_cache_group_and_gpu(stalled):
    status = replace(
        EngineClient(stalled).status(),
        gpus=[
            GpuStatus(
                name="G",
                memory_used_bytes=2**30,
                memory_total_bytes=2**32,
                utilization=0.5,
                power_watts=None,
            )
        ],
        kv_groups=[
            GroupUse(kind=kind, layers=6, used_blocks=0, padding_bytes=1024)
            for kind in ("full", "window")
        ],
    )
    state = State()
    state.apply(Begin(Boot.of(status, stalled), 0))
    state.apply(Page([step(1, kv_group_blocks=[3, 4])]))
    text = "\n".join(map(plain, details(Frame(state, View()), 70, str)))
    assert re.search(r"full ×6 .* 3/[\d,]+ blocks\nwindow ×6 .* 4/", text)
    assert re.search(r"wastes 2.00 KiB[\s\S]*G  50% busy  -\nmemory .* 1.00 GiB/4.00 GiB", text)


DOWN, FULL = Finding("Down", "x", severity="failure"), Finding("Full", "y", {"chunk": 64})
FINDING_LINES = {
    "under its finding": ([FULL, DOWN], 3, ["▲ Full: y", "  a tests chunk=64", "✗ Down: x"]),
    "beside its title": ([DOWN, FULL], 2, ["✗ Down: x", "▲ Full: a tests chunk"]),
    "before the rest": ([FULL, DOWN], 2, ["▲ Full: y", "  a tests chunk=64  a"]),
}


@pytest.mark.parametrize(("found", "height", "starts"), FINDING_LINES.values(), ids=FINDING_LINES)
def test_a_remedy_stays_with_its_own_finding(found, height, starts):
    assert [plain(line)[:21] for line in finding_lines(found, FULL, height)] == starts


async def test_a_crash_prints_no_local_variables(console, stalled, capfd):
    def crash():
        key = "sk-" + "private"
        raise RuntimeError(f"a fault in {len(key)}")

    with pytest.raises(RuntimeError):
        async with console(stalled) as operator:
            operator.pilot.app.call_later(crash)
            await operator.pilot.pause(0.2)
    printed = "".join(capfd.readouterr())
    assert "a fault in 10" in printed and "sk-private" not in printed
