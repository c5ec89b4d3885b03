"""Cached step totals, so that a long run is summed without reading its steps.

A block here is BLOCK_EVENTS consecutive events of one boot, not a KV cache block. It is closed
once its last event, or a later one, is stored. Each closed block has a row in `step_blocks`.
"""

import heapq
import math
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from operator import add
from typing import Any

import msgspec

from engine_bridge.telemetry.histogram import BIN_MS, Histogram, bin_of
from engine_bridge.telemetry.steps import PEAKS, StepSums
from engine_bridge.telemetry.window import Latency, Window
from storage.db.database import insert_many, to_json
from storage.db.ranges import SeqSpan, holes

BLOCK_EVENTS = 2**14

# What `Window.add_steps` sums, in SQL.
STALL = "prefill_tokens > 0 AND decode_reqs > 0"
WORK_MS = "(duration_ms + launch_ms - ifnull(lent_ms, 0))"  # StepEvent.work_ms
_SUMS = {
    "steps": "count(*)",
    "decode_only_steps": "sum(prefill_tokens = 0)",
    "prefill_steps": "sum(prefill_tokens > 0)",
    "copacked_steps": "sum(prefill_reqs > 1)",
    "contended_steps": "sum(contended)",
    "stall_steps": f"sum({STALL})",
    "stall_total_ms": f"total({WORK_MS}) FILTER (WHERE {STALL})",
    "prefill_ms": f"sum({WORK_MS}) FILTER (WHERE prefill_tokens > 0 OR contended)",
    "decode_ms": f"sum({WORK_MS}) FILTER (WHERE decode_reqs > 0)",
    "contended_ms": f"sum({WORK_MS}) FILTER (WHERE contended)",
    "contended_prefill_ms": f"sum({WORK_MS} * (prefill_tokens > 0)) FILTER (WHERE contended)",
    "prefill_tokens": "sum(prefill_tokens)",
    "decode_tokens": "sum(decode_tokens)",
    "output_tokens": "sum(output_tokens)",
    "cached_tokens": "sum(cached_tokens)",
    "draft_tokens": "sum(draft_tokens)",
    "accepted_tokens": "sum(accepted_tokens)",
    "retractions": "sum(retracted)",
}
_PEAKS = {
    "stall_max_ms": f"max({WORK_MS}) FILTER (WHERE {STALL})",
    "longest_gap_ms": "max(gap_ms)",
    "replicas": "count(DISTINCT replica)",
    **{name: f"max({field})" for name, field in PEAKS.items()},
}
_DURATIONS: dict[Latency, str] = {
    "stall": f"json_group_array({WORK_MS}) FILTER (WHERE {STALL})",
    "decode_step": f"json_group_array({WORK_MS}) FILTER (WHERE prefill_tokens = 0)",
    "schedule": "json_group_array(schedule_ms) FILTER (WHERE schedule_ms NOT NULL)",
}
_WITHIN = "boot = ? AND seq BETWEEN ? AND ?"


class BlockTotals(msgspec.Struct):
    """The totals of some events. A name is absent where no step gave a value.

    `durations` counts the steps of each exact length. A stored block has `buckets` in its place:
    the number of the first histogram bin, and the count in each bin from there.
    """

    sums: dict[str, int | float] = {}
    peaks: dict[str, int | float] = {}
    durations: dict[str, dict[float, int]] = {}
    buckets: dict[str, tuple[int, list[int]]] = {}


