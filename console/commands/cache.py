"""`stepdeck cache`"""

from typing import Annotated

import typer

from console.commands.common.flags import DbFlag, JsonFlag, RangeArgument, ServerFlag
from console.commands.common.output import print_json
from console.commands.common.progress import working
from console.commands.common.report_flags import print_report
from console.session.settings import load_settings
from engine_bridge.support.times import on_server
from recipes.kinds.cache import cache_analysis
from recipes.reports.content.cache import cache_report
from recipes.stored import StoredRun
from storage.history import History

_SHOWN = 20


def command(
    run: RangeArgument = "last",
    limit: Annotated[
        int | None,
        typer.Option(
            min=1, help="How many tenants to show.", show_default=f"{_SHOWN}, or all in JSON"
        ),
    ] = None,
    server: ServerFlag = None,
    db: DbFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Prefix-cache hits, misses by cause, tenant and time, and the hit rate at other pool sizes."""
    with History(load_settings(db=db).db, create=False) as history:
        with working():
            stored = StoredRun(history, on_server(run, server), observed=True)
            found = cache_analysis(stored)
        if as_json:
            found.tenants = found.tenants[:limit]
            print_json(found)
        else:
            print_report(cache_report(stored, found, limit or _SHOWN), everything=True)
