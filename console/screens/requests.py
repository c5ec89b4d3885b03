"""Live and ended requests, and one request's waterfall."""

from collections.abc import Callable
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll

from console.screens.base import BACK
from console.screens.listing import Listing
from console.screens.watching import WatchingScreen
from console.watch.requests import ENDED_KEPT, Request
from console.widgets.canvas import Canvas, Line, Part, wrapped
from console.widgets.table import Column, Table
from console.widgets.waterfall import waterfall
from console.workspace import Workspace
from engine_bridge.protocol.display import milliseconds
from engine_bridge.protocol.reasons import meaning

_STATE_STYLES = {
    "queued": "pressure",
    "prefill": "prefill",
    "decode": "decode",
    "retracted": "failure",
    **dict.fromkeys(("failed", "oom", "rejected"), "failure"),
}
_STALLS_SHOWN = 10


def state_part(request: Request) -> Part:
    return (request.state, _STATE_STYLES.get(request.state, "muted"))


class RequestsScreen(WatchingScreen, Listing):
    HELP = (
        f"Every live request, then the last {ENDED_KEPT:,} that ended. `stalled` is the time that "
        "a request spent in steps that carried other requests' prompts. A filter keeps the rows "
        "whose id, state or error holds each of its words. The history has all earlier requests."
    )

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._held: tuple[object, list[Request], float] | None = None  # while paused
        self._now = 0.0
        self._table = Table(self._columns(), lambda request: request.id)
        self._preview = Canvas("Waterfall", id="preview", classes="panel")

    @property
    def table(self) -> Table[Request]:
        return self._table

    def body(self) -> ComposeResult:
        yield self._table.add_class("panel")
        yield self._preview

    def _columns(self) -> list[Column[Request]]:
        def timed(
            title: str, of: Callable[[Request], float | None], spare: int = 0
        ) -> Column[Request]:
            return Column(title, 8, lambda r: milliseconds(of(r)), of, right=True, spare=spare)

        def counted(title: str, of: Callable[[Request], int], spare: int = 0) -> Column[Request]:
            return Column(title, 7, lambda r: f"{of(r):,}", of, right=True, spare=spare)

        def arrival(request: Request) -> Part:
            return ("-" if request.arrived is None else self.deck.clock(request.arrived), "muted")

        return [
            Column("request", 12, lambda r: r.name, lambda r: r.name, grow=24),
            Column("state", 9, state_part, lambda r: r.state),
            Column("arrived", 8, arrival, lambda r: r.arrived, right=True, spare=3),
            counted("prompt", lambda r: r.prompt_tokens),
            counted("cached", lambda r: r.cached_tokens, spare=5),
            counted("output", lambda r: r.output_tokens),
            counted("limit", lambda r: r.max_tokens, spare=6),
            timed("queued", lambda r: r.queued_ms(self._now), spare=4),
            timed("TTFT", lambda r: r.ttft_ms),
            timed("TPOT", lambda r: r.tpot_ms(self._now), spare=2),
            timed("stalled", lambda r: r.stalled_ms),
            timed("total", lambda r: r.total_ms(self._now), spare=1),
            counted("retr.", lambda r: r.retractions, spare=7),
            counted("replica", lambda r: r.replica, spare=8),
        ]

    def draw(self) -> None:
        state, replica = self.deck.state, self.deck.view.replica
        rows = [
            request
            for request in self._rows()
            if replica in (None, request.replica)
            and (
                not self.words
                or self.matches(request.id, request.name, request.state, request.error)
            )
        ]
        live = sum(request.outcome is None for request in rows)
        whose = "" if replica is None else f" on replica {replica}"
        self._table.retitle(
            self.titled(f"Requests{whose} · {live:,} live · {len(rows) - live:,} ended")
        )
        if state.sampled:
            empty: Line = [("This server does not report its requests.", "muted")]
        elif self.deck.replay:
            empty = [("No request by this point. ", "muted"), ("]", "key"), (" moves on.", "muted")]
        else:
            empty = [
                ("No request yet. ", "muted"),
                ("d", "key"),
                (" starts demo traffic.", "muted"),
            ]
        self._table.fill(rows, self.no_match() or empty)
        if self._preview.size.width:
            request = self._table.current
            self._preview.retitle(f"Waterfall · {request.name}" if request else "Waterfall")
            stalls = state.requests.stalls_of(request, self._now) if request else []
            width = self._preview.size.width
            self._preview.show(waterfall(request, stalls, self._now, width) if request else [])

    def _rows(self) -> list[Request]:
        """The oldest live request first; then the ended, newest first."""
        deck = self.deck
        requests = deck.state.requests
        if deck.replay or not deck.paused:
            self._held, self._now = None, deck.state.now
            return [*requests.live.values(), *reversed(requests.ended)]
        if self._held is None or self._held[0] != deck.view.cursor:
            rows = [request.frozen() for request in requests.live.values()]
            self._held = (deck.view.cursor, [*rows, *reversed(requests.ended)], deck.state.now)
        _, rows, self._now = self._held
        return rows

    def action_open(self) -> None:
        if request := self._table.current:
            self.app.push_screen(RequestScreen(self.workspace, request))


