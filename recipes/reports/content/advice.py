"""The recommendation at the top of a report, and the tables of evidence for it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import get_args

from engine_bridge.support.display import counted
from engine_bridge.telemetry.metrics import METRICS
from recipes.reports.content.cells import CellView, interval_chart
from recipes.reports.document import (
    TONES,
    Block,
    Bullets,
    Column,
    Command,
    Phrase,
    Section,
    Table,
    Tone,
    significant_outcome,
)
from recipes.results import figures
from recipes.results.runs import Action, Advice, Comparison, RunResult, cell_family

_TONES: dict[Action, Tone] = {
    "apply": "good",
    "trade_off": "warn",
    "rerun": "warn",
    "keep": "plain",
}
_SURE = ("better", "worse")
_ARMS_ANSWERED = 5
_CELLS_IN_FULL = 3
_INDENT = "\u2007"  # a space that Markdown and HTML keep
_HOW_SURE = "The intervals are widened so that all hold at once, at least 95% of the time."


def arms_by_advice(result: RunResult) -> list[str]:
    """The most promising arm first. Against an earlier run, the one that lost most."""

    def sort_key(arm: str) -> tuple[float, float]:
        advice = result.advice[arm]
        if result.earlier:
            return result.verdicts.get(arm) != "fail", _net_gain(advice)
        return get_args(Action).index(advice.action), -_net_gain(advice)

    return sorted(result.advice, key=sort_key)


def _net_gain(advice: Advice) -> float:
    signs = {"better": 1, "worse": -1}
    return sum(signs.get(each.outcome, 0) * abs(each.change or 1) for each in advice.evidence)


def answer(result: RunResult) -> Iterator[Block]:
    ranked = [result.advice[arm] for arm in arms_by_advice(result)]
    phrases = [_phrase(advice) for advice in ranked]
    for place, advice in enumerate(ranked):
        if place and advice.action == "apply" and not result.earlier:  # only one can be applied
            phrases[place] = Phrase(f"Or, for less gain, {advice.text[0].lower()}{advice.text[1:]}")
    yield from phrases[:1]
    if others := phrases[1:_ARMS_ANSWERED]:
        yield Bullets(others)
    if rest := len(phrases[_ARMS_ANSWERED:]):
        yield Phrase(f"The advice on {counted(rest, 'more arm')} is in the detail.", "dim")


def _phrase(advice: Advice) -> Phrase:
    return Phrase(advice.text, _TONES[advice.action])


def offer_more_repeats(result: RunResult) -> Iterator[Block]:
    if result.run_on_repeats:
        yield Phrase(
            f"This keeps the trials so far and runs on until it is settled, first to "
            f"{result.run_on_repeats:,} repeats:"
        )
        yield Command(f"stepdeck run --resume {result.run_id} --until-settled")


def evidence_sections(result: RunResult, views: list[CellView]) -> Iterator[Section]:
    """Each arm's table of deciding metrics. With many cells, only the significant changes."""
    cells = {view.name: view for view in views}
    for place, arm in enumerate(arms_by_advice(result)):
        advice, unanswered = result.advice[arm], place >= _ARMS_ANSWERED
        evidence = [each for each in advice.evidence if each.cell in cells]
        title = f"Deciding metrics: {arm} against {result.baseline_arm}"
        told: list[Block] = [_phrase(advice)] if unanswered else []
        rows = _rows(evidence, cells, str(result.baseline_arm)) if evidence else []
        if len({each.cell for each in evidence}) <= _CELLS_IN_FULL:
            yield Section(title, [*told, *rows], unanswered, supporting=place > 0)
        else:
            yield Section(title, [*told, *_by_family(evidence)], unanswered, supporting=place > 0)
            yield Section(f"{title}, with intervals", rows, detail=True)


def _rows(evidence: list[Comparison], cells: dict[str, CellView], baseline: str) -> list[Block]:
    spread = any(each.low != each.high for each in evidence)
    several = len({each.cell for each in evidence}) > 1
    rows: list[list[str | Phrase]] = []
    for place, each in enumerate(evidence):
        if several and each.cell != evidence[place - 1].cell:
            rows.append([Phrase(each.cell, "dim"), *[""] * (4 + spread)])
        rows.append(
            [
                (_INDENT if several else "") + cells[each.cell].label(each.metric),
                *(figures.figure(each.metric, value) for value in (each.baseline, each.value)),
                figures.change(each.change),
                *([figures.interval(each)] if spread else []),
                significant_outcome(each.outcome),
            ]
        )
    titles = [baseline, evidence[0].arm, "change", *(["interval"] if spread else [])]
    blocks: list[Block] = [
        Table([Column("", False), *map(Column, titles), Column("", False)], rows)
    ]
    if spread:
        blocks.append(Phrase(_HOW_SURE, "dim"))
    changes = {
        (f"{each.cell}: " if several else "") + cells[each.cell].label(each.metric): (
            each,
            each.outcome,
        )
        for each in evidence
    }
    return [*blocks, *interval_chart(f"Change against {baseline}", changes)]


def _by_family(evidence: list[Comparison]) -> Iterator[Block]:
    """A table of significant changes, one row for the cells of each `[[cells]]` table."""
    families: dict[str, list[Comparison]] = defaultdict(list)
    for each in evidence:
        families[cell_family(each.cell)].append(each)
    rows: list[list[str | Phrase]] = []
    unmoved = []
    for family, found in families.items():
        cells = len({each.cell for each in found})
        name = f"{family} ({cells} cells)" if cells > 1 else found[0].cell
        moves = [_moves(found, outcome) for outcome in _SURE]
        if any(move.text for move in moves):
            rows.append([name, *moves])
        else:
            unmoved.append(name)
    if rows:
        yield Table([Column(title, numeric=False) for title in ("cell", *_SURE)], rows)
    if unmoved:
        yield Phrase(f"No sure change on {'; '.join(unmoved)}.", "dim")


def _moves(evidence: list[Comparison], outcome: str) -> Phrase:
    changes: dict[str, list[float | None]] = defaultdict(list)
    for each in sorted(evidence, key=lambda each: abs(each.change or 0)):
        if each.outcome == outcome:
            changes[each.metric].append(each.change)
    cells = len({each.cell for each in evidence})
    moves = [
        f"{METRICS[metric].label} "
        + figures.change_range(found[0], found[-1])
        + (f" on {len(found)} of them" if len(found) < cells else "")
        for metric, found in reversed(changes.items())
    ]
    return Phrase(", ".join(moves), TONES[outcome])
