"""Prefix-cache hits and misses by tenant, beside the hit rate over time and by pool size."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from console.screens.base import BACK
from console.screens.messages import FindRequests
from console.screens.recorded import RecordedListing, Window
from console.session.workspace import Source, Workspace
from console.widgets.canvas import Canvas
from console.widgets.table import ListColumn, ListTable
from engine_bridge.support.display import NO_USER, number, whole_percent
from recipes.kinds.cache import cache_analysis
from recipes.monitor.places import range_in
from recipes.monitor.timeline import Segment
from recipes.reports.content.cache import CAUSES, cache_summary, curve_plot, time_plot
from recipes.reports.render.lines import Line, side_by_side
from recipes.reports.render.palette import TONE_COLOURS
from recipes.reports.render.text_charts import chart_lines
from recipes.results.cache import CacheAnalysis, MissCause, TenantUse
from storage.history import History

_DROP_ORDER: dict[MissCause, int] = {"caching_off": 4, "unusable": 3}


class CacheScreen(RecordedListing[CacheAnalysis]):
    HELP = (
        "The prefix cache, read from the history as `stepdeck cache` reads it. Each figure is a "
        "share of the tenant's prompt tokens. "
        + " ".join(f"`{title}`: {meaning}." for title, meaning in CAUSES.values())
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        BACK,
        Binding("enter", "open", "Requests", tooltip="This user's latest requests"),
    ]

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        columns: list[ListColumn[TenantUse]] = [
            ListColumn("user", 12, _name, _name, grow=28, is_name=True),
            ListColumn(
                "prompt",
                7,
                lambda t: number(t.prompt_tokens),
                lambda t: t.prompt_tokens,
                right=True,
            ),
            ListColumn(
                "hits", 5, lambda t: whole_percent(t.hit_rate), lambda t: t.hit_rate, right=True
            ),
            *map(_missed, CAUSES),
        ]
        self.table: ListTable[TenantUse] = ListTable(columns, lambda tenant: (tenant.user,))
        self._summary = Canvas("In short", classes="panel")
        self._charts = Canvas(classes="panel")

    def body(self) -> ComposeResult:
        yield self._summary
        yield self.table.add_class("panel")
        yield self._charts

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "cache" or (action == "open" and self.source.fleet):
            return False
        return super().check_action(action, parameters)

    def read(
        self, history: History, source: Source, segments: Sequence[Segment], window: Window
    ) -> list[CacheAnalysis]:
        run = range_in(history, segments, window)
        return [cache_analysis(run)] if run and run.timed_ranges else []

    def draw(self) -> None:
        self.read_if_due()
        found = self.found[0] if self.found else CacheAnalysis()
        self.table.retitle(self.titled(f"Prefix cache · {self.scope}"))
        empty = self.why_empty("No request is stored for this window. `w` changes it.")
        rows = [tenant for tenant in found.tenants if self.matches(_name(tenant))]
        self.table.fill(rows, self.not_reported("requests") if self.source.state.sampled else empty)
        told = cache_summary(found) if self.found else ()
        self._summary.show_wrapped([(each.text, TONE_COLOURS[each.tone])] for each in told)
        self._summary.display = bool(self.found)
        self._charts.show(charts := self._chart_lines(found))
        self._charts.display = bool(charts)

    def _chart_lines(self, found: CacheAnalysis) -> list[Line]:
        rows = max(3, self.app.size.height // 4 - 2)
        plots = [*time_plot(found, rows), *curve_plot(found, rows)]
        width = (self.app.size.width - 2) // max(1, len(plots))
        blocks = [chart_lines(plot, width - 2) for plot in plots]
        return side_by_side(blocks, width) if blocks else []

    def action_open(self) -> None:
        if tenant := self.table.current:
            self.post_message(FindRequests(_name(tenant)))


def _name(tenant: TenantUse) -> str:
    return tenant.user or NO_USER


def _missed(cause: MissCause) -> ListColumn[TenantUse]:
    title, rate = CAUSES[cause][0], partial(TenantUse.miss_rate, cause=cause)
    return ListColumn(
        *(title, max(len(title), 4) + 1, lambda tenant: whole_percent(rate(tenant)), rate),
        right=True,
        drop_order=_DROP_ORDER.get(cause, 0),
    )
