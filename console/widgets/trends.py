"""The live screen's charts: what each one plots, and the figures above it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from console.session.view import View
from console.widgets.axes import round_up, span, tick, time_tick
from console.widgets.canvas import Line
from console.widgets.plot import DOTTED, SOLID, Curve
from engine_bridge.support.display import milliseconds, number
from engine_bridge.telemetry.histogram import Histogram
from recipes.monitor.buckets import Occupancy, TimeBucket
from recipes.monitor.series import ZOOMS, column_of
from recipes.monitor.state import State
from recipes.monitor.updates import Mark

RATE_WINDOW_S = 5.0
LATENCY_WINDOW_S = 30.0
_SHARE_COLUMNS = 12  # one step is all prefill or none, so a share needs several
NOT_REPORTED: Line = [("not reported", "muted")]


@dataclass
class Frame:
    """What is in view. Each part is worked out when first wanted, and once."""

    state: State
    view: View

    @cached_property
    def moment(self) -> float:
        return self.view.moment(self.state.now)

    @cached_property
    def last(self) -> int:
        return self.view.last_column(self.state.now)

    @cached_property
    def columns(self) -> list[TimeBucket | None]:
        series = self.state.series(self.view.replica)
        return series.columns(self.view.zoom, self.last, self.view.width)

    @cached_property
    def cursor(self) -> int | None:
        return None if self.view.cursor is None else self.place_of(self.view.cursor)

    @cached_property
    def marks(self) -> dict[int, Mark]:
        placed = ((self.place_of(mark.time), mark) for mark in self.state.marks)
        return {x: mark for x, mark in placed if x is not None}

    @cached_property
    def lately(self) -> TimeBucket:
        return self.state.series(self.view.replica).window(self.moment, LATENCY_WINDOW_S)

    @cached_property
    def load(self) -> Occupancy:
        if self.cursor is None:
            return self.state.load(self.view.replica)
        column = self.columns[self.cursor]
        return column.load if column else Occupancy()

    @cached_property
    def rates(self) -> tuple[float | None, float | None]:
        """Output and prompt tokens a second, over the whole columns of the last few seconds."""
        if self.state.sampled:
            return self.sampled("output_tokens_per_s"), self.sampled("prompt_tokens_per_s")
        end = self.moment - ZOOMS[1]  # the column at the moment itself is still filling
        whole = self.state.series(self.view.replica).window(end, RATE_WINDOW_S)
        return whole.sums.output_tokens / RATE_WINDOW_S, whole.sums.prefill_tokens / RATE_WINDOW_S

    def place_of(self, time: float) -> int | None:
        x = column_of(time, self.view.zoom) - self.last + self.view.width - 1
        return x if 0 <= x < self.view.width else None

    def values(self, value: Callable[[TimeBucket], float | None]) -> list[float | None]:
        return [None if column is None else value(column) for column in self.columns]

    def sampled(self, name: str) -> float | None:
        """What another server last said of this, if it said so lately."""
        return self.sampled_bound(name)[0]

    def sampled_bound(self, name: str) -> tuple[float | None, bool]:
        """The same, and whether it is only a lower bound."""
        for time, sample in reversed(self.state.samples):
            if time < self.moment - LATENCY_WINDOW_S:
                break
            if time <= self.moment and (value := getattr(sample, name)) is not None:
                return value, name in sample.lower_bounds
        return None, False


class Trend(NamedTuple):
    title: str
    figures: Sequence[Line]  # the most telling first
    curves: Sequence[Curve]
    label: Callable[[float], str] = tick
    top: float | None = None


def whole_percent(fraction: float | None) -> str:
    if fraction is None:
        return "-"
    return f"{fraction:.1%}" if 0 < fraction < 0.0995 else f"{fraction:.0%}"


def _percent_tick(fraction: float) -> str:
    return f"{tick(fraction * 100)}%"


def throughput(frame: Frame) -> Trend:
    output, prompt = frame.rates
    values = frame.values(lambda column: column.sums.output_tokens / frame.view.column_s)
    if frame.last >= column_of(frame.state.now, frame.view.zoom):
        values[-1] = None  # that column is still filling
    figures: list[Line] = [
        [(f"{number(output)} out", "decode")],
        [(f"{number(prompt)} prompt", "prefill")],
    ]
    if output is None and prompt is None:
        return Trend("Tokens a second", [NOT_REPORTED], [])
    if ended := sum(frame.lately.outcomes.values()):
        figures.append([(f"{number(ended / LATENCY_WINDOW_S)} req/s", "muted")])
    return Trend("Throughput · tok/s", figures, [Curve(values, "decode")])


def _latency(frame: Frame, name: str, of: Callable[[TimeBucket], Histogram]) -> Trend:
    """A first token is a point in time, while the gaps between tokens make a line."""
    usual, worst = ("prefill", "prefill") if name == "ttft" else ("decode", "stall")
    curves = [
        Curve(
            frame.values(lambda column: of(column).longest),
            worst,
            SOLID if name == "itl" else DOTTED,
            name == "itl",
        )
    ]
    if name == "itl":
        curves.append(Curve(frame.values(lambda column: of(column).percentile(0.5)), usual))
    if frame.state.sampled:
        title = f"{name.upper()} · /metrics"
        told = [frame.sampled_bound(f"{name}_{level}_ms") for level in ("p50", "p99")]
        if all(value is None for value, _ in told):
            return Trend(title, [NOT_REPORTED], curves, time_tick)
        texts = [("over " if over else "") + milliseconds(value) for value, over in told]
    else:
        latencies = of(frame.lately)
        title = f"{name.upper()} · {span(LATENCY_WINDOW_S)} · n {number(latencies.count)}"
        found = (latencies.percentile(0.5), latencies.percentile(0.99), latencies.longest)
        texts = [milliseconds(value) for value in found]
    figures: list[Line] = [
        [(f"{level} ", "muted"), (text, style)]
        for level, text, style in zip(
            ("p50", "p99", "max"), texts, (usual, worst, worst), strict=False
        )
    ]
    return Trend(title, figures, curves, time_tick)


def ttft(frame: Frame) -> Trend:
    return _latency(frame, "ttft", lambda bucket: bucket.ttft)


def itl(frame: Frame) -> Trend:
    return _latency(frame, "itl", lambda bucket: bucket.itl)


def queue(frame: Frame) -> Trend:
    load, seats = frame.load, frame.state.seats(frame.moment, frame.view.replica)
    running = frame.values(lambda column: column.load.running)
    waiting = frame.values(lambda column: column.load.waiting or None)
    taken = f"{number(load.running)}/{seats} seats" if seats else f"{number(load.running)} running"
    figures: list[Line] = [
        [(taken, "decode")],
        [(f"{number(load.waiting)} waiting", "pressure" if load.waiting else "muted")],
    ]
    status = frame.state.status
    if status and status.oldest_wait_s and frame.cursor is None:
        figures.append([(f"oldest {milliseconds(status.oldest_wait_s * 1000)}", "pressure")])
    most = max(filter(None, (*running, *waiting)), default=0)
    top = seats if seats and most <= seats else round_up(most)
    curves = [Curve(running, "decode"), Curve(waiting, "pressure", DOTTED)]
    return Trend("Seats and queue", figures, curves, top=top)


def kv_use(frame: Frame) -> Trend:
    use = frame.load.kv_use
    hits = (
        frame.sampled("cache_hit_rate") if frame.state.sampled else frame.lately.sums.cache_hit_rate
    )
    retractions = frame.lately.sums.retractions
    used: Line = [(f"{whole_percent(use)} used", "pressure" if (use or 0) >= 0.9 else "accent")]
    figures: list[Line] = [NOT_REPORTED if use is None and frame.cursor is None else used]
    figures.append([(f"{whole_percent(hits)} hits", "muted")])
    if retractions:
        figures.insert(1, [(f"{retractions} retracted", "failure")])
    values = frame.values(lambda column: column.load.kv_use)
    top = min(round_up(max(filter(None, values), default=1)), 1)
    return Trend("KV pool", figures, [Curve(values, "accent")], _percent_tick, max(top, 0.01))


def share(frame: Frame) -> Trend:
    title = f"Prefill share · {span(LATENCY_WINDOW_S)}"
    if frame.state.sampled:
        return Trend(title, [NOT_REPORTED], [])
    prefill = [column.sums.contended_prefill_ms if column else 0.0 for column in frame.columns]
    contended = [column.sums.contended_ms if column else 0.0 for column in frame.columns]
    realised: list[float | None] = []
    for end, own in enumerate(contended, 1):
        start = max(end - _SHARE_COLUMNS, 0)
        realised.append(sum(prefill[start:end]) / sum(contended[start:end]) if own else None)
    setting = frame.state.policy_at(frame.moment).get("prefill_compute_share")
    wanted = frame.lately.target_share or (setting if isinstance(setting, float) else None)
    figures: list[Line] = [
        [(f"{whole_percent(frame.lately.sums.prefill_share)} got", "prefill")],
        [(f"{whole_percent(wanted)} wanted" if wanted or setting else "no target", "muted")],
    ]
    targets = frame.values(lambda column: column.target_share)
    curves = [Curve(targets, "muted", DOTTED), Curve(realised, "prefill")]
    return Trend(title, figures, curves, _percent_tick, 1.0)


TRENDS = (throughput, ttft, itl, queue, kv_use, share)
