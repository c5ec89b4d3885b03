"""A run of any length in a few figures. Not measured is None."""

import msgspec

from storage.db import blocks
from storage.db.records import EventGap, Range
from storage.history import History

Metrics = dict[str, int | float | None]

_COUNTS = (
    "steps",
    "decode_only_steps",
    "prefill_steps",
    "copacked_steps",
    "contended_steps",
    "stall_steps",
    "stall_total_ms",
    "prefill_tokens",
    "output_tokens",
    "cached_tokens",
    "retractions",
)
_PEAKS = (
    "stall_max_ms",
    "longest_gap_ms",
    "peak_running",
    "peak_waiting",
    "peak_kv_used_blocks",
    "peak_memory_bytes",
)
_PERCENTILES = (("stall", 50), ("stall", 99), ("decode_step", 50), ("decode_step", 99))
_SAMPLE_FIGURES = {
    "samples": "count(*)",
    "prompt_tokens": "max(prompt_tokens_total) - min(prompt_tokens_total)",
    "output_tokens": "max(output_tokens_total) - min(output_tokens_total)",
    "retractions": "max(retractions_total) - min(retractions_total)",
    "peak_running": "max(running)",
    "peak_waiting": "max(waiting)",
    "peak_kv_usage": "max(kv_usage)",
}


class Summary(msgspec.Struct, kw_only=True):
    metrics: Metrics  # under a trial's names. In a long run, percentiles are within 1%.
    outcomes: dict[str, int]  # requests by how the engine ended them
    policy_changes: int
    gaps: list[EventGap]
    boots: int


def summarize(history: History, run_id: int) -> Summary:
    spans = history.events.ranges(run_id)
    with history.database.connection() as connection:
        totals = blocks.merged(
            part for span in spans for part in blocks.totals_of(connection, *_place(history, span))
        )
    sums, peaks = totals.sums, totals.peaks
    ends = filter(None, map(history.events.time_span, spans))
    duration_s = sum(last - first for first, last in ends) or None
    metrics: Metrics = {"duration_s": duration_s}
    metrics |= {name: sums.get(name) for name in _COUNTS}
    metrics |= {name: peaks.get(name) for name in _PEAKS}
    for name, percent in (*_PERCENTILES, ("schedule", 99)):
        value = _percentile(totals.durations[name], percent)
        metrics[f"{name}_p{percent}_ms"] = value and min(value, peaks.get(f"{name}_max_ms", value))
    metrics["prefill_share"] = _ratio(sums.get("contended_prefill_ms"), sums.get("contended_ms"))
    for work in ("prefill", "decode"):  # over the time in which there was such work
        seconds = sums.get(f"{work}_ms", 0) / 1000 / peaks.get("replicas", 1)
        metrics[f"{work}_tokens_per_s"] = _ratio(sums.get(f"{work}_tokens"), seconds)
    if not metrics["steps"] and (sampled := _from_samples(history, run_id))["samples"]:
        metrics = dict.fromkeys(metrics) | {"duration_s": duration_s} | sampled
    metrics["output_tokens_per_s"] = _ratio(metrics["output_tokens"], duration_s)
    return Summary(
        metrics=metrics,
        outcomes=dict(totals.outcomes),
        policy_changes=history.database.value(
            "SELECT count(*) FROM policy_changes WHERE run_id = ?", run_id
        ),
        gaps=history.events.gaps(run_id),
        boots=len({span.boot_id for span in spans}),
    )


def latest_latencies(history: History, run_id: int, limit: int) -> list[tuple[float | None, ...]]:
    """(queue_ms, ttft_ms, tpot_ms, e2e_ms) of the last completed requests, by the engine's clock.

    The `requests` view has the same, but cannot be read from its end.
    """
    moments = ", ".join(
        "(SELECT min(time) FROM request_events o INDEXED BY request_events_by_request"
        f" WHERE o.request_id = e.request_id AND o.boot = e.boot AND phase = '{phase}') AS {phase}"
        for phase in ("arrival", "admission", "first_token")
    )
    found: list[tuple[float | None, ...]] = []
    for span in reversed(history.events.ranges(run_id)):
        found += history.database.rows(
            f"WITH ended AS MATERIALIZED (SELECT time, output_tokens, {moments}"
            " FROM request_events e WHERE boot = ? AND seq BETWEEN ? AND ?"
            " AND outcome IN ('stop', 'length') ORDER BY seq DESC LIMIT ?)"
            " SELECT 1000 * (admission - arrival), 1000 * (first_token - arrival),"
            " 1000 * (time - first_token) / nullif(output_tokens - 1, 0), 1000 * (time - arrival)"
            " FROM ended",
            *(*_place(history, span), limit - len(found)),
        )
    return found


def count_steps(history: History, run_id: int) -> int:
    with history.database.connection() as connection:
        spans = history.events.ranges(run_id)
        return sum(blocks.count_steps(connection, *_place(history, span)) for span in spans)


def _place(history: History, span: Range) -> tuple[int, int, int]:
    return history.events.boot_key(span.boot_id), span.first_seq, span.last_seq


def _percentile(counts: dict[float, int], percent: int) -> float | None:
    """Linear between the two nearest values, as numpy's is."""
    position = (sum(counts.values()) - 1) * percent / 100
    seen, below = 0, None
    for value in sorted(counts):
        if below is not None:
            return below + (value - below) * (position % 1)
        seen += counts[value]
        if seen - 1 >= position:
            return value
        if seen > position:
            below = value
    return None


def _ratio(amount: float | None, whole: float | None) -> float | None:
    return amount / whole if amount is not None and whole else None


def _from_samples(history: History, run_id: int) -> Metrics:
    figures = ", ".join(_SAMPLE_FIGURES.values())
    row = history.database.rows(f"SELECT {figures} FROM samples WHERE run_id = ?", run_id)[0]
    return dict(zip(_SAMPLE_FIGURES, row, strict=True))
