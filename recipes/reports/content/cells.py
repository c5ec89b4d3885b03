"""Report sections for one recipe cell: its metrics, each arm against the baseline, and why."""

import math
from collections.abc import Iterator
from statistics import fmean

from msgspec.structs import replace

from engine_bridge.telemetry.metrics import METRICS
from engine_bridge.telemetry.window import LOSSES
from recipes.reports.content.steps import accounting_table, profile_tables, stall_table, time_bars
from recipes.reports.document import (
    Block,
    Bullets,
    Column,
    Interval,
    IntervalChart,
    Phrase,
    Plot,
    Section,
    Series,
    Table,
    arm_colour,
    significant_outcome,
)
from recipes.results import figures
from recipes.results.runs import (
    BATCHED_CHUNK_TOKENS,
    EARLIER,
    KEPT_LEVELS,
    TENANT_METRICS,
    Comparison,
    Outcome,
    RunResult,
    Trial,
    mean_metric,
)

_USUAL = (
    *("output_tokens_per_s", "goodput_per_s", "goodput_share", "ttft_p50_ms", "ttft_p99_ms"),
    *("injected_ttft_p50_ms", "tpot_p50_ms", "itl_p50_ms", "itl_p99_ms", "itl_max_ms"),
    *("steps", "stall_steps", "stall_total_ms", "stall_p50_ms", "stall_max_ms"),
)
_WITHOUT_CLIENT = (
    *("prefill_tokens_per_s", "decode_tokens_per_s", "decode_step_p50_ms", "decode_step_p99_ms"),
    "peak_running",
)
_WHEN_NOT_ZERO = (*LOSSES, "retractions", "cached_tokens", "acceptance_rate", "tokens_per_decode")
_ASKED = {
    "asked_prompt_tokens": "prompt_tokens",
    "asked_output_tokens": "output_tokens",
    "asked_qps": "achieved_qps",
}
_DISTRIBUTIONS = {
    "ttft": "Time to first token",
    "itl": "Gaps between tokens",
    "stall": "Stall steps",
    "decode_step": "Decode-only steps",
}
_TICKS = {0.0: "min", 0.25: "p25", 0.5: "p50", 0.75: "p75", 0.9: "p90", 0.99: "p99", 1.0: "max"}


class CellView:
    """The part of a result that is about one cell."""

    def __init__(self, result: RunResult, name: str) -> None:
        self.name = name
        sides = _earlier_sides(result)
        earlier = [
            replace(trial, arm=sides[trial.arm]) for trial in result.earlier if trial.cell == name
        ]
        self.trials = earlier + [trial for trial in result.trials if trial.cell == name]
        self.checks = [check for check in result.checks if check.cell == name]
        self.comparisons = {(c.arm, c.metric): c for c in result.comparisons if c.cell == name}
        self.explanations = {e.arm: e for e in result.explanations if e.cell == name}
        self.deciding = {
            (each.arm, each.metric): each
            for advice in result.advice.values()
            for each in advice.evidence
            if each.cell == name
        }
        self.comparisons |= self.deciding  # so that a figure has one interval in all tables
        own = arms_in_order(result)
        self.all_arms = [side for arm in own for side in (sides.get(arm), arm) if side]
        self.baseline = result.baseline_arm or own[0]
        self._arm_of = {side: arm for arm, side in sides.items()}
        self.baselines = list(sides.values()) or [self.baseline]
        self.arms = [arm for arm in self.all_arms if any(t.arm == arm for t in self.trials)]

    def counted_trials(self, arm: str) -> list[Trial]:
        """The arm's valid trials; if it has none, the invalid ones are all there is to show."""
        trials = [trial for trial in self.trials if trial.arm == arm]
        return [trial for trial in trials if trial.valid] or trials

    def is_invalid(self, arm: str) -> bool:
        return not any(trial.valid for trial in self.counted_trials(arm))

    def mean(self, arm: str, metric: str) -> float | None:
        """The arm's mean of the metric, from its comparison if any, so that all tables agree."""
        if found := self.comparisons.get((arm, metric)):
            return found.value
        if arm in self.baselines:
            others = [self._arm_of[arm]] if arm in self._arm_of else self.arms
            for other in others:
                if found := self.comparisons.get((other, metric)):
                    return found.baseline
        return mean_metric(self.counted_trials(arm), metric)

    def outcome(self, found: Comparison) -> Outcome:
        """The outcome to show for a comparison.

        Among dozens of metrics some would differ by chance, so only deciding metrics and noise-free
        ones get an outcome.
        """
        if deciding := self.deciding.get((found.arm, found.metric)):
            return deciding.outcome
        return found.outcome if found.low == found.high else "inconclusive"

    def is_noteworthy(self, arm: str) -> bool:
        """Whether the arm differs significantly, has a warning, or fails a criterion."""
        outcomes = {each.outcome for (of, _), each in self.deciding.items() if of == arm}
        explanation = self.explanations.get(arm)
        failed = any(check.arm == arm and check.verdict == "fail" for check in self.checks)
        return bool(
            failed or outcomes & {"better", "worse"} or (explanation and explanation.warnings)
        )

    def measured(self) -> list[str]:
        names = dict.fromkeys([*METRICS, *(name for t in self.trials for name in t.metrics)])
        return [m for m in names if any(t.metrics.get(m) is not None for t in self.trials)]

    def main_metrics(self) -> list[str]:
        """The usual metrics, those that a criterion judges, and others that show a problem."""
        wanted = {*_USUAL, *(check.metric for check in self.checks)}
        wanted |= {m for m in _WHEN_NOT_ZERO if any(t.metrics.get(m) for t in self.trials)}
        if wanted & {"completed", "cancelled", *LOSSES} or len(self.arms) == 1:
            wanted |= {"requests", "completed"}
        if all(trial.metrics.get("itl_p50_ms") is None for trial in self.trials):
            wanted |= {*_WITHOUT_CLIENT}
        if not any(trial.metrics.get("stall_steps") for trial in self.trials):
            wanted -= {"stall_total_ms"}
        for asked, got in _ASKED.items():
            pairs = [(t.metrics.get(asked), t.metrics.get(got)) for t in self.trials]
            # A real load generator's rate always differs a little, so it is always shown.
            if any(a and b and not math.isclose(a, b) for a, b in pairs):
                wanted |= {asked, got}
        return [metric for metric in self.measured() if metric in wanted]

    def label(self, metric: str) -> str:
        batched = any(
            (trial.metrics.get("tokens_per_chunk") or 1) > BATCHED_CHUNK_TOKENS
            for trial in self.trials
        )
        label = METRICS[metric].label
        return label.replace("ITL", "gap between chunks") if batched else label


