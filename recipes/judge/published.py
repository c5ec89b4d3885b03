"""Fills a recipe's published tables in with a run's figures."""

from collections.abc import Iterator, Sequence

from recipes.load.schema.published import PublishedRow, PublishedTable
from recipes.load.schema.recipe import Recipe
from recipes.results.published import (
    OUTPUT_HASH,
    Figure,
    PublishedFigure,
    PublishedResultRow,
    PublishedResults,
)
from recipes.results.runs import Trial, mean_metric


def published_results(recipe: Recipe, trials: Sequence[Trial]) -> list[PublishedResults]:
    """Leaves out rows whose cells did not run, and tables whose arms `ab` or `tune` replaced."""
    ran, tables = {trial.cell for trial in trials}, []
    for table in recipe.published:
        rows = [
            PublishedResultRow(
                row.title or row.cell or row.arm or "", [*_row(recipe, table, row, trials)]
            )
            for row in table.rows
            if any(table.measure(row, column).cell in ran for column in table.columns)
        ]
        if rows and not any(table.missing("arm", recipe.arms)):
            tables.append(PublishedResults(table.title, table.source, rows))
    return tables


def _row(
    recipe: Recipe, table: PublishedTable, row: PublishedRow, trials: Sequence[Trial]
) -> Iterator[PublishedFigure]:
    for column in table.columns:
        measure = table.measure(row, column)
        assert measure.cell and measure.metric
        valid = [trial for trial in trials if trial.cell == measure.cell and trial.valid]
        arms = [measure.arm] if measure.arm else recipe.arms
        against = recipe.baseline_arm if measure.change else None
        yield PublishedFigure(
            column=column,
            cell=measure.cell,
            arm=measure.arm,
            metric=measure.metric,
            change=measure.change,
            ours=_ours(valid, measure.metric, [*arms], against),
            published=row.figures.get(column),
        )


def _ours(trials: list[Trial], metric: str, arms: list[str], against: str | None) -> Figure:
    if metric == OUTPUT_HASH:
        hashes = {trial.output_hash for trial in trials if trial.arm in arms}
        return "varies" if len(hashes) > 1 else next(iter(hashes), None)

    def mean(arm: str) -> float | None:
        return mean_metric((trial for trial in trials if trial.arm == arm), metric)

    values = [value for value in map(mean, arms) if value is not None]
    if against:
        base = mean(against)
        values = [value / base - 1 for value in values] if base else []
    return [min(values), max(values)] if len(values) > 1 else next(iter(values), None)
