"""Runs a `Watcher` in a child process, so that recording does not slow its parent."""

import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec

from engine_bridge.protocol.errors import StepdeckError
from engine_bridge.support.children import Child, read_config, when_parent_leaves
from recipes.monitor.limits import Attainment, WatchOptions
from storage.db.records import RecorderState

_REPORT_EVERY_S = 0.2
_STOP_S = 60


class RecorderConfig(msgspec.Struct):
    db: str
    url: str
    api_key: str | None
    admin_key: str | None
    options: WatchOptions


class _Report(msgspec.Struct):
    state: RecorderState
    attainment: list[Attainment]
    alert_problem: str | None


class RecorderProcess:
    """The parent's handle on the recorder process, whose state it mirrors.

    If the parent dies, the child still catches up and ends its run.
    """

    def __init__(
        self,
        db: Path,
        url: str,
        api_key: str | None = None,
        admin_key: str | None = None,
        options: WatchOptions | None = None,
    ) -> None:
        self.state = RecorderState()
        self.attainment: list[Attainment] = []  # of each limit
        self.alert_problem: str | None = None  # the latest, such as a command that failed
        self._config = RecorderConfig(str(db), url, api_key, admin_key, options or WatchOptions())

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        self._child = Child(__name__, self._config, self._take_state, on_exit=self._exited)
        self.pid = self._child.pid

    def stop(self) -> None:
        """End the recording. Afterwards `state.problem` says what, if anything, went wrong."""
        self._child.stop(_STOP_S)

    def _take_state(self, line: bytes) -> None:
        report = msgspec.json.decode(line, type=_Report)
        self.state, self.attainment, self.alert_problem = msgspec.structs.astuple(report)

    def _exited(self, child: Child) -> None:
        if child.exit_code:
            problem = [f"the recorder {child.how_it_ended}", *child.last_lines][-1]
            self.state = msgspec.structs.replace(self.state, problem=problem)


def _record(config: RecorderConfig) -> None:
    from engine_bridge.client.fleet import UrlFleet
    from engine_bridge.client.keys import Keys
    from recipes.monitor.watcher import Watcher
    from storage.history import History

    done = threading.Event()
    when_parent_leaves(done.set)
    signal.signal(signal.SIGTERM, lambda *_: done.set())
    keys = Keys(config.api_key, config.admin_key)
    with History(config.db) as history, UrlFleet([config.url]) as fleet:
        watcher = Watcher(history, fleet, keys, config.options, tell=lambda *_: None)

        def report() -> _Report:
            return _Report(watcher.recorder.state, watcher.attainment, watcher.problem)

        with watcher:
            sent = None
            while not done.wait(_REPORT_EVERY_S):
                if report() != sent:
                    _send(sent := report())
        _send(report())


def _send(report: _Report) -> None:
    with suppress(BrokenPipeError):  # the parent died
        os.write(1, msgspec.json.encode(report) + b"\n")


if __name__ == "__main__":
    try:
        _record(read_config(RecorderConfig))
    except StepdeckError as error:
        sys.exit(str(error))
