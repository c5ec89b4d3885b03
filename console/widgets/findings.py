"""The findings line: what is wrong now and the A/B to try, or else why there is nothing to say."""

from console.session.workspace import Workspace
from console.widgets.canvas import Canvas, hint
from engine_bridge.support.display import rough_time
from recipes.monitor.findings import WINDOW_S, Finding, findings
from recipes.reports.render.lines import Line, Part, wrapped


class FindingsLine(Canvas):
    offered: Finding | None = None  # the finding whose remedy `a` tests

    def draw(self, workspace: Workspace) -> None:
        self.offered = None
        self.show(self._lines(workspace))

    def _lines(self, workspace: Workspace) -> list[Line]:
        source, (width, height) = workspace.source, self.size
        state = source.state
        if state.link.state == "lost":
            lost: Line = [("✗ Disconnected. ", "bold failure"), "History is kept; trying again: "]
            return wrapped([*lost, (state.link.detail, "muted")], width, 2)[:height]
        if state.boot is None:
            return []
        found = findings(state, source.moment, source.view.replica)
        if (recording := workspace.recording) and recording.problem and not source.replay:
            found.append(Finding("Not recording", recording.problem, severity="failure"))
        elif recording and recording.warning and not source.replay:
            found.append(Finding("New history file", recording.warning))
        if not found:
            demo = workspace.demo_running and not source.replay
            more = "Demo traffic is on; `d` stops it." if demo else state.boot.how_to_get_steps
            return [_all_clear(workspace), hint(more and f"  {more}")]
        self.offered = next((finding for finding in found if finding.remedy), None)
        return finding_lines(found, self.offered, height)


def finding_lines(found: list[Finding], offered: Finding | None, height: int) -> list[Line]:
    """The findings that fit, and the titles of the rest. A remedy stays with its own finding."""
    shown = found[: max(height - (offered is not None), 1)]
    others = ", ".join(each.title for each in found if each not in (*shown, offered))
    lines: list[Line] = [[_title(finding), finding.evidence] for finding in shown]
    if offered:
        offer = [*hint("`a` tests "), (offered.assignments, "accent")]
        if offered in shown:
            against = [] if others else hint(" against the current policy")
            lines.insert(shown.index(offered) + 1, ["  ", *offer, *against])
        else:
            lines.append([_title(offered), *offer])
    if others:
        lines[-1] = [*lines[-1], ("  also: ", "muted"), (others, "pressure")]
    return lines


def _title(finding: Finding) -> Part:
    glyph = "✗" if finding.severity == "failure" else "▲"
    return (f"{glyph} {finding.title}: ", f"bold {finding.severity}")


def _all_clear(workspace: Workspace) -> Line:
    source = workspace.source
    state, lately = source.state, f"in the last {WINDOW_S:.0f} s."
    if state.sampled:
        return hint(
            f"{rough_time(source.view.span_s)} of /metrics; this server gives no steps or requests."
        )
    if state.status and state.status.notices:
        return [(f"! {state.status.notices[0]}", "pressure")]
    if state.total.window(source.moment, WINDOW_S).class_ms:
        return [("✓ ", "ok"), *hint(f"Nothing wrong {lately}")]
    busy = workspace.demo_running or workspace.experimenting
    if source.replay or source.paused or workspace.read_only or busy:
        return hint(f"No steps {lately}")
    return hint("Idle. `d` starts demo traffic.")
