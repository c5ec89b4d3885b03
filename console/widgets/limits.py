"""The SLO status line: each limit of --slo, its current value and its attainment."""

from typing import TYPE_CHECKING

from console.session.workspace import Workspace
from console.widgets.canvas import Canvas
from engine_bridge.support.display import whole_percent
from recipes.reports.render.lines import Line, fitting

if TYPE_CHECKING:
    from recipes.monitor.limits import Attainment


class LimitsLine(Canvas):
    def draw(self, workspace: Workspace) -> None:
        broken_first = sorted(workspace.attainment, key=lambda each: each.met is not False)
        lead = [(" now", "muted")] if workspace.source.paused else []
        pieces = [*([lead] if lead else []), *map(_limit_status, broken_first)]
        self.show([fitting(self.app.size.width, pieces, " ")] if broken_first else [])


def _limit_status(limit: "Attainment") -> Line:
    from engine_bridge.telemetry.metrics import METRICS
    from recipes.results.figures import figure

    glyph, style = {True: ("✓", "ok"), False: ("✗", "failure"), None: ("-", "muted")}[limit.met]
    value, threshold = (figure(limit.metric, each) for each in (limit.value, limit.threshold))
    met = f" met {whole_percent(limit.seconds_met / limit.seconds)}" if limit.seconds else ""
    return [
        (f" {glyph} {METRICS[limit.metric].label} {value}", style),
        (f"/{threshold}{met}", "muted"),
    ]
