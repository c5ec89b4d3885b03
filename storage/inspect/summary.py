"""A run of any length in a few figures. What was not measured is None."""

import msgspec

from engine_bridge.support.arithmetic import ratio
from engine_bridge.telemetry.steps import Metrics
from storage.db import blocks
from storage.db.records import EventGap
from storage.history import History
from storage.inspect.stretches import Part, spans_of, stretches, view_of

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
    event_gaps: list[EventGap]


def summarize(history: History, run_id: int, part: Part = None) -> Summary:
    spans = spans_of(history, run_id, part)
    with history.database.connection() as connection:
        places = map(history.events.place, spans)
        found = [each for place in places for each in blocks.totals_of(connection, *place)]
    totals, outcomes = blocks.merged(found)
    duration_s = sum(each.seconds for each in part or stretches(history, spans)) or None
    metrics: Metrics = {"duration_s": duration_s, **totals.metrics()}
    metrics["longest_gap_ms"] = totals.peaks.get("longest_gap_ms")
    if not metrics["steps"] and (sampled := _from_samples(history, run_id, part))["samples"]:
        metrics = dict.fromkeys(metrics) | {"duration_s": duration_s} | sampled
    metrics["output_tokens_per_s"] = ratio(metrics["output_tokens"], duration_s)
    gaps = history.database.rows(
        f"SELECT boot_id, first_seq, last_seq FROM {view_of(history, 'gaps', run_id, part)}"
    )
    return Summary(metrics=metrics, outcomes=outcomes, event_gaps=[EventGap(*row) for row in gaps])


def count_steps(history: History, run_id: int) -> int:
    with history.database.connection() as connection:
        spans = history.events.ranges(run_id)
        return sum(blocks.count_steps(connection, *history.events.place(span)) for span in spans)


def _from_samples(history: History, run_id: int, part: Part) -> Metrics:
    figures = ", ".join(_SAMPLE_FIGURES.values())
    row = history.database.rows(
        f"SELECT {figures} FROM {view_of(history, 'samples', run_id, part)}"
    )[0]
    return dict(zip(_SAMPLE_FIGURES, row, strict=True))
