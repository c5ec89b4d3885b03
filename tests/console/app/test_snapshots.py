"""Every screen at 80x24, against its text in snapshots/.

After a change that is meant, run this file with UPDATE_SNAPSHOTS=1 and read the diff. The screens
show a recorded engine or the released history, on a stopped clock in UTC. The only door to the
product is the `console` fixture.
"""

import asyncio
import difflib
import json
import lzma
import os
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

import pytest

from tests.storage.released import readings
from tests.time_zone import in_utc

FOLDER = Path(__file__).with_name("snapshots")
RECORDED = json.loads(lzma.decompress((FOLDER / "engine.json.xz").read_bytes()))
UPDATING = os.environ.get("UPDATE_SNAPSHOTS") == "1"
NOW = 1_800_000_000.0  # 08:00:00

# A screen is final after this many looks with no change. A busy machine makes each look longer.
QUIET_LOOKS, LOOK_S = 100, 0.03
MASKS = {
    r"(?<=127\.0\.0\.1:)\d{5}": "#####",
    r" +✗ DISCONNECTED.*": "  ✗ DISCONNECTED #",
    # The recorder is a process of its own, whose clock runs.
    r"[\d-]{10} [\d:]{8} to [\d:]{8}(?= under)": "#" * 31,
    r"(?m)(?<=^[▸ ])\d\d-\d\d [\d:]{8}": "#" * 14,
    r"(?<=began    )[\d-]{10} [\d:]{8}": "#" * 19,
    r"(?<=trials  about ).* left *": "# left ",
}

HELD_RECIPE = """
engine = { scheduler_cls = "held:Held" }
arms = { off = {}, paced = { decode_priority = "paced" } }
[[cells]]
name = "landing"
kind = "inject"
background = 2
prompt_tokens = [2048, 4096]
"""
HELD_SCHEDULER = """
import os, time
from engine_bridge.scheduling.scheduler import Scheduler

class Held(Scheduler):
    def add(self, request):
        while self.policy.decode_priority == "paced" and os.path.exists("held.toml"):
            time.sleep(0.05)
        super().add(request)
"""


class RecordedEngine(BaseHTTPRequestHandler):
    """Answers as the recorded engine did at `server.moment`: "fresh", "busy", or None for 503."""

    def do_GET(self):
        path, _, query = self.path.partition("?")
        code, reply = 200, RECORDED.get(self.server.moment)
        reply = reply and reply | self.server.differences
        if reply is None:
            code, reply = 503, {"error": {"message": "the engine is stopping"}}
        elif path == "/telemetry":
            asked = dict(parse_qsl(query))
            after = int(asked["after"])
            events = RECORDED["events"][after : reply["last_seq"]][: int(asked["limit"])]
            reply = {"boot_id": reply["boot_id"], "events": events, "dropped": 0}
            reply["next"] = after + len(events)
        elif path == "/policy":
            reply = {"config": reply["policy"], "applied": False, **reply}
        elif path != "/status":
            code = 404
        self.send_response(code)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@contextmanager
def recorded_engine(moment=None, **differences):
    with ThreadingHTTPServer(("127.0.0.1", 0), RecordedEngine) as server:
        server.moment, server.url = moment, f"http://127.0.0.1:{server.server_port}"
        server.differences = differences
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def engine():
    with recorded_engine() as server:
        yield server


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: NOW)
    with in_utc():
        yield


@pytest.fixture
def stored(db):
    db.write_bytes(lzma.decompress(readings.HISTORY.read_bytes()))


class Tour:
    """Compares screens on the way, and tells of all that differed at the end."""

    def __init__(self, opening):
        self._opening, self._diffs = opening, []

    async def __aenter__(self):
        self.operator = await self._opening.__aenter__()
        return self

    async def __aexit__(self, *exception):
        await self._opening.__aexit__(*exception)
        if self._diffs:
            advice = "If these changes are meant, run with UPDATE_SNAPSHOTS=1."
            pytest.fail("\n".join([*self._diffs, advice]), pytrace=False)

    async def shows(self, name, *keys, once):
        """Press the keys and compare, `once` a pattern shows that the slow work is done."""
        await self.operator.press(*keys, then=once)
        path = FOLDER / f"{name}.txt"
        kept = path.read_text(encoding="utf-8") if path.exists() else ""
        text, quiet = self._text(), 0
        while text != kept and quiet < QUIET_LOOKS:
            await asyncio.sleep(LOOK_S)
            before, text = text, self._text()
            quiet = quiet + 1 if text == before else 0
        if text != kept and UPDATING:
            path.write_text(text, encoding="utf-8")
        elif text != kept:
            lines = kept.splitlines(), text.splitlines()
            self._diffs += difflib.unified_diff(*lines, path.name, "the screen", lineterm="")

    def _text(self):
        text = self.operator.text
        for pattern, mask in MASKS.items():
            text = re.sub(pattern, mask, text)
        return "".join(f"{line.rstrip()}\n" for line in text.split("\n"))


