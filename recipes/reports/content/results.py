"""The report of a run's result: the answer first, then what it rests on, then each cell."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import get_args

from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.support.display import listing
from engine_bridge.telemetry.metrics import METRICS
from recipes.reports.content.advice import answer, evidence_sections, offer_more_repeats
from recipes.reports.content.canary import rollout_sections, server_sections
from recipes.reports.content.cells import CellView, arms_in_order, cell_sections
from recipes.reports.content.curves import sweep_sections
from recipes.reports.content.published import published_sections
from recipes.reports.content.replay import replay_sections
from recipes.reports.document import (
    TONES,
    Block,
    Bullets,
    Column,
    Phrase,
    Report,
    Section,
    Table,
    judged,
)
from recipes.results import figures
from recipes.results.notes import WarningNote
from recipes.results.runs import (
    VALIDITY,
    Check,
    Explanation,
    RunResult,
    Verdict,
    cell_family,
    name_matches,
)

_OPEN_CELLS = 3  # with more, only the largest difference that did not pass is shown in full
_EXPLAINED = 6
_LISTED = 12
_OPEN_ITEMS = 4  # of a list in Markdown
_OVERVIEW = ("output_tokens_per_s", "ttft_p50_ms", "itl_p99_ms", "stall_max_ms")
_OVERVIEW_SPARE = ("prefill_tokens_per_s", "decode_tokens_per_s", "goodput_per_s")
_SEVERITY = get_args(Verdict)


def result_report(result: RunResult, cells: str | None = None) -> Report:
    """The report of a result. With `cells`, a name or glob, only those cells, each in full."""
    views = [CellView(result, name) for name in _chosen(result, cells)]
    few = bool(cells) or len(views) <= _OPEN_CELLS
    failures = [] if few else _failure_explanations(views)

    def opened(view: CellView) -> list[str]:
        return view.arms if few else [e.arm for e in failures[:1] if e.cell == view.name]

    notes = [Phrase(note) for note in result.notes if not isinstance(note, WarningNote)]
    matrix = [_verdict_matrix(result, views)] if result.verdicts and len(result.cells) > 1 else []
    why: list[Block] = [Bullets([*map(_why, failures[1:_EXPLAINED])])] if failures[1:] else []
    sections = [
        *published_sections(result, [view.name for view in views]),
        *evidence_sections(result, views),
        *server_sections(result),
        *replay_sections(result.replay),
        Section("Notes", [Bullets(notes)] if notes else []),
        Section("Verdicts", [*matrix], supporting=True),
        *_check_sections([check for view in views for check in view.checks]),
        *_listing("Problems", _problems(views)),
        *sweep_sections(result, [view.name for view in views]),
        *(_overview(views, bool(result.comparisons)) if len(views) > 1 else []),
        Section("Why", why, supporting=True),
        *(each for view in views for each in cell_sections(view, opened(view), bool(cells))),
        *rollout_sections(result),
    ]
    number = "" if result.run_id is None else f"Run {result.run_id}"
    state = [] if result.status == "finished" else [result.status]
    return Report(
        title=": ".join(filter(None, (number, result.name))) or "Result",
        facts=[*figures.machine(result.model, result.device), *state],
        simulated=result.simulated,
        sections=[section for section in sections if section.blocks],
        conclusion=list(_conclusion(result)),
    )


def _chosen(result: RunResult, pattern: str | None) -> list[str]:
    if pattern is None:
        return result.cells
    names = [name for name in result.cells if name_matches(name, [pattern])]
    if not names:
        raise BadInput(unknown("cell", pattern, result.cells))
    return names


def _conclusion(result: RunResult) -> Iterator[Block]:
    if not result.trials:
        yield Phrase("This run has no finished trial and no steps.", "warn")
        return
    yield from answer(result)
    if not (result.advice or result.verdict):
        yield _lone_arm(result)
    if result.status != "finished" and not result.advice:
        state = "is still running" if result.status == "running" else "did not finish"
        yield Phrase(f"This run {state}; the figures cover what it has stored.", "warn")
    if result.verdict:
        each = ", ".join(f"{arm}: {verdict}" for arm, verdict in result.verdicts.items())
        label = "Verdict (simulated)" if result.simulated else "Verdict"
        verdict = f"{label}: {result.verdict.upper()} ({each})"
        if result.verdict == "pass" and any(a.action != "apply" for a in result.advice.values()):
            verdict += ". That says only that the criteria are met, not which arm is better."
        yield Phrase(verdict, TONES[result.verdict])
    yield from (Phrase(note, "warn") for note in result.notes if isinstance(note, WarningNote))
    yield from offer_more_repeats(result)


def _lone_arm(result: RunResult) -> Phrase:
    view = CellView(result, result.cells[0])
    found = [
        f"{view.label(metric)} {figures.figure(metric, value)}"
        for metric in _OVERVIEW
        if (value := view.mean(view.arms[0], metric)) is not None
    ]
    where = f" on {view.name}" if len(result.cells) > 1 else ""
    measured = f" It measured {listing(found)}{where}." if found else ""
    return Phrase(f"This run has one arm, so there is no change to advise on.{measured}")


def _arm_verdict(cell: CellView, arm: str) -> Phrase:
    trials = [trial for trial in cell.trials if trial.arm == arm]
    if trials and trials[0].expected_invalid:
        if cell.is_invalid(arm):
            return Phrase("invalid, as expected", "dim")
        return Phrase("valid, but must not be", "bad")
    if verdicts := [check.verdict for check in cell.checks if check.arm == arm]:
        return judged(max(verdicts, key=_SEVERITY.index))
    if trials and cell.is_invalid(arm):
        return judged("invalid")
    return Phrase("baseline" if trials and arm == cell.baseline else "-", "dim")


def _failure_explanations(views: list[CellView]) -> list[Explanation]:
    """The explanations of arms that did not pass a cell, the largest change in time first."""
    found = [
        explanation
        for view in views
        for arm, explanation in view.explanations.items()
        if _arm_verdict(view, arm).tone in ("bad", "warn")
    ]
    return sorted(found, key=lambda each: -abs(each.wall_change_ms or 0))


def _why(explanation: Explanation) -> Phrase:
    return Phrase(
        f"{explanation.cell}: {' '.join(explanation.sentences[:2] + explanation.warnings)}"
    )


def _verdict_matrix(result: RunResult, views: list[CellView]) -> Table:
    baseline = result.baseline_arm
    # A baseline with no figure of its own to meet would only repeat that it is the baseline.
    with_criteria = {c.arm for c in result.checks if c.metric != VALIDITY or c.verdict != "pass"}
    arms = [arm for arm in arms_in_order(result) if arm in result.verdicts]
    arms = [arm for arm in arms if arm != baseline or arm in with_criteria] or arms
    rows: list[list[str | Phrase]] = []
    for family, members in groupby(views, lambda view: cell_family(view.name)):
        standings = {view.name: [_arm_verdict(view, arm) for arm in arms] for view in members}
        first, *others = standings.values()
        if len(others) > 2 and all(other == first for other in others):
            standings = {f"{family} ({len(standings)} cells)": first}
        rows += [[name, *row] for name, row in standings.items()]
    if len(result.cells) > 1:
        rows.append(["all cells", *(judged(result.verdicts[arm]) for arm in arms)])
    return Table([Column(title, numeric=False) for title in ("cell", *arms)], rows)


def _check_sections(checks: list[Check]) -> Iterator[Section]:
    def phrase(check: Check, others: int = 0) -> Phrase:
        text = f"{check.verdict}: {check.arm} on {check.cell}: {check.reason}"
        also = f"; {check.verdict} on {others} more of {cell_family(check.cell)}" if others else ""
        return Phrase(text + also, TONES[check.verdict])

    ranked = sorted(checks, key=lambda check: _SEVERITY.index(check.verdict), reverse=True)
    if len(ranked) <= _LISTED:
        yield from _listing("Criteria", [*map(phrase, ranked)])
        return
    alike: dict[tuple[str, ...], list[Check]] = defaultdict(list)
    for check in ranked:
        if check.verdict != "pass":
            alike[check.verdict, check.arm, cell_family(check.cell), check.metric].append(check)
    yield from _listing(
        "Criteria not met", [phrase(each[0], len(each) - 1) for each in alike.values()]
    )
    yield Section("Every criterion", [Bullets([*map(phrase, ranked)])], detail=True)


def _listing(title: str, items: list[Phrase]) -> Iterator[Section]:
    if items:
        pressing = len(items) <= _OPEN_ITEMS and any(i.tone in ("bad", "warn") for i in items)
        yield Section(title, [Bullets(items[:_LISTED])], supporting=not pressing)
    if rest := items[_LISTED:]:
        yield Section(f"{title}: {len(rest)} more", [Bullets(rest)], detail=True)


def _overview(views: list[CellView], compared: bool) -> Iterator[Section]:
    """Each arm's own figures, with every cell on one row."""
    measured = {metric for view in views for metric in view.measured()}
    metrics = [metric for metric in (*_OVERVIEW, *_OVERVIEW_SPARE) if metric in measured]
    columns = [Column(METRICS[m].label, spare=m in _OVERVIEW_SPARE) for m in metrics]
    for arm in views[0].all_arms:
        rows: list[list[str | Phrase]] = [
            [view.name, *(_overview_value(view, arm, metric) for metric in metrics)]
            for view in views
            if arm in view.arms
        ]
        table = Table([Column("cell", numeric=False), *columns], rows)
        yield Section(f"Overview: {arm}", [table] if rows else [], detail=compared)


