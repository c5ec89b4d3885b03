"""The part of a migration that SQL cannot do: recomputing values derived from stored events."""

import json
import math
import sqlite3
from collections import defaultdict
from typing import Any

from engine_bridge.telemetry.launches import Launches
from storage.db import blocks
from storage.db.event_rows import STEPS, store_bookings
from storage.db.migrating import OnStage

# In a trial's `detail`: its step times count each launch in the wrong step.
LAUNCHES_MISATTRIBUTED = "measured_unbooked"

_PAGE_STEPS = 10_000
# The simulations and imported logs of those formats had no launches.
_ASYNC_BOOTS = """
SELECT boot FROM boot_records b WHERE url NOT NULL AND (
    json_extract(description, '$.policy.overlap')
    OR EXISTS (SELECT 1 FROM policy_events WHERE boot = b.boot
               AND (json_extract("before", '$.overlap') OR json_extract("after", '$.overlap')))
    OR EXISTS (SELECT 1 FROM trial_ranges JOIN trial_records USING (trial_id)
               WHERE boot = b.boot AND json_extract(policy, '$.overlap')))
"""


def finish_migration(connection: sqlite3.Connection, version: int, on_stage: OnStage) -> None:
    """Finish the migration from that version, whose SQL has run, in the same transaction."""
    if version < 3:
        _count_stored_replicas(connection)
        on_stage("summing its mended steps")
        for late in connection.execute("SELECT * FROM late_steps").fetchall():
            blocks.refresh_totals(connection, *late)
        for (boot,) in connection.execute(_ASYNC_BOOTS).fetchall():
            _book_launches(connection, boot, on_stage)


def count_replicas(trial: dict[str, Any]) -> None:
    """Mend a trial's JSON as format 1 wrote it. Its wall time is the sum over its replicas, each
    of which ran for about the trial's duration."""
    if (profile := trial.get("profile")) and not profile.get("replicas"):
        duration_ms = 1000 * (trial["metrics"].get("duration_s") or 0)
        replicas = math.ceil(profile["wall_ms"] / duration_ms - 0.3) if duration_ms else 1
        profile["replicas"] = max(replicas, 1)
        profile["wall_ms"] /= profile["replicas"]


def _count_stored_replicas(connection: sqlite3.Connection) -> None:
    trials = connection.execute(
        "SELECT trial_id, detail, metrics FROM trial_records"
        " WHERE json_extract(detail, '$.profile.replicas') IS NULL"
    )
    for trial_id, detail, metrics in trials.fetchall():
        detail = json.loads(detail)
        count_replicas(detail | {"metrics": json.loads(metrics)})
        update = "UPDATE trial_records SET detail = ? WHERE trial_id = ?"
        connection.execute(update, (json.dumps(detail), trial_id))
    runs = "SELECT run_id, context FROM run_records WHERE json_array_length(context, '$.earlier')"
    for run_id, context in connection.execute(runs).fetchall():
        for trial in (context := json.loads(context))["earlier"]:
            count_replicas(trial)
        update = "UPDATE run_records SET context = ? WHERE run_id = ?"
        connection.execute(update, (json.dumps(context), run_id))


def _book_launches(connection: sqlite3.Connection, boot: int, on_stage: OnStage) -> None:
    """Recompute `launch_ms` and `lent_ms` for a boot that ran with async scheduling."""
    select = f"SELECT {STEPS.columns} FROM step_events WHERE boot = ? AND seq > ? ORDER BY seq"
    replicas: defaultdict[int, Launches] = defaultdict(Launches)
    newest = "SELECT max(seq) FROM step_events WHERE boot = ?"
    last, (end,) = 0, connection.execute(newest, (boot,)).fetchone()
    while page := STEPS.events(connection.execute(f"{select} LIMIT {_PAGE_STEPS}", (boot, last))):
        changed = []
        for step in page:
            step.launch_ms = None
            if held_up := replicas[step.replica].book(step):
                changed += [held_up, step]
        store_bookings(connection, boot, changed)
        last = page[-1].seq
        on_stage(f"booking the launches of boot {boot}, {last / end:.0%}")
    if last:
        blocks.refresh_totals(connection, boot, 0, last)  # which also drops their digests
    connection.execute(  # so that `findings` works their causes out again
        "UPDATE run_records SET context = json_remove(context, '$.watched')"
        " WHERE run_id IN (SELECT run_id FROM run_ranges WHERE boot = ?)",
        (boot,),
    )
    connection.execute(
        f"UPDATE trial_records SET detail = json_set(detail, '$.{LAUNCHES_MISATTRIBUTED}', 1)"
        " WHERE trial_id IN (SELECT trial_id FROM trial_ranges r WHERE boot = ? AND EXISTS ("
        " SELECT 1 FROM step_events WHERE boot = r.boot AND seq BETWEEN first_seq AND last_seq"
        " AND (launch_ms OR lent_ms)))",
        (boot,),
    )
