"""The stored runs."""

import math
import time
from pathlib import Path
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from console.screens.base import in_thread, say, saying_errors
from console.screens.listing import Listing
from console.screens.messages import Replay, WhatIf
from console.screens.prompt import PromptBar, split_words
from console.screens.report import ReportScreen
from console.session.jobs import Job
from console.session.workspace import Workspace
from console.widgets.bars import policy_words
from console.widgets.canvas import Canvas, hint
from console.widgets.table import ListColumn, ListTable
from engine_bridge.protocol.errors import BadInput, StepdeckError
from engine_bridge.support.display import milliseconds
from recipes.reports.content.listing import model_name, outcome, started, took_ms
from recipes.reports.render.lines import Line, Part, fitting, wrapped
from storage.db.records import Run

REFRESH_S = 3.0
_EXPORT_ADVICE = "Ends in .html, .md, .csv, .jsonl or .pftrace. Add --view to pick the rows."
_RESULT_STYLES = {
    "pass": "ok",
    "fail": "failure",
    "failed": "failure",
    "running": "accent",
    **dict.fromkeys(("inconclusive", "invalid", "interrupted"), "pressure"),
}


def _result(run: Run) -> Part:
    return (outcome(run), _RESULT_STYLES.get(outcome(run), ""))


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
            ListColumn(
                "started", 11, lambda r: (started(r), "muted"), lambda run: run.started_unix
            ),
            ListColumn("name", 17, lambda run: run.name, lambda run: run.name, grow=24),
            ListColumn(
                "label", 10, lambda run: (run.label or "", "accent"), lambda r: r.label, grow=20
            ),
            ListColumn("kind", 10, lambda run: run.kind, lambda run: run.kind, drop_order=2),
            ListColumn("model", 10, model_name, model_name, grow=16),
            ListColumn(
                "took", 7, lambda run: milliseconds(took_ms(run)), took_ms, True, drop_order=1
            ),
            ListColumn("result", 12, _result, outcome),
        ]
        self.table: ListTable[Run] = ListTable(columns, lambda run: run.run_id)
        self._about = Canvas(id="about", classes="panel")

    def body(self) -> ComposeResult:
        yield self.table.add_class("panel")
        yield self._about

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action in ("replay", "compare", "what_if", "label", "export"):
            return self.table.current is not None
        return super().check_action(action, parameters)

    def draw(self) -> None:
        if time.monotonic() - self._read_at > REFRESH_S:
            self._read_at = math.inf  # until this read ends
            self._read()
        rows = [
            run
            for run in self._runs or ()
            if self.matches(
                run.run_id, run.name, run.label, run.kind, model_name(run), outcome(run)
            )
        ]
        empty: Line = hint("Nothing is recorded yet. `5` opens the lab.")
        if self._problem:
            empty = [(f"✗ {self._problem}", "failure")]
        elif self._runs is None:
            empty = hint("Reading the history…")
        self.table.retitle(self.titled(f"Runs · {len(rows):,}"))
        self.table.fill(rows, self.no_match() or empty)
        self._describe(self.table.current)

    def _describe(self, run: Run | None) -> None:
        width = self._about.size.width or 78
        self._about.retitle(f"Run {run.run_id}: {run.name}" if run else "")
        lines: list[Line] = []
        if run:
            facts = (run.kind, milliseconds(took_ms(run)), run.model, run.device, run.url)
            lines.append(fitting(width, ([fact] for fact in facts if fact), " · "))
            lines.append(fitting(width, ([word] for word in policy_words(run.policy or {})), " · "))
            lines += wrapped([(run.note or "", "pressure")], width)
        self._about.show(lines)

    @work(exclusive=True, group="read")
    async def _read(self) -> None:
        try:
            self._runs, self._problem = await self.with_history(lambda h: h.runs.list()), ""
        except StepdeckError as error:
            self._runs, self._problem = [], str(error)
        self._read_at = time.monotonic()
        self.redraw()

    def _number(self, run: Run) -> Part:
        return (f"A {run.run_id}", "key") if run.run_id == self._baseline else str(run.run_id)

    @property
    def _chosen(self) -> Run:
        assert self.table.current
        return self.table.current

    def action_open(self) -> None:
        self.app.open_screen(ReportScreen(self.workspace, self._chosen.run_id))

    def action_replay(self) -> None:
        self.post_message(Replay(self._chosen.run_id))

    def action_what_if(self) -> None:
        self.post_message(WhatIf(self._chosen.run_id))

    def action_compare(self) -> None:
        baseline, chosen = self._baseline, self._chosen.run_id
        self._baseline = chosen if baseline is None else None
        if baseline is None:
            self.say(f"Run {chosen} is the baseline. Press c on the run to compare with it.")
        elif baseline != chosen:
            self.app.clear_notifications()
            self.app.open_screen(ReportScreen(self.workspace, (baseline, chosen)))
        self.redraw()

    @work
    async def action_label(self) -> None:
        run = self._chosen
        prompt = PromptBar(f"Label for run {run.run_id}", run.label or "", "Empty removes it.")
        if (label := await self.app.push_screen_wait(prompt)) is not None:
            with saying_errors(self.app):
                await self.with_history(lambda history: history.runs.label(run.run_id, label))
                self._read()

    @work
    async def action_export(self) -> None:
        run_id, settings = self._chosen.run_id, self.workspace.settings
        prompt = PromptBar("Export to", f"run-{run_id}.html", _EXPORT_ADVICE, _check_export)
        if answer := await self.app.push_screen_wait(prompt):
            self.say("Exporting…")
            words = split_words(answer)
            arguments = ["export", str(run_id), "--db", str(settings.db), "--output", *words]
            job = Job("console", arguments, settings)
            if await in_thread(job.wait):
                say(self.app, job.complaint, trouble=True)
            else:
                self.say(f"Wrote run {run_id} to {Path(words[0]).expanduser().absolute()}")


def _check_export(answer: str) -> str | None:
    if not (words := split_words(answer)):
        raise BadInput("name a file")
    try:
        return f"This replaces {words[0]}." if Path(words[0]).expanduser().exists() else None
    except (OSError, RuntimeError, ValueError) as error:
        raise BadInput(f"that cannot be a file's name: {error}") from None
