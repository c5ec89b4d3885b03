"""The live screen's charts: what each one plots, and the figures above it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine_bridge.support.display import milliseconds, number, rough_time, whole_percent
from engine_bridge.telemetry.histogram import Histogram
from engine_bridge.telemetry.window import Latency
from recipes.monitor.series import column_of
from recipes.monitor.view import LATENCY_WINDOW_S, Frame, Scraped
from recipes.reports.document import FIGURE_COLOURS
from recipes.reports.render.axes import percent_label, round_up, tick_label, time_label
from recipes.reports.render.lines import Line
from recipes.reports.render.text_plot import DOTTED, Curve

_SHARE_COLUMNS = 12  # one step is all prefill or none, so a share needs several
NOT_REPORTED: Line = [("not reported", "muted")]
_NONE_LATELY: Line = [(f"none in the last {rough_time(LATENCY_WINDOW_S)}", "muted")]


class Trend(NamedTuple):
    title: str
    figures: Sequence[Line]  # the most telling first
    curves: Sequence[Curve]
    label: Callable[[float], str] = tick_label
    top: float | None = None


def throughput(frame: Frame) -> Trend:
    output, prompt = frame.rates
    values = frame.values(lambda column: column.sums.output_tokens / frame.view.column_s)
    if frame.last_column >= column_of(frame.state.now, frame.view.zoom):
        values[-1] = None  # that column is still filling
    figures: list[Line] = [
        [(f"{number(output)} out", FIGURE_COLOURS["output"])],
        [(f"{number(prompt)} prompt", FIGURE_COLOURS["prompt"])],
    ]
    if output is None and prompt is None and not frame.sampled("output_tokens_total").known:
        return Trend("Tokens a second", [NOT_REPORTED], [])
    if (kept := frame.lately.sums.acceptance_rate) is not None:
        figures.append([(f"{whole_percent(kept)} drafts kept", "muted")])
    if completed := frame.lately.completed:
        figures.append([(f"{number(completed / LATENCY_WINDOW_S)} req/s", "muted")])
    curves = [] if output is None else [Curve(values, FIGURE_COLOURS["output"])]
    return Trend("Throughput · tok/s", figures, curves)


def ttft(frame: Frame) -> Trend:
    longest = _plotted(frame, "ttft", 1.0)
    curves = [Curve(longest, FIGURE_COLOURS["ttft_tail"], DOTTED, joined=False)]
    return _latency(frame, "ttft", frame.lately.ttft, curves)


def itl(frame: Frame) -> Trend:
    longest = Curve(_plotted(frame, "itl", 1.0), FIGURE_COLOURS["itl_tail"])
    median = Curve(_plotted(frame, "itl", 0.5), FIGURE_COLOURS["itl_median"])
    return _latency(frame, "itl", frame.lately.itl, [longest, median])


def _plotted(frame: Frame, latency: Latency, level: float) -> list[float | None]:
    """A latency percentile for each column. /metrics has no maximum, so p99 stands in for it."""
    if frame.state.sampled:
        name = f"{latency}_{'p99' if level == 1 else 'p50'}_ms"
        return frame.values(lambda column: getattr(column.sample, name, None))
    if level == 1:
        return frame.values(lambda column: column.latencies[latency].longest)
    return frame.values(lambda column: column.percentile(latency, level))


def _latency(frame: Frame, name: str, latencies: Histogram, curves: list[Curve]) -> Trend:
    if frame.state.sampled:
        told = [frame.sampled(f"{name}_{level}_ms") for level in ("p50", "p99")]
        title = f"{name.upper()} · {_age(told[0]) or '/metrics'}"
        if not told[0].known:
            lacking = frame.state.lacks(f"{name}_p50_ms")
            return Trend(title, [NOT_REPORTED if lacking else _NONE_LATELY], curves, time_label)
        texts = [("over " if each.at_least else "") + milliseconds(each.value) for each in told]
    else:
        title = f"{name.upper()} · {rough_time(LATENCY_WINDOW_S)} · n {number(latencies.count)}"
        found = (latencies.percentile(0.5), latencies.percentile(0.99), latencies.percentile(1))
        texts = [milliseconds(value) for value in found]
    median, tail = FIGURE_COLOURS[f"{name}_median"], FIGURE_COLOURS[f"{name}_tail"]
    styles = {"p50": median, "p99": tail, "max": tail}
    figures: list[Line] = [
        [(f"{level} ", "muted"), (text, style)]
        for (level, style), text in zip(styles.items(), texts, strict=False)
    ]
    return Trend(title, figures, curves, time_label)


def _age(reading: Scraped) -> str:
    return f"{rough_time(reading.age_s)} old" if reading.age_s else ""


def queue(frame: Frame) -> Trend:
    occupancy, slots = frame.occupancy, frame.state.slots(frame.moment, frame.view.replica)
    running = frame.values(lambda column: column.occupancy.running)
    waiting = frame.values(lambda column: column.occupancy.waiting or None)
    taken = (
        f"{number(occupancy.running)}/{slots} slots"
        if slots
        else f"{number(occupancy.running)} running"
    )
    figures: list[Line] = [
        [(taken, FIGURE_COLOURS["running"])],
        [(f"{number(occupancy.waiting)} waiting", "pressure" if occupancy.waiting else "muted")],
    ]
    status = frame.state.status
    if status and status.oldest_wait_s and frame.state.is_live and frame.cursor is None:
        whose = f" (priority {status.oldest_wait_priority})" if status.oldest_wait_priority else ""
        figures.append([(f"oldest {milliseconds(status.oldest_wait_s * 1000)}{whose}", "pressure")])
    most = max(filter(None, (*running, *waiting)), default=0)
    top = slots if slots and most <= slots else round_up(most)
    curves = [
        Curve(running, FIGURE_COLOURS["running"]),
        Curve(waiting, FIGURE_COLOURS["waiting"], DOTTED),
    ]
    return Trend("Slots and queue", figures, curves, top=top)


def kv_use(frame: Frame) -> Trend:
    use = frame.occupancy.kv_use
    preemptions = frame.lately.sums.retractions
    colour = FIGURE_COLOURS["other"]
    used: Line = [(f"{whole_percent(use)} used", "pressure" if (use or 0) >= 0.9 else colour)]
    figures: list[Line] = [NOT_REPORTED if use is None and frame.cursor is None else used]
    figures.append([(f"{whole_percent(frame.cache_hit_rate)} hits", "muted")])
    if preemptions:
        figures.insert(1, [(f"{preemptions} preempted", "failure")])
    values = frame.values(lambda column: column.occupancy.kv_use)
    top = min(round_up(max(filter(None, values), default=1)), 1)
    return Trend("KV pool", figures, [Curve(values, colour)], percent_label, max(top, 0.01))


def prefill_share(frame: Frame) -> Trend:
    title = f"Prefill share · {rough_time(LATENCY_WINDOW_S)}"
    if frame.state.sampled or not frame.state.reports("contended"):
        return Trend(title, [NOT_REPORTED], [])
    prefill = [column.sums.contended_prefill_ms if column else 0.0 for column in frame.columns]
    contended = [column.sums.contended_ms if column else 0.0 for column in frame.columns]
    realised: list[float | None] = []
    for end, own in enumerate(contended, 1):
        start = max(end - _SHARE_COLUMNS, 0)
        realised.append(sum(prefill[start:end]) / sum(contended[start:end]) if own else None)
    setting = frame.state.policy_at(frame.moment).get("prefill_compute_share")
    wanted = frame.lately.target_share or (setting if isinstance(setting, float) else None)
    share = frame.lately.sums.prefill_share
    figures: list[Line] = [
        [("-" if share is None else f"{whole_percent(share)} of time", "prefill")],
        [(f"(aim {whole_percent(wanted)})" if wanted else "", "muted")],
    ]
    targets = frame.values(lambda column: column.target_share)
    curves = [Curve(targets, "accent", DOTTED), Curve(realised, "prefill")]
    return Trend(title, figures, curves, percent_label, 1.0)


TRENDS = (throughput, ttft, itl, queue, kv_use, prefill_share)
