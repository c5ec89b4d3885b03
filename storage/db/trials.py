"""Trials, each stored as it ends, with its requests as their sender saw them."""

import time
from collections.abc import Iterable

import msgspec
from msgspec.structs import astuple

from storage.db.database import Database, insert_many, with_json
from storage.db.ranges import cover
from storage.db.records import ClientRequest, Range, StoredTrial

_COLUMNS = [name for name in StoredTrial.__struct_fields__ if name != "ranges"]
_RANGE_COLUMNS = ("trial_id", "run_id", "boot", "first_seq", "last_seq")
_JSON_COLUMNS = ("problems", "metrics", "policy", "detail")


class Trials:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, run_id: int, trial: StoredTrial, requests: Iterable[ClientRequest] = ()) -> int:
        """Store a trial whole or not at all, replacing any of the same cell, arm and repeat."""
        from sqlmodel import select

        from storage.db.tables import BootRow, RunRow, TrialRow, session_in

        row = TrialRow(run_id=run_id, **{n: getattr(trial, n) for n in _COLUMNS if n != "trial_id"})
        same = select(TrialRow).filter_by(
            run_id=run_id, cell=trial.cell, arm=trial.arm, repeat=trial.repeat
        )
        with session_in(self._database) as session, self._database.write() as connection:
            if earlier := session.exec(same).first():
                session.delete(earlier)
                session.flush()
            session.add(row)
            session.get_one(RunRow, run_id).active_unix = time.time()
            session.flush()
            for span in trial.ranges:
                boot = session.exec(select(BootRow.boot).filter_by(boot_id=span.boot_id)).first()
                if boot is None or span.last_seq < span.first_seq:
                    continue  # nothing of it was recorded
                place = run_id, boot, span.first_seq, span.last_seq
                insert_many(connection, "trial_ranges", _RANGE_COLUMNS, [(row.trial_id, *place)])
                cover(connection, *place)
            columns = "trial_id", *ClientRequest.__struct_fields__
            rows = [(row.trial_id, *astuple(request)) for request in requests]
            insert_many(connection, "client_requests", columns, rows)
            return row.trial_id

    def of(self, run_id: int) -> list[StoredTrial]:
        """A run's trials, in the order they ended."""
        rows = self._database.rows(
            f"SELECT {', '.join(_COLUMNS)} FROM trial_records WHERE run_id = ? ORDER BY trial_id",
            run_id,
        )
        ranges: dict[int, list[Range]] = {}
        for trial_id, *span in self._database.rows(
            "SELECT trial_id, boot_id, first_seq, last_seq FROM trial_ranges"
            " JOIN boot_records USING (boot) WHERE run_id = ? ORDER BY range_id",
            run_id,
        ):
            ranges.setdefault(trial_id, []).append(Range(*span))
        values = [with_json(_COLUMNS, row, *_JSON_COLUMNS) for row in rows]
        trials = msgspec.convert(values, list[StoredTrial], strict=False)
        for trial in trials:
            trial.ranges = ranges.get(trial.trial_id, [])
        return trials

    def at(self, boot_id: str, seq: int) -> tuple[str, str, int] | None:
        """The cell, arm and repeat of a trial in which that event happened."""
        rows = self._database.rows(
            "SELECT cell, arm, repeat FROM trial_ranges JOIN trial_records USING (trial_id)"
            " JOIN boot_records USING (boot)"
            " WHERE boot_id = ? AND ? BETWEEN first_seq AND last_seq",
            *(boot_id, seq),
        )
        return rows[0] if rows else None
