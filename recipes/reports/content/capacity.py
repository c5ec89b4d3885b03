"""The report of `capacity`."""

from collections.abc import Iterator

from engine_bridge.protocol.policy import spell_assignments
from engine_bridge.support.display import counted, elapsed, whole_percent
from engine_bridge.telemetry.metrics import METRICS
from engine_bridge.telemetry.window import LOSSES, Metrics
from recipes.reports.content.curves import Curves, PlotPoint, against_limits
from recipes.reports.content.tuning import fit_notes, launch_blocks, rate_words
from recipes.reports.document import Block, Bullets, Column, Command, Phrase, Report, Section, Table
from recipes.results import figures
from recipes.results.capacity import Alternative, CapacityPlan, CurvePoint, ReplicaCheck

_ATTAINMENT = "goodput_share"


def capacity_report(plan: CapacityPlan) -> Report:
    curves, notes = _curves(plan), [*plan.notes, *fit_notes(plan.calibration)]
    notes.append(f"{plan.searched} policies were searched")
    if plan.run_id:
        notes.append(f"`stepdeck export {plan.run_id} -o capacity.html` writes this as a page")
    sections = [
        Section("Cards for each replica", [_sizes(plan)] if plan.sizes else []),
        Section("One replica against load", [*curves.plots(len(curves.metrics)), *_table(curves)]),
        Section(
            f"The offered {_rate(plan, plan.offered_qps)}", [_fleets(plan)] if plan.fleets else []
        ),
        Section("Notes", [Bullets([*map(Phrase, notes)])] if notes else []),
    ]
    limits = " and ".join(map(figures.limit_words, plan.limits))
    return Report(
        title=f"Capacity for {plan.workload}",
        facts=[*figures.machine(plan.model, plan.device), f"Limits: {limits}"],
        simulated=True,
        sections=[section for section in sections if section.blocks],
        conclusion=list(_conclusion(plan)),
    )


def _rate(plan: CapacityPlan, qps: float | None) -> str:
    return rate_words(qps, plan.has_sessions)


def _metrics(plan: CapacityPlan) -> list[str]:
    return list(dict.fromkeys([*(limit.metric for limit in plan.limits), _ATTAINMENT]))


def _curves(plan: CapacityPlan) -> Curves:
    def spots(curve: list[CurvePoint], highest: float | None) -> list[PlotPoint]:
        names = {plan.offered_qps: "offered", highest: "highest"}
        return [PlotPoint(p.qps, p.metrics, _remark(p, names.get(p.qps, ""))) for p in curve]

    lines = {"best" if plan.change else "current": spots(plan.curve, plan.max_qps)}
    if plan.change:
        lines["current"] = spots(plan.current_curve, plan.current_max_qps)
    return Curves(
        x_label="sessions/s" if plan.has_sessions else "req/s",
        lines=lines,
        metrics=_metrics(plan),
        limits=plan.limits,
        marks={plan.max_qps: _rate(plan, plan.max_qps)} if plan.max_qps else {},
    )


def _table(curves: Curves) -> Iterator[Block]:
    yield curves.table()
    yield Phrase(
        '✗ is beyond its limit. "Within limits" is the share of requests that each meet them, '
        "and an engine that is behind has a queue that grows.",
        "dim",
    )


def _remark(found: CurvePoint | ReplicaCheck, name: str) -> Phrase | None:
    lost = _lost(found.metrics)
    trouble = f"{lost:,} lost" if lost else "" if found.keeps_up else "behind"
    text = ", ".join(filter(None, [name, trouble]))
    return Phrase(text, "warn" if trouble else "plain") if text else None


def _lost(metrics: Metrics) -> int:
    return int(sum(metrics.get(ending) or 0 for ending in LOSSES))


def _fleets(plan: CapacityPlan) -> Table:
    metrics = [m for m in _metrics(plan) if plan.fleets[0].metrics.get(m) is not None]
    rows: list[list[str | Phrase]] = [
        [
            figures.count(replica_set.replicas),
            *(against_limits(plan.limits, metric, replica_set.metrics) for metric in metrics),
            _remark(
                replica_set, "fits" if replica_set.replicas == plan.replicas else "does not fit"
            )
            or "",
        ]
        for replica_set in plan.fleets
    ]
    titles = ["replicas", *(METRICS[metric].label for metric in metrics)]
    return Table([*map(Column, titles), Column("", numeric=False)], rows)


def _sizes(plan: CapacityPlan) -> Table:
    rows: list[list[str | Phrase]] = [
        [
            str(size.tensor_parallel_size),
            _rate(plan, size.max_qps),
            *(figures.count(n) if n else "-" for n in (size.replicas, size.gpus)),
            f"its context cuts {counted(size.clipped, 'request')}" if size.clipped else "",
        ]
        for size in plan.sizes
    ]
    titles = "tensor parallel size", "one replica's rate", "replicas", "GPUs"
    return Table([*map(Column, titles), Column("", numeric=False)], rows)


def _gpus(plan: CapacityPlan) -> str:
    if not (plan.gpus and plan.replicas) or plan.gpus == plan.replicas:
        return ""
    return f" That is {plan.gpus:,} GPUs, {plan.gpus // plan.replicas} for each replica."


