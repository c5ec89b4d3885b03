"""A run's figures, with the published ones beside them."""

from collections.abc import Collection, Iterator
from itertools import groupby

from engine_bridge.telemetry.metrics import METRICS
from recipes.reports.document import Column, Phrase, Section, Table
from recipes.results import figures
from recipes.results.published import OUTPUT_HASH, Figure, PublishedFigure, PublishedResultRow
from recipes.results.runs import RunResult

_HASH_DIGITS = 8
_COUNTS = ("", "tok")


def published_sections(result: RunResult, cells: Collection[str]) -> Iterator[Section]:
    machine = " on ".join(figures.machine(result.model, result.device)) or "this run's server"
    for table in result.published:
        if rows := [row for row in table.rows if any(each.cell in cells for each in row.figures)]:
            bracketed = any(each.published is not None for row in rows for each in row.figures)
            key = " The published ones are in brackets." if bracketed else ""
            note = Phrase(f"Our figures are from {machine}.{key} {table.source}", "dim")
            yield Section(table.title, [_table(rows), note])


def _table(rows: list[PublishedResultRow]) -> Table:
    # Where the metric goes by the row, no column's title can name it.
    by_row = len({row.figures[0].metric for row in rows}) > 1 or all(
        len({(each.metric, each.change) for each in row.figures}) == 1 for row in rows
    )
    lines: list[list[str | Phrase]] = [
        [
            "" if place else title,
            *([_label(row.figures[0].metric)] if by_row else []),
            *map(_both, row.figures),
        ]
        for title, group in groupby(rows, lambda row: row.title)
        for place, row in enumerate(group)
    ]
    titles = ["", "metric"] if by_row else [""]
    names = [Column(title, numeric=False) for title in titles]
    return Table([*names, *(Column(each.column) for each in rows[0].figures)], lines)


def _label(metric: str) -> str:
    if metric == OUTPUT_HASH:
        return "output hash"
    label, unit = METRICS[metric].label, METRICS[metric].unit
    return label if unit in _COUNTS else f"{label}, {unit}"


def _both(beside: PublishedFigure) -> str:
    ours = _text(beside.ours, beside, exact=False)
    return ours if beside.published is None else f"{ours} ({_text(beside.published, beside)})"


def _text(figure: Figure, beside: PublishedFigure, *, exact: bool = True) -> str:
    """A figure as text. With `exact`, as for published figures, it is not rounded."""
    if figure is None or isinstance(figure, str):
        return (figure or "-")[:_HASH_DIGITS]
    if isinstance(figure, list):
        return " to ".join(dict.fromkeys(_text(end, beside, exact=exact) for end in figure))
    if beside.change:
        return figures.change(figure)
    if exact:
        return f"{figure:,.12g}"
    if METRICS[beside.metric].unit in _COUNTS or figure >= 1000:
        return figures.count(figure)
    return f"{figure:.1f}" if figure >= 10 else f"{figure:.3g}"