def _overview_value(view: CellView, arm: str, metric: str) -> str | Phrase:
    if view.is_invalid(arm):
        return Phrase("invalid", "dim")
    return figures.figure(metric, view.mean(arm, metric))


def _problems(views: list[CellView]) -> list[Phrase]:
    """A line for each problem that the validity gates found, the invalidating ones first."""
    found = [phrase for view in views for phrase in _cell_problems(view)]
    return sorted(found, key=lambda phrase: phrase.tone != "warn")


def _cell_problems(view: CellView) -> Iterator[Phrase]:
    """Each arm's first cause for each gate. A cause has its arm's own figures, so arms share a
    line only where theirs read the same."""
    hits: dict[tuple[str, str], list[str]] = defaultdict(list)
    invalidating = set()
    for trial in view.trials:
        for gate, problem in {p.gate: p for p in trial.problems}.items():
            hits[gate, trial.arm].append(problem)
            if not trial.valid and not trial.expected_invalid:
                invalidating.add((gate, trial.arm))
    repeats = Counter(trial.arm for trial in view.trials)
    lines: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for (gate, arm), causes in hits.items():
        some = f" in {len(causes)} of {repeats[arm]} trials" if len(causes) < repeats[arm] else ""
        lines[causes[0], (gate, arm) in invalidating].append(arm + some)
    for (cause, invalid), arms in lines.items():
        text = f"{view.name} ({', '.join(arms)}): {cause}"
        yield Phrase(f"invalid: {text}", "warn") if invalid else Phrase(text)
