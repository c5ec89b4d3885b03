"""`stepdeck clients`"""

from typing import Annotated

import typer

from console.commands.common.flags import DbFlag, JsonFlag, RangeArgument, ServerFlag
from console.commands.common.output import print_json
from console.commands.common.progress import working
from console.commands.common.report_flags import print_report
from console.session.settings import load_settings
from engine_bridge.support.times import on_server
from recipes.reports.content.clients import clients_report
from recipes.stored import StoredRun
from storage.history import History

_SHOWN = 20


def command(
    run: RangeArgument = "last",
    limit: Annotated[
        int | None,
        typer.Option(min=1, help="How many to show.", show_default=f"{_SHOWN}, or all in JSON"),
    ] = None,
    server: ServerFlag = None,
    db: DbFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Load, latency, and the stall time caused and suffered, for each `user` of the requests."""
    with History(load_settings(db=db).db, create=False) as history, working():
        stored = StoredRun(history, on_server(run, server), observed=True)
        found = stored.clients()
        report = clients_report(stored, found, limit or _SHOWN)
    if as_json:
        print_json(found[:limit])
    else:
        print_report(report, everything=True)
