"""An experiment under way: how far it is, and its figures so far."""

from functools import partial
from itertools import groupby
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from console.screens.base import BACK, ConsoleScreen
from console.screens.report import ReportScreen
from console.session.experiment import Experiment
from console.session.workspace import Workspace
from console.widgets.canvas import Canvas, hint
from console.widgets.table import ListColumn, ListTable
from engine_bridge.support.display import rough_time
from engine_bridge.telemetry.metrics import METRICS
from recipes.reports.document import TONES, arm_colour
from recipes.reports.render.lines import Line, Part, progress_bar
from recipes.reports.render.palette import TONE_COLOURS
from recipes.results.figures import change, figure, interval
from recipes.results.runs import Comparison, Trial, mean_metric

# Each metric's column: its width, and its `drop_order`.
_FIGURES = {
    "output_tokens_per_s": (11, 0),
    "ttft_p50_ms": (8, 0),
    "ttft_p99_ms": (8, 3),
    "itl_p50_ms": (8, 4),
    "itl_p99_ms": (8, 0),
    "stall_max_ms": (13, 1),
    "stall_total_ms": (16, 2),
}


def _outcome(estimate: Comparison) -> Part:
    return (estimate.outcome, TONE_COLOURS[TONES.get(estimate.outcome, "plain")])


def _is_estimated(estimate: Comparison) -> bool:
    shown = METRICS[estimate.metric].family in ("ttft", "itl") or estimate.metric == "stall_max_ms"
    return shown and estimate.change is not None


_ESTIMATE_COLUMNS: list[ListColumn[Comparison]] = [
    ListColumn("metric", 13, lambda each: METRICS[each.metric].label),
    ListColumn("current", 8, lambda e: (figure(e.metric, e.baseline), arm_colour(0)), right=True),
    ListColumn("changed", 8, lambda e: (figure(e.metric, e.value), arm_colour(1)), right=True),
    ListColumn("by", 7, lambda each: change(each.change), right=True),
    ListColumn("95% interval", 18, interval, right=True),
    ListColumn("pairs", 5, lambda each: str(each.pairs), right=True),
    ListColumn("so far", 12, _outcome),
]


class ProgressScreen(ConsoleScreen):
    HELP = (
        "The figures are those of the trials so far, and no verdict yet: an interval that is "
        "watched until it looks good misleads more often than one time in twenty. Cancelling keeps "
        "the finished trials and restores the engine's policy. Leaving the screen does not cancel."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        BACK,
        Binding("x", "cancel", "Cancel"),
        Binding("enter", "report", "Report"),
    ]

    def __init__(self, workspace: Workspace, experiment: Experiment) -> None:
        super().__init__(workspace)
        self._experiment = experiment
        self._status = Canvas(experiment.title, id="progress", classes="panel")
        columns: list[ListColumn[list[Trial]]] = [
            ListColumn("cell", 11, lambda trials: trials[0].cell, grow=20),
            ListColumn("arm", 13, self._arm, grow=24, is_name=True),
            ListColumn("valid", 5, _valid, right=True),
            *(
                ListColumn(
                    METRICS[name].label,
                    width,
                    partial(_mean, name),
                    right=True,
                    drop_order=drop_order,
                )
                for name, (width, drop_order) in _FIGURES.items()
            ),
        ]
        self._table = ListTable(columns, lambda trials: (trials[0].cell, trials[0].arm), "So far")
        self._estimates = ListTable(_ESTIMATE_COLUMNS, lambda each: each.metric, "Estimates so far")

    def body(self) -> ComposeResult:
        yield self._status
        yield self._estimates.add_class("panel")
        yield self._table.add_class("panel")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        experiment = self._experiment
        if action == "cancel":
            return experiment.job.running and not experiment.job.cancelled
        return action != "report" or bool(experiment.run_id and experiment.result)

    def draw(self) -> None:
        experiment = self._experiment
        if not experiment.job.running:
            experiment.announced = True
        if experiment.complete and self.app.screen is self:
            self.app.open_screen(self._report(), replace=True)
            return
        self._status.show_wrapped(self._lines(self._status.size.width or 78))
        result = experiment.result
        self._estimates.display = experiment.is_switchback
        self._table.display = not experiment.is_switchback
        if experiment.is_switchback:
            found = [each for each in result.comparisons if _is_estimated(each)] if result else []
            coming = "The first come after a pair of turns with traffic."
            self._estimates.fill(found, hint(coming if experiment.job.running else "None."))
            return
        trials = list(result.trials) if result else []
        if result:
            cells, arms = result.cells, result.arms
            trials.sort(key=lambda trial: (cells.index(trial.cell), arms.index(trial.arm)))
        rows = [list(same) for _, same in groupby(trials, lambda trial: (trial.cell, trial.arm))]
        self._table.fill(rows, hint("No trial has ended yet."))

    def _lines(self, width: int) -> list[Line]:
        experiment = self._experiment
        job, progress = experiment.job, experiment.progress
        counts = f" {experiment.fraction:4.0%}"
        if progress and progress.trials_total:
            noun = "turns" if experiment.is_switchback else "trials"
            counts += f"  {progress.trials_done}/{progress.trials_total} {noun}"
        if progress and progress.remaining_s is not None and job.running:
            counts += f"  about {rough_time(max(progress.remaining_s, 1))} left"
        bar: Line = [*progress_bar(experiment.fraction, width - 42, "accent"), counts]
        latest: Line = [_doing(experiment)]
        if job.running and job.cancelled:
            latest = [("Cancelling: the engine's policy is being put back…", "pressure")]
        elif job.cancelled:
            resume = f" `stepdeck run --resume {experiment.run_id}` finishes it."
            if experiment.on_real_traffic:
                resume = " The policy is as it was." + (
                    " Enter opens the report." if experiment.result else ""
                )
            latest = [("Cancelled.", "bold"), resume if experiment.run_id else ""]
        elif not job.running:
            lines = f"✗ {job.complaint}".splitlines()
            return [bar, *([(line.strip(), "failure")] for line in lines if line.strip())]
        return [bar, latest]

    def _arm(self, trials: list[Trial]) -> Part:
        arms = self._experiment.result.arms if self._experiment.result else [trials[0].arm]
        return (trials[0].arm, arm_colour(arms.index(trials[0].arm)))

    def _report(self) -> ReportScreen:
        about = self._experiment.tuning or self._experiment.run_id
        assert about is not None
        return ReportScreen(self.workspace, about)

    def action_cancel(self) -> None:
        self._experiment.job.cancel()
        self.redraw()

    def action_report(self) -> None:
        self.app.open_screen(self._report())


def _doing(experiment: Experiment) -> str:
    if experiment.progress is None:
        return "Starting…"
    # A switchback's message also has the estimates, which the table shows.
    return experiment.progress.topic if experiment.is_switchback else experiment.progress.message


def _valid(trials: list[Trial]) -> Part:
    valid = sum(trial.valid for trial in trials)
    return (f"{valid}/{len(trials)}", "" if valid == len(trials) else "pressure")


def _mean(metric: str, trials: list[Trial]) -> str:
    return figure(metric, mean_metric(trials, metric))
