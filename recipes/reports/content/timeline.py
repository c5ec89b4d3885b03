"""Charts of a recording against the time of day, downsampled so as to keep spikes."""

import math
import time
from collections.abc import Iterator
from statistics import fmean

from engine_bridge.protocol.policy import spell_assignments
from engine_bridge.telemetry.metrics import LOAD, METRICS, Metric
from engine_bridge.telemetry.window import Metrics, Window, joined_times
from recipes.reports.document import FIGURE_COLOURS, Plot, Series
from recipes.stored import StoredRun
from storage.inspect.switches import change_of, rollouts

_POINTS = 90
_STEPS_PER_POINT = 8
_ROWS = 7
_MOST_TICKS = 6
_TICKS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200)
_DAY_S = 86_400

# For each chart, its unit and its series: a name, its key in FIGURE_COLOURS and what it plots.
_Charts = dict[str, tuple[str, list[tuple[str, str, str]]]]
_TOKENS = [
    ("output", "output", "output_tokens_per_s"),
    ("prompt", "prompt", "prompt_tokens_per_s"),
]
_QUEUE = [("running", "running", "running"), ("waiting", "waiting", "waiting")]
_OF_STEPS: _Charts = {
    "Time to first token": (
        "ms",
        [("p50", "ttft_median", "ttft_p50_ms"), ("p99", "ttft_tail", "ttft_p99_ms")],
    ),
    "Token gaps": (
        "ms",
        [
            ("p50", "itl_median", "itl_p50_ms"),
            ("longest", "itl_tail", "itl_max_ms"),
            ("p99", "other", "itl_p99_ms"),
        ],
    ),
    "Load": ("tok/s", _TOKENS),
    "Arrivals": ("req/s", [("requests", "other", "arrivals_per_s")]),
    "Longest step": (
        "ms",
        [
            ("decode only", "decode", "longest_decode_ms"),
            ("prefill only", "prefill", "longest_prefill_ms"),
            ("stall (both)", "stall", "longest_stall_ms"),
        ],
    ),
    "Queue": ("requests", _QUEUE),
    "KV pool": ("blocks", [("used", "other", "kv_used_blocks")]),
}
_OF_SAMPLES: _Charts = {
    "Latency, or a floor to it": (
        "ms",
        [("TTFT p99", "ttft_tail", "ttft_p99_ms"), ("ITL p99", "itl_tail", "itl_p99_ms")],
    ),
    "Output": ("tok/s", _TOKENS[:1]),
    "Prefill": ("tok/s", _TOKENS[1:]),
    "Queue": ("requests", _QUEUE),
    "KV pool": ("%", [("used", "other", "kv_used_percent")]),
}
_OF_ONE_SERVER = ("Queue", "KV pool", "Latency, or a floor to it")  # peaks, which do not add up
_ESSENTIAL = {*list(_OF_STEPS)[:3], *list(_OF_SAMPLES)[:2]}


def timeline_plots(run: StoredRun) -> Iterator[Plot]:
    steps = run.windows.of_steps.sums.steps
    figures = _stepped_figures(run, int(steps)) if steps else run.sampled_figures(_POINTS)
    if len(figures) < 2:
        return
    ticks = clock_ticks(*run.unix_times)
    marks = {
        switch.unix_time: f"switch {number}: {spell_assignments(change_of(rollout))}"
        for number, rollout in list(rollouts(run.switches).items())[:_POINTS]
        for switch in (rollout[0], rollout[-1])
    }
    x_label = "time of day" + ("; upright lines are policy switches" if marks else "")
    for title, (unit, wanted) in (_OF_STEPS if steps else _OF_SAMPLES).items():
        is_time, series = unit == "ms", []
        for name, kind, figure in wanted:
            found = {moment: each.get(figure) for moment, each in figures.items()}
            if not any(found.values()) and (
                is_time or unit == "req/s" or set(found.values()) == {None}
            ):
                continue
            idle = 0 if steps and not is_time else None  # no step means an idle engine
            values = ((moment, idle if value is None else value) for moment, value in found.items())
            points = [(moment, float(value)) for moment, value in values if value is not None]
            series.append(Series(name, points, joined=not is_time, colour=FIGURE_COLOURS[kind]))
        if series:
            of_worst = run.is_fleet and title in _OF_ONE_SERVER
            yield Plot(
                *(f"{title}, on the worst server" if of_worst else title, x_label, unit, series),
                log_y=is_time,
                x_ticks=ticks,
                marks=marks,
                essential=title in _ESSENTIAL,
                rows=_ROWS,
            )


def _stepped_figures(run: StoredRun, steps: int) -> dict[float, Metrics]:
    plotted = [name for _, wanted in _OF_STEPS.values() for _, _, name in wanted]
    metrics = [
        LOAD.get(name) or METRICS[name] for name in plotted if name in LOAD or name in METRICS
    ]
    return {
        fmean(joined_times(window.covered)[0]): {
            **window.peaks,
            **{m.name: _plotted(m, window) for m in metrics},
        }
        for window in run.windows.cut(min(_POINTS, max(steps // _STEPS_PER_POINT, 1)))
    }


def _plotted(metric: Metric, window: Window) -> float | None:
    """A long range is cut on each server's own clock, so their pieces of a window are offset."""
    value = metric.of(window)
    return window.as_if_all_at_once(value) if metric.name in LOAD else value


def clock_ticks(start: float, end: float) -> dict[float, str]:
    """Round local times, and the two ends, which have no label."""
    rough = (end - start) / _MOST_TICKS
    step = next((each for each in _TICKS_S if each >= rough), math.ceil(rough / _DAY_S) * _DAY_S)
    offset = time.localtime(start).tm_gmtoff
    first, last = math.ceil((start + offset) / step), math.floor((end + offset) / step)
    style = "%H:%M:%S" if step < 60 else "%H:%M" if end - start < _DAY_S else "%m-%d %H:%M"
    moments = (index * step - offset for index in range(first, last + 1))
    labels = {moment: time.strftime(style, time.localtime(moment)) for moment in moments}
    start_label = "" if labels else time.strftime(style, time.localtime(start))
    return {start: start_label, end: ""} | labels
