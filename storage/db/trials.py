"""Trials, each stored as it ends, with its requests as their sender saw them."""

import time
from collections.abc import Iterable

import msgspec
from msgspec.structs import astuple

from storage.db.database import Database, optional_json, to_json, with_json
from storage.db.ranges import cover
from storage.db.records import ClientRequest, Range, StoredTrial

_COLUMNS = [name for name in StoredTrial.__struct_fields__ if name != "ranges"]
_JSON_COLUMNS = ("problems", "metrics", "policy", "detail")


class Trials:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, run_id: int, trial: StoredTrial, requests: Iterable[ClientRequest] = ()) -> int:
        """Store it whole or not at all, in place of any with the same cell, arm and repeat."""
        from storage.db.tables import TrialRangeRow, TrialRow, insert, insert_many

        row = TrialRow(
            run_id=run_id,
            cell=trial.cell,
            arm=trial.arm,
            repeat=trial.repeat,
            valid=trial.valid,
            problems=to_json(trial.problems),
            output_hash=trial.output_hash,
            metrics=to_json(trial.metrics),
            seed=trial.seed,
            policy=optional_json(trial.policy),
            detail=to_json(trial.detail),
        )
        with self._database.write() as connection:
            connection.execute(
                "DELETE FROM trial_records WHERE (run_id, cell, arm, repeat) = (?, ?, ?, ?)",
                (run_id, trial.cell, trial.arm, trial.repeat),
            )
            trial_id = insert(connection, row)
            for span in trial.ranges:
                boot = self._database.value(
                    "SELECT boot FROM boot_records WHERE boot_id = ?", span.boot_id
                )
                if boot is None or span.last_seq < span.first_seq:
                    continue  # nothing of it was recorded
                ends = {"first_seq": span.first_seq, "last_seq": span.last_seq}
                insert(
                    connection, TrialRangeRow(trial_id=trial_id, run_id=run_id, boot=boot, **ends)
                )
                cover(connection, run_id, boot, **ends)
            insert_many(connection, "client_requests", [(trial_id, *astuple(r)) for r in requests])
            connection.execute(
                "UPDATE run_records SET active_unix = ? WHERE run_id = ?", (time.time(), run_id)
            )
        return trial_id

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

    def requests(self, trial_id: int) -> list[ClientRequest]:
        """In the order they were due."""
        names = ClientRequest.__struct_fields__
        rows = self._database.rows(
            f"SELECT {', '.join(names)} FROM client_requests WHERE trial_id = ? ORDER BY due_s",
            trial_id,
        )
        return [ClientRequest(**dict(zip(names, row, strict=True))) for row in rows]
