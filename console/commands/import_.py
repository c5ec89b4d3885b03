"""`stepdeck import`"""

from pathlib import Path
from typing import Annotated

import typer

from console.commands.common.flags import DbFlag, JsonFlag
from console.commands.common.output import note, out, print_json
from console.commands.common.progress import working
from console.session.settings import load_settings
from storage.exchange.importing import import_vllm_log
from storage.history import History


def command(
    log: Annotated[Path, typer.Argument(help="The log, plain or gzipped.", show_default=False)],
    label: Annotated[str | None, typer.Option(help="A label for the run.")] = None,
    db: DbFlag = None,
    json: JsonFlag = False,
) -> None:
    """Store the log of a vLLM started with --enable-logging-iteration-details as a run of steps."""
    with History(load_settings(db=db).db) as history, working(f"Reading {log.name}"):
        imported = import_vllm_log(history, log, label)
    for remark in imported.notes:
        note(remark, "pressure")
    if json:
        print_json(imported)
    else:
        run_id = imported.run_id
        out.print(f"Run {run_id} holds {imported.steps:,} steps.", end=" ")
        out.print(f"See it with `stepdeck show {run_id}` or `stepdeck stalls {run_id}`.")
