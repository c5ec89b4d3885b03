"""Runs a `Watcher` in a child process, so that recording does not slow its parent."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec

from engine_bridge.client.finding import FleetAddress
from engine_bridge.protocol.errors import StepdeckError
from engine_bridge.support.children import Child, read_config, when_parent_leaves
from recipes.monitor.limits import Attainment, WatchOptions
from recipes.monitor.server_rows import FleetTable, live_table
from storage.db.records import RecorderState

_REPORT_EVERY_S = 0.2
_STOP_S = 60
_TABLE_EVERY_S = 1.0
_ROWS_PER_S = 32  # so that a large fleet's table costs the recorder no more than a small one's


class RecorderConfig(msgspec.Struct):
    db: str
    address: FleetAddress
    api_key: str | None
    admin_key: str | None
    options: WatchOptions
    with_table: bool


class _Report(msgspec.Struct):
    state: RecorderState
    attainment: list[Attainment]
    alert_problem: str | None
    table: FleetTable | None = None  # only when there is a new one


class RecorderProcess:
    """The parent's handle on the recorder process, whose state it mirrors.

    If the parent dies, the child still catches up and ends its run. For a fleet it also sends a
    table of the servers, so that the parent need not read every server's events.
    """

    def __init__(
        self,
        db: Path,
        servers: str | FleetAddress,
        api_key: str | None = None,
        admin_key: str | None = None,
        options: WatchOptions | None = None,
    ) -> None:
        self.state = RecorderState()
        self.attainment: list[Attainment] = []  # of each limit
        self.alert_problem: str | None = None  # the latest, such as a command that failed
        self.table: FleetTable | None = None
        self.table_at = 0.0  # when it came, by `time.monotonic`
        address = FleetAddress(url=(servers,)) if isinstance(servers, str) else servers
        self._config = RecorderConfig(
            str(db), address, api_key, admin_key, options or WatchOptions(), address is servers
        )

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
        self.state, self.attainment, self.alert_problem, table = msgspec.structs.astuple(report)
        if table:
            self.table, self.table_at = table, time.monotonic()

    def _exited(self, child: Child) -> None:
        if child.exit_code:
            problem = [f"the recorder {child.how_it_ended}", *child.last_lines][-1]
            self.state = msgspec.structs.replace(self.state, problem=problem)


def _record(config: RecorderConfig) -> None:
    from engine_bridge.client.keys import Keys
    from recipes.monitor.watcher import Watcher
    from storage.history import History

    done = threading.Event()
    when_parent_leaves(done.set)
    signal.signal(signal.SIGTERM, lambda *_: done.set())
    keys = Keys(config.api_key, config.admin_key)
    with History(config.db) as history, config.address.open(keys) as fleet:
        watcher = Watcher(history, fleet, keys, config.options, tell=lambda *_: None)

        def report() -> _Report:
            return _Report(watcher.recorder.state, watcher.attainment, watcher.problem)

        with watcher:
            sent, table_due_at = None, 0.0
            while not done.wait(_REPORT_EVERY_S):
                if report() != sent:
                    _send(sent := report())
                if config.with_table and time.monotonic() >= table_due_at:
                    with watcher.servers() as watches:
                        table = live_table(watches, watcher.recorder.state.servers)
                    _send(msgspec.structs.replace(report(), table=table))
                    pause_s = max(_TABLE_EVERY_S, len(table.rows) / _ROWS_PER_S)
                    table_due_at = time.monotonic() + pause_s
        _send(report())


def _send(report: _Report) -> None:
    with suppress(BrokenPipeError):  # the parent died
        os.write(1, msgspec.json.encode(report) + b"\n")


if __name__ == "__main__":
    try:
        _record(read_config(RecorderConfig))
    except StepdeckError as error:
        sys.exit(str(error))
