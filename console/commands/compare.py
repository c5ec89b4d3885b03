"""`stepdeck compare`"""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import typer

from console.commands.common.flags import RANGE_HELP, DbFlag, JsonFlag, ServerFlag
from console.commands.common.output import data_out, note, print_json
from console.commands.common.progress import working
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
from engine_bridge.telemetry.limits import Limit
from recipes.kinds.compare import Compared
from recipes.monitor.limits import watched_limits
from recipes.reports.content.comparison import comparison_report
from recipes.reports.content.outcomes import Outcomes
from recipes.stored import StoredRun
from storage.exchange.export import replacing
from storage.history import History

_SUFFIXES = {".html": "html", ".htm": "html", ".md": "markdown", ".markdown": "markdown"}


def command(
    before: Annotated[
        str, typer.Argument(metavar="RANGE", help=f"The baseline. {RANGE_HELP}")
    ] = "last",
    after: Annotated[
        str | None,
        typer.Argument(
            metavar="[RANGE]",
            help="What to compare with the baseline. Leave it out with --switch.",
            show_default=False,
        ),
    ] = None,
    switch: Annotated[
        str | None,
        typer.Option(metavar="N|last", help="Compare one run before and after its Nth switch."),
    ] = None,
    cell: CellFlag = None,
    everything: AllFlag = False,
    format: Annotated[
        Literal["markdown", "html"] | None,
        typer.Option(
            "--format",
            "-f",
            help="markdown or html, in place of terminal text.",
            show_default=False,
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="Write it to this .html or .md file. HTML is worded for readers new to stepdeck.",
        ),
    ] = None,
    slo: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="The SLO to report on.", show_default="the recorder's"),
    ] = None,
    server: ServerFlag = None,
    db: DbFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare two runs or ranges, or one run before and after a policy switch or a rollout.

    Recipes' runs are compared on the workloads and policies that they have in common.
    """
    if (after is None) == (switch is None):
        raise BadInput("give two runs or ranges, or one with --switch N or --switch last")
    if (format or output) and (as_json or everything):
        flag = "--format" if format else "--output"
        raise BadInput(f"{flag} holds the whole report, so --json and --all do not apply")
    if as_json:
        refuse_beside_json(cell, everything)
    page = format or (_format_of(output) if output else None)
    before, after = on_server(before, server), after and on_server(after, server)
    with History(load_settings(db=db).db, create=False) as history, working():
        if after is None:
            compared = Compared.at_switch(StoredRun.recorded(history, before), switch or "")
        else:
            compared = Compared(StoredRun(history, before), StoredRun(history, after))
        limits = _limits(compared, slo)
        if as_json:
            print_json(_as_json(compared, limits))
            return
        report = comparison_report(compared, cell, limits, for_anyone=page == "html")
    if page:
        with replacing(output) if output else nullcontext(data_out()) as file:
            file.write(as_page(report, page))
        if output:
            note(f"Wrote the comparison to {output}")
    else:
        print_report(report, everything, has_cells=all(run.has_trials for run in compared.runs))


def _as_json(compared: Compared, limits: Sequence[Limit]) -> dict[str, Any]:
    outcomes = Outcomes(compared, compared.traffic, limits).as_json() if compared.traffic else {}
    return msgspec.structs.asdict(compared.result) | outcomes


def _format_of(output: Path) -> str:
    if (format := _SUFFIXES.get(output.suffix.lower())) is None:
        raise BadInput(f"{output} ends in neither .html nor .md; choose a --format")
    return format


def _limits(compared: Compared, slo: str | None) -> Sequence[Limit]:
    if slo and not compared.traffic:
        raise BadInput("--slo applies only where both sides are traffic with steps")
    return watched_limits((compared.after.context.slo if slo is None else slo) or None)
