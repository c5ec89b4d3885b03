"""`--keep-steps`: deletes old steps that only decoded, and keeps their totals for each grain.

What stays is all that tells one request or stall from another: request events, the steps that
carried prompts, each grain's longest token gaps, and the step before each of these, from which its
gap is measured.
"""

import heapq
import time
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from storage.db import blocks
from storage.db.database import to_json
from storage.db.records import Range
from storage.history import History

GAPS_KEPT = 20  # in each grain
_IN_BLOCK = "boot = ?1 AND seq BETWEEN ?2 AND ?3"
_ONE_OF = "boot = ? AND seq IN (SELECT value FROM json_each(?))"

# Experiments and labelled recordings keep their steps, even those that they share with others.
_CANDIDATES = f"""
SELECT boot_id, block FROM step_blocks k JOIN boot_records USING (boot)
WHERE NOT thinned AND NOT EXISTS (
    SELECT 1 FROM run_ranges r JOIN run_records USING (run_id)
    WHERE r.boot = k.boot AND (kind != 'recording' OR label NOT NULL)
    AND block BETWEEN first_seq / {blocks.BLOCK_EVENTS} AND last_seq / {blocks.BLOCK_EVENTS})
ORDER BY boot, block
"""


class _Step(NamedTuple):
    seq: int
    grain: int
    replica: int
    gap_ms: float
    is_plain: bool  # it only decoded


def blocks_to_thin(history: History, age_s: float) -> Iterator[tuple[str, int]]:
    """The boot id and number of each whole block of events that are older than that."""
    cutoff, events = time.time() - age_s, history.events
    for boot_id, candidates in groupby(history.database.rows(_CANDIDATES), lambda row: row[0]):
        moment = events.boot(boot_id).time_at(cutoff)
        for _, block in candidates:
            times = events.time_span(Range(boot_id, *blocks.seq_range(block)))
            if times and times[1] >= moment:
                break
            yield boot_id, block


def thin_block(history: History, boot_id: str, block: int) -> None:
    database, span = history.database, Range(boot_id, *blocks.seq_range(block))
    history.digests.keep(span)
    place = boot, _, _ = history.events.place(span)
    with database.write() as connection:
        if not connection.execute(
            "UPDATE step_blocks SET thinned = 1 WHERE boot = ? AND block = ? AND NOT thinned",
            (boot, block),
        ).rowcount:
            return  # another recorder was quicker
        for start, seqs in _spare_steps(history, place):
            chosen = boot, to_json(seqs)
            totals = blocks.packed([blocks.read_totals(connection, _ONE_OF, chosen)])
            digest = history.digests.of_steps(_ONE_OF, chosen).compact()
            where = boot, seqs[len(seqs) // 2], seqs[0], seqs[-1], start
            connection.execute(
                "INSERT INTO thinned_steps VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (*where, totals.peaks.get("longest_gap_ms"), to_json(totals), digest),
            )
            connection.execute(f"DELETE FROM step_events WHERE {_ONE_OF}", chosen)


def _spare_steps(
    history: History, place: tuple[int, int, int]
) -> Iterator[tuple[float, list[int]]]:
    """Each grain's start, and the seqs of its steps that may go."""
    from engine_bridge.telemetry.digests import GRAIN_S  # numpy is slow to import

    rows = history.database.rows
    steps = [
        _Step(*row)
        for row in rows(
            f"SELECT seq, CAST(time / {GRAIN_S} AS INTEGER), replica, ifnull(gap_ms, 0),"
            f" prefill_tokens = 0 AND NOT ifnull(retracted, 0) FROM step_events WHERE {_IN_BLOCK}",
            *place,
        )
    ]
    grains: dict[int, list[_Step]] = {}
    for step in steps:
        grains.setdefault(step.grain, []).append(step)
    telling = {step.seq for step in steps if not step.is_plain}
    kept = set()
    for grain in grains.values():
        telling.update(s.seq for s in heapq.nlargest(GAPS_KEPT, grain, key=lambda s: s.gap_ms))
        kept.add(grain[0].seq)  # so that a search for the grain's start finds it
    preemptions = rows(
        f"SELECT seq, replica FROM request_events WHERE {_IN_BLOCK} AND phase = 'retraction'",
        *place,
    )
    telling.update(seq for seq, _ in preemptions)
    latest: dict[int, int] = {}
    for seq, replica in sorted([*preemptions, *((step.seq, step.replica) for step in steps)]):
        if seq in telling and replica in latest:
            kept.add(latest[replica])
        latest[replica] = seq
    kept |= telling | set(latest.values())  # the next block's first gaps begin at these

    # `compare --switch` cuts at a switch, which is no grain's start.
    switches = rows("SELECT time FROM policy_events WHERE boot = ?", place[0])
    whole = {int(moment / GRAIN_S) for (moment,) in switches}
    for number, grain in grains.items():
        if number not in whole and (seqs := [s.seq for s in grain if s.seq not in kept]):
            yield number * GRAIN_S, seqs
