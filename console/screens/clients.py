"""Who causes stalls and queues and who suffers them, by the `user` of their requests."""

from collections.abc import Sequence
from operator import attrgetter
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from console.screens.messages import FindRequests
from console.screens.recorded import RecordedListing, Window
from console.session.workspace import Source, Workspace
from console.widgets.canvas import Canvas
from console.widgets.table import ListColumn, ListTable
from engine_bridge.support.display import milliseconds, number
from recipes.judge.clients import Client
from recipes.monitor.places import range_in
from recipes.monitor.timeline import Segment
from recipes.reports.content.clients import BLAMED, COUNTED, clients_summary
from recipes.reports.render.lines import Part
from storage.history import History


class ClientsScreen(RecordedListing[Client]):
    HELP = (
        "Load and latency for each `user` that requests name, read from the history as `stepdeck "
        "clients` reads them. `caused` is the time for which their prompts held decodes up, and "
        f"`suffered` that for which their own decodes were held up. {COUNTED} `q caused` and "
        f"`q waited` are the same for time in the queue. {BLAMED}"
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Requests", tooltip="This user's latest requests"),
        Binding("c", "cache", "Cache", tooltip="Prefix-cache hits, and why it missed"),
    ]

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        columns: list[ListColumn[Client]] = [
            ListColumn("user", 12, lambda c: c.name, lambda c: c.name, grow=28, is_name=True),
            _counted("requests", "requests"),
            _counted("prompt", "prompt_tokens", drop_order=1),
            _counted("output", "output_tokens", drop_order=2),
            _timed("caused", "stall_caused_ms", style="prefill"),
            _timed("suffered", "stall_suffered_ms", style="stall"),
            _timed("q caused", "queue_caused_ms", style="prefill"),
            _timed("q waited", "queue_suffered_ms", style="stall"),
            _timed("TTFT p50", "ttft_p50_ms", drop_order=4),
            _timed("TTFT p99", "ttft_p99_ms"),
            _timed("TPOT p50", "tpot_p50_ms", drop_order=6),
            _timed("TPOT p99", "tpot_p99_ms", drop_order=2),
            _timed("E2E p99", "e2e_p99_ms", drop_order=5),
            _counted("failed", "failed", drop_order=3),
        ]
        self.table: ListTable[Client] = ListTable(columns, lambda client: (client.user,))
        self._summary = Canvas("In short", id="about", classes="panel")

    def body(self) -> ComposeResult:
        yield self.findings
        yield self.table.add_class("panel")
        yield self._summary

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "open" and self.source.fleet:  # only a server has a list of requests
            return False
        return super().check_action(action, parameters)

    def read(
        self, history: History, source: Source, segments: Sequence[Segment], window: Window
    ) -> list[Client]:
        run = range_in(history, segments, window)
        return run.clients() if run and run.timed_ranges else []

    def draw(self) -> None:
        self.read_if_due()
        self.findings.display = self.source.fleet is None
        self.findings.draw(self.workspace)
        whose = " of every server" if self.source.fleet else ""
        self.table.retitle(self.titled(f"Clients{whose} · {self.scope}"))
        empty = self.why_empty("No request is stored for this window. `w` changes it.")
        rows = [client for client in self.found or () if self.matches(client.name)]
        self.table.fill(rows, self.not_reported("requests") if self.source.state.sampled else empty)
        self._summary.show_wrapped([[clients_summary(self.found).text]] if self.found else [])

    def action_open(self) -> None:
        if client := self.table.current:
            self.post_message(FindRequests(client.name))


def _counted(title: str, field: str, drop_order: int = 0) -> ListColumn[Client]:
    value = attrgetter(field)
    width = max(len(title), 6) + 1
    return ListColumn(
        title, width, lambda c: number(value(c)), value, right=True, drop_order=drop_order
    )


def _timed(title: str, field: str, drop_order: int = 0, style: str = "") -> ListColumn[Client]:
    value = attrgetter(field)

    def cell(client: Client) -> Part:
        return (milliseconds(value(client)), style)

    return ListColumn(title, 9, cell, value, right=True, drop_order=drop_order)
