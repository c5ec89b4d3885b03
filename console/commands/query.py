"""`stepdeck query`"""

from typing import Annotated

import typer
from rich.cells import cell_len

from console.commands.common.flags import DbFlag, JsonFlag
from console.commands.common.output import data_out, note, out, print_json
from console.commands.common.progress import working
from console.session.settings import load_settings
from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.support.display import printable
from storage.exchange.export import write_csv
from storage.history import History
from storage.inspect.query import MAX_ROWS, TIME_LIMIT_S, QueryResult, run_query

_ROWS_SHOWN = 1000


def command(
    sql: Annotated[str, typer.Argument(help="One SELECT.", show_default=False)],
    timeout: Annotated[float, typer.Option(help="How long the query may run.")] = TIME_LIMIT_S,
    db: DbFlag = None,
    format: Annotated[
        str | None, typer.Option("--format", "-f", help="csv or json, in place of a table.")
    ] = None,
    csv: Annotated[bool, typer.Option("--csv", help="Short for --format csv.")] = False,
    json: JsonFlag = False,
) -> None:
    """Read the history with SQL.

    The views are runs, trials, steps, requests, policy_changes, gaps, samples and alerts.
    """
    if format not in (None, "csv", "json"):
        raise BadInput(unknown("format", str(format), ("csv", "json")))
    csv, json = csv or format == "csv", json or format == "json"
    if csv and json:
        raise BadInput("choose --csv or --json, not both")
    if not 0 < timeout <= 86_400:
        raise BadInput(f"--timeout must be above 0 and at most 86400 seconds, not {timeout:g}")
    with History(load_settings(db=db).db, create=False) as history:
        with working("Running the query"):
            result = run_query(history, sql, timeout, MAX_ROWS if csv or json else _ROWS_SHOWN)
        if not history.path.exists():
            note(f"{history.path} does not exist, so the history is empty", "pressure")
    if result.truncated and (csv or json):
        raise BadInput(
            f"the query gives more than {MAX_ROWS:,} rows; add a LIMIT, or use `stepdeck export`"
        )
    if json:
        print_json(result.objects())
    elif csv:
        write_csv(data_out(), result.columns, result.rows)
    else:
        _print_rows(result)


def _print_rows(result: QueryResult) -> None:
    """As a table, or row by row where the terminal is too narrow for one. Nothing is cut.

    `print_table` is not used because rich takes 5 s over 1,000 rows of the `steps` view.
    """
    headers = [printable(name) for name in result.columns]
    cells = [[_cell(value) for value in row] for row in result.rows]
    widths = [max(map(cell_len, column)) for column in zip(headers, *cells, strict=True)]
    if cells and out.is_terminal and sum(widths) + 2 * (len(widths) - 1) > out.width:
        width = max(map(len, headers))
        records = (zip(headers, row, strict=True) for row in cells)
        print("\n\n".join("\n".join(f"{k:<{width}}  {v}" for k, v in pairs) for pairs in records))
    else:
        numeric = [
            not any(isinstance(value, str) for value in column[1:])
            for column in zip(headers, *result.rows, strict=True)
        ]
        for row in (headers, ["-" * width for width in widths], *cells):
            print("  ".join(map(_padded, row, widths, numeric)).rstrip())
    if result.truncated:
        note(f"These are the first {_ROWS_SHOWN:,} rows; --csv and --json give all.", "pressure")
    elif not cells:
        note("No rows.", "muted")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return repr(round(value, 4)) if abs(value) >= 0.01 else f"{value:.3g}"
    return "-" if value is None else printable(value)


def _padded(text: str, width: int, right: bool) -> str:
    padding = " " * (width - cell_len(text))
    return padding + text if right else text + padding
