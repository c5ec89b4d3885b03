"""The stored runs."""

import time
from pathlib import Path
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from console.screens.listing import Listing
from console.screens.messages import Replay, WhatIf
from console.screens.prompt import PromptBar, split_words
from console.screens.report import ReportScreen
from console.session.jobs import Job
from console.session.workspace import Workspace
from console.widgets.canvas import Canvas, Line, Part, fitting, hint, wrapped
from console.widgets.frame import policy_words
from console.widgets.table import ListColumn, ListTable
from engine_bridge.protocol.errors import BadInput, StepdeckError
from engine_bridge.support.display import milliseconds
from storage.db.records import Run

REFRESH_S = 3.0
_RESULT_STYLES = {
    "pass": "ok",
    "fail": "failure",
    "failed": "failure",
    "running": "accent",
    **dict.fromkeys(("inconclusive", "invalid", "interrupted"), "pressure"),
}


def _result(run: Run) -> str:
    return (run.state == "finished" and run.verdict) or run.state


def _model(run: Run) -> str:
    return "simulated" if run.simulated else (run.model or "-").rstrip("/").rpartition("/")[2]


def _took_ms(run: Run) -> float:
    return ((run.ended_unix or time.time()) - run.started_unix) * 1000


def _started(run: Run) -> Part:
    return (time.strftime("%m-%d %H:%M", time.localtime(run.started_unix)), "muted")


class HistoryScreen(Listing):
    HELP = (
        "Recipes, recordings and imports, the newest first. To compare, press c on the baseline "
        "and then on the other run. A labelled run is safe from pruning by age."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Report"),
        Binding("p", "replay", "Replay"),
        Binding("c", "compare", "Compare"),
        Binding("w", "what_if", "What if", tooltip="Search for a better policy for its traffic"),
        Binding("l", "label", "Label"),
        Binding("e", "export", "Export"),
        Binding("s", "sort", "Sort by the next column", show=False),
    ]

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._runs: list[Run] | None = None
        self._problem = ""
        self._read_at = 0.0
        self._baseline: int | None = None
        columns: list[ListColumn[Run]] = [
            ListColumn("run", 5, self._number, lambda run: run.run_id, right=True),
            ListColumn("started", 11, _started, lambda run: run.started_unix),
            ListColumn("name", 17, lambda run: run.name, lambda run: run.name, grow=24),
            ListColumn(
                "label", 10, lambda run: (run.label or "", "accent"), lambda r: r.label, grow=20
            ),
            ListColumn("kind", 9, lambda run: run.kind, lambda run: run.kind, spare=2),
            ListColumn("model", 10, _model, _model, grow=16),
            ListColumn("took", 7, lambda run: milliseconds(_took_ms(run)), _took_ms, True, spare=1),
            ListColumn(
                "result", 12, lambda r: (_result(r), _RESULT_STYLES.get(_result(r), "")), _result
            ),
        ]
        self._table = ListTable(columns, lambda run: run.run_id)
        self._about = Canvas(id="about", classes="panel")

    @property
    def table(self) -> ListTable[Run]:
        return self._table

    def body(self) -> ComposeResult:
        yield self._table.add_class("panel")
        yield self._about

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action in ("replay", "compare", "what_if", "label", "export"):
            return self._table.current is not None
        return super().check_action(action, parameters)

    def draw(self) -> None:
        if time.monotonic() - self._read_at > REFRESH_S:
            self._read()
        rows = [
            run
            for run in self._runs or ()
            if self.matches(run.run_id, run.name, run.label, run.kind, _model(run), _result(run))
        ]
        empty: Line = hint("Nothing is recorded yet. `5` opens the lab.")
        if self._problem:
            empty = [(f"✗ {self._problem}", "failure")]
        elif self._runs is None:
            empty = hint("Reading the history…")
        self._table.retitle(self.titled(f"Runs · {len(rows):,}"))
        self._table.fill(rows, self.no_match() or empty)
        self._describe(self._table.current)

    def _describe(self, run: Run | None) -> None:
        width = self._about.size.width or 78
        self._about.retitle(f"Run {run.run_id}: {run.name}" if run else "")
        lines: list[Line] = []
        if run:
            facts = (run.kind, milliseconds(_took_ms(run)), run.model, run.device, run.url)
            lines.append(fitting(width, ([fact] for fact in facts if fact), " · "))
            lines.append(fitting(width, ([word] for word in policy_words(run.policy or {})), " · "))
            lines += wrapped([(run.note or "", "pressure")], width)
        self._about.show(lines)

    def _read(self) -> None:
        def read() -> list[Run]:
            with self.workspace.history() as history:
                return history.runs.list()

        def listed(runs: list[Run], problem: str = "") -> None:
            self._runs, self._problem = runs, problem

        self._read_at = time.monotonic()
        self.in_background(read, listed, lambda error: listed([], str(error)))

    def _number(self, run: Run) -> Part:
        return (f"A {run.run_id}", "key") if run.run_id == self._baseline else str(run.run_id)

    @property
    def _run(self) -> Run:
        assert self._table.current
        return self._table.current

    def action_open(self) -> None:
        self.app.push_screen(ReportScreen(self.workspace, self._run.run_id))

    def action_replay(self) -> None:
        self.post_message(Replay(self._run.run_id))

    def action_what_if(self) -> None:
        self.post_message(WhatIf(self._run.run_id))

    def action_compare(self) -> None:
        baseline, chosen = self._baseline, self._run.run_id
        self._baseline = chosen if baseline is None else None
        if baseline is None:
            self.say(f"Run {chosen} is the baseline. Press c on the run to compare with it.")
        elif baseline != chosen:
            self.app.clear_notifications()
            self.app.push_screen(ReportScreen(self.workspace, (baseline, chosen)))
        self.redraw()

    def action_label(self) -> None:
        run = self._run

        def store(label: str) -> None:
            with self.workspace.history() as history:
                history.runs.label(run.run_id, label)

        def answered(label: str | None) -> None:
            if label is not None:
                self.in_background(lambda: store(label), lambda _: self._read())

        prompt = PromptBar(f"Label for run {run.run_id}", run.label or "", "Empty removes it.")
        self.app.push_screen(prompt, answered)

    def action_export(self) -> None:
        run_id, settings = self._run.run_id, self.workspace.settings
        advice = "Ends in .html, .md, .csv, .jsonl or .pftrace. Add --view to pick the rows."

        def check(answer: str) -> str:
            if not (words := split_words(answer)):
                raise BadInput("name a file")
            return f"This replaces {words[0]}." if _exists(words[0]) else advice

        def export(words: list[str]) -> str:
            arguments = ["export", str(run_id), "--db", str(settings.db), "--output", *words]
            job = Job("console", arguments, settings)
            if job.wait():
                raise StepdeckError(job.complaint)
            return f"Wrote run {run_id} to {Path(words[0]).expanduser().absolute()}"

        def answered(answer: str | None) -> None:
            if answer:
                self.say("Exporting…")
                self.in_background(lambda: export(split_words(answer)), self.say)

        self.app.push_screen(PromptBar("Export to", f"run-{run_id}.html", advice, check), answered)


def _exists(name: str) -> bool:
    try:
        return Path(name).expanduser().exists()
    except (OSError, RuntimeError, ValueError) as error:
        raise BadInput(f"that cannot be a file's name: {error}") from None