def _earlier_sides(result: RunResult) -> dict[str, str]:
    """The display name of each arm's earlier results under --baseline, by arm."""
    arms = result.arms if result.earlier else []
    return {arm: f"{arm} in {EARLIER}" if arms[1:] else EARLIER for arm in arms}


def arms_in_order(result: RunResult) -> list[str]:
    return sorted(result.arms, key=lambda arm: arm != result.baseline_arm)


def cell_sections(cell: CellView, opened: list[str], in_full: bool) -> Iterator[Section]:
    """The cell's sections. Unless `in_full`, most are folded, but not the reasons why the `opened`
    arms differ."""
    main = cell.main_metrics()
    compared = [arm for arm in cell.arms if any(of == arm for of, _ in cell.comparisons)]
    for arm in compared:
        title = f"{cell.name}: {arm} against {cell.baseline}"
        yield Section(title, list(_comparison_blocks(cell, arm, main)), not in_full)
        why = list(_explanation_blocks(cell, arm))
        shown = in_full or (arm in opened and cell.is_noteworthy(arm))
        yield Section(f"{cell.name}: what {arm} changed", why, not shown, supporting=not in_full)
    if any(trial.tenants for trial in cell.trials):
        yield Section(f"{cell.name}: by tenant", [_tenants_table(cell)], not (in_full or opened))
    blocks: list[Block] = []
    if main and (not compared or {*cell.arms} - {*compared, *cell.baselines}):
        blocks += [_values_table(cell, main), *_own_steps(cell)]
    yield Section(
        f"{cell.name}: distributions" if not blocks else cell.name,
        [*blocks, *charts(cell)],
        not opened,
    )
    yield Section(f"{cell.name}: every metric", [_values_table(cell, cell.measured())], True)


def _values_table(cell: CellView, metrics: list[str]) -> Table:
    titles = [f"{arm} (invalid)" if cell.is_invalid(arm) else arm for arm in cell.arms]
    rows: list[list[str | Phrase]] = [
        [cell.label(metric), *(figures.figure(metric, cell.mean(arm, metric)) for arm in cell.arms)]
        for metric in metrics
    ]
    return Table([Column("metric", numeric=False), *map(Column, titles)], rows)


