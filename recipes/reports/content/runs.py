"""The report of a stored run of any kind."""

from dataclasses import replace
from typing import Any, NamedTuple

from engine_bridge.protocol.errors import BadInput
from recipes.reports.content.advice import arms_by_advice
from recipes.reports.content.capacity import capacity_report
from recipes.reports.content.recordings import recording_report
from recipes.reports.content.results import result_report
from recipes.reports.content.tuning import tuning_report
from recipes.reports.document import Report
from recipes.results.runs import RunResult
from recipes.results.tuning import Tuning
from recipes.stored import StoredRun
from storage.history import History


class AroundSwitch(NamedTuple):
    run: int | str
    which: str = "last"  # or its number


# A run, two runs or ranges to compare, a switch, or what `tune` found.
ReportSource = int | tuple[int | str, int | str] | AroundSwitch | Tuning


class Unsettled(NamedTuple):
    """An inconclusive run that more repeats could settle."""

    run_id: int
    repeats: int  # at the end of its next round
    url: str | None  # of a running engine that it would use


class ActionableReport(NamedTuple):
    """A report, with the run that its reader could replay and the change that they could apply."""

    report: Report
    run_id: int | None
    change: dict[str, Any]  # empty unless there is one clear candidate
    unsettled: Unsettled | None = None


def run_report(
    run: StoredRun, *, cells: str | None = None, result: RunResult | None = None
) -> Report:
    """The report of a stored run. Pass its `result` if that is already computed."""
    if not run.has_trials:
        if cells is not None:
            raise BadInput(f"{run.name} is not a recipe's whole run, so it has no cells")
        return recording_report(run)
    report = result_report(result or run.result(), cells)
    report = replace(report, facts=[*filter(None, [run.record.label]), *report.facts])
    if cells is None and (advice := _advice_behind(run)):
        sections = [*advice.sections, *report.sections]
        facts = list(dict.fromkeys([*report.facts, *advice.facts]))
        return replace(report, facts=facts, sections=sections, conclusion=advice.conclusion)
    return report


def _advice_behind(run: StoredRun) -> Report | None:
    """The report of the `tune` or `capacity` that made the run."""
    if run.tuning:
        return tuning_report(run.tuning)
    return capacity_report(run.capacity) if run.capacity else None


def actionable_report(history: History, source: ReportSource) -> ActionableReport:
    if isinstance(source, tuple):
        from recipes.kinds.compare import Compared  # slow to import; see recipes.stored
        from recipes.reports.content.comparison import comparison_report

        run = StoredRun(history, source[0])
        if isinstance(source, AroundSwitch):
            compared = Compared.at_switch(run, source.which)
        else:
            compared = Compared(run, StoredRun(history, source[1]))
        return ActionableReport(comparison_report(compared), None, {})
    if isinstance(source, Tuning):
        if source.run_id is None:
            return ActionableReport(tuning_report(source), None, source.advised_change)
        source = source.run_id
    run = StoredRun(history, source)
    result = run.result() if run.has_trials else None
    change = _tested_change(run, result) if result else {}
    unsettled = None
    if result and result.run_on_repeats:
        urls = [run.context.url, *(arm.url for arm in run.recipe.arms.values())]
        unsettled = Unsettled(source, result.run_on_repeats, next(filter(None, urls), None))
    replayable = source if run.timed_ranges else None
    return ActionableReport(run_report(run, result=result), replayable, change, unsettled)


def _tested_change(run: StoredRun, result: RunResult) -> dict[str, Any]:
    """The best arm's policy change, if it was compared with a baseline that differs in nothing
    else."""
    if run.capacity:
        return run.capacity.change if run.capacity.command else {}
    if run.tuning:
        return run.tuning.advised_change
    compared = [arm for arm in arms_by_advice(result) if result.advice[arm].evidence]
    if result.earlier or not compared:
        return {}
    arm, baseline = (run.recipe.arms[name] for name in (compared[0], run.recipe.baseline_arm))
    return arm.policy if (arm.url, arm.engine) == (baseline.url, baseline.engine) else {}
