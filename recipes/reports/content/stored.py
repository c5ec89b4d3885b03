"""The report of any stored run."""

from dataclasses import replace

import msgspec

from engine_bridge.protocol.errors import BadInput
from recipes.reports.content.recordings import recording_report
from recipes.reports.document import Report
from storage.db.records import Run
from storage.history import History


def run_report(
    history: History, run: Run | int | str, *, cells: str | None = None, timeline: bool = True
) -> Report:
    """`timeline` reads every step of a recording, for charts that only the HTML report draws."""
    stored = run if isinstance(run, Run) else history.runs.get(run)
    if stored.kind == "recipe":
        return _recipe_report(history, stored, cells)
    if cells is not None:
        raise BadInput(f"run {stored.run_id} is not a recipe's run, so it has no cells")
    return recording_report(history, stored, timeline=timeline)


def _recipe_report(history: History, stored: Run, cells: str | None) -> Report:
    # These take a tenth of a second to import, which a long recording cannot spare.
    from recipes.reports.content.results import result_report
    from recipes.reports.content.tuning import tuning_report
    from recipes.results.tuning import CONTEXT_KEY, Tuning
    from recipes.runner.stored import load_result

    report = result_report(load_result(history, stored.run_id), cells)
    report = replace(report, facts=[*filter(None, [stored.label]), *report.facts])
    if cells is None and (tuned := stored.context.get(CONTEXT_KEY)):
        advice = tuning_report(msgspec.convert(tuned, Tuning))
        sections = [*advice.sections, *report.sections]
        facts = [*report.facts, *advice.facts]
        return replace(report, facts=facts, sections=sections, conclusion=advice.conclusion)
    return report
