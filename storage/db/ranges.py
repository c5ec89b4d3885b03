"""Inclusive ranges of event seqs: those a run covers (`run_ranges`), and those the file holds."""

import sqlite3
from collections.abc import Iterable, Iterator

from storage.db.database import insert_many

SeqSpan = tuple[int, int]

_PLACE = ("boot", "first_seq", "last_seq")
_TOUCHING = "boot = :boot AND first_seq <= :last + 1 AND last_seq >= :first - 1"


def holes(first: int, last: int, spans: Iterable[SeqSpan]) -> Iterator[SeqSpan]:
    """The parts of first..last that lie in none of the spans, which may overlap."""
    for start, end in sorted(spans):
        if first < start <= end and first <= last:
            yield first, min(start - 1, last)
        if start <= end:
            first = max(first, end + 1)
    if first <= last:
        yield first, last


def stored(connection: sqlite3.Connection, boot: int, first: int, last: int) -> list[SeqSpan]:
    """The stored ranges that overlap or adjoin first..last."""
    return connection.execute(
        f"SELECT first_seq, last_seq FROM stored_ranges WHERE {_TOUCHING} ORDER BY first_seq",
        {"boot": boot, "first": first, "last": last},
    ).fetchall()


def mark_stored(connection: sqlite3.Connection, boot: int, first: int, last: int) -> None:
    spans = [*stored(connection, boot, first, last), (first, last)]
    _replace_stored(connection, boot, (first, last), [_hull(spans)])


def mark_deleted(connection: sqlite3.Connection, boot: int, first: int, last: int) -> None:
    spans = stored(connection, boot, first, last)
    left = [part for span in spans for part in holes(*span, [(first, last)])]
    _replace_stored(connection, boot, (first, last), left)


def cover(
    connection: sqlite3.Connection, run_id: int, boot: int, first_seq: int, last_seq: int
) -> None:
    """Make these events part of the run."""
    rows = connection.execute(
        "SELECT range_id, first_seq, last_seq, cut FROM run_ranges"
        f" WHERE run_id = :run AND {_TOUCHING} ORDER BY first_seq",
        {"run": run_id, "boot": boot, "first": first_seq, "last": last_seq},
    ).fetchall()
    connection.executemany("DELETE FROM run_ranges WHERE range_id = ?", [row[:1] for row in rows])
    first, last = _hull([*(row[1:3] for row in rows), (first_seq, last_seq)])
    range_id = min((row[0] for row in rows), default=None)  # it keeps its place in the run
    still_cut = bool(rows and rows[-1][3] and last_seq < last)
    insert_many(
        connection,
        "run_ranges",
        ("range_id", "run_id", *_PLACE, "cut"),
        [(range_id, run_id, boot, first, last, still_cut)],
    )


def _replace_stored(
    connection: sqlite3.Connection, boot: int, touching: SeqSpan, spans: list[SeqSpan]
) -> None:
    place = {"boot": boot, "first": touching[0], "last": touching[1]}
    connection.execute(f"DELETE FROM stored_ranges WHERE {_TOUCHING}", place)
    insert_many(connection, "stored_ranges", _PLACE, [(boot, *span) for span in spans])


def _hull(spans: list[SeqSpan]) -> SeqSpan:
    return min(first for first, _ in spans), max(last for _, last in spans)
