"""`stepdeck export`"""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, TextIO

import typer

from console.commands.common.flags import DbFlag, RangeArgument, ServerFlag
from console.commands.common.output import data_out, note
from console.commands.common.progress import working
from console.commands.common.report_flags import as_page
from console.session.settings import load_settings
from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.support.times import on_server
from recipes.reports.content.coverage import scraped_servers, some_names
from recipes.stored import StoredRun
from storage.exchange.export import FORMATS, export, replacing
from storage.exchange.quotes import EarlyErrors
from storage.history import History

_REPORTS = ("markdown", "html")
_OTHER_NAMES = {"md": "markdown", "htm": "html", "ndjson": "jsonl", "pftrace": "perfetto"}


def command(
    run: RangeArgument = "last",
    format: Annotated[
        str | None,
        typer.Option(
            "--format",
            "-f",
            help="csv, jsonl, parquet, perfetto, markdown or html. By default, as -o ends.",
        ),
    ] = None,
    view: Annotated[
        str | None,
        typer.Option(help="For rows of data: steps (the default), requests, trials or another."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A file, in place of standard output.")
    ] = None,
    server: ServerFlag = None,
    db: DbFlag = None,
) -> None:
    """Write a run as data, as a trace for ui.perfetto.dev, or as a report."""
    chosen = _format(format, output)
    if view and chosen in _REPORTS:
        raise BadInput("a report holds the whole run; --view is for csv, jsonl and parquet")
    if chosen == "parquet" and output is None and sys.stdout.isatty():
        raise BadInput("Parquet is not text; give -o FILE")
    with History(load_settings(db=db).db, create=False) as history:
        found = StoredRun(history, on_server(run, server))
        with ExitStack() as stack:
            file = stack.enter_context(replacing(output)) if output else data_out()
            if output or not sys.stdout.isatty():
                stack.enter_context(working(f"Writing {found.name}"))
            if chosen in _REPORTS:
                _write_report(found, chosen, file)
            else:
                export(history, found.run_id, chosen, file, view, found.part)
        is_of_steps = view in (None, "steps", "requests") and chosen not in (*_REPORTS, "perfetto")
        if is_of_steps and (scraped := scraped_servers(found.boots.values())):
            note(f"{some_names(scraped)} gave no steps; see --view samples", "muted")
    if output is not None:
        note(f"Wrote {found.name} to {output}")


def _format(given: str | None, output: Path | None) -> str:
    known = (*FORMATS, *_REPORTS)
    name = (given or (output.suffix[1:] if output else "")).lower()
    name = _OTHER_NAMES.get(name, name)
    if name in known:
        return name
    if given:
        raise BadInput(unknown("format", given, known))
    raise BadInput(f"choose a --format: {', '.join(known)}")


def _write_report(run: StoredRun, format: str, file: TextIO) -> None:
    from recipes.reports.content.runs import run_report

    file.write(as_page(EarlyErrors(run.history, run.run_id).out_of(run_report(run)), format))