def _tenants_table(cell: CellView) -> Table:
    """Each figure is the mean over the arm's trials."""
    rows: list[list[str | Phrase]] = []
    for tenant in sorted({tenant for trial in cell.trials for tenant in trial.tenants}):
        for arm in cell.arms:
            own = [t.tenants[tenant] for t in cell.counted_trials(arm) if tenant in t.tenants]
            row: list[str | Phrase] = [tenant if arm == cell.arms[0] else "", arm]
            for metric in TENANT_METRICS:
                values = [value for each in own if (value := each.get(metric)) is not None]
                row.append(figures.figure(metric, fmean(values) if values else None))
            rows.append(row)
    titles = map(cell.label, TENANT_METRICS)
    return Table([Column("tenant", False), Column("arm", False), *map(Column, titles)], rows)


def _own_steps(cell: CellView) -> Iterator[Block]:
    """Where a lone arm's time went, in its first trial."""
    first = cell.counted_trials(cell.arms[0])
    if len(cell.arms) == 1 and (profile := first[0].profile):
        if len(first) > 1:
            yield Phrase(f"Steps of the first of {len(first)} trials:", "dim")
        yield from profile_tables(profile)


def _comparison_blocks(cell: CellView, arm: str, metrics: list[str]) -> Iterator[Block]:
    compared = [c for metric in metrics if (c := cell.comparisons.get((arm, metric)))]
    yield _comparison_table(cell, arm, compared)
    changes = {cell.label(c.metric): (c, cell.outcome(c)) for c in compared}
    yield from interval_chart(f"Change against {cell.baseline}, with its interval", changes)


def interval_chart(
    title: str, changes: dict[str, tuple[Comparison, Outcome]]
) -> Iterator[IntervalChart]:
    intervals = [
        Interval(label, c.change, c.low, c.high, significant_outcome(outcome).tone)
        for label, (c, outcome) in changes.items()
        if c.change is not None and METRICS[c.metric].better
    ]
    if intervals:
        yield IntervalChart(title, intervals)


def _explanation_blocks(cell: CellView, arm: str) -> Iterator[Block]:
    if not (explanation := cell.explanations.get(arm)):
        return
    warnings = [Phrase(f"Warning: {warning}", "warn") for warning in explanation.warnings]
    if sentences := [*map(Phrase, explanation.sentences), *warnings]:
        yield Bullets(sentences)
    if explanation.accounting:
        replicated = any(t.profile and t.profile.replicas > 1 for t in cell.trials)
        yield accounting_table(explanation, cell.baseline, replicated)
    if explanation.baseline_stalls or explanation.stalls:
        shapes = {cell.baseline: explanation.baseline_stalls, arm: explanation.stalls}
        longest = cell.comparisons.get((arm, "stall_max_ms"))
        both = longest and longest.pairs > 1
        yield stall_table(shapes, [longest.baseline, longest.value] if longest and both else None)


def _comparison_table(cell: CellView, arm: str, compared: list[Comparison]) -> Table:
    pairs = max((c.pairs for c in compared), default=0)
    # One deterministic trial has no spread, and one noisy trial no interval.
    spread = any(c.low != c.high for c in compared)
    rows: list[list[str | Phrase]] = [
        [
            cell.label(c.metric),
            figures.figure(c.metric, c.baseline),
            figures.figure(c.metric, c.value),
            figures.change(c.change),
            *([figures.interval(c)] if spread else []),
            significant_outcome(cell.outcome(c)),
        ]
        for c in compared
    ]
    columns = [
        Column(f"over {pairs} repeats" if pairs > 1 else "metric", numeric=False),
        *map(Column, (cell.baseline, arm, "change")),
        *([Column("interval")] if spread else []),
        Column("", numeric=False),
    ]
    return Table(columns, rows)


def charts(cell: CellView) -> Iterator[Block]:
    ticks = {
        float(place): _TICKS[level] for place, level in enumerate(KEPT_LEVELS) if level in _TICKS
    }
    for name, title in _DISTRIBUTIONS.items():
        series = []
        for arm in cell.arms:
            found = [
                d for trial in cell.counted_trials(arm) if (d := trial.distributions.get(name))
            ]
            if samples := sum(each.count for each in found):
                levels = zip(*(each.quantiles_ms for each in found), strict=True)
                points = [(float(place), fmean(times)) for place, times in enumerate(levels)]
                colour = arm_colour(cell.all_arms.index(arm))
                series.append(Series(f"{arm} (n={samples:,})", points, colour=colour))
        if series:
            yield Plot(title, "percentile", "ms", series, log_y=True, x_ticks=ticks)
    profiles = {
        arm: [trial.profile for trial in cell.counted_trials(arm) if trial.profile]
        for arm in cell.arms
    }
    if any(profiles.values()):
        yield time_bars({arm: found for arm, found in profiles.items() if found})
