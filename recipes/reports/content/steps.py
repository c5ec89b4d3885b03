"""Where step time went: the accounting, and stalls by shape."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import get_args

from engine_bridge.protocol.events import StepClass
from engine_bridge.support.display import milliseconds, percent
from recipes.reports.document import Column, Phrase, StackedBars, Table
from recipes.results.figures import signed_time, steps_by_mean
from recipes.results.runs import Explanation, StallShape, StepProfile

CLASS_NAMES: dict[str, str] = {
    "decode": "decode only",
    "prefill": "prefill only",
    "stall": "stall (both)",
}
BETWEEN = "between steps"


def accounting_table(explanation: Explanation, baseline_arm: str, replicated: bool) -> Table:
    rows: list[list[str | Phrase]] = [
        [
            CLASS_NAMES[row.step_class],
            steps_by_mean(row.baseline),
            steps_by_mean(row.value),
            signed_time(row.change_ms),
        ]
        for row in explanation.accounting
        if row.baseline.steps or row.value.steps
    ]
    rows.append([f"{BETWEEN} (unexplained)", "", "", signed_time(explanation.unexplained_ms)])
    rows.append(["wall time", "", "", signed_time(explanation.wall_change_ms)])
    titles = (baseline_arm, explanation.arm, "change")
    what = "steps × mean time" + (", a replica" if replicated else "")
    return Table([Column(what, numeric=False), *map(Column, titles)], rows)


def stall_table(
    shapes_by_arm: Mapping[str, Sequence[StallShape]],
    longest_ms: Sequence[float | None] | None = None,
) -> Table:
    """One row for each shape, with each arm's steps of it, and the totals. Over several repeats,
    `longest_ms` has each arm's usual longest stall."""
    arms = [
        {(shape.prompt_tokens, shape.prompts): shape for shape in shapes}
        for shapes in shapes_by_arm.values()
    ]
    rows: list[list[str | Phrase]] = []
    for tokens, prompts in sorted({key for arm in arms for key in arm}):
        sizes = f"{tokens // 2 + 1:,}-{tokens:,}" if tokens > 2 else str(tokens)
        steps = [steps_by_mean(arm.get((tokens, prompts))) for arm in arms]
        rows.append(["1 token" if sizes == "1" else f"{sizes} tokens", str(prompts), *steps])
    every = list(shapes_by_arm.values())
    longest_ms = longest_ms or [max((s.max_ms for s in shapes), default=None) for shapes in every]
    rows += [
        ["total time", "", *(milliseconds(sum(s.total_ms for s in shapes)) for shapes in every)],
        ["longest", "", *map(milliseconds, longest_ms)],
    ]
    columns = [Column("stalls by shape", numeric=False), Column("prompts")]
    return Table([*columns, *map(Column, shapes_by_arm)], rows)


def _times_ms(profile: StepProfile) -> list[float]:
    """The time in each class of step, then the time between steps, for an average replica."""
    busy = [profile.of_one_replica(name).total_ms for name in get_args(StepClass)]
    return [*busy, max(0.0, profile.wall_ms - sum(busy))]


def profile_tables(profile: StepProfile) -> Iterator[Table]:
    """The time by step class, then the stall steps by shape."""
    names = [*CLASS_NAMES.values(), f"idle or {BETWEEN}"]
    steps = [*(steps_by_mean(profile.of_one_replica(name)) for name in get_args(StepClass)), ""]
    times = _times_ms(profile)
    rows: list[list[str | Phrase]] = [
        [name, made, milliseconds(time), percent(time / sum(times) if sum(times) else None)]
        for name, made, time in zip(names, steps, times, strict=True)
    ]
    titles = ("steps × mean time", "total", "share")
    whose = "a replica's time" if profile.replicas > 1 else "the time"
    yield Table([Column(f"where {whose} went", numeric=False), *map(Column, titles)], rows)
    if profile.stalls:
        yield stall_table({"steps × mean time": profile.stalls})


def time_bars(profiles_by_arm: Mapping[str, Sequence[StepProfile]]) -> StackedBars:
    bars = {
        arm: [fmean(part) for part in zip(*map(_times_ms, profiles), strict=True)]
        for arm, profiles in profiles_by_arm.items()
    }
    return StackedBars("Where the time went", [*CLASS_NAMES.values(), BETWEEN], bars)
