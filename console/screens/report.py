"""A run's report: verdicts, intervals, distributions and the explanation."""

from typing import TYPE_CHECKING, ClassVar

from rich.style import Style
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from console.screens.base import BACK, ConsoleScreen
from console.screens.messages import EditPolicy, Replay
from console.session.workspace import Workspace
from console.widgets.canvas import to_strip, wrapped
from console.widgets.report_pages import PageLayout, ReportPages, lay_out
from engine_bridge.protocol.errors import StepdeckError
from recipes.results.tuning import Tuning

if TYPE_CHECKING:
    from recipes.reports.content.runs import ActionableReport

Subject = int | tuple[int, int] | Tuning  # a run, two runs to compare, or what `tune` found


class ReportScreen(ConsoleScreen):
    HELP = (
        "A change counts as better or worse only when its 95% interval clears zero. With many "
        "cells, those that did not pass are opened; o opens the rest."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        BACK,
        Binding("u", "use", "Use it", tooltip="Put the tested change into the policy form"),
        Binding("p", "replay", "Replay"),
        Binding("o", "open_all", "All sections"),
    ]

    def __init__(self, workspace: Workspace, subject: Subject) -> None:
        super().__init__(workspace)
        self._subject = subject
        self._reading: ActionableReport | None = None
        self._detail = False
        self._laid_out: object = None
        self._pages = ReportPages(classes="page")

    def body(self) -> ComposeResult:
        yield self._pages

    def on_mount(self) -> None:
        def loaded(reading: "ActionableReport") -> None:
            self._reading = reading

        def failed(error: StepdeckError) -> None:
            self._tell(f"✗ {error}", "failure")

        self._tell("Reading the run…", "muted")
        self.in_background(self._read, loaded, failed)

    def _read(self) -> "ActionableReport":
        from recipes.reports.content import runs

        with self.workspace.history() as history:
            return runs.actionable_report(history, self._subject)

    def _tell(self, text: str, style: str) -> None:
        width, console = self.app.size.width - 4, self.app.console
        lines = wrapped([(text, style)], width)
        self._pages.show(
            PageLayout([to_strip(line, width, Style(), console) for line in lines], [])
        )

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action not in ("use", "replay", "open_all"):
            return True
        if (reading := self._reading) is None:
            return False
        if action == "use":
            return bool(reading.change) and self.workspace.can_switch
        if action == "replay":
            return reading.run_id is not None
        return any(section.detail for section in reading.report.sections)

    def draw(self) -> None:
        width, console, detail = self._pages.size.width - 2, self.app.console, self._detail
        wanted = (width, self.app.theme, detail)
        if (reading := self._reading) is None or width < 20 or wanted == self._laid_out:
            return
        self._laid_out = wanted

        def show(layout: PageLayout) -> None:
            if wanted == self._laid_out:
                self._pages.show(layout)

        self.in_background(lambda: lay_out(reading.report, width, console, detail), show)

    def action_open_all(self) -> None:
        self._detail = not self._detail
        self.redraw()

    def action_replay(self) -> None:
        if self._reading and self._reading.run_id is not None:
            self.post_message(Replay(self._reading.run_id))

    def action_use(self) -> None:
        if self._reading:
            self.post_message(EditPolicy(self._reading.change))
