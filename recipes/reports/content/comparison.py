"""The report of two runs or ranges compared."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import policy_changes
from engine_bridge.protocol.policy import spell_assignments
from engine_bridge.support.arithmetic import ratio
from engine_bridge.support.display import counted, milliseconds, number, percent, rough_time
from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.metrics import METRICS, USER_LATENCIES, load_metrics
from engine_bridge.telemetry.window import LOSSES, Window
from recipes.kinds.compare import ARMS, Compared
from recipes.reports.content.advice import answer, evidence_sections
from recipes.reports.content.cells import CellView
from recipes.reports.content.coverage import left_out, some_names, when_and_where
from recipes.reports.content.outcomes import Outcomes
from recipes.reports.content.results import result_report
from recipes.reports.content.timeline import timeline_plots
from recipes.reports.document import Block, Bullets, Column, Phrase, Report, Section, Table
from recipes.results import figures
from recipes.results.notes import WarningNote
from recipes.results.runs import Comparison, RunResult
from recipes.stored import StoredRun

_FOR_ANYONE = ("Timeline", "Sides")
_NO_INTERVAL = "A whole period's longest wait grows with its length, so it has no interval."


def comparison_report(
    compared: Compared,
    cells: str | None = None,
    limits: Sequence[Limit] = (),
    *,
    for_anyone: bool = False,
) -> Report:
    """`for_anyone` leads with what users waited, and folds what only an engineer reads."""
    if compared.is_of_ranges and cells is not None:
        raise BadInput("a range has no cells")
    report = _of_ranges(compared) if compared.is_of_ranges else _of_whole_runs(compared, cells)
    if not compared.traffic:
        return report
    outcomes = Outcomes(compared, compared.traffic, limits)
    added = [outcomes.attainment(), outcomes.tenants(), outcomes.servers()]
    sections = [*report.sections, *added]
    conclusion = [*report.conclusion, *outcomes.conclusion()]
    if for_anyone:
        conclusion = [*outcomes.in_short(), *outcomes.conclusion(), *report.conclusion]
        kept = [each for each in report.sections if each.title in _FOR_ANYONE]
        folded = [replace(each, detail=True) for each in report.sections if each not in kept]
        sections = [outcomes.waits(), *added, *kept, *folded]
    return replace(
        report,
        sections=[section for section in sections if section.blocks],
        conclusion=conclusion,
    )


def _of_ranges(compared: Compared) -> Report:
    result = compared.result
    plots = list(timeline_plots(compared.around)) if compared.around else []
    sections = [
        *_evidence(result),
        Section("Sides", [Bullets([*_sides(compared)])]),
        Section("Timeline", [plot for plot in plots if plot.essential]),
        *_traffic_sections(compared),
        Section("Every metric", [_every_metric(result)], detail=bool(compared.traffic)),
    ]
    record = compared.after.record
    return Report(
        title=result.name[:1].upper() + result.name[1:],
        facts=figures.machine(record.model, record.device),
        simulated=result.simulated,
        sections=[section for section in sections if section.blocks],
        conclusion=list(_conclusion(compared)),
    )


def _of_whole_runs(compared: Compared, cells: str | None) -> Report:
    """The report of two whole runs. It leads with their traffic, if they have requests."""
    report = result_report(compared.result, cells)
    if not (compared.traffic and any(run.windows.whole.requests for run in compared.runs)):
        return report
    sides = Section("Sides", [Bullets([*_sides(compared)])])
    sections = [*_evidence(compared.result), sides, *_traffic_sections(compared)]
    details = [replace(each, detail=True) for each in report.sections if each not in sections]
    return replace(report, sections=sections + details, conclusion=list(_conclusion(compared)))


def _evidence(result: RunResult) -> Iterator[Section]:
    return evidence_sections(result, [CellView(result, name) for name in result.cells])


def _sides(compared: Compared) -> Iterator[Phrase]:
    for arm, run in zip(ARMS, compared.runs, strict=True):
        window = run.windows.of_steps
        length = rough_time(window.seconds)
        if run.is_fleet:
            each_s = window.seconds * window.mean_servers / max(len(window.servers), 1)
            length = (
                f"{counted(len(window.servers), 'server')}, {rough_time(each_s)} each on average"
            )
        elif compared.around and (count := len(run.timed_ranges)) > 1:
            length += f", in {count} periods under that policy"
        where = f" on {run.servers[0]}" if run.names_servers and len(run.servers) == 1 else ""
        yield Phrase(f"{arm}: run {run.run_id}{where} from {run.when} ({length})")
    if compared.around:
        if compared.around.is_fleet:
            when = when_and_where(compared.around, compared.rollout)
            yield Phrase(f"switched: {when}. Each server counts under the policy that it then had.")
        yield Phrase("A request that was open at a switch counts only up to it.", "dim")
        return
    olds, news = (_last_policies(run) for run in compared.runs)
    if len(olds) > 1 or len(news) > 1:
        yield Phrase("the servers had different policies; see `stepdeck servers`", "warn")
    elif olds and news:
        change = spell_assignments(policy_changes(olds[0], news[0]))
        yield Phrase(f"the policy after has {change}" if change else "the policy is the same")
    for arm, run in zip(ARMS, compared.runs, strict=True):
        if run.switches:
            yield Phrase(f"the policy was also switched within the range {arm}", "warn")


def _last_policies(run: StoredRun) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    for own in run.by_server.values() if run.is_fleet else [run]:
        if (policy := own.last_policy()) and policy not in found:
            found.append(policy)
    return found


def _traffic_sections(compared: Compared) -> Iterator[Section]:
    if pairing := compared.traffic:
        sides = pairing.before, pairing.after
        yield Section("Load", [_load_table(*(side.whole for side in sides))], supporting=True)
        batches = " and ".join(dict.fromkeys(str(len(side.batches)) for side in sides))
        how = f"Intervals are 95% or wider, over batches of time: {batches} on each side."
        view = CellView(compared.result, pairing.cell)
        latencies = [
            c for c in view.comparisons.values() if METRICS[c.metric].family in USER_LATENCIES
        ]
        if any(each.metric == "itl_max_ms" and each.low is not None for each in latencies):
            how += f" ITL max is that of a typical {rough_time(pairing.gap_batch_s)}."
        how += f" {_NO_INTERVAL}"
        table = _latency_table(latencies)
        yield Section("Latency, as the engine saw it", [table, Phrase(how, "dim")], supporting=True)


def _load_table(*sides: Window) -> Table:
    counts = [METRICS[name] for name in ("requests", "completed")]
    others = (METRICS[name] for name in ("cancelled", *LOSSES, "unfinished"))
    counts += [metric for metric in others if any(map(metric.of, sides))]
    rows: list[list[str | Phrase]] = [
        [metric.label, *(number(metric.of(side)) for side in sides)]
        for metric in (*counts, *load_metrics(*sides).values())
    ]
    # Replicas stall side by side, so their sum is no share of the time.
    stalled = (
        ratio(side.sums.stall_total_ms / 1000, side.seconds * side.replicas) for side in sides
    )
    rows.append(["time in stall steps", *map(percent, stalled)])
    return Table([Column("", numeric=False), *map(Column, ARMS)], rows)


def _latency_table(comparisons: list[Comparison]) -> Table:
    rows: list[list[str | Phrase]] = [
        [
            METRICS[each.metric].label,
            *map(milliseconds, (each.baseline, each.value)),
            figures.change(each.change),
            figures.interval(each),
        ]
        for each in comparisons
    ]
    titles = (*ARMS, "change", "interval")
    return Table([Column("metric", False), *map(Column, titles)], rows)


def _every_metric(result: RunResult) -> Table:
    rows: list[list[str | Phrase]] = [
        [metric.label, *(figures.figure(name, trial.metrics[name]) for trial in result.trials)]
        for name, metric in METRICS.items()
        if any(trial.metrics[name] is not None for trial in result.trials)
    ]
    return Table([Column("metric", numeric=False), *map(Column, ARMS)], rows)


def _conclusion(compared: Compared) -> Iterator[Block]:
    yield from answer(compared.result)
    for note in compared.result.notes:
        yield Phrase(f"{note if isinstance(note, WarningNote) else WarningNote.of(note)}.", "warn")
    yield from _lost_time(compared)
    yield from left_out(*([compared.around] if compared.around else compared.runs))
    if compared.unswitched:
        names = some_names(compared.unswitched)
        yield Phrase(f"Left out, as the switch never reached them: {names}.", "warn")
    if not compared.traffic:
        yield Phrase("Latency is compared only where both sides have steps.", "warn")


def _lost_time(compared: Compared) -> Iterator[Phrase]:
    """A server that dies records no failure, so the figures alone would hide the outage."""
    for arm, run in zip(ARMS, compared.runs, strict=True):
        if servers := [name for name, own in run.by_server.items() if own.windows.event_gaps]:
            where = f" on {some_names(servers)}" if run.names_servers else ""
            yield Phrase(
                f"Warning: some events{where} were never stored ({arm}), as when a server dies. "
                "Requests that failed then are not counted; see the gaps view.",
                "warn",
            )
