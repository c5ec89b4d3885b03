import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import psutil
import pytest

from console.cli import main
from tests.engine_bridge.calls import (
    DEADLINE_S,
    Caller,
    eventually,
    finish,
    is_gone,
    stream_events,
)


@contextmanager
def serve(folder, *flags):
    command = [sys.executable, "-m", "console", "serve", "--port", "0", *flags]
    command = ["env", "--default-signal=HUP", *command]  # the tests may run under nohup
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
            yield process, Caller(url)
        finally:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_drains_and_the_recording_holds_every_token(tmp_path, fast_cost, number):
    with serve(tmp_path, "--simulate", fast_cost, "--record", "--db", "h.db") as (process, engine):
        engine.complete([1] * 50, max_tokens=7)
        start, stream = engine.status().last_seq, engine.open(max_tokens=500)
        eventually(lambda: engine.status().last_seq > start)
        top = psutil.Process(process.pid)
        for each in (top, *top.children(recursive=True)):
            each.send_signal(number)  # as a service manager does
        eventually(lambda: engine.get("/health").status_code == 503)
        top.send_signal(signal.SIGHUP)
        assert len(stream_events(finish(stream)[1])) == 500
        assert process.wait(DEADLINE_S) == 0
    with closing(sqlite3.connect(tmp_path / "h.db")) as history:
        tokens = history.execute("select sum(prefill_tokens), sum(output_tokens) from steps")
        assert tokens.fetchall() == [(53, 507)]
        assert history.execute("select state from runs").fetchall() == [("finished",)]


def test_a_hang_up_that_is_pending_beside_sigterm_is_no_second_signal(tmp_path, fast_cost):
    with serve(tmp_path, "--simulate", fast_cost) as (process, engine):
        stream = engine.open(max_tokens=500)
        engine.until(running=1)
        for number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGHUP, signal.SIGCONT):
            process.send_signal(number)
        assert len(stream_events(finish(stream)[1])) == 500
        assert process.wait(DEADLINE_S) == 0


def test_a_second_signal_fails_the_open_requests(tmp_path, fast_cost):
    with serve(tmp_path, "--simulate", fast_cost) as (process, engine), engine.open():
        engine.until(running=1)
        process.terminate()
        eventually(lambda: engine.get("/health").status_code == 503)
        assert engine.status().running == 1
        process.terminate()
        assert process.wait(15) == 0  # a drain would take 30 s


def test_killing_it_leaves_no_process_behind(tmp_path, fast_cost):
    with serve(tmp_path, "--simulate", fast_cost) as (process, engine), engine.open():
        engine.until(running=1)
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        assert len(family) == 2
        eventually(lambda: all(map(is_gone, family)))


def test_a_dead_engine_ends_it_with_the_cause(tmp_path, fast_cost):
    with serve(tmp_path, "--simulate", fast_cost) as (process, _):
        psutil.Process(process.pid).children()[0].children()[0].kill()
        assert process.wait(DEADLINE_S) == 4
        assert "replica 0 is down: its process died" in process.stderr.read()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--db h.db", "only with --record"),
        ("--cluster-key k", "only under torchrun"),
        ("--host 0.0.0.0", "--allow-open"),
    ],
)
def test_flags_that_cannot_work_are_refused(capsys, flags, cause):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", *flags.split()])
    assert cause in capsys.readouterr().err
