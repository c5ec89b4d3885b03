"""The stall inspector: the longest token gaps, whose prompt filled each, and why it was let in."""

import math
import time
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container

from console.screens.listing import Listing
from console.screens.requests import RequestScreen
from console.screens.watching import WatchingScreen
from console.session.workspace import Workspace
from console.widgets.canvas import Canvas, Line, Part, hint, wrapped
from console.widgets.table import ListColumn, ListTable
from engine_bridge.protocol.errors import StepdeckError
from engine_bridge.protocol.reasons import meaning
from engine_bridge.support.display import milliseconds
from recipes.monitor.gap_groups import GapGroup, gap_groups

RECENT_S = 300
REFRESH_S = 5.0
_SCOPES = _LATELY, _WHOLE, _IN_VIEW = ("last 5 min", "whole run", "in view on the timeline")
_CAUSES = {
    "prompt": ("prompt", "stall"),
    "retraction": ("retraction", "failure"),
    "between_steps": ("no step", "pressure"),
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
        self._episodes: list[GapGroup] | None = None
        self._problem = ""
        self._asked: tuple[object, float] = (None, 0.0)  # for what, and when
        self._searching = False
        self._detail = Canvas("Why", id="why", classes="panel")
        columns: list[ListColumn[GapGroup]] = [
            ListColumn(
                "gap", 8, lambda e: milliseconds(e.worst.gap_ms), lambda e: e.worst.gap_ms, True
            ),
            ListColumn("×", 3, lambda e: (str(e.count), "muted"), lambda e: e.count, True),
            ListColumn(
                "at", 8, lambda e: (self.deck.clock(e.time), "muted"), lambda e: e.time, True
            ),
            ListColumn("cause", 10, lambda e: _CAUSES[e.worst.cause], lambda e: e.worst.cause),
            ListColumn(
                "prompt",
                11,
                lambda e: (_in_brief(e.prompt_names), "prefill"),
                grow=14,
                is_name=True,
            ),
            self._count("tokens", "prefill_tokens"),
            self._count("delayed", "delayed_count"),
            self._count("budget", "prefill_budget", spare=1),
            ListColumn("reason", 14, lambda e: e.worst.reason.replace("_", " ") or "-", grow=4),
            self._count("replica", "replica", spare=2),
        ]
        self._table = ListTable(columns, lambda episode: episode.key)

    @staticmethod
    def _count(title: str, field: str, spare: int = 0) -> ListColumn[GapGroup]:
        def value(episode: GapGroup) -> int:
            return int(getattr(episode.worst, field))

        return ListColumn(title, 7, lambda e: f"{value(e):,}", value, right=True, spare=spare)

    @property
    def table(self) -> ListTable[GapGroup]:
        return self._table

    @property
    def _scope_name(self) -> str:
        scopes = _SCOPES[1:] if self.deck.replay else _SCOPES
        return scopes[self._scope % len(scopes)]

    def body(self) -> ComposeResult:
        yield self.findings
        yield Container(self._table.add_class("panel"), self._detail, classes="split")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "request":
            return self._table.current is not None
        return super().check_action(action, parameters)

    def draw(self) -> None:
        self._search_if_due()
        self.findings.draw(self.workspace)
        replica = self.deck.view.replica
        rows = [
            episode
            for episode in self._episodes or ()
            if replica in (None, episode.worst.replica)
            and self.matches(episode.worst.cause, episode.worst.reason, *episode.names.values())
        ]
        whose = "" if replica is None else f" on replica {replica}"
        self._table.retitle(self.titled(f"Longest token gaps{whose} · {self._scope_name}"))
        self._table.fill(rows, self.no_match() or self._why_empty())
        episode, width = self._table.current, self._detail.size.width or 78
        lines = self._explained(episode) if episode else []
        self._detail.show([row for line in lines for row in wrapped(line, width, 9)])

    def _why_empty(self) -> Line:
        if self.deck.state.sampled:
            return hint("This server does not report its steps.")
        if self._problem:
            return [(f"✗ {self._problem}", "failure")]
        if self._episodes is None:
            return hint("Reading the history…")
        return hint("No token gap is stored for this window. `w` changes it.")

    def _search_if_due(self) -> None:
        deck, scope = self.deck, self._scope_name
        now, view = deck.state.now, deck.view
        question = (id(deck), scope, scope == _IN_VIEW and (view.zoom, view.cursor))
        settled = deck.paused or (deck.replay and scope == _WHOLE)
        wait = REFRESH_S if self._episodes else 1.0
        due = not settled and time.monotonic() - self._asked[1] > wait
        if self._searching or (question == self._asked[0] and not due):
            return
        end = (view.last_column(now) + 1) * view.column_s
        window = {_LATELY: (now - RECENT_S, math.inf), _IN_VIEW: (end - view.span_s, end)}.get(
            scope
        )

        def search() -> list[GapGroup]:
            with self.workspace.history() as history:
                return gap_groups(history, deck.feed.reels(history), window)

        def found(gap_groups: list[GapGroup], problem: str = "") -> None:
            self._episodes, self._problem, self._searching = gap_groups, problem, False
            self._asked = (question, time.monotonic())

        def failed(error: StepdeckError) -> None:
            found([], str(error))

        self._searching = True
        self.in_background(search, found, failed)

    def _explained(self, episode: GapGroup) -> list[Line]:
        stall = episode.worst
        prompts = [
            f"{name}, tokens {span.start:,} to {span.start + span.tokens:,}"
            for span, name in zip(stall.prompts, episode.prompt_names, strict=True)
        ]
        names = [episode.names[name] for name in stall.delayed[:_NAMES_SHOWN]]
        rest = stall.delayed_count - len(names)
        delayed = ", ".join(names + [f"{rest} {'more' if names else 'requests'}"] * (rest > 0))
        carried = f"{stall.prefill_tokens:,} prompt tokens"
        filled = carried if stall.cause == "prompt" else stall.filled_by
        budget: list[Part] = [f"{stall.prefill_budget:,} tok: ", (meaning(stall.reason), "accent")]
        step = f"{stall.step:,} of replica {stall.replica}, {milliseconds(stall.step_ms)}"
        facts: dict[str, list[Part]] = {
            "gap": [(milliseconds(stall.gap_ms), "bold stall"), f" filled by {filled}"],
            "prompt": [("; ".join(prompts), "prefill")] if prompts else [],
            "budget": budget if stall.reason else [],
            "delayed": [(delayed, "decode")],
            "step": [f"{step}, policy version {stall.policy_version}"],
        }
        return [[(name.ljust(9), "muted"), *parts] for name, parts in facts.items() if parts]

    def action_scope(self) -> None:
        self._scope, self._episodes = self._scope + 1, None
        self.redraw()

    def action_open(self) -> None:
        if episode := self._table.current:
            self.go_to(episode.time)
            self.app.call_later(self.app.run_action, "tab('live', True)")

    def action_request(self, role: str) -> None:
        if (episode := self._table.current) is None:
            return
        stall = episode.worst
        ids = [span.request_id for span in stall.prompts] if role == "prompt" else stall.delayed
        if request := next(filter(None, map(self.deck.state.requests.find, ids)), None):
            self.app.push_screen(RequestScreen(self.workspace, request))
        elif not ids:
            self.say(f"No {role} request is known for this gap.")
        elif self.deck.replay:
            self.say("Go there first, with enter: that request lies elsewhere in the run.")
        else:
            self.say("That request is no longer held here; replay the recording from History.")


def _in_brief(names: list[str]) -> str:
    return names[0] + f" +{len(names) - 1}" * (len(names) > 1) if names else "-"
