"""`stepdeck compare`"""

from typing import Annotated

import typer

from console.commands.common.flags import DbFlag, JsonFlag
from console.commands.common.output import print_json
from console.commands.common.report_flags import AllFlag, CellFlag, print_report, refuse_beside_json
from console.session.settings import load_settings
from recipes.analysis.result import compare_results
from recipes.reports.content.results import result_report
from recipes.stored import StoredRun
from storage.history import History


def command(
    before: Annotated[str, typer.Argument(help="The baseline: a run's id.", show_default=False)],
    after: Annotated[str, typer.Argument(help="A run's id, or `last`.", show_default=False)],
    cell: CellFlag = None,
    everything: AllFlag = False,
    db: DbFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare two stored runs, on the cells and arms that they have in common."""
    if as_json:
        refuse_beside_json(cell, everything)
    with History(load_settings(db=db).db, create=False) as history:
        result = compare_results(*(StoredRun(history, run).result() for run in (before, after)))
    if as_json:
        print_json(result)
    else:
        print_report(result_report(result, cell), everything)