class RequestScreen(WatchingScreen):
    HELP = "One request from arrival to end, and the prompts that stalled it."
    BINDINGS: ClassVar[list[BindingType]] = [BACK]

    def __init__(self, workspace: Workspace, request: Request) -> None:
        super().__init__(workspace)
        self._request = request
        self._text = Canvas()

    def body(self) -> ComposeResult:
        yield VerticalScroll(self._text, classes="page")

    def draw(self) -> None:
        state, width = self.deck.state, max(self._text.size.width, 40)
        if self.deck.paused and not self.deck.replay and self._text.lines:
            return
        request = self._request = state.requests.find(self._request.id) or self._request
        stalls = state.requests.stalls_of(request, state.now)
        self._text.show(
            [
                *(row for line in self._summary(request) for row in wrapped(line, width)),
                (),
                *waterfall(request, stalls, state.now, width),
                (),
                [("Longest stalls" if stalls else "No prompt has stalled it.", "bold")],
                *(
                    [
                        (f"{milliseconds((stall.end - stall.start) * 1000):>8}", "stall"),
                        (f"  {self.deck.clock(stall.start)}  ", "muted"),
                        f"{stall.tokens:,} tok of {self._names(stall.prompts)}",
                        (f"  {meaning(stall.reason)}", "muted"),
                    ]
                    for stall in sorted(stalls, key=lambda s: s.start - s.end)[:_STALLS_SHOWN]
                ),
            ]
        )

    def _summary(self, request: Request) -> list[Line]:
        now = self.deck.state.now
        facts = {
            "prompt": f"{request.prompt_tokens:,} tok ({request.cached_tokens:,} cached)",
            "output": f"{request.output_tokens:,} of at most {request.max_tokens:,} tok",
            "TTFT": milliseconds(request.ttft_ms),
            "TPOT": milliseconds(request.tpot_ms(now)),
            "total": milliseconds(request.total_ms(now)),
        }
        pairs = [[(f"{name} ", "muted"), f"{fact}   "] for name, fact in facts.items()]
        arrived = (
            "before this view" if request.arrived is None else self.deck.clock(request.arrived)
        )
        where = f"  arrived {arrived}" + (f" · id {request.id}" if request.client_id else "")
        where += f" · replica {request.replica}" * (len(self.deck.state.replicas) > 1)
        return [
            [(request.name, "bold"), "  ", state_part(request), (where, "muted")],
            [*pairs[0], *pairs[1]],
            [*pairs[2], *pairs[3], *pairs[4]],
            *([[(request.error, "failure")]] if request.error else []),
        ]

    def _names(self, ids: tuple[str, ...]) -> str:
        first = self.deck.state.requests.find(ids[0])
        return (first.name if first else ids[0]) + (f" +{len(ids) - 1}" if ids[1:] else "")