def refresh_totals(connection: sqlite3.Connection, boot: int, first: int, last: int) -> None:
    """Renew the totals of the closed blocks that these newly stored events fall in."""
    newest = "SELECT max(last_seq) FROM stored_ranges WHERE boot = ?"
    preemptions = f"SELECT count(*) FROM request_events WHERE {_WITHIN} AND phase = 'retraction'"
    closed = (connection.execute(newest, (boot,)).fetchone()[0] + 1) // BLOCK_EVENTS
    for block in range(first // BLOCK_EVENTS, min(last // BLOCK_EVENTS + 1, closed)):
        totals = packed(_totals_within(connection, boot, *seq_range(block)))
        row = {
            "boot": boot,
            "block": block,
            "steps": totals.sums["steps"],
            "longest_gap_ms": totals.peaks.get("longest_gap_ms", 0.0),
            "retractions": connection.execute(preemptions, (boot, *seq_range(block))).fetchone()[0],
            "totals": to_json(totals),
        }
        forget(connection, boot, *seq_range(block))
        insert_many(connection, "step_blocks", tuple(row), [tuple(row.values())])


def forget(connection: sqlite3.Connection, boot: int, first: int, last: int) -> None:
    connection.execute(
        "DELETE FROM step_blocks WHERE boot = ? AND block BETWEEN ? AND ?",
        (boot, first // BLOCK_EVENTS, last // BLOCK_EVENTS),
    )


def totals_of(
    connection: sqlite3.Connection, boot: int, first: int, last: int
) -> Iterator[BlockTotals]:
    """Totals that together cover first..last."""
    cached, uncached = split(connection, "totals", boot, first, last)
    decode = msgspec.json.Decoder(BlockTotals).decode
    yield from map(decode, cached.values())
    for span in uncached:
        yield from _totals_within(connection, boot, *span)


def packed(parts: Iterable[BlockTotals]) -> BlockTotals:
    """The parts added up, in the form that is stored."""
    whole, bins = BlockTotals(), {name: Counter[int]() for name in _DURATIONS}
    for part in parts:
        for name, amount in part.sums.items():
            whole.sums[name] = whole.sums.get(name, 0) + amount
        for name, peak in part.peaks.items():
            whole.peaks[name] = max(whole.peaks.get(name, peak), peak)
        for name in _DURATIONS:
            for duration, count in part.durations.get(name, {}).items():
                bins[name][bin_of(duration)] += count
            first, counts = part.buckets.get(name, (0, []))
            bins[name].update(dict(enumerate(counts, first)))
    whole.buckets = {
        name: (min(found), [found[bucket] for bucket in range(min(found), max(found) + 1)])
        for name, found in bins.items()
        if found
    }
    return whole


def merged(parts: Iterable[BlockTotals]) -> Window:
    """Add up block totals into one Window."""
    sums: Any = Counter()  # a Counter's `update` adds
    durations: dict[str, Counter[float]] = {name: Counter() for name in _DURATIONS}
    bins: dict[str, list[int]] = {name: [0] * len(BIN_MS) for name in _DURATIONS}
    window = Window()
    for part in parts:
        sums.update(part.sums)
        for name, peak in part.peaks.items():
            window.add_peak(name, peak)
        for name, exact in part.durations.items():
            durations[name].update(exact)
        for name, (first, counts) in part.buckets.items():
            place = slice(first, first + len(counts))
            bins[name][place] = map(add, bins[name][place], counts)
    for name in _DURATIONS:
        durations[name].update({ms: n for ms, n in zip(BIN_MS, bins[name], strict=True) if n})
        longest = window.peaks.get(f"{name}_max_ms")
        window.latencies[name] = Histogram.binned(durations[name], longest)
    window.sums, window.unknown = StepSums(**sums), frozenset(_SUMS.keys() - sums.keys())
    return window


def count_steps(connection: sqlite3.Connection, boot: int, first: int, last: int) -> int:
    cached, uncached = split(connection, "steps", boot, first, last)
    counts = (
        f"SELECT count(*) FROM step_events WHERE {_WITHIN}",
        f"SELECT total(json_extract(totals, '$.sums.steps')) FROM thinned_steps WHERE {_WITHIN}",
    )
    counted = [
        connection.execute(count, (boot, *span)).fetchone()[0]
        for span in uncached
        for count in counts
    ]
    return int(sum(cached.values()) + sum(counted))


def longest_gaps(
    connection: sqlite3.Connection, boot: int, first: int, last: int, limit: int
) -> list[tuple[float, int]]:
    """(gap_ms, seq) of the steps whose decodes waited longest. They lie in the `limit` blocks
    with the longest gaps, or outside every block."""
    cached, uncached = split(connection, "longest_gap_ms", boot, first, last)
    likely = [seq_range(block) for block in heapq.nlargest(limit, cached, key=cached.__getitem__)]
    select = (
        f"SELECT gap_ms, seq FROM step_events WHERE {_WITHIN} AND gap_ms NOT NULL"
        " ORDER BY gap_ms DESC, seq LIMIT ?"
    )
    rows = [
        row
        for span in sorted(uncached + likely)
        for row in connection.execute(select, (boot, *span, limit))
    ]
    return heapq.nlargest(limit, rows, key=lambda row: row[0])


def with_preemptions(
    connection: sqlite3.Connection, boot: int, first: int, last: int
) -> list[SeqSpan]:
    """The parts of first..last that may hold a preemption."""
    cached, uncached = split(connection, "retractions", boot, first, last)
    return uncached + [seq_range(block) for block, preemptions in cached.items() if preemptions]


def split(
    connection: sqlite3.Connection, column: str, boot: int, first: int, last: int
) -> tuple[dict[int, Any], list[SeqSpan]]:
    """Split first..last into whole cached blocks, as {block: its `column`}, and the other spans."""
    lowest = 0 if first <= 1 else math.ceil(first / BLOCK_EVENTS)
    rows = connection.execute(
        f"SELECT block, {column} FROM step_blocks WHERE boot = ? AND block BETWEEN ? AND ?"
        " ORDER BY block",
        (boot, lowest, (last + 1) // BLOCK_EVENTS - 1),
    ).fetchall()
    return dict(rows), list(holes(first, last, [seq_range(row[0]) for row in rows]))


def _totals_within(connection: sqlite3.Connection, *place: int) -> list[BlockTotals]:
    """Of the steps that are held, and of those that were thinned."""
    thinned = connection.execute(f"SELECT totals FROM thinned_steps WHERE {_WITHIN}", place)
    gone = [msgspec.json.decode(totals, type=BlockTotals) for (totals,) in thinned]
    return [read_totals(connection, _WITHIN, place), *gone]


def read_totals(
    connection: sqlite3.Connection, where: str, parameters: Sequence[object]
) -> BlockTotals:
    expressions = _SUMS | _PEAKS | _DURATIONS
    row = connection.execute(
        f"SELECT {', '.join(expressions.values())} FROM step_events WHERE {where}", parameters
    ).fetchone()
    values = dict(zip(expressions, row, strict=True))
    return BlockTotals(
        sums={name: values[name] for name in _SUMS if values[name] is not None},
        peaks={name: values[name] for name in _PEAKS if values[name] is not None},
        durations={name: Counter(msgspec.json.decode(values[name])) for name in _DURATIONS},
    )


def seq_range(block: int) -> SeqSpan:
    return block * BLOCK_EVENTS, (block + 1) * BLOCK_EVENTS - 1
