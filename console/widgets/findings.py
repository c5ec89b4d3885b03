"""The findings line: what is wrong and the remedy to test, or else how things stand."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from console.session.workspace import Source, Workspace
from console.widgets.canvas import Canvas, hint
from engine_bridge.support.display import milliseconds, rough_time
from engine_bridge.telemetry.limits import Limit
from recipes.monitor.causes import remedy_of_breach
from recipes.monitor.findings import LONG_STALL, WINDOW_S, Finding, findings, long_stall, stall_at
from recipes.monitor.view import Frame
from recipes.reports.render.lines import Line, Part, fitting, wrapped
from recipes.results.figures import limit_words


class FindingsLine(Canvas):
    offered: Finding | None = None  # the finding that `a` tests

    def draw(self, workspace: Workspace, selected: Finding | None = None) -> None:
        """`selected` is the stall that the operator has picked from a list."""
        self.offered = None
        self.show(self._lines(workspace, selected))

    def _lines(self, workspace: Workspace, selected: Finding | None) -> list[Line]:
        source, (width, height) = workspace.source, self.size
        state = source.state
        if source.stale and not selected:
            return wrapped(_staleness(source), width, 2)[:height]
        if state.boot is None:
            return []
        frame, limits = Frame(state, source.view), workspace.limits
        selected = selected or _under_cursor(frame, limits)
        found = findings(state, source.moment, source.view.replica, limits)
        if selected:
            found = [selected, *(each for each in found if each.title != LONG_STALL)]
        if (recording := workspace.recording) and recording.problem and not source.replay:
            found.append(Finding("Not recording", recording.problem, severity="failure"))
        elif recording and recording.warning and not source.replay:
            found.append(Finding("New history file", recording.warning))
        if (problem := workspace.alert_problem) and not source.replay:
            found.append(Finding("Alerts", problem))
        if not found and not source.paused:
            found = list(_breaches(workspace))
        if not (found := found or _elsewhere_in_view(frame, source, limits)):
            demo = workspace.demo_running and not source.replay
            more = "Demo traffic is on; `d` stops it." if demo else state.boot.how_to_get_steps
            return [_no_finding(workspace, width), hint(more and f"  {more}")]
        advised = [each for each in found if each.remedy] + [each for each in found if each.note]
        self.offered = selected or next(iter(advised), None)
        return finding_lines(found, self.offered, height)


def finding_lines(found: list[Finding], offered: Finding | None, height: int) -> list[Line]:
    """The findings that fit, and the titles of the rest. A remedy stays with its own finding."""
    shown = found[: max(height - (offered is not None), 1)]
    others = ", ".join(each.title for each in found if each not in (*shown, offered))
    lines: list[Line] = [[title_of(finding, ": "), finding.evidence] for finding in shown]
    if offered:
        offer = [*hint("`a` tests "), (offered.assignments or "a remedy", "accent")]
        if offered.note and not offered.remedy:
            offer = [*hint("No remedy will do; `a` says what can be had")]
        if offered in shown:
            lines.insert(shown.index(offered) + 1, ["  ", *offer])
        else:
            lines.append([title_of(offered, ": "), *offer])
    if others:
        lines[-1] = [*lines[-1], ("  also: ", "muted"), (others, "pressure")]
    return lines


def title_of(finding: Finding, then: str = "") -> Part:
    glyph = "✗" if finding.severity == "failure" else "▲"
    return (f"{glyph} {finding.title}{then}", f"bold {finding.severity}")


def _staleness(source: Source) -> Line:
    link, old = source.state.link, f"These figures are {rough_time(source.age_s)} old"
    if link.state == "lost":
        lost = ("✗ Disconnected. ", "bold failure")
        return [lost, "History is kept; trying again: ", (link.detail, "muted")]
    return [(f"▲ {old}: ", "bold pressure"), "the server or this host is slow to answer."]


def _breaches(workspace: Workspace) -> Iterator[Finding]:
    source, limits = workspace.source, workspace.limits
    broken = {each.limit for each in workspace.attainment if each.met is False}
    for limit in limits:
        if (words := limit_words(limit)) in broken:
            remedy = remedy_of_breach(limit, source.state, source.moment, limits)
            yield Finding("Limit broken", words, severity="failure").with_remedy(remedy)


def _under_cursor(frame: Frame, limits: Collection[Limit]) -> Finding | None:
    column = None if frame.cursor is None else frame.columns[frame.cursor]
    if not (column and column.longest_stall):
        return None
    found = stall_at(frame.state, column.longest_stall, frame.moment, frame.view.replica, limits)
    return replace(found, title="This stall")


def _elsewhere_in_view(frame: Frame, source: Source, limits: Collection[Limit]) -> list[Finding]:
    """A long stall that the timeline shows, though it lies outside the findings' window."""
    stalls = (
        (column.longest_stall.duration_ms, x, column.longest_stall)
        for x, column in enumerate(frame.columns)
        if column and column.longest_stall
    )
    if not (worst := max(stalls, default=None)):
        return []
    moment = frame.time_at(worst[1])
    found = long_stall(frame.state, worst[2], moment, frame.view.replica, limits)
    return [replace(found, title=f"Stall at {source.clock(moment)}")] if found else []


def _no_finding(workspace: Workspace, width: int) -> Line:
    source = workspace.source
    state, lately = source.state, f"in the last {WINDOW_S:.0f} s"
    if state.sampled:
        return hint(
            f"{rough_time(source.view.span_s)} of /metrics; this server gives no steps or requests."
        )
    if state.status and state.status.notices and state.is_live:
        return [(f"! {state.status.notices[0]}", "pressure")]
    if (whole := state.series(source.view.replica).window(source.moment, WINDOW_S)).class_ms:
        longest = {"token gap": whole.itl.longest, "TTFT": whole.ttft.longest}
        facts = [f"longest {name} {milliseconds(ms)}" for name, ms in longest.items() if ms]
        return fitting(width, map(hint, [f"No finding {lately}", *facts]), " · ")
    busy = workspace.demo_running or workspace.experimenting or state.step_in_progress()
    if source.replay or source.paused or workspace.read_only or busy:
        return hint(f"No steps {lately}.")
    if source.view.replica is not None:
        return hint(f"Replica {source.view.replica} ran no step {lately}.")
    return hint("Idle. `d` starts demo traffic.")
