"""The report of a stored run of any kind."""

from dataclasses import replace
from typing import Any, NamedTuple

from engine_bridge.protocol.errors import BadInput
from recipes.reports.content.recordings import recording_report
from recipes.reports.content.results import result_report
from recipes.reports.content.tuning import tuning_report
from recipes.reports.document import Report
from recipes.results.tuning import Tuning
from recipes.stored import StoredRun
from storage.history import History

ReportSource = int | tuple[int, int] | Tuning  # a run, two runs to compare, or what `tune` found


class ActionableReport(NamedTuple):
    """A report, with the run that its reader could replay and the change that they could apply."""

    report: Report
    run_id: int | None
    change: dict[str, Any]  # empty unless there is one clear candidate


def run_report(run: StoredRun, *, cells: str | None = None, timeline: bool = True) -> Report:
    """`timeline` reads every step of a recording, for charts that only the HTML report draws."""
    if not run.has_trials:
        if cells is not None:
            raise BadInput(f"{run.name} is not a recipe's whole run, so it has no cells")
        return recording_report(run, timeline=timeline)
    report = result_report(run.result(), cells)
    report = replace(report, facts=[*filter(None, [run.record.label]), *report.facts])
    if cells is None and run.tuning:
        advice = tuning_report(run.tuning)
        sections = [*advice.sections, *report.sections]
        facts = [*report.facts, *advice.facts]
        return replace(report, facts=facts, sections=sections, conclusion=advice.conclusion)
    return report


def actionable_report(history: History, source: ReportSource) -> ActionableReport:
    if isinstance(source, tuple):
        from recipes.analysis.result import compare_results  # slow to import; see recipes.stored

        before, after = (StoredRun(history, run_id).result() for run_id in source)
        return ActionableReport(result_report(compare_results(before, after)), None, {})
    if isinstance(source, Tuning):
        if source.run_id is None:
            return ActionableReport(tuning_report(source), None, source.advised_change)
        source = source.run_id
    run = StoredRun(history, source)
    return ActionableReport(run_report(run, timeline=False), source, _tested_change(run))


def _tested_change(run: StoredRun) -> dict[str, Any]:
    if run.tuning:
        return run.tuning.advised_change
    arms = list(run.recipe.arms.values()) if run.record.recipe else []
    return arms[1].policy if len(arms) == 2 else {}
