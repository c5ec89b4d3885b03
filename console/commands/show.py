"""`stepdeck show`"""

from console.commands.common.flags import DbFlag, JsonFlag, RangeArgument, ServerFlag
from console.commands.common.output import print_json
from console.commands.common.progress import working
from console.commands.common.report_flags import AllFlag, CellFlag, print_report, refuse_beside_json
from console.session.settings import load_settings
from engine_bridge.support.times import on_server
from recipes.reports.content.runs import run_report
from recipes.reports.document import Report
from recipes.stored import StoredRun
from storage.history import History


def command(
    run: RangeArgument = "last",
    cell: CellFlag = None,
    everything: AllFlag = False,
    server: ServerFlag = None,
    db: DbFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Report on a stored run: a recipe's verdicts and their reasons, or what a recording saw."""
    if as_json:
        refuse_beside_json(cell, everything)
    with History(load_settings(db=db).db, create=False) as history:
        with working():
            stored = StoredRun(history, on_server(run, server))
            found = stored.result() if as_json else run_report(stored, cells=cell)
        if isinstance(found, Report):
            print_report(found, everything, has_cells=stored.has_trials)
        else:
            print_json(found)
