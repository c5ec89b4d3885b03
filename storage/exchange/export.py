"""A run as CSV, JSON Lines, Parquet or a Perfetto trace, streamed in bounded memory."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TextIO

import msgspec

from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.support.hash_key import is_keyed
from engine_bridge.support.parquet import require_pyarrow
from engine_bridge.support.private import replace_privately
from storage.db.event_rows import EVENT_TABLES, STEPS
from storage.exchange.perfetto import write_trace
from storage.exchange.quotes import EarlyErrors
from storage.history import History
from storage.inspect.query import VIEWS
from storage.inspect.timed_ranges import Part, view_of

FORMATS = ("csv", "jsonl", "parquet", "perfetto")

_JSON_COLUMNS = {
    *("recipe", "policy", "versions", "problems", "metrics", "remedy"),
    *(name for table in EVENT_TABLES for name in table.fields_of_type(list, dict)),
}
_TRUTH_COLUMNS = {"simulated", "valid", *STEPS.fields_of_type(bool)}
_FORMULA_MARKS = tuple("=+-@＝＋－＠")


def export(
    history: History,
    run_id: int,
    format: str,
    file: TextIO,
    view: str | None = None,
    part: Part = None,
) -> None:
    """Write the run's rows of `view`: by default its steps, or else its samples or trials."""
    if format not in FORMATS:
        raise BadInput(unknown("format", format, FORMATS))
    if format == "perfetto":
        if view:
            raise BadInput(
                "a Perfetto trace holds the whole run; --view is for csv, jsonl and parquet"
            )
        write_trace(history, run_id, file, part)
        return
    view = view or default_view(history, run_id, part)
    if view not in VIEWS:
        raise BadInput(unknown("view", view, VIEWS))
    database, early = history.database, EarlyErrors(history, run_id)
    with database.explained(), closing(database.connect(read_only=True)) as connection:
        rows = connection.execute(f"SELECT * FROM {view_of(history, view, run_id, part)}")
        write = {"csv": write_csv, "jsonl": _write_json_lines, "parquet": _write_parquet}[format]
        columns = [column[0] for column in rows.description]
        shown = _without_plain_hashes(columns, rows) if view == "requests" else rows
        write(file, columns, early.out_of_rows(columns, shown))


def default_view(history: History, run_id: int, part: Part = None) -> str:
    for view in ("steps", "samples", "trials"):
        if history.database.value(f"SELECT 1 FROM {view_of(history, view, run_id, part)} LIMIT 1"):
            return view
    return "steps"


def write_csv(file: TextIO, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    writer = csv.writer(file)
    writer.writerow(map(_as_text, columns))
    writer.writerows([_as_text(v) if type(v) is str else v for v in row] for row in rows)


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """Write `path` whole or not at all: a failure leaves what was there."""
    path = path.expanduser()
    try:
        if path.exists() and not path.is_file():  # a pipe or a device
            with path.open("w", encoding="utf-8", newline="") as file:
                yield file
            return
        if _is_database(target := path.resolve()):
            raise BadInput(f"{path} is a database; choose another file to write")
        with replace_privately(target) as file:
            yield file
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None


def _without_plain_hashes(
    columns: Sequence[str], rows: Iterable[Sequence[Any]]
) -> Iterator[Sequence[Any]]:
    """Earlier releases stored requests' hashes with no key, so they confirm a guessed text."""
    places = [columns.index(name) for name in ("prompt_hash", "output_hash")]
    for row in map(list, rows):
        for place in places:
            if row[place] and not is_keyed(row[place]):
                row[place] = None
        yield row


def _is_database(path: Path) -> bool:
    # Told by names alone: opening and closing the file would drop SQLite's locks on it.
    return path.exists() and (
        path.suffix in (".db", ".sqlite")
        or path.name.endswith(("-wal", "-shm"))
        or path.with_name(f"{path.name}-wal").exists()
    )


def _as_text(value: str) -> str:
    risky = value.startswith(("\t", "\r", "\n")) or value.lstrip().startswith(_FORMULA_MARKS)
    return f"'{value}" if risky else value


def _write_parquet(file: TextIO, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    require_pyarrow()
    from storage.exchange.parquet import write_parquet

    write_parquet(file.buffer, columns, rows, _TRUTH_COLUMNS)


def _write_json_lines(file: TextIO, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    readers: dict[str, Any] = dict.fromkeys(_JSON_COLUMNS.intersection(columns), msgspec.Raw)
    readers |= dict.fromkeys(_TRUTH_COLUMNS.intersection(columns), bool)
    encode = msgspec.json.Encoder().encode
    for row in rows:
        values = dict(zip(columns, row, strict=True))
        for name, read in readers.items():
            if values[name] is not None:
                values[name] = read(values[name])
        file.write(encode(values).decode() + "\n")
