"""A recording over time, as charts of a fixed number of points that keep the spikes."""

from collections.abc import Iterator

from recipes.reports.document import DECODE, FIRST_ARM, PREFILL, STALL, Plot, Series
from storage.history import History

_POINTS = 240
_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))

# For each chart, its unit and its series: a name, a colour and the SQL of one bucket's value.
_Charts = dict[str, tuple[str, list[tuple[str, int, str]]]]
_QUEUE = ("requests", [("running", FIRST_ARM, "max(running)"), ("waiting", STALL, "max(waiting)")])
_OF_STEPS: _Charts = {
    "Longest step": (
        "ms",
        [
            ("decode only", DECODE, "max(iif(step_class = 'decode', duration_ms, NULL))"),
            ("prefill only", PREFILL, "max(iif(step_class = 'prefill', duration_ms, NULL))"),
            ("stall (both)", STALL, "max(iif(step_class = 'stall', duration_ms, NULL))"),
        ],
    ),
    "Output": ("tok/s", [("output", DECODE, "sum(coalesce(output_tokens, decode_reqs)) / ?3")]),
    "Prefill": ("tok/s", [("prompt", PREFILL, "sum(prefill_tokens) / ?3")]),
    "Queue": _QUEUE,
    "KV pool": ("blocks", [("used", FIRST_ARM, "max(kv_used_blocks)")]),
}
_OF_SAMPLES: _Charts = {
    "Output": ("tok/s", [("output", DECODE, "avg(output_tokens_per_s)")]),
    "Prefill": ("tok/s", [("prompt", PREFILL, "avg(prompt_tokens_per_s)")]),
    "Queue": _QUEUE,
    "KV pool": ("%", [("used", FIRST_ARM, "100 * max(kv_usage)")]),
    "Latency, or a floor to it": (
        "ms",
        [("TTFT p99", PREFILL, "max(ttft_p99_ms)"), ("ITL p99", DECODE, "max(itl_p99_ms)")],
    ),
}


def timeline_plots(history: History, run_id: int, stepped: bool) -> Iterator[Plot]:
    view, charts = ("steps", _OF_STEPS) if stepped else ("samples", _OF_SAMPLES)
    start, end, count = history.database.rows(
        f"SELECT min(unix_time), max(unix_time), count(*) FROM {view} WHERE run_id = ?", run_id
    )[0]
    if not count or end == start:
        return
    buckets = min(_POINTS, max(1, count // 8 if stepped else count - 1))
    width = (end - start) / buckets
    values = [sql for _, series in charts.values() for *_, sql in series]
    rows = history.database.rows(
        f"SELECT min(CAST((unix_time - ?2) / ?3 AS INTEGER), ?4 - 1) AS bucket, {', '.join(values)}"
        f" FROM {view} WHERE run_id = ?1 GROUP BY bucket ORDER BY bucket",
        *(run_id, start, width, buckets),
    )
    unit, seconds = next((pair for pair in _UNITS if end - start > 5 * pair[1]), _UNITS[-1])
    switches = history.database.rows(
        "SELECT unix_time FROM policy_changes WHERE run_id = ? AND unix_time BETWEEN ? AND ?"
        ' AND "before" != "after" LIMIT ?',
        *(run_id, start, end, _POINTS),
    )
    marks = {(at - start) / seconds: "policy switch" for (at,) in switches}
    places, *columns = zip(*rows, strict=True)
    by_sql = dict(zip(values, columns, strict=True))
    for title, (y_label, wanted) in charts.items():
        is_time = y_label == "ms"
        series = []
        for name, colour, sql in wanted:
            found = {p: v for p, v in zip(places, by_sql[sql], strict=True) if v is not None}
            if found and stepped and not is_time:  # no step means an idle engine
                found = {place: found.get(place, 0) for place in range(buckets)}
            points = [((place + 0.5) * width / seconds, value) for place, value in found.items()]
            if points:
                series.append(Series(name, points, joined=not is_time, colour=colour))
        if series:
            x_label = f"{unit} from the start" + ("; dashes are policy switches" if marks else "")
            yield Plot(title, x_label, y_label, series, log_y=is_time, marks=marks)
