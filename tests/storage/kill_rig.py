"""Real processes to kill, and a witness of what the history ought to hold."""

import io
import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress

import httpx

from console.cli import main
from engine_bridge.client import EngineClient
from engine_bridge.client.launch import LocalEngine
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions

COST = {"base_ms": 2, "decode_ms": 0, "prefill_base_ms": 0, "prefill_token_ms": 0}
PATIENCE_S = 180


def wait_until(holds, what):
    deadline = time.monotonic() + PATIENCE_S
    while not (found := holds()):
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.02)
    return found


class Rig(ExitStack):
    """An engine under load, and its recorder. Hold `quiet` to stop the load."""

    def __init__(self, folder, seed):
        super().__init__()
        self.folder, self.db = folder, folder / "history.db"
        self.draw = random.Random(seed)
        self.quiet = threading.Lock()
        self._witnessed = defaultdict(dict)
        self._done = threading.Event()

    def start(self):
        (self.folder / "cost.json").write_text(json.dumps(COST))
        self._engine = self._start_engine(port=0)
        self.url = self._engine.url
        self.status = self.enter_context(EngineClient(self.url)).status
        for job in (self._send_load, self._witness):
            (thread := threading.Thread(target=job)).start()
            self.callback(thread.join)
            self.callback(self._done.set)
        self.start_recorder()

    def stepdeck(self, *arguments):
        command = [sys.executable, "-P", "-m", "console", *arguments, "--db", self.db]
        log = self.enter_context((self.folder / "commands.log").open("ab"))
        process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def start_recorder(self):
        self.recorder = self.stepdeck("record", "--url", self.url)
        self.catch_up()

    def kill(self, process, within_s=1.0):
        time.sleep(self.draw.random() * within_s)
        process.kill()
        assert process.wait() == -signal.SIGKILL, "the victim ended before it was killed"

    def kill_and_restart_engine(self):
        time.sleep(self.draw.random())
        os.killpg(self._engine.pid, signal.SIGKILL)
        self._engine.stop()
        self._engine = self._start_engine(httpx.URL(self.url).port)
        self.catch_up()

    def catch_up(self):
        """Wait until the recorder and the witness are past all that the engine has done so far."""
        now = self.status()
        later = "SELECT 1 FROM steps JOIN runs USING (run_id) WHERE boot_id = ? AND seq > ?"
        later += " AND kind = 'recording' LIMIT 1"

        def recorded():
            with suppress(sqlite3.OperationalError):  # the recorder is still making the file
                return self.rows(later, now.boot_id, now.last_seq)

        def witnessed():
            return max(self.witnessed(now.boot_id), default=0) > now.last_seq

        wait_until(recorded, "the recorder catches up")
        wait_until(witnessed, "the witness catches up")

    def witnessed(self, boot_id):
        """(step, duration_ms) by seq, as read from the engine itself."""
        return self._witnessed[boot_id].copy()

    def states(self):
        """By run id, from a command: it takes one to notice a death."""
        with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
            main(["runs", "--json", "--db", str(self.db)])
        return {run["run_id"]: run["state"] for run in json.loads(printed.getvalue())}

    @contextmanager
    def reading(self):
        """Gives `rows`, on the file as it is at one moment."""
        with closing(sqlite3.connect(f"{self.db.as_uri()}?mode=ro", PATIENCE_S, uri=True)) as file:
            file.execute("BEGIN")
            yield lambda sql, *values: file.execute(sql, values).fetchall()

    def rows(self, sql, *values):
        with self.reading() as rows:
            return rows(sql, *values)

    def _start_engine(self, port):
        options = EngineOptions(simulate=str(self.folder / "cost.json"))
        return self.enter_context(LocalEngine(options, Policy(), server=ServerOptions(port=port)))

    def _send_load(self):
        body = {"prompt": [1] * 50, "max_tokens": 100}
        with httpx.Client(base_url=self.url, verify=False, timeout=PATIENCE_S) as http:
            while not self._done.wait(0.01):
                with self.quiet, suppress(httpx.HTTPError):
                    http.post("/v1/completions", json=body)

    def _witness(self):
        query = {"after": 0}
        with httpx.Client(base_url=self.url, verify=False, timeout=PATIENCE_S) as http:
            while not self._done.wait(0.03):
                with suppress(httpx.HTTPError):
                    page = http.get("/telemetry", params=query).raise_for_status().json()
                    query = {"after": page["next"], "boot_id": page["boot_id"]}
                    self._witnessed[page["boot_id"]] |= {
                        event["seq"]: (event["step"], event["duration_ms"])
                        for event in page["events"]
                        if event["type"] == "step"
                    }