async def test_a_busy_engine(console, engine):
    engine.moment = "busy"
    async with Tour(console(engine.url)) as tour:
        await tour.shows("live", once=r"rec 1")
        await tour.shows("details", "enter", once="Longest step")
        await tour.shows("help", "escape", "?", once="Each column")
        await tour.shows("live-paused", "escape", "N", once="PAUSED")
        await tour.shows("requests", "space", "2", once="latecomer")
        await tour.shows("requests-filter", "/", *"nobody", once="enter ok")
        await tour.shows("requests-no-match", "enter", once="clear filter")
        await tour.shows("stalls", "escape", "3", once="document-")
        await tour.shows("request", "p", once="esc back")
        await tour.shows("remedy", "escape", "a", once="r replay")
        await tour.shows("clients", "escape", "8", once="No request named")
        await tour.shows("findings", "9", once="seen")
        await tour.shows("policy", "4", once="max_num_seqs")
        await tour.shows("policy-edited", *["down"] * 4, "right", once="auto")
        await tour.shows("policy-prompt", "up", "enter", once="enter ok")
        await tour.shows("lab", "escape", "5", once="acceptance")
        await tour.shows("lab-prompt", "enter", *"chunk=256", once="Enter starts")
        await tour.operator.press("escape", "1")
        engine.moment = None
        await tour.shows("disconnected", once=r"(?s)DISCONNECTED.*no rec")


async def test_a_fleet(console):
    with recorded_engine("busy") as one, recorded_engine("busy", boot_id="twin") as other:
        async with Tour(console([one.url, other.url])) as tour:
            await tour.shows("servers", once=r"(?s)rec 1.*2 up")
            await tour.shows("servers-entered", "enter", once="esc servers")
            await tour.shows("rollout", "escape", "r", once="c  canary")
            await tour.shows("rollout-refused", "a", once="No server was switched")
            await tour.shows("canary-prompt", "c", once="Enter starts")
        async with Tour(console(run="last")) as tour:
            await tour.shows("servers-stored", once="2 up")


async def test_an_engine_with_no_request_yet(console, engine):
    engine.moment = "fresh"
    async with Tour(console(engine.url)) as tour:
        await tour.shows("live-empty", once="rec 1")
        await tour.shows("requests-empty", "2", once="Requests")
        await tour.shows("stalls-empty", "3", once="No token gap")
        await tour.shows("palette", ":", once="Go to Live")


async def test_no_engine(console, engine, tmp_path, monkeypatch):
    (tmp_path / "held.py").write_text(HELD_SCHEDULER)
    (tmp_path / "held.toml").write_text(HELD_RECIPE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    async with Tour(console(engine.url)) as tour:
        await tour.shows("connecting", once="the engine is stopping")
        await tour.shows("policy-empty", "4", once="Policy")
        await tour.shows("history-empty", "6", once="Nothing is recorded")
        await tour.operator.press("5", then="acceptance")
        await tour.operator.press("s", "down", "down", "enter", then="enter ok")
        try:
            await tour.shows("progress", *"held.toml", "enter", once="landing.*, paced")
        finally:
            (tmp_path / "held.toml").unlink()


async def test_a_history(console, engine, stored):
    async with Tour(console(engine.url)) as tour:
        await tour.shows("history", "6", once="pressure")
        await tour.shows("report-tuning", "down", "enter", once="Goal")
        await tour.shows("report-recording", "escape", *["down"] * 3, "enter", once="Summary")
        await tour.shows("report", "escape", "down", "down", "enter", once="Verdict")
        await tour.shows("report-next-section", "n", "n", "n", once="crowded")
        await tour.shows("report-comparison", "escape", "c", "up", "c", once="Simulated")
        await tour.shows("sql", "7", once="Enter runs")
        await tour.shows("sql-rows", "enter", once=r"\d rows")


REPLAYS = {
    "replay-recipe": readings.RECIPE,
    "replay-replicas": readings.LONG,
    "replay-import": readings.IMPORT,
    "replay-samples": readings.SAMPLES,
}


@pytest.mark.parametrize(("name", "run"), REPLAYS.items(), ids=REPLAYS)
async def test_the_end_of_a_replay(console, stored, name, run):
    async with Tour(console(run=run)) as tour:
        await tour.operator.sees("REPLAY")
        await tour.shows(name, "]", "]", once="‖ 1×")