def _answer(plan: CapacityPlan) -> Phrase:
    offered = f"The offered {_rate(plan, plan.offered_qps)}" if plan.offered_qps else "The traffic"
    if plan.replicas == 1:
        return Phrase(f"{offered} fits on one replica.{_gpus(plan)} {_highest(plan)}", "good")
    if plan.replicas:
        needs = f"does not fit on one replica: it needs {plan.replicas:,}"
        return Phrase(f"{offered} {needs}.{_gpus(plan)} {_highest(plan)}", "warn")
    if plan.max_qps and not plan.offered_qps:
        return Phrase(f"{_highest(plan)} To count replicas, give the traffic's rate as --qps.")
    return Phrase(f"{offered} does not fit. {_highest(plan)} {_obstacle(plan)}".strip(), "bad")


def _conclusion(plan: CapacityPlan) -> Iterator[Block]:
    yield _answer(plan)
    if plan.replicas and not all(e.keeps_up for e in plan.fleets if e.replicas == plan.replicas):
        yield Phrase(
            "That holds only because the trace ends: the queue grows, and traffic that went on at "
            "this rate would need more replicas.",
            "warn",
        )
    if sentences := [*_deciding(plan), *_within_error(plan), *_routing(plan)]:
        yield Phrase(" ".join(sentences))
    if others := [_alternative(plan, other) for other in plan.alternatives]:
        yield Phrase(" ".join(filter(None, others)))
    yield from (Phrase(warning, "warn") for warning in plan.warnings)
    if plan.command and (plan.calibration or not plan.launch):  # else there is no engine to switch
        yield Phrase("Nothing was changed. To apply the policy:")
        yield Command(plan.command)
    yield from launch_blocks(plan.launch, plan.target, "each replica")


def _deciding(plan: CapacityPlan) -> Iterator[str]:
    if plan.replicas and (misses := plan.deciding):
        yield (
            f"The stretch from {elapsed(misses.since_s)} to {elapsed(misses.until_s)} decides: on "
            f"{counted(plan.replicas - 1, 'replica')}, its {counted(misses.requests, 'request')} "
            f"of {plan.requests:,} have {whole_percent(misses.share)} of the misses of "
            f"{METRICS[misses.metric].label}."
        )


def _within_error(plan: CapacityPlan) -> Iterator[str]:
    if not (spread := plan.within_error):
        return
    premise = f"If the step times are off by {whole_percent(spread.error)} either way"
    if spread.fewest == spread.most:
        yield f"{premise}, the count stays."
    elif spread.most is None:
        yield f"{premise}, {spread.fewest:,} may do, or no number at all."
    else:
        yield f"{premise}, the count is {_about(plan)}{spread.fewest:,} to {spread.most:,}."


def _routing(plan: CapacityPlan) -> Iterator[str]:
    if (plan.replicas or 0) > 1 and plan.within_error:
        count = plan.round_robin_replicas
        needs = f"needs {_about(plan)}{count:,}" if count else "meets the limits on no number"
        needs = "needs no more" if count == plan.replicas else needs
        yield f"The balancer goes by load and cached prefixes; round robin {needs}."


def _about(plan: CapacityPlan) -> str:
    return "" if plan.counts_are_exact else "about "


def _alternative(plan: CapacityPlan, other: Alternative) -> str:
    change = spell_assignments(other.change)
    subject = {
        "current": "The current policy",
        "stock": f"Without the plug-in, the best of vLLM's own flags ({change})",
        "plug-in": f"With the plug-in, {change}",
    }[other.kind]
    if plan.replicas and other.replicas != plan.replicas:
        if other.replicas is None and other.kind == "current":
            return f"{subject} needs more."
        if other.replicas is None:
            return f"{subject} meets the limits on no number of replicas."
        return f"{subject} needs {_about(plan)}{counted(other.replicas, 'replica')}."
    parts = ["needs as many replicas"] if plan.replicas else []
    if other.gain and other.kind != "current":
        more = "more" if other.gain > 0 else "less"
        parts.append(f"lets one bear about {whole_percent(abs(other.gain))} {more}")
    return f"{subject} {', and '.join(parts)}." if parts else ""


def _highest(plan: CapacityPlan) -> str:
    if not plan.max_qps:
        return "One replica meets the limits at no rate, under any policy tried."
    sustains = f"One replica sustains {_rate(plan, plan.max_qps)}"
    if not plan.change:
        return f"{sustains} under the current policy, and no other is clearly better."
    before = _rate(plan, plan.current_max_qps) if plan.current_max_qps else "no rate at all"
    return (
        f"{sustains} with {spell_assignments(plan.change)}, and {before} under the current policy."
    )


def _obstacle(plan: CapacityPlan) -> str:
    """What is still wrong in the easiest case that was simulated."""
    if plan.fleets:
        metrics, where = plan.fleets[-1].metrics, f"on {plan.fleets[-1].replicas:,} replicas"
    elif plan.max_qps:
        return ""
    else:
        metrics, where = plan.curve[0].metrics, f"at {_rate(plan, plan.curve[0].qps)}"
    broken = [
        f"{METRICS[limit.metric].label} is {figures.figure(limit.metric, metrics[limit.metric])}"
        for limit in plan.limits
        if limit.usage(metrics) > 1
    ]
    if lost := _lost(metrics):
        broken.append(f"{counted(lost, 'request')} cannot be served")
    found = " and ".join(broken) or "the queue grows"
    return f"Even {where}, {found}: ease a limit, or take a faster or larger engine."
