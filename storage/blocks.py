"""Step totals kept by blocks of events, so that a long run is summed without reading its steps."""

import math
import sqlite3
from collections import Counter
from collections.abc import Iterator

import msgspec

from storage.database import to_json
from storage.ranges import holes

BLOCK_EVENTS = 2**14
_BUCKETS_PER_E = 50  # a kept duration is within 1% of the real one

_STALL = "prefill_tokens > 0 AND decode_reqs > 0"
_SUMS = {
    "steps": "count(*)",
    "decode_only_steps": "sum(prefill_tokens = 0)",
    "prefill_steps": "sum(prefill_tokens > 0)",
    "copacked_steps": "sum(prefill_reqs > 1)",
    "contended_steps": "sum(contended)",
    "stall_steps": f"sum({_STALL})",
    "stall_total_ms": f"total(duration_ms) FILTER (WHERE {_STALL})",
    "busy_ms": "sum(duration_ms)",
    "contended_ms": "sum(duration_ms) FILTER (WHERE contended)",
    "contended_prefill_ms": "sum(duration_ms * (prefill_tokens > 0)) FILTER (WHERE contended)",
    "prefill_tokens": "sum(prefill_tokens)",
    "decode_tokens": "sum(decode_reqs)",
    "output_tokens": "sum(output_tokens)",
    "cached_tokens": "sum(cached_tokens)",
    "retractions": "sum(retracted)",
}
_PEAKS = {
    "stall_max_ms": f"max(duration_ms) FILTER (WHERE {_STALL})",
    "peak_running": "max(running)",
    "peak_waiting": "max(waiting)",
    "peak_kv_used_blocks": "max(kv_used_blocks)",
    "peak_memory_bytes": "max(memory_bytes)",
}
_DURATIONS = {
    "stall": f"json_group_array(duration_ms) FILTER (WHERE {_STALL})",
    "decode_step": "json_group_array(duration_ms) FILTER (WHERE prefill_tokens = 0)",
    "schedule": "json_group_array(schedule_ms) FILTER (WHERE schedule_ms NOT NULL)",
}
_WITHIN = "boot = ? AND seq BETWEEN ? AND ?"


class Totals(msgspec.Struct):
    """A name is absent where no step gave a value. `durations` counts the steps of each length."""

    sums: dict[str, int | float]
    peaks: dict[str, int | float]
    durations: dict[str, dict[float, int]]
    outcomes: dict[str, int]


def sum_up(connection: sqlite3.Connection, boot: int, first: int, last: int) -> None:
    """Renew the totals of the closed blocks that these newly stored events fall in."""
    from storage.tables import BlockRow, insert

    newest = "SELECT max(last_seq) FROM stored_ranges WHERE boot = ?"
    closed = (connection.execute(newest, (boot,)).fetchone()[0] + 1) // BLOCK_EVENTS
    for block in range(first // BLOCK_EVENTS, min(last // BLOCK_EVENTS + 1, closed)):
        totals = _read_totals(connection, boot, *_ends(block))
        totals.durations = {name: _rounded(counts) for name, counts in totals.durations.items()}
        row = BlockRow(
            boot=boot,
            block=block,
            steps=int(totals.sums["steps"]),
            longest_gap_ms=0.0,
            totals=to_json(totals),
        )
        forget(connection, boot, *_ends(block))
        insert(connection, row)


def forget(connection: sqlite3.Connection, boot: int, first: int, last: int) -> None:
    connection.execute(
        "DELETE FROM step_blocks WHERE boot = ? AND block BETWEEN ? AND ?",
        (boot, first // BLOCK_EVENTS, last // BLOCK_EVENTS),
    )


def totals_of(connection: sqlite3.Connection, boot: int, first: int, last: int) -> Iterator[Totals]:
    """Totals that together cover first..last."""
    kept, rest = _split(connection, "totals", boot, first, last)
    decode = msgspec.json.Decoder(Totals).decode
    yield from map(decode, kept)
    for span in rest:
        yield _read_totals(connection, boot, *span)


def count_steps(connection: sqlite3.Connection, boot: int, first: int, last: int) -> int:
    kept, rest = _split(connection, "steps", boot, first, last)
    count = f"SELECT count(*) FROM step_events WHERE {_WITHIN}"
    counted = [connection.execute(count, (boot, *span)).fetchone()[0] for span in rest]
    return int(sum(kept + counted))


def _split(
    connection: sqlite3.Connection, column: str, boot: int, first: int, last: int
) -> tuple[list, list[tuple[int, int]]]:
    """That column of the blocks wholly inside first..last, and the spans that they leave."""
    lowest = 0 if first <= 1 else math.ceil(first / BLOCK_EVENTS)
    rows = connection.execute(
        f"SELECT block, {column} FROM step_blocks WHERE boot = ? AND block BETWEEN ? AND ?",
        (boot, lowest, (last + 1) // BLOCK_EVENTS - 1),
    ).fetchall()
    return [row[1] for row in rows], list(holes(first, last, [_ends(row[0]) for row in rows]))


def _read_totals(connection: sqlite3.Connection, boot: int, first: int, last: int) -> Totals:
    expressions = _SUMS | _PEAKS | _DURATIONS
    place = boot, first, last
    row = connection.execute(
        f"SELECT {', '.join(expressions.values())} FROM step_events WHERE {_WITHIN}", place
    ).fetchone()
    values = dict(zip(expressions, row, strict=True))
    outcomes = connection.execute(
        f"SELECT outcome, count(*) FROM request_events WHERE {_WITHIN} AND outcome NOT NULL"
        " GROUP BY 1",
        place,
    )
    return Totals(
        sums={name: values[name] for name in _SUMS if values[name] is not None},
        peaks={name: values[name] for name in _PEAKS if values[name] is not None},
        durations={name: Counter(msgspec.json.decode(values[name])) for name in _DURATIONS},
        outcomes=dict(outcomes),
    )


def _rounded(counts: dict[float, int]) -> dict[float, int]:
    buckets: Counter[int] = Counter()
    for duration, count in counts.items():
        buckets[round(math.log(max(duration, 1e-6)) * _BUCKETS_PER_E)] += count
    return {float(f"{math.exp(b / _BUCKETS_PER_E):.5g}"): count for b, count in buckets.items()}


def _ends(block: int) -> tuple[int, int]:
    return block * BLOCK_EVENTS, (block + 1) * BLOCK_EVENTS - 1
