"""`stepdeck compare`"""

from typing import Annotated, Literal

import typer

from console.commands.common.flags import RANGE_HELP, DbFlag, JsonFlag, ServerFlag
from console.commands.common.output import data_out, print_json
from console.commands.common.report_flags import (
    AllFlag,
    CellFlag,
    as_page,
    print_report,
    refuse_beside_json,
)
from console.session.settings import load_settings
from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.times import on_server
from recipes.kinds.compare import Compared
from recipes.reports.content.comparison import comparison_report
from recipes.stored import StoredRun
from storage.history import History


def command(
    before: Annotated[
        str, typer.Argument(metavar="RANGE", help=f"The baseline. {RANGE_HELP}")
    ] = "last",
    after: Annotated[
        str | None, typer.Argument(metavar="[RANGE]", help="Likewise.", show_default=False)
    ] = None,
    switch: Annotated[
        str | None,
        typer.Option(metavar="N|last", help="Compare one run before and after its Nth switch."),
    ] = None,
    cell: CellFlag = None,
    everything: AllFlag = False,
    format: Annotated[
        Literal["markdown", "html"] | None,
        typer.Option("--format", "-f", help="Print the report in this form.", show_default=False),
    ] = None,
    server: ServerFlag = None,
    db: DbFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare two runs or ranges, or one run before and after a policy switch.

    Recipes' runs are compared on the cells and arms that they have in common.
    """
    if (after is None) == (switch is None):
        raise BadInput("give two runs or ranges, or one with --switch N or --switch last")
    if format and (as_json or everything):
        raise BadInput("--format holds the whole report, so --json and --all do not apply")
    if as_json:
        refuse_beside_json(cell, everything)
    before, after = on_server(before, server), after and on_server(after, server)
    with History(load_settings(db=db).db, create=False) as history:
        if after is None:
            compared = Compared.at_switch(StoredRun.recorded(history, before), switch or "")
        else:
            compared = Compared(StoredRun(history, before), StoredRun(history, after))
        if as_json:
            print_json(compared.result)
        else:
            report = comparison_report(compared, cell)
            if format:
                data_out().write(as_page(report, format))
            else:
                has_cells = all(run.has_trials for run in compared.runs)
                print_report(report, everything, has_cells=has_cells)
