"""A recorder in a process of its own, which takes none of its parent's interpreter time."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec

from engine_bridge.protocol.errors import StepdeckError
from engine_bridge.support.children import read_config, spawn, when_parent_leaves
from storage.db.records import RecorderState

_REPORT_EVERY_S = 0.2
_STOP_S = 60


class RecorderConfig(msgspec.Struct):
    db: str
    url: str
    api_key: str | None
    admin_key: str | None
    retention_days: float | None


class RecorderProcess:
    """`state` follows the child's. It catches up and ends its run when this process dies, too."""

    def __init__(
        self,
        db: Path,
        url: str,
        api_key: str | None = None,
        admin_key: str | None = None,
        retention_days: float | None = None,
    ) -> None:
        self.state = RecorderState()
        self._orders = RecorderConfig(str(db), url, api_key, admin_key, retention_days)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        self._child = spawn("storage.capture.recorder_process", self._orders, capture=True)
        self.pid = self._child.pid
        self._reader = threading.Thread(target=self._follow_state, daemon=True)
        self._reader.start()

    def stop(self) -> None:
        """Afterwards `state.problem` says what, if anything, went wrong."""
        assert self._child.stdin
        with suppress(BrokenPipeError):
            self._child.stdin.close()
        try:
            self._child.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            self._child.kill()
        self._reader.join()

    def _follow_state(self) -> None:
        assert self._child.stdout and self._child.stderr
        with self._child.stdout as lines, self._child.stderr as complaints:
            for line in lines:
                self.state = msgspec.json.decode(line, type=RecorderState)
            last_words = complaints.read().decode(errors="replace").strip().rpartition("\n")[2]
        if code := self._child.wait():
            problem = last_words or f"the recorder ended with code {code}"
            self.state = msgspec.structs.replace(self.state, problem=problem)


def _record(orders: RecorderConfig) -> None:
    from engine_bridge.client.engine import EngineClient
    from storage.capture.recorder import Recorder
    from storage.history import History

    done = threading.Event()
    when_parent_leaves(done.set)
    signal.signal(signal.SIGTERM, lambda *_: done.set())
    with (
        History(orders.db) as history,
        EngineClient(orders.url, orders.api_key, orders.admin_key) as client,
    ):
        with Recorder(history, client, retention_days=orders.retention_days) as recorder:
            told = None
            while not done.wait(_REPORT_EVERY_S):
                if recorder.state != told:
                    _tell(told := recorder.state)
        _tell(recorder.state)


def _tell(state: RecorderState) -> None:
    with suppress(BrokenPipeError):  # the parent died
        os.write(1, msgspec.json.encode(state) + b"\n")


if __name__ == "__main__":
    try:
        _record(read_config(RecorderConfig))
    except StepdeckError as error:
        sys.exit(str(error))
