"""Delete runs, and then the events that no run covers."""

import time
from collections.abc import Collection, Mapping

from storage.db import blocks, ranges
from storage.db.event_rows import EVENT_TABLES
from storage.db.records import Range, Run
from storage.history import History

# Each transaction is short, so a recorder on the same file gets its turn and the WAL stays small.
_EVENTS_AT_ONCE = 50_000
_PAGES_AT_ONCE = 2_000


def old_runs(history: History, age_s: float, kinds: Collection[str]) -> list[Run]:
    """Ended runs of those kinds that are older than that. A label keeps a run."""
    cutoff = time.time() - age_s
    return [
        run
        for run in history.runs.list()
        if run.kind in kinds and not run.label and (run.ended_unix or cutoff) < cutoff
    ]


def delete_runs(history: History, run_ids: Collection[int]) -> None:
    """Delete all of these runs or none. Events that another run covers too are kept."""
    history.runs.delete(run_ids)
    _delete_uncovered_events(history)


def drop_old_recordings(history: History, age_s: float) -> None:
    """Retention: what unlabelled recordings hold beyond that age goes, even while they run."""
    trim_recordings(history, retention_cutoffs(history, age_s))
    delete_runs(history, [run.run_id for run in old_runs(history, age_s, ["recording"])])


def retention_cutoffs(history: History, age_s: float) -> dict[int, int]:
    """The first seq to keep, by run id, for unlabelled recordings with events older than that."""
    cutoff = time.time() - age_s
    first_seqs = {}
    for run_id, *ends in history.database.rows(
        "SELECT run_id, boot_id, first_seq, last_seq FROM run_records"
        " JOIN run_ranges USING (run_id) JOIN boot_records USING (boot)"
        " WHERE kind = 'recording' AND label IS NULL"
    ):
        span = Range(*ends)
        moment = history.events.boot(span.boot_id).time_at(cutoff)
        if (times := history.events.time_span(span)) and times[0] < moment:
            first_seqs[run_id] = history.events.seek_time(span, moment) + 1
    return first_seqs


def trim_recordings(history: History, first_seqs: Mapping[int, int]) -> None:
    """Make each run start at that seq. `delete_runs` then frees what they no longer cover."""
    with history.database.write() as connection:
        connection.executemany(
            "UPDATE run_ranges SET first_seq = max(first_seq, ?2) WHERE run_id = ?1",
            first_seqs.items(),
        )


def _delete_uncovered_events(history: History) -> None:
    database = history.database
    for (boot,) in database.rows("SELECT boot FROM boot_records"):
        while _uncovered(history, boot):
            with database.write() as connection:
                for first, last in _uncovered(history, boot)[:1]:
                    span = first, min(last, first + _EVENTS_AT_ONCE - 1)
                    for table in EVENT_TABLES:
                        connection.execute(
                            f"DELETE FROM {table.name} WHERE boot = ? AND seq BETWEEN ? AND ?",
                            (boot, *span),
                        )
                    ranges.mark_deleted(connection, boot, *span)
                    blocks.forget(connection, boot, *span)
    with database.write() as connection:
        connection.execute(
            "DELETE FROM boot_records WHERE boot NOT IN"
            " (SELECT boot FROM run_ranges UNION SELECT boot FROM stored_ranges)"
        )
    with database.connection() as connection:
        for _ in range(0, database.value("PRAGMA freelist_count"), _PAGES_AT_ONCE):
            connection.executescript(f"PRAGMA incremental_vacuum({_PAGES_AT_ONCE})")


def _uncovered(history: History, boot: int) -> list[ranges.SeqSpan]:
    select = "SELECT first_seq, last_seq FROM {} WHERE boot = ?"
    covered = history.database.rows(select.format("run_ranges"), boot)
    held = history.database.rows(select.format("stored_ranges"), boot)
    return [part for first, last in held for part in ranges.holes(first, last, covered)]
