"""Live and ended requests, and one request's waterfall."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import VerticalScroll

from console.screens.base import BACK
from console.screens.listing import Listing
from console.screens.watching import WatchingScreen
from console.session.workspace import Workspace
from console.widgets.canvas import Canvas, hint
from console.widgets.table import ListColumn, ListTable
from console.widgets.waterfall import waterfall
from engine_bridge.protocol.reasons import meaning
from engine_bridge.support.display import NO_USER, milliseconds
from engine_bridge.telemetry.lives import RequestLife, StallStep
from recipes.monitor.state import ENDED_KEPT
from recipes.reports.document import STATE_COLOURS
from recipes.reports.render.lines import Line, Part, wrapped

_PROMPTS_SHOWN = 10


def state_part(request: RequestLife) -> Part:
    return (request.state, STATE_COLOURS.get(request.state, "muted"))


class RequestsScreen(WatchingScreen, Listing):
    HELP = (
        f"Every live request, then the last {ENDED_KEPT:,} that ended. `stalled` is the time that "
        "a request spent in steps that carried other requests' prompts. A filter keeps the rows "
        "whose id, user, state or error holds each of its words. @ finds any earlier one."
    )

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        # While paused: the cursor, the rows as they were then, and that time.
        self._paused_rows: tuple[object, list[RequestLife], float] | None = None
        self._now = 0.0
        self.table: ListTable[RequestLife] = ListTable(self._columns(), lambda request: request.id)
        self._preview = Canvas("Waterfall", id="preview", classes="panel")

    def body(self) -> ComposeResult:
        yield self.table.add_class("panel")
        yield self._preview

    def _columns(self) -> list[ListColumn[RequestLife]]:
        def timed(
            title: str, of: Callable[[RequestLife], float | None], drop_order: int = 0
        ) -> ListColumn[RequestLife]:
            return ListColumn(
                title, 8, lambda r: milliseconds(of(r)), of, right=True, drop_order=drop_order
            )

        def counted(
            title: str, of: Callable[[RequestLife], int], drop_order: int = 0
        ) -> ListColumn[RequestLife]:
            return ListColumn(
                title, 7, lambda r: f"{of(r):,}", of, right=True, drop_order=drop_order
            )

        def arrival(request: RequestLife) -> Part:
            return ("-" if request.arrived is None else self.source.clock(request.arrived), "muted")

        return [
            ListColumn("request", 12, lambda r: r.name, lambda r: r.name, grow=24, is_name=True),
            ListColumn(
                "user",
                8,
                lambda r: (r.user or "-", "muted"),
                lambda r: r.user,
                grow=12,
                drop_order=4,
            ),
            ListColumn("state", 9, state_part, lambda r: r.state),
            ListColumn("arrived", 8, arrival, lambda r: r.arrived, right=True, drop_order=3),
            counted("prompt", lambda r: r.prompt_tokens),
            counted("cached", lambda r: r.cached_tokens, drop_order=5),
            counted("output", lambda r: r.output_tokens),
            counted("limit", lambda r: r.max_tokens, drop_order=6),
            timed("queued", lambda r: r.queued_ms(self._now), drop_order=4),
            timed("TTFT", lambda r: r.ttft_ms),
            timed("TPOT", lambda r: r.tpot_ms(self._now), drop_order=2),
            timed("stalled", lambda r: r.stalled_ms),
            timed("total", lambda r: r.total_ms(self._now), drop_order=1),
            counted("preempt.", lambda r: r.retractions, drop_order=7),
            counted("replica", lambda r: r.replica, drop_order=8),
        ]

    def draw(self) -> None:
        state, replica = self.source.state, self.source.view.replica
        rows = [
            request
            for request in self._rows()
            if replica in (None, request.replica)
            and (
                not self.words
                or self.matches(
                    request.id, request.name, request.user or NO_USER, request.state, request.error
                )
            )
        ]
        live = sum(request.outcome is None for request in rows)
        whose = "" if replica is None else f" on replica {replica}"
        self.table.retitle(
            self.titled(f"Requests{whose} · {live:,} live · {len(rows) - live:,} ended")
        )
        if state.sampled:
            empty: Line = self.not_reported("requests")
        elif self.source.replay:
            empty = hint("No request by this point. `]` moves on.")
        else:
            empty = hint("No request yet. `d` starts demo traffic.")
        self.table.fill(rows, self.no_match() or empty)
        if self._preview.size.width:
            request = self.table.current
            self._preview.retitle(f"Waterfall · {request.name}" if request else "Waterfall")
            stalls = state.requests.stalls_of(request, self._now) if request else []
            width = self._preview.size.width
            self._preview.show(waterfall(request, stalls, self._now, width) if request else [])

    def _rows(self) -> list[RequestLife]:
        """The oldest live request first; then the ended, newest first."""
        source = self.source
        requests = source.state.requests
        if source.replay or not source.paused:
            self._paused_rows, self._now = None, source.state.now
            return [*requests.live.values(), *reversed(requests.ended)]
        if self._paused_rows is None or self._paused_rows[0] != source.view.cursor:
            rows = [request.frozen() for request in requests.live.values()]
            self._paused_rows = (
                source.view.cursor,
                [*rows, *reversed(requests.ended)],
                source.state.now,
            )
        _, rows, self._now = self._paused_rows
        return rows

    def action_open(self) -> None:
        if request := self.table.current:
            self.app.open_screen(RequestScreen(self.workspace, request))


class RequestScreen(WatchingScreen):
    HELP = "One request from arrival to end, and the prompts that stalled it."
    BINDINGS: ClassVar[list[BindingType]] = [BACK]

    def __init__(self, workspace: Workspace, request: RequestLife) -> None:
        super().__init__(workspace)
        self._request = request
        self._text = Canvas()

    def body(self) -> ComposeResult:
        yield VerticalScroll(self._text, classes="page")

    def draw(self) -> None:
        state, width = self.source.state, max(self._text.size.width, 40)
        if self.source.paused and not self.source.replay and self._text.lines:
            return
        request = self._request = state.requests.find(self._request.id) or self._request
        stalls = state.requests.stalls_of(request, state.now)
        self._text.show(
            [
                *(row for line in self._summary(request) for row in wrapped(line, width)),
                (),
                *waterfall(request, stalls, state.now, width),
                (),
                *self._stalling_prompts(stalls, width),
            ]
        )

    def _summary(self, request: RequestLife) -> list[Line]:
        now = self.source.state.now
        facts = {
            "prompt": f"{request.prompt_tokens:,} tok ({request.cached_tokens:,} cached)",
            "output": f"{request.output_tokens:,} of at most {request.max_tokens:,} tok",
            "TTFT": milliseconds(request.ttft_ms),
            "TPOT": milliseconds(request.tpot_ms(now)),
            "total": milliseconds(request.total_ms(now)),
        }
        pairs: list[Line] = [[(f"{name} ", "muted"), f"{fact}   "] for name, fact in facts.items()]
        arrived = (
            "before this view" if request.arrived is None else self.source.clock(request.arrived)
        )
        where = f"  arrived {arrived}" + (f" · id {request.id}" if request.client_id else "")
        where += f" · replica {request.replica}" if len(self.source.state.replicas) > 1 else ""
        where += f" · user {request.user}" if request.user else ""
        where += f" · priority {request.priority}" if request.priority else ""
        passed = f"Later prompts passed it in {request.passed_steps:,} of the steps."
        return [
            [(request.name, "bold"), "  ", state_part(request), (where, "muted")],
            [*pairs[0], *pairs[1]],
            [*pairs[2], *pairs[3], *pairs[4]],
            *([[(passed, "pressure")]] if request.passed_steps else []),
            *([[(request.error, "failure")]] if request.error else []),
        ]

    def _stalling_prompts(self, stalls: list[StallStep], width: int) -> Iterator[Line]:
        """The prompts that stalled the request, the costliest first."""
        by_prompt: dict[str, list[StallStep]] = defaultdict(list)
        for stall in stalls:
            by_prompt[stall.prompt].append(stall)
        yield [("Stalled by" if stalls else "No prompt has stalled it.", "bold")]
        ranked = sorted(by_prompt.items(), key=lambda each: -sum(s.ms for s in each[1]))
        for request_id, steps in ranked[:_PROMPTS_SHOWN]:
            prompt, worst = (
                self.source.state.requests.find(request_id),
                max(steps, key=lambda s: s.ms),
            )
            yield [
                (f"{milliseconds(sum(step.ms for step in steps)):>8}  ", "stall"),
                (prompt.name if prompt else request_id, "prefill"),
                (f" at {self.source.clock(steps[0].start)}: ", "muted"),
                f"{sum(step.tokens for step in steps):,} tok in {len(steps)} ",
                "step" if len(steps) == 1 else "steps",
            ]
            why = f"longest {milliseconds(worst.ms)}: {meaning(worst.reason)}"
            yield from wrapped([" " * 10, (why, "muted")], width, 10)
