"""The stall inspector: the longest token gaps, whose prompt filled each, and why it was let in."""

import math
import time
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container

from console.screens.listing import Listing
from console.screens.requests import RequestScreen
from console.screens.watching import WatchingScreen
from console.session.workspace import Workspace
from console.widgets.canvas import Canvas, hint
from console.widgets.table import ListColumn, ListTable
from engine_bridge.protocol.errors import StepdeckError
from engine_bridge.protocol.reasons import meaning
from engine_bridge.support.display import milliseconds
from recipes.monitor.gap_groups import GapGroup, gap_groups
from recipes.reports.render.lines import Line, Part

RECENT_S = 300
REFRESH_S = 5.0
_SCOPES = _LATELY, _WHOLE, _IN_VIEW = ("last 5 min", "whole run", "in view on the timeline")
_CAUSES = {
    "prompt": ("prompt", "stall"),
    "retraction": ("retraction", "failure"),
    "between_steps": ("no step", "pressure"),
    "grammar": ("grammar", "pressure"),
    "decode": ("decode", "muted"),
}
_NAMES_SHOWN = 12


class StallsScreen(WatchingScreen, Listing):
    HELP = (
        "The longest waits for a token, read from the history as `stepdeck stalls` reads them. "
        "The gaps that one prompt caused share a row: the worst is shown, and × counts those "
        "that are among the longest."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Go there", tooltip="Show that moment on the timeline"),
        Binding("p", "request('prompt')", "Prompt", tooltip="The waterfall of the prompt"),
        Binding("v", "request('delayed')", "Delayed", tooltip="That of a request it delayed"),
        Binding("w", "scope", "Window", tooltip="Lately, the whole run, or what is in view"),
    ]

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._scope = 0
        self._groups: list[GapGroup] | None = None
        self._problem = ""
        self._asked: tuple[object, float] = (None, 0.0)  # for what, and when
        self._searching = False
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
                lambda g: (_in_brief(g.prompt_names), "prefill"),
                grow=14,
                is_name=True,
            ),
            self._count("tokens", "prefill_tokens"),
            self._count("delayed", "delayed_count"),
            self._count("budget", "prefill_budget", spare=1),
            ListColumn("reason", 14, lambda g: g.worst.reason.replace("_", " ") or "-", grow=4),
            self._count("replica", "replica", spare=2),
        ]
        self.table: ListTable[GapGroup] = ListTable(columns, lambda group: group.key)

    def _count(self, title: str, field: str, spare: int = 0) -> ListColumn[GapGroup]:
        def value(group: GapGroup) -> int | None:
            return self.source.state.measured(field, int(getattr(group.worst, field)))

        def cell(group: GapGroup) -> str:
            return "-" if (count := value(group)) is None else f"{count:,}"

        return ListColumn(title, 7, cell, value, right=True, spare=spare)

    @property
    def _scope_name(self) -> str:
        scopes = _SCOPES[1:] if self.source.replay else _SCOPES
        return scopes[self._scope % len(scopes)]

    def body(self) -> ComposeResult:
        yield self.findings
        yield Container(self.table.add_class("panel"), self._detail, classes="split")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "request":
            return self.table.current is not None
        return super().check_action(action, parameters)

    def draw(self) -> None:
        self._search_if_due()
        self.findings.draw(self.workspace)
        replica = self.source.view.replica
        rows = [
            group
            for group in self._groups or ()
            if replica in (None, group.worst.replica)
            and self.matches(group.worst.cause, group.worst.reason, *group.names.values())
        ]
        whose = "" if replica is None else f" on replica {replica}"
        self.table.retitle(self.titled(f"Longest token gaps{whose} · {self._scope_name}"))
        self.table.fill(rows, self.no_match() or self._why_empty())
        group = self.table.current
        self._detail.show_wrapped(self._explained(group) if group else [], 9)

    def _why_empty(self) -> Line:
        if self.source.state.sampled:
            return self.not_reported("steps")
        if self._problem:
            return [(f"✗ {self._problem}", "failure")]
        if self._groups is None:
            return hint("Reading the history…")
        return hint("No token gap is stored for this window. `w` changes it.")

    def _search_if_due(self) -> None:
        source, scope = self.source, self._scope_name
        now, view = source.state.now, source.view
        question = (id(source), scope, scope == _IN_VIEW and (view.zoom, view.cursor))
        settled = source.paused or (source.replay and scope == _WHOLE)
        wait = REFRESH_S if self._groups else 1.0
        due = not settled and time.monotonic() - self._asked[1] > wait
        if self._searching or (question == self._asked[0] and not due):
            return
        end = (view.last_column(now) + 1) * view.column_s
        window = {_LATELY: (now - RECENT_S, math.inf), _IN_VIEW: (end - view.span_s, end)}.get(
            scope
        )
        self._searching = True
        self._search(question, window)

    @work
    async def _search(self, question: object, window: tuple[float, float] | None) -> None:
        segments = self.source.feed.segments
        try:
            self._groups = await self.with_history(lambda h: gap_groups(h, segments(h), window))
            self._problem = ""
        except StepdeckError as error:
            self._groups, self._problem = [], str(error)
        self._asked, self._searching = (question, time.monotonic()), False
        self.redraw()

    def _explained(self, group: GapGroup) -> list[Line]:
        gap = group.worst
        prompts = [
            f"{name}, tokens {span.start:,} to {span.start + span.tokens:,}"
            for span, name in zip(gap.prompts, group.prompt_names, strict=True)
        ]
        names = [group.names[name] for name in gap.delayed[:_NAMES_SHOWN]]
        rest = gap.delayed_count - len(names)
        delayed = ", ".join(names + [f"{rest} {'more' if names else 'requests'}"] * (rest > 0))
        carried = f"{gap.prefill_tokens:,} prompt tokens"
        filled = carried if gap.cause == "prompt" else gap.filled_by
        budget: list[Part] = [f"{gap.prefill_budget:,} tok: ", (meaning(gap.reason), "accent")]
        step = f"{gap.step:,} of replica {gap.replica}, {milliseconds(gap.step_ms)}"
        version = f", policy version {gap.policy_version}"
        facts: dict[str, list[Part]] = {
            "gap": [(milliseconds(gap.gap_ms), "bold stall"), f" filled by {filled}"],
            "prompt": [("; ".join(prompts), "prefill")] if prompts else [],
            "passed": [(gap.passed_name, "prefill")] if gap.passed_name else [],
            "budget": budget if gap.reason else [],
            "delayed": [(delayed, "decode")],
            "step": [step, version if self.source.state.reports("policy_version") else ""],
        }
        return [[(name.ljust(9), "muted"), *parts] for name, parts in facts.items() if parts]

    def action_scope(self) -> None:
        self._scope, self._groups = self._scope + 1, None
        self.redraw()

    def action_open(self) -> None:
        if group := self.table.current:
            self.go_to(group.time)
            self.app.action_tab("live", to_top=True)

    def action_request(self, role: str) -> None:
        if (group := self.table.current) is None:
            return
        gap = group.worst
        ids = [span.request_id for span in gap.prompts] if role == "prompt" else gap.delayed
        if request := next(filter(None, map(self.source.state.requests.find, ids)), None):
            self.app.open_screen(RequestScreen(self.workspace, request))
        elif not ids:
            self.say(f"No {role} request is known for this gap.")
        elif self.source.replay:
            self.say("Go there first, with enter: that request lies elsewhere in the run.")
        else:
            self.say("That request is no longer held here; replay the recording from History.")


def _in_brief(names: list[str]) -> str:
    return names[0] + f" +{len(names) - 1}" * (len(names) > 1) if names else "-"
