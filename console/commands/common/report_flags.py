"""Flags and printing that the report commands share."""

from typing import Annotated

import typer

from console.commands.common.output import out
from engine_bridge.protocol.errors import BadInput
from recipes.reports.document import Report
from recipes.reports.render.terminal import render_report

CellFlag = Annotated[
    str | None,
    typer.Option(
        metavar="GLOB", help="Only the workloads (cells) whose names match.", show_default=False
    ),
]
AllFlag = Annotated[bool, typer.Option("--all", help="Show every workload and metric.")]


def refuse_beside_json(cell: str | None, everything: bool) -> None:
    if everything or cell is not None:
        raise BadInput("--json always prints the whole result, so --cell and --all do not apply")


def print_report(report: Report, everything: bool, *, has_cells: bool = False) -> None:
    more = f"For more, add {'--cell NAME or ' if has_cells else ''}--all."
    out.print(render_report(report, detail=everything, more=more))


def as_page(report: Report, format: str) -> str:
    """The report as a `markdown` or `html` document."""
    from recipes.reports.render.markdown import render_markdown
    from recipes.reports.render.page import render_html

    return (render_markdown if format == "markdown" else render_html)(report)
