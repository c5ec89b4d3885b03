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
_PAUSE_S = 0.02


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
    _forget_old_servers(history, age_s)
    delete_runs(history, [run.run_id for run in old_runs(history, age_s, ["recording"])])


def retention_cutoffs(history: History, age_s: float) -> dict[int, dict[str, int]]:
    """The first seq to keep, by run and boot id, where unlabelled recordings hold older events."""
    cutoff = time.time() - age_s
    first_seqs: dict[int, dict[str, int]] = {}
    for run_id, *ends in history.database.rows(
        "SELECT run_id, boot_id, first_seq, last_seq FROM run_records"
        " JOIN run_ranges USING (run_id) JOIN boot_records USING (boot)"
        " WHERE kind = 'recording' AND label IS NULL"
    ):
        span = Range(*ends)
        moment = history.events.boot(span.boot_id).time_at(cutoff)
        moment, _ = history.events.thinned_grain(span, moment)
        if (times := history.events.time_span(span)) and times[0] < moment:
            first_seq = history.events.seek_time(span, moment) + 1
            first_seqs.setdefault(run_id, {})[span.boot_id] = first_seq
    return first_seqs


def trim_recordings(history: History, first_seqs: Mapping[int, Mapping[str, int]]) -> None:
    """Make each run start at those seqs. `delete_runs` then frees what they no longer cover."""
    with history.database.write() as connection:
        connection.executemany(
            "UPDATE run_ranges SET first_seq = max(first_seq, ?3) WHERE run_id = ?1"
            " AND boot = (SELECT boot FROM boot_records WHERE boot_id = ?2)",
            [(run_id, *cut) for run_id, cuts in first_seqs.items() for cut in cuts.items()],
        )


def _forget_old_servers(history: History, age_s: float) -> None:
    """Pods come and go, so a long recording must also let go of the boots that it has emptied.

    A server's present boot stays, or its dropped events would come back as a gap.
    """
    unlabelled = (
        "run_id IN (SELECT run_id FROM run_records WHERE kind = 'recording' AND label IS NULL)"
    )
    cutoff = time.time() - age_s
    with history.database.write() as connection:
        connection.execute(
            f"DELETE FROM run_ranges AS r WHERE {unlabelled} AND first_seq > last_seq AND EXISTS ("
            " SELECT 1 FROM boot_records own WHERE own.boot = r.boot AND (EXISTS ("
            "  SELECT 1 FROM run_ranges JOIN boot_records later USING (boot)"
            "  WHERE run_id = r.run_id AND boot > r.boot AND later.server = own.server"
            "  AND later.started_unix < ?1"
            " ) OR EXISTS (SELECT 1 FROM server_records WHERE run_id = r.run_id"
            "  AND server = own.server AND state = 'left' AND last_seen_unix < ?1)))",
            (cutoff,),
        )
        connection.execute(
            f"DELETE FROM server_records WHERE {unlabelled} AND state = 'left'"
            " AND last_seen_unix < ?",
            (cutoff,),
        )


def _delete_uncovered_events(history: History) -> None:
    database = history.database
    for (boot,) in database.rows("SELECT boot FROM boot_records"):
        while _uncovered(history, boot):
            with database.write() as connection:
                for first, last in _uncovered(history, boot)[:1]:
                    span = first, min(last, first + _EVENTS_AT_ONCE - 1)
                    for table in (*(each.name for each in EVENT_TABLES), "thinned_steps"):
                        connection.execute(
                            f"DELETE FROM {table} WHERE boot = ? AND seq BETWEEN ? AND ?",
                            (boot, *span),
                        )
                    ranges.mark_deleted(connection, boot, *span)
                    blocks.forget(connection, boot, *span)
            time.sleep(_PAUSE_S)
    with database.write() as connection:
        connection.execute(
            "DELETE FROM boot_records WHERE boot NOT IN"
            " (SELECT boot FROM run_ranges UNION SELECT boot FROM stored_ranges)"
        )
    free_pages(history)


def free_pages(history: History) -> None:
    """Give the file's unused pages back to the disk."""
    database = history.database
    with database.connection() as connection:
        for _ in range(0, database.value("PRAGMA freelist_count"), _PAGES_AT_ONCE):
            connection.executescript(f"PRAGMA incremental_vacuum({_PAGES_AT_ONCE})")


def _uncovered(history: History, boot: int) -> list[ranges.SeqSpan]:
    select = "SELECT first_seq, last_seq FROM {} WHERE boot = ?"
    covered = history.database.rows(select.format("run_ranges"), boot)
    held = history.database.rows(select.format("stored_ranges"), boot)
    return [part for first, last in held for part in ranges.holes(first, last, covered)]
