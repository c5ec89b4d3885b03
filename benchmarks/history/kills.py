"""`kill -9` the recorder, the engine and the runner at seeded random moments.

    python -m benchmarks.history.kills [--kills 50] [--seed 0]

After each kill the file must pass its integrity check, and every step that a witness read from the
engine must be stored once or lie in a gap. A cut run must be marked interrupted, and must resume.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import cycle, islice
from pathlib import Path

import httpx

from engine_bridge.client.engine import EngineClient
from engine_bridge.client.launch import LocalEngine
from engine_bridge.protocol.errors import StepdeckError
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions
from storage.history import History

VICTIMS = ("recorder", "engine", "runner")
COST = {"base_ms": 2, "decode_ms": 0, "prefill_base_ms": 0, "prefill_token_ms": 0}
TRIALS = 8
RECIPE = f"""
name = "doomed"
repeats = {TRIALS // 2}
arms = {{ small = {{ chunk = 16 }}, large = {{ chunk = 32 }} }}
[[cells]]
name = "short"
kind = "closed"
prompt_tokens = 40
output_tokens = 60
concurrency = 2
count = 2
"""
_PATIENCE_S = 180


class Broken(Exception):
    """A guarantee did not hold."""


def require(holds: object, what: str) -> None:
    if not holds:
        raise Broken(what)


def wait_until(holds: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while not holds():
        require(time.monotonic() < deadline, what)
        time.sleep(0.02)


class Rig(ExitStack):
    """An engine, a recorder and a witness of its steps. Load flows unless a runner has its turn."""

    def __init__(self, folder: Path, seed: int) -> None:
        super().__init__()
        self.draw = random.Random(seed)
        self.witnessed: dict[str, set[int]] = defaultdict(set)
        self._folder = folder
        self._done, self._quiet = threading.Event(), threading.Lock()
        (folder / "cost.json").write_text(json.dumps(COST))
        (folder / "recipe.toml").write_text(RECIPE)

    def start(self) -> None:
        self.history = self.enter_context(History(self._folder / "history.db"))
        self._engine = self._start_engine(port=0)
        self._client = self.enter_context(EngineClient(self._engine.url))
        for job in (self._send_load, self._witness):
            (thread := threading.Thread(target=job)).start()
            self.callback(thread.join)
            self.callback(self._done.set)
        self._recorder = self._stepdeck("record", "--url", self._client.url)
        self._catch_up()

    def kill_recorder(self) -> None:
        self._kill(self._recorder)
        require(self._recording_state() == "interrupted", "a dead recorder's run is interrupted")
        self.check()
        self._recorder = self._stepdeck("record", "--url", self._client.url)
        self._catch_up()

    def kill_engine(self) -> None:
        boot_id = self._client.status().boot_id
        time.sleep(self.draw.random())
        os.killpg(self._engine.pid, signal.SIGKILL)
        self._engine.stop()
        self._engine = self._start_engine(httpx.URL(self._client.url).port or 0)
        self._catch_up()
        require(self._recording_state(boot_id) == "interrupted", "a dead engine's run is cut")

    def kill_runner(self) -> None:
        with self._quiet:
            wait_until(lambda: self._client.status().idle, "the engine falls idle")
            found, newest = self._client.status().policy, self._newest_run()
            runner = self._stepdeck("run", "recipe.toml", "--url", self._client.url)
            wait_until(lambda: self._newest_run() > newest, "the runner starts")
            run_id, trials = self._newest_run(), self.draw.randrange(TRIALS // 2)
            wait_until(lambda: len(self.history.trials.of(run_id)) >= trials, "trials are stored")
            self._kill(runner, within_s=0.3)
            require(self.history.runs.get(run_id).state == "interrupted", "its run is interrupted")
            self.check()
            wait_until(self._lease_ran_out, "the engine notices that its runner died")
            self._stepdeck("run", "--resume", str(run_id)).wait(_PATIENCE_S)
            require(self.history.runs.get(run_id).state == "finished", "its run resumes")
            require(len(self.history.trials.of(run_id)) == TRIALS, "each trial is stored once")
            require(self._client.status().policy == found, "its policy is put back")

    def check(self) -> None:
        rows = self.history.database.rows
        require(rows("PRAGMA integrity_check") == [("ok",)], "the file is sound")
        for run in self.history.runs.list():
            gaps = self.history.events.gaps(run.run_id)
            for span in self.history.events.ranges(run.run_id):
                # An ended recording must account for all of its boot, and a recipe for its trials.
                whole = run.kind == "recording" and run.state == "interrupted"
                last = sys.maxsize if whole else span.last_seq
                select = "SELECT seq FROM steps WHERE run_id = ? AND boot_id = ?"
                stored = Counter(seq for (seq,) in rows(select, run.run_id, span.boot_id))
                for seq in [
                    s for s in [*self.witnessed[span.boot_id]] if span.first_seq <= s <= last
                ]:
                    in_gaps = sum(
                        gap.boot_id == span.boot_id
                        and gap.first_seq <= seq <= (gap.last_seq or seq)
                        for gap in gaps
                    )
                    require(stored[seq] + in_gaps == 1, f"run {run.run_id} accounts for step {seq}")

    def _kill(self, process: "subprocess.Popen[bytes]", within_s: float = 1.0) -> None:
        time.sleep(self.draw.random() * within_s)
        process.kill()
        require(process.wait() == -signal.SIGKILL, "the victim was alive until it was killed")

    def _catch_up(self) -> None:
        status = self._client.status()
        newest = (
            "SELECT max(last_seq) FROM run_ranges JOIN boot_records USING (boot) JOIN run_records"
            " USING (run_id) WHERE boot_id = ? AND kind = 'recording' AND state = 'running'"
        )
        wait_until(
            lambda: (self.history.database.value(newest, status.boot_id) or 0) > status.last_seq,
            "recording goes on",
        )

    def _recording_state(self, boot_id: str | None = None) -> str:
        boot_id = boot_id or self._client.status().boot_id
        (state,) = (
            run.state
            for run in self.history.runs.list(kind="recording")
            if self.history.events.ranges(run.run_id)[0].boot_id == boot_id
        )
        return state

    def _newest_run(self) -> int:
        return max((run.run_id for run in self.history.runs.list(kind="recipe")), default=0)

    def _lease_ran_out(self) -> bool:
        lease = self._client.status().lease
        return lease is None or lease.expired

    def _start_engine(self, port: int) -> LocalEngine:
        options = EngineOptions(simulate=str(self._folder / "cost.json"))
        return self.enter_context(LocalEngine(options, Policy(), server=ServerOptions(port=port)))

    def _stepdeck(self, *arguments: str) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-P", "-m", "console", *arguments, "--db", "history.db"]
        log = self.enter_context((self._folder / "commands.log").open("ab"))
        process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def _send_load(self) -> None:
        with httpx.Client(verify=False, timeout=_PATIENCE_S) as http:
            while not self._done.wait(0.01):
                with self._quiet, suppress(httpx.HTTPError):
                    body = {"prompt": [1] * 50, "max_tokens": 100}
                    http.post(f"{self._client.url}/v1/completions", json=body)

    def _witness(self) -> None:
        boot_id, after = None, 0
        while not self._done.wait(0.03):
            with suppress(StepdeckError):
                page = self._client.telemetry(after, boot_id)
                boot_id, after = page.boot_id, page.next
                self.witnessed[boot_id] |= {e.seq for e in page.events if isinstance(e, StepEvent)}


def run_kills(folder: Path, kills: int, seed: int) -> str:
    """Raises Broken, or gives an account of what was checked."""
    with Rig(folder, seed) as rig:
        rig.start()
        victims = list(islice(cycle(VICTIMS), kills))
        rig.draw.shuffle(victims)
        for victim in victims:
            getattr(rig, f"kill_{victim}")()
            rig.check()
        steps = sum(map(len, rig.witnessed.values()))
        require(steps, "the witness saw steps")
        gaps = rig.history.database.value("SELECT count(*) FROM gaps")
    return f"{kills} kills {dict(Counter(victims))}: {steps} steps witnessed, {gaps} gaps recorded"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as folder:
        try:
            print(run_kills(Path(folder), **vars(parser.parse_args())))
        except Broken as error:
            sys.exit(f"{(Path(folder) / 'commands.log').read_text()[-3000:]}\nnot true: {error}")


if __name__ == "__main__":
    main()
