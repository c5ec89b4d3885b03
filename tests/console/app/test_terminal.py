"""The program itself, in a real pseudo-terminal and without one."""

import re
import signal
import subprocess
import sys

import psutil
import pytest

from benchmarks.console.terminal import Terminal
from console.cli import main
from engine_bridge.client import EngineClient
from tests.engine_bridge.calls import eventually, is_gone

SIMULATED = ("--simulate", "rtx5090-qwen35")


def all_end(processes):
    return eventually(lambda: all(map(is_gone, processes)))


def test_from_start_to_quit_with_no_colour(db):
    with Terminal(*SIMULATED, "--port", 0, "--chunk", 512, "--db", db, NO_COLOR="1") as terminal:
        terminal.wait_for(r"chunk 512[\s\S]*d starts demo traffic")
        terminal.press("d")
        terminal.wait_for(r"BUSY[\s\S]*│ *[pS·]*S")
        terminal.press("2")
        terminal.wait_for(r"▸\S+ +(decode|prefill|length)")
        children = psutil.Process(terminal.process.pid).children(recursive=True)
        terminal.press("q")
        terminal.wait_for("Recorded as run 1")
        assert terminal.process.wait(60) == 0
    assert len(children) >= 3 and all_end(children)
    assert not re.search(rb"\x1b\[[\d;]*(38;[25];|48;[25];|\b[349][0-7]\b)[\d;]*m", terminal.output)
    assert b"\x1b[?1049l" in terminal.output  # the shell's screen is back


@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGKILL])
def test_it_attaches_to_the_local_engine_and_its_load_ends_with_it(db, start_engine, ending):
    engine = EngineClient(start_engine(chunk=333))
    port = engine.url.rpartition(":")[2]
    with Terminal("--port", port, "--db", db) as terminal:
        terminal.wait_for(r"chunk 333[\s\S]*rec 1")
        terminal.press("d")
        terminal.wait_for("BUSY")
        children = psutil.Process(terminal.process.pid).children()
        terminal.process.send_signal(ending)
        assert len(children) == 2 and all_end(children)
    assert engine.status().policy["chunk"] == 333


def test_flags_that_cannot_take_effect_are_refused(db, start_engine, tmp_path):
    port = start_engine().rpartition(":")[2]
    cases = {
        "--chunk is for an engine that is started here": ("--port", port, "--chunk", 9),
        "nope.json": ("--port", 0, "--simulate", tmp_path / "nope.json"),
    }
    for complaint, flags in cases.items():
        with Terminal(*flags, "--db", db, size=(200, 24)) as terminal:
            terminal.wait_for(f"stepdeck: .*{complaint}")
            assert terminal.process.wait(60) == 2
            assert b"Traceback" not in terminal.output


def test_with_no_terminal_it_prints_the_quickstart(db, monkeypatch):
    monkeypatch.setenv("STEPDECK_URL", "http://127.0.0.1:1")  # a saved engine is left alone
    command = [sys.executable, "-P", "-m", "console", *SIMULATED, "--db", str(db)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    assert re.search(r"quickstart[\s\S]*interval-8[\s\S]*PASS", done.stdout)


@pytest.mark.parametrize(
    ("words", "code", "complaint"),
    [
        (["replay", "7"], 2, "there is no run 7"),
        (["attach", "ftp://x"], 2, "not an engine's URL"),
        (["attach", "ENGINE"], 2, "needs a terminal"),
        (["attach", "GONE"], 4, "no engine answers"),
    ],
)
def test_mistakes_get_one_message(db, capsys, launch_engine, words, code, complaint):
    if words[1].isupper():
        engine = launch_engine()
        if words[1] == "GONE":
            engine.stop()
        words = [words[0], engine.url]
    with pytest.raises(SystemExit) as ended:
        main([*words, "--db", str(db)])
    assert ended.value.code == code
    assert complaint in capsys.readouterr().err
