"""Past findings and breaches of limits, each a way back to its moment."""

import time
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container

from console.screens.messages import GoTo, TryChange
from console.screens.recorded import WHOLE, RecordedListing, Window
from console.session.workspace import Source, Workspace
from console.widgets.canvas import Canvas, labelled
from console.widgets.findings import title_of
from console.widgets.table import ListColumn, ListTable
from engine_bridge.support.display import date_and_time, rough_time
from engine_bridge.support.times import on_server
from recipes.monitor.findings import Finding
from recipes.monitor.past import past_alerts
from recipes.monitor.places import Place
from recipes.monitor.timeline import Segment
from recipes.reports.content.alerts import how_long
from recipes.reports.render.lines import Line, Part
from recipes.stored import StoredRun
from storage.db.records import Alert
from storage.history import History

ALERTS_READ = 500


class PastAlert(NamedTuple):
    run_id: int
    alert: Alert

    @property
    def key(self) -> tuple[str, str, float]:
        return self.alert.boot_id, self.alert.title, self.alert.started_at

    @property
    def place(self) -> Place:
        return Place(self.run_id, self.alert.boot_id, self.alert.started_at)

    @property
    def finding(self) -> Finding:
        alert = self.alert
        is_failure = alert.severity == "failure"
        return Finding(
            alert.title, alert.evidence, alert.remedy, "failure" if is_failure else "pressure"
        )


class FindingsScreen(RecordedListing[PastAlert]):
    HELP = (
        "Each finding that held for some seconds, and each breach of a limit of --slo, as "
        f"`stepdeck findings` lists them: the latest {ALERTS_READ} of every recording, or in a "
        "replay those of its run. An old one opens as a replay, which Esc leaves."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Go there", tooltip="Show that moment on the timeline"),
        Binding("a", "test_remedy", "Test", tooltip="Test a remedy on the traffic of that time"),
    ]

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        columns: list[ListColumn[PastAlert]] = [
            ListColumn("began", 14, _began, lambda past: past.alert.unix_time),
            ListColumn("lasted", 7, _lasted, _seconds, right=True),
            ListColumn(
                "finding", 29, lambda p: title_of(p.finding), lambda p: p.alert.title, grow=9
            ),
            ListColumn("evidence", 20, lambda past: (past.alert.evidence, "muted"), grow=44),
            ListColumn("run", 4, lambda p: str(p.run_id), lambda p: p.run_id, True, drop_order=1),
        ]
        self.table: ListTable[PastAlert] = ListTable(columns, lambda past: past.key)
        self._limits = Canvas(id="limits")
        self._detail = Canvas("Why", id="why", classes="panel")

    @property
    def scope(self) -> str:
        return WHOLE

    def body(self) -> ComposeResult:
        yield self._limits
        yield Container(self.table.add_class("panel"), self._detail, classes="split")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "test_remedy":
            return self.table.current is not None
        return action != "scope" and super().check_action(action, parameters)

    def read(
        self, history: History, source: Source, segments: Sequence[Segment], window: Window
    ) -> list[PastAlert]:
        if source.replay:
            run = StoredRun(
                history, on_server(str(source.replay.timeline.run.run_id), source.server)
            )
            return [PastAlert(run.run_id, alert) for alert in reversed(past_alerts(run).alerts)]
        found: dict[object, PastAlert] = {}
        for record in history.runs.list():  # the newest first; two may hold the same events
            if record.kind == "recording" and len(found) < ALERTS_READ:
                for alert in StoredRun(history, record.run_id).alerts():
                    if source.server is None or alert.server in (None, source.server):
                        found.setdefault((past := PastAlert(record.run_id, alert)).key, past)
        return sorted(found.values(), key=lambda past: -past.alert.unix_time)[:ALERTS_READ]

    def draw(self) -> None:
        self.read_if_due()
        self._limits.show_wrapped(([" ", each.words] for each in self.workspace.attainment), 3)
        rows = [
            past
            for past in self.found or ()
            if self.matches(past.alert.title, past.alert.evidence, past.alert.cause)
        ]
        scope = "this run" if self.source.replay else "every recording"
        self.table.retitle(self.titled(f"Findings and breaches · {scope}"))
        empty = "No finding has held for long, and no limit of --slo was broken."
        self.table.fill(rows, self.why_empty(empty))
        self._detail.show_wrapped(_explained(past) if (past := self.table.current) else [], 9)

    def action_open(self) -> None:
        if past := self.table.current:
            self.post_message(GoTo(past.place))

    def action_test_remedy(self) -> None:
        if past := self.table.current:
            self.post_message(TryChange(past.alert.remedy, past.finding, past.place))


def _began(past: PastAlert) -> Part:
    return (time.strftime("%m-%d %H:%M:%S", time.localtime(past.alert.unix_time)), "muted")


def _seconds(past: PastAlert) -> float:
    return (past.alert.ended_at or past.alert.seen_at) - past.alert.started_at


def _lasted(past: PastAlert) -> Part:
    return ("open", "bold") if past.alert.ended_at is None else rough_time(_seconds(past))


def _explained(past: PastAlert) -> list[Line]:
    alert, remedy = past.alert, past.finding.assignments
    began = f"{date_and_time(alert.unix_time)} in run {past.run_id}; it {how_long(alert)}"
    return labelled(
        {
            "seen": [alert.evidence],
            "cause": [alert.cause],
            "began": [began],
            "remedy": [(remedy, "accent")] if remedy else [],
        }
    )
