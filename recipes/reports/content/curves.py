"""Plots and tables of metrics against load or chunk size, for sweeps and for `capacity`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.metrics import METRICS
from engine_bridge.telemetry.window import Metrics
from recipes.reports.document import Block, Column, Phrase, Plot, Section, Series, Table, arm_colour
from recipes.results import figures
from recipes.results.notes import Gate
from recipes.results.runs import RunResult, Sweep, mean_metric

_LOAD_METRICS = ("ttft_p99_ms", "itl_p99_ms", "output_tokens_per_s", "goodput_share")
_CHUNK_METRICS = ("prefill_tokens_per_s", "decode_tokens_per_s", "ttft_p99_ms", "stall_max_ms")
_SPARE_METRICS = ("output_tokens_per_s", "ttft_p50_ms", "tpot_p99_ms", "itl_p99_ms", "stall_max_ms")
_KEY_LABELS = {"qps": "req/s", "concurrency": "clients"}
_PLOTS = 2  # plots of a sweep that text reports draw; HTML draws them all
_PLOT_ROWS = 9


@dataclass(frozen=True)
class PlotPoint:
    x: float
    metrics: Metrics
    remark: Phrase | None = None


@dataclass(frozen=True, kw_only=True)
class Curves:
    x_label: str
    lines: dict[str, list[PlotPoint]]
    metrics: Sequence[str]  # each is plotted
    limits: Sequence[Limit] = ()
    marks: dict[float, str] = field(default_factory=dict)
    doubling: bool = False  # x mostly doubles from spot to spot

    def plots(self, in_text: int) -> Iterator[Plot]:
        for place, metric in enumerate(self._measured(self.metrics)):
            unit = METRICS[metric].unit
            scale, unit_name = (100, "%") if unit == "share" else (1, unit)
            series = [
                Series(name, points, colour=arm_colour(index))
                for index, (name, spots) in enumerate(self.lines.items())
                if (points := _points(spots, metric, scale))
            ]
            levels = {
                each.value * scale: figures.limit_words(each)
                for each in self.limits
                if each.metric == metric
            }
            rules = [*levels.values(), *self.marks.values()]
            yield Plot(
                f"{METRICS[metric].label} against {self.x_label}",
                self.x_label + (f"; lines at {' and '.join(rules)}" if rules else ""),
                unit_name,
                series,
                log_x=self.doubling,
                log_y=unit == "ms",
                marks=self.marks,
                levels=levels,
                essential=place < in_text,
                rows=_PLOT_ROWS,
            )

    def table(self) -> Table:
        shown = self._measured(dict.fromkeys([*self.metrics, *_SPARE_METRICS]))
        named = len(self.lines) > 1
        remarked = any(spot.remark for spots in self.lines.values() for spot in spots)
        columns = [
            *([Column("", numeric=False)] if named else []),
            Column(self.x_label),
            *(Column(METRICS[m].label, spare=m not in self.metrics) for m in shown),
            *([Column("", numeric=False)] if remarked else []),
        ]
        rows: list[list[str | Phrase]] = [
            [
                *(["" if place else name] if named else []),
                f"{spot.x:.4g}" if spot.x % 1 else f"{spot.x:.0f}",
                *(against_limits(self.limits, metric, spot.metrics) for metric in shown),
                *([spot.remark or ""] if remarked else []),
            ]
            for name, spots in self.lines.items()
            for place, spot in enumerate(spots)
        ]
        return Table(columns, rows)

    def _measured(self, metrics: Sequence[str] | dict[str, None]) -> list[str]:
        return [m for m in metrics if any(_points(spots, m) for spots in self.lines.values())]


def _points(spots: list[PlotPoint], metric: str, scale: int = 1) -> list[tuple[float, float]]:
    return [(s.x, value * scale) for s in spots if (value := s.metrics.get(metric)) is not None]


def against_limits(limits: Sequence[Limit], metric: str, metrics: Metrics) -> str | Phrase:
    """The figure, marked if it is beyond its limit."""
    text = figures.figure(metric, metrics.get(metric))
    missed = any(each.metric == metric and each.usage(metrics) > 1 for each in limits)
    return Phrase(f"✗ {text}", "bad") if missed and text != "-" else text


def sweep_sections(result: RunResult, cells: Sequence[str]) -> Iterator[Section]:
    """A section for each sweep, of those cells."""
    for sweep in result.sweeps:
        lines = {
            line.name: spots
            for line in sweep.lines
            if len(spots := _spots(result, line.points, cells)) > 1
        }
        if lines:
            title = f"{sweep.name}, by {sweep.key}" if sweep.name else f"By {sweep.key}"
            yield Section(title, _blocks(sweep, lines))


def _blocks(sweep: Sweep, lines: dict[str, list[PlotPoint]]) -> list[Block]:
    curves = Curves(
        x_label=_KEY_LABELS.get(sweep.key, sweep.key),
        lines=lines,
        metrics=_CHUNK_METRICS if sweep.key == "chunk" else _LOAD_METRICS,
        doubling=sweep.key in ("chunk", "concurrency"),
    )
    return [curves.table(), *curves.plots(_PLOTS)]


def _spots(
    result: RunResult, points: list[tuple[float, str, str]], cells: Sequence[str]
) -> list[PlotPoint]:
    spots = []
    for x, cell, arm in points:
        trials = [t for t in result.trials if (t.cell, t.arm) == (cell, arm) and t.valid]
        if trials and cell in cells:
            saturated = any(trial.has(Gate.SATURATION) for trial in trials)
            metrics = {metric: mean_metric(trials, metric) for metric in METRICS}
            spots.append(PlotPoint(x, metrics, Phrase("saturated", "warn") if saturated else None))
    return spots
