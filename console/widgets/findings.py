"""The findings line: what is wrong now and the A/B to try, or else why there is nothing to say."""

from console.session.workspace import Workspace
from console.widgets.axes import span
from console.widgets.canvas import Canvas, Line, hint, wrapped
from recipes.monitor.findings import WINDOW_S, Finding, findings


class FindingsLine(Canvas):
    offered: Finding | None = None  # the one whose remedy is on show

    def draw(self, workspace: Workspace) -> None:
        self.offered = None
        self.show(self._lines(workspace))

    def _lines(self, workspace: Workspace) -> list[Line]:
        deck, (width, height) = workspace.deck, self.size
        state = deck.state
        if state.link.state == "lost":
            news: Line = [("✗ Disconnected. ", "bold failure"), "History is kept; trying again: "]
            return wrapped([*news, (state.link.detail, "muted")], width, 2)[:height]
        if state.boot is None:
            return []
        found = findings(state, deck.view.moment(state.now), deck.view.replica)
        if (recording := workspace.recording) and recording.problem and not deck.replay:
            found.append(Finding("Not recording", recording.problem, severity="failure"))
        if not found:
            demo = workspace.demo_running and not deck.replay
            return [_all_clear(workspace), hint("  Demo traffic is on; `d` stops it." * demo)]
        self.offered = next((finding for finding in found if finding.remedy), None)
        room = max(height - (self.offered is not None), 1)
        lines = [_stated(finding) for finding in found[:room]]
        others = ", ".join(finding.title for finding in found[room:])
        also = [("  also: ", "muted"), (others, "pressure")] if others else []
        if self.offered is None:
            return [*lines[:-1], [*lines[-1], *also]]
        offer = [*hint("  `a` tests "), (self.offered.assignments, "accent")]
        return [*lines, [*offer, *(also or hint(" against the current policy"))]]


def _stated(finding: Finding) -> Line:
    glyph = "✗" if finding.severity == "failure" else "▲"
    return [(f"{glyph} {finding.title}: ", f"bold {finding.severity}"), finding.evidence]


def _all_clear(workspace: Workspace) -> Line:
    deck = workspace.deck
    state, lately = deck.state, f"in the last {WINDOW_S:.0f} s."
    if state.sampled:
        return hint(
            f"{span(deck.view.span_s)} of /metrics; this server gives no steps or requests."
        )
    if state.status and state.status.notices:
        return [(f"! {state.status.notices[0]}", "pressure")]
    if state.total.window(deck.view.moment(state.now), WINDOW_S).class_ms:
        return [("✓ ", "ok"), *hint(f"Nothing wrong {lately}")]
    busy = workspace.demo_running or workspace.experimenting
    if deck.replay or deck.paused or workspace.read_only or busy:
        return hint(f"No steps {lately}")
    return hint("Idle. `d` starts demo traffic.")
