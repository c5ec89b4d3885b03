"""A recording over time, as charts of a fixed number of points that keep the spikes."""

from collections.abc import Iterator

from recipes.reports.document import Plot, Series
from recipes.stored import StoredRun

_POINTS = 240
_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))

# For each chart, its unit and its series: a name, a colour and the figure that it plots.
_Charts = dict[str, tuple[str, list[tuple[str, str, str]]]]
_SHARED: _Charts = {
    "Output": ("tok/s", [("output", "decode", "output_tokens_per_s")]),
    "Prefill": ("tok/s", [("prompt", "prefill", "prompt_tokens_per_s")]),
    "Queue": ("requests", [("running", "decode", "running"), ("waiting", "pressure", "waiting")]),
}
_OF_STEPS: _Charts = {
    "Longest step": (
        "ms",
        [
            ("decode only", "decode", "longest_decode_ms"),
            ("prefill only", "prefill", "longest_prefill_ms"),
            ("stall (both)", "stall", "longest_stall_ms"),
        ],
    ),
    **_SHARED,
    "KV pool": ("blocks", [("used", "accent", "kv_used_blocks")]),
}
_OF_SAMPLES: _Charts = {
    **_SHARED,
    "KV pool": ("%", [("used", "accent", "kv_used_percent")]),
    "Latency, or a floor to it": (
        "ms",
        [("TTFT p99", "prefill", "ttft_p99_ms"), ("ITL p99", "decode", "itl_p99_ms")],
    ),
}


def timeline_plots(run: StoredRun) -> Iterator[Plot]:
    if not (cut := run.periods(_POINTS)):
        return
    stepped = bool(run.summary.metrics["steps"])
    length_s = cut.count * cut.width_s
    unit, seconds = next((pair for pair in _UNITS if length_s > 5 * pair[1]), _UNITS[-1])
    offsets = [each.unix_time - cut.start_unix for each in run.switches]
    marks = {at / seconds: "policy switch" for at in offsets[:_POINTS] if 0 <= at <= length_s}
    for title, (y_label, wanted) in (_OF_STEPS if stepped else _OF_SAMPLES).items():
        is_time = y_label == "ms"
        series = []
        for name, colour, figure in wanted:
            found = cut.figures[figure]
            if found and stepped and not is_time:  # no step means an idle engine
                found = {place: found.get(place, 0) for place in range(cut.count)}
            points = [((at + 0.5) * cut.width_s / seconds, value) for at, value in found.items()]
            if points:
                series.append(Series(name, points, joined=not is_time, colour=colour))
        if series:
            x_label = f"{unit} from the start" + ("; dashes are policy switches" if marks else "")
            yield Plot(title, x_label, y_label, series, log_y=is_time, marks=marks)
