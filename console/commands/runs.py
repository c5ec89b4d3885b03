"""`stepdeck runs`"""

from typing import Annotated, Any, get_args

import typer

from console.commands.common.flags import DbFlag, JsonFlag
from console.commands.common.output import note, print_json, print_table
from console.session.settings import load_settings
from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.support.display import milliseconds, number
from recipes.reports.content.listing import model_name, outcome, started, took_ms
from storage.db.records import Run, RunKind
from storage.history import History
from storage.inspect.windows import count_steps

_ROWS_SHOWN = 20
_HEADERS = ("run", "started", "name", "kind", "model", "took", "steps", "result")
_LISTED = (
    *("run_id", "kind", "name", "label", "state", "note", "verdict"),
    *("started_unix", "ended_unix", "model", "device", "simulated", "url"),
)

app = typer.Typer(add_completion=False)


@app.callback(invoke_without_command=True)
def list_runs(
    context: typer.Context,
    kind: Annotated[
        str | None, typer.Option(help=f"Only this kind: {', '.join(get_args(RunKind))}.")
    ] = None,
    search: Annotated[
        str | None, typer.Option(help="Only runs with this text in the name, label or model.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=10**9,
            help=f"How many to list: by default {_ROWS_SHOWN}, or all with --json.",
        ),
    ] = None,
    db: DbFlag = None,
    json: JsonFlag = False,
) -> None:
    """List the stored runs, the newest first."""
    if context.invoked_subcommand:
        if kind or search or limit or db or json:
            raise BadInput("`runs label` takes only --db, after the word label")
        return
    kinds: dict[str | None, RunKind] = {name: name for name in get_args(RunKind)}
    if kind is not None and kind not in kinds:
        raise BadInput(unknown("kind", kind, get_args(RunKind)))
    with History(load_settings(db=db).db, create=False) as history:
        found = history.runs.list(kind=kinds.get(kind), search=search)
        runs = found[: limit or (None if json else _ROWS_SHOWN)]
        rows = [_facts(history, run) for run in runs]
    if json:
        print_json(rows)
    elif runs:
        cells = map(_cells, runs, (row["steps"] for row in rows))
        print_table(_HEADERS, cells, right={"run", "took", "steps"}, spare={"kind", "took"})
        if len(found) > len(runs):
            note(f"and {len(found) - len(runs):,} older; raise --limit to see them", "muted")
    elif kind or search:
        note("No run matches.")
    else:
        note("No runs yet. Make one with `stepdeck run quickstart` or `stepdeck record`.")


@app.command()
def label(
    run: Annotated[str, typer.Argument(help="A run's id, or `last`.")],
    text: Annotated[str, typer.Argument(help='The label; "" removes it.')],
    db: DbFlag = None,
) -> None:
    """Label a run. Pruning by age and retention leave a labelled run alone."""
    with History(load_settings(db=db).db, create=False) as history:
        history.runs.label(history.runs.get(run).run_id, text)


def _facts(history: History, run: Run) -> dict[str, Any]:
    steps = count_steps(history, history.events.ranges(run.run_id)) or None
    return {name: getattr(run, name) for name in _LISTED} | {"steps": steps}


def _cells(run: Run, steps: int | None) -> list[object]:
    name = f"{run.name} ({run.label})" if run.label else run.name
    figures = milliseconds(took_ms(run)), number(steps)
    return [run.run_id, started(run), name, run.kind, model_name(run), *figures, outcome(run)]
