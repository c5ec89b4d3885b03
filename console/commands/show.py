"""`stepdeck show`"""

from dataclasses import replace
from typing import Annotated

import typer

from console.commands.common.flags import DbFlag, JsonFlag, RangeArgument, ServerFlag
from console.commands.common.output import print_json
from console.commands.common.progress import working
from console.commands.common.report_flags import AllFlag, CellFlag, print_report, refuse_beside_json
from console.commands.findings import attainment_lines
from console.session.settings import load_settings
from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.times import on_server
from recipes.monitor.limits import watched_limits
from recipes.monitor.past import past_alerts
from recipes.reports.content.runs import run_report
from recipes.reports.document import Report
from recipes.stored import StoredRun
from storage.history import History


def command(
    run: RangeArgument = "last",
    cell: CellFlag = None,
    everything: AllFlag = False,
    slo: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Add a recording's attainment of this SLO.")
    ] = None,
    server: ServerFlag = None,
    db: DbFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Report on a stored run: a recipe's verdicts and their reasons, or what a recording saw."""
    limits = watched_limits(slo)
    if as_json and limits:
        raise BadInput("--slo adds to the report; for its breaches as JSON, use `findings --slo`")
    if as_json:
        refuse_beside_json(cell, everything)
    with History(load_settings(db=db).db, create=False) as history:
        with working():
            stored = StoredRun(history, on_server(run, server))
            if limits and stored.has_trials:
                raise BadInput(
                    f"--slo is for a recording, and {stored.name} is a test; `findings --slo` "
                    "judges all of its trials together"
                )
            found = stored.result() if as_json else run_report(stored, cells=cell)
            if limits and isinstance(found, Report):
                judged = attainment_lines(past_alerts(stored, limits))
                found = replace(found, conclusion=[*found.conclusion, *judged])
        if isinstance(found, Report):
            print_report(found, everything, has_cells=stored.has_trials)
        else:
            print_json(found)
