"""A run's report: its answer, verdicts, intervals, distributions and the explanation."""

import sys
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from rich.style import Style
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from console.screens.base import BACK, ConsoleScreen, in_thread
from console.screens.messages import EditPolicy, Replay, RunOn, TryChange
from console.session.workspace import Workspace
from console.widgets.canvas import to_strip
from console.widgets.report_pages import PageLayout, ReportPages, lay_out
from engine_bridge.protocol.errors import StepdeckError
from recipes.reports.document import Report
from recipes.reports.render.lines import wrapped
from recipes.results.tuning import Tuning
from storage.db.records import Range
from storage.history import History

if TYPE_CHECKING:
    from recipes.reports.content.runs import ActionableReport


class OneRequest(NamedTuple):
    request_id: str
    boot_id: str


class ReportScreen(ConsoleScreen):
    HELP = (
        "The answer rests on a few deciding metrics. One counts as better or worse only when its "
        "interval, widened for their number, clears zero. Where noise leaves the answer open, r "
        "adds repeats until it is settled. o opens every cell and metric."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        BACK,
        Binding("r", "run_on", "Run on", tooltip="Add repeats until the answer is settled"),
        Binding("u", "use", "Use it", tooltip="Put the tested change into the policy form"),
        Binding("a", "test", "Test", tooltip="Test the change in another way"),
        Binding("o", "open_all", "All sections"),
        Binding("p", "replay", "Replay"),
    ]

    def __init__(
        self, workspace: Workspace, about: int | tuple[int, int] | Tuning | OneRequest
    ) -> None:
        """`about` is a run's id, two ids to compare, what `tune` found, or a request."""
        super().__init__(workspace)
        self._about = about
        self._loaded: ActionableReport | None = None
        self._detail = False
        self._laid_out: object = None
        self._pages = ReportPages(classes="page")

    def body(self) -> ComposeResult:
        yield self._pages

    def on_mount(self) -> None:
        self._tell("Reading the run…", "muted")
        self.load()

    @work
    async def load(self) -> None:
        try:
            self._loaded = await self.with_history(self.read)
        except StepdeckError as error:
            self._loaded = self._laid_out = None
            self._tell(f"✗ {error}", "failure")
        self.redraw()

    def read(self, history: History) -> "ActionableReport":
        from recipes.reports.content.runs import ActionableReport, actionable_report  # slow
        from recipes.reports.content.story import story_report
        from storage.inspect.story import request_story

        if isinstance(about := self._about, OneRequest):
            boot = [Range(about.boot_id, 0, sys.maxsize)]
            story = request_story(history, about.request_id, spans=boot)
            return ActionableReport(story_report(story), None, {})
        return actionable_report(history, about)

    def _tell(self, text: str, style: str) -> None:
        width, console = self.app.size.width - 4, self.app.console
        lines = wrapped([(text, style)], width)
        self._pages.show(
            PageLayout([to_strip(line, width, Style(), console) for line in lines], [])
        )

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action not in ("run_on", "use", "test", "replay", "open_all"):
            return True
        if (loaded := self._loaded) is None:
            return False
        if action == "run_on":
            return bool(
                loaded.unsettled and not (loaded.unsettled.url and self.workspace.read_only)
            )
        if action == "use":
            return bool(loaded.change) and (
                self.workspace.can_switch or self.workspace.can_roll_out
            )
        if action == "test":
            return bool(loaded.change)
        if action == "replay":
            return loaded.run_id is not None
        return any(section.detail for section in loaded.report.sections)

    def draw(self) -> None:
        width = self._pages.size.width - 2
        wanted = (width, self.app.theme, self._detail, self._loaded)
        if self._loaded and width >= 20 and wanted != self._laid_out:
            self._laid_out = wanted
            self._lay_out(self._loaded.report, width)

    @work(exclusive=True, group="layout", description="layout")
    async def _lay_out(self, report: Report, width: int) -> None:
        console, detail = self.app.console, self._detail
        self._pages.show(await in_thread(lambda: lay_out(report, width, console, detail)))

    def action_open_all(self) -> None:
        self._detail = not self._detail
        self.redraw()

    def action_replay(self) -> None:
        if self._loaded and self._loaded.run_id is not None:
            self.post_message(Replay(self._loaded.run_id))

    def action_run_on(self) -> None:
        if self._loaded and self._loaded.unsettled:
            self.post_message(RunOn(self._loaded.unsettled))

    def action_test(self) -> None:
        if self._loaded:
            self.post_message(TryChange(self._loaded.change))

    def action_use(self) -> None:
        if self._loaded:
            self.post_message(EditPolicy(self._loaded.change))
