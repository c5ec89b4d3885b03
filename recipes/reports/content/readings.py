"""Stored runs as reports, each with the policy change that it was about."""

from typing import Any, NamedTuple

import msgspec

from recipes.analysis.result import compare_results
from recipes.reports.content.results import result_report
from recipes.reports.content.stored import run_report
from recipes.reports.content.tuning import tuning_report
from recipes.reports.document import Report
from recipes.results.tuning import CONTEXT_KEY, Tuning
from recipes.runner.stored import load_result
from recipes.schema import Recipe
from storage.history import History


class Reading(NamedTuple):
    report: Report
    run_id: int | None
    change: dict[str, Any]  # empty unless there is one clear candidate


def read_run(history: History, run_id: int) -> Reading:
    run, change = history.runs.get(run_id), {}
    if tuned := run.context.get(CONTEXT_KEY):
        change = _advised(msgspec.convert(tuned, Tuning))
    elif run.recipe:
        recipe = Recipe.parse(run.recipe)
        if len(arms := list(recipe.arms.values())) == 2:
            change = arms[1].policy
    return Reading(run_report(history, run_id, timeline=False), run_id, change)


def read_tuning(history: History, tuning: Tuning) -> Reading:
    if tuning.run_id is not None:
        return read_run(history, tuning.run_id)
    return Reading(tuning_report(tuning), None, _advised(tuning))


def read_comparison(history: History, baseline: int, other: int) -> Reading:
    compared = compare_results(load_result(history, baseline), load_result(history, other))
    return Reading(result_report(compared), None, {})


def _advised(tuning: Tuning) -> dict[str, Any]:
    best = (each.change for each in tuning.candidates if each.arm == tuning.best)
    return next(best, {}) if tuning.command else {}
