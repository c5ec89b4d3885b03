"""The stall inspector: the longest token gaps, whose prompt filled each, and why it was let in."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container

from console.screens.base import saying_errors
from console.screens.messages import GoTo
from console.screens.recorded import RecordedListing, Window
from console.screens.report import OneRequest, ReportScreen
from console.screens.requests import RequestScreen
from console.session.workspace import Source, Workspace
from console.widgets.canvas import Canvas, labelled
from console.widgets.table import ListColumn, ListTable
from engine_bridge.protocol.reasons import meaning
from engine_bridge.support.display import milliseconds
from recipes.monitor.findings import Finding
from recipes.monitor.gap_groups import GapGroup, gap_groups, gap_remedy
from recipes.monitor.places import place_at
from recipes.monitor.timeline import Segment
from recipes.reports.render.lines import Line, Part
from storage.history import History

_CAUSES = {
    "prompt": ("prompt", "stall"),
    "retraction": ("preemption", "failure"),
    "between_steps": ("no step", "pressure"),
    "grammar": ("grammar", "pressure"),
    "decode": ("decode", "muted"),
}
_NAMES_SHOWN = 12


class StallsScreen(RecordedListing[GapGroup]):
    HELP = (
        "The longest waits for a token, read from the history as `stepdeck stalls` reads them. "
        "The gaps that one prompt caused share a row: the worst is shown, and × counts those "
        "that are among the longest."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Go there", tooltip="Show that moment on the timeline"),
        Binding("p", "request('prompt')", "Prompt", tooltip="The waterfall of the prompt"),
        Binding("v", "request('delayed')", "Delayed", tooltip="That of a request it delayed"),
    ]

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._detail = Canvas("Why", id="why", classes="panel")
        columns: list[ListColumn[GapGroup]] = [
            ListColumn(
                "gap", 8, lambda g: milliseconds(g.worst.gap_ms), lambda g: g.worst.gap_ms, True
            ),
            ListColumn("×", 3, lambda g: (str(g.count), "muted"), lambda g: g.count, True),
            ListColumn(
                "at", 8, lambda g: (self.source.clock(g.time), "muted"), lambda g: g.time, True
            ),
            ListColumn("cause", 10, lambda g: _CAUSES[g.worst.cause], lambda g: g.worst.cause),
            ListColumn(
                "prompt",
                11,
                lambda g: (_in_brief([name for _, name in g.worst.by_size]), "prefill"),
                grow=14,
                is_name=True,
            ),
            self._count("tokens", "prefill_tokens"),
            self._count("delayed", "delayed_count"),
            self._count("budget", "prefill_budget", drop_order=1),
            ListColumn("reason", 14, lambda g: g.worst.reason.replace("_", " ") or "-", grow=4),
            self._count("replica", "replica", drop_order=2),
        ]
        self.table: ListTable[GapGroup] = ListTable(columns, lambda group: group.key)

    def _count(self, title: str, field: str, drop_order: int = 0) -> ListColumn[GapGroup]:
        def value(group: GapGroup) -> int | None:
            return self.source.state.measured(field, int(getattr(group.worst, field)))

        def cell(group: GapGroup) -> str:
            return "-" if (count := value(group)) is None else f"{count:,}"

        return ListColumn(title, 7, cell, value, right=True, drop_order=drop_order)

    def body(self) -> ComposeResult:
        yield self.findings
        yield Container(self.table.add_class("panel"), self._detail, classes="split")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "request":
            return self.table.current is not None
        return super().check_action(action, parameters)

    def read(
        self, history: History, source: Source, segments: Sequence[Segment], window: Window
    ) -> list[GapGroup]:
        return gap_groups(history, segments, window)

    def draw(self) -> None:
        self.read_if_due()
        replica = self.source.view.replica
        rows = [
            group
            for group in self.found or ()
            if replica in (None, (gap := group.worst).replica)
            and self.matches(gap.cause, gap.reason, *gap.prompt_names, *gap.delayed_names)
        ]
        whose = "" if replica is None else f" on replica {replica}"
        self.table.retitle(self.titled(f"Longest token gaps{whose} · {self.scope}"))
        empty = self.why_empty("No token gap is stored for this window. `w` changes it.")
        self.table.fill(rows, self.not_reported("steps") if self.source.state.sampled else empty)
        group = self.table.current
        self.findings.draw(self.workspace, self._as_finding(group) if group else None)
        self._detail.show_wrapped(self._explained(group) if group else [], 9)

    def _as_finding(self, group: GapGroup) -> Finding:
        gap = group.worst
        title = f"{'Stall' if gap.cause == 'prompt' else 'Gap'} at {self.source.clock(group.time)}"
        return Finding(title, f"{milliseconds(gap.gap_ms)}, filled by {gap.filled_by}")

    def _explained(self, group: GapGroup) -> list[Line]:
        gap = group.worst
        prompts = [
            f"{name}, tokens {span.start:,} to {span.start + span.tokens:,}"
            for span, name in gap.by_size
        ]
        names = gap.delayed_names[:_NAMES_SHOWN]
        rest = gap.delayed_count - len(names)
        delayed = ", ".join(
            names + ([f"{rest} {'more' if names else 'requests'}"] if rest > 0 else [])
        )
        carried = f"{gap.prefill_tokens:,} prompt tokens"
        if gap.launch_ms:
            carried += f" of the next step, whose launch took {milliseconds(gap.launch_ms)} of it"
        filled = carried + gap.recomputation if gap.cause == "prompt" else gap.filled_by
        budget: list[Part] = [f"{gap.prefill_budget:,} tok: ", (meaning(gap.reason), "accent")]
        step = f"{gap.step:,} of replica {gap.replica}, {milliseconds(gap.step_ms)}"
        version = f", policy version {gap.policy_version}"
        facts: dict[str, Line] = {
            "gap": [(milliseconds(gap.gap_ms), "bold stall"), f" filled by {filled}"],
            "prompt": [("; ".join(prompts), "prefill")] if prompts else [],
            "passed": [(gap.passed_name, "prefill")] if gap.passed_name else [],
            "budget": budget if gap.reason else [],
            "delayed": [(delayed, "decode")],
            "step": [step, version if self.source.state.reports("policy_version") else ""],
        }
        return labelled(facts)

    def action_test_remedy(self) -> None:
        if group := self.table.current:
            remedy = partial(gap_remedy, gap=group.worst, limits=self.workspace.limits)
            self.offer_test(self._as_finding(group), group.middle, remedy)
        else:
            super().action_test_remedy()

    @work
    async def action_open(self) -> None:
        if group := self.table.current:
            with saying_errors(self.app):
                segments = await self.with_history(self.source.feed.segments)
                self.post_message(GoTo(place_at(segments, group.middle)))

    def action_request(self, role: str) -> None:
        if (group := self.table.current) is None:
            return
        gap = group.worst
        ids = [span.request_id for span, _ in gap.by_size] if role == "prompt" else gap.delayed
        if request := next(filter(None, map(self.source.state.requests.find, ids)), None):
            self.app.open_screen(RequestScreen(self.workspace, request))
        elif ids:
            self.app.open_screen(ReportScreen(self.workspace, OneRequest(ids[0], gap.boot_id)))
        else:
            self.say(f"No {role} request is known for this gap.")


def _in_brief(names: list[str]) -> str:
    return names[0] + (f" +{len(names) - 1}" if len(names) > 1 else "") if names else "-"
