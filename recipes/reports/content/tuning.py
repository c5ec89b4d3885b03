"""The reports of `calibrate` and `tune`."""

import shlex
from collections.abc import Iterator
from statistics import fmean

from engine_bridge.protocol.options import Target
from engine_bridge.protocol.policy import spell_assignments
from engine_bridge.simulator.cost import CostModel
from engine_bridge.step.work import StepWork
from engine_bridge.support.display import counted, milliseconds, percent, whole_percent
from engine_bridge.telemetry.metrics import METRICS
from engine_bridge.telemetry.window import Metrics
from recipes.reports.content.curves import against_limits
from recipes.reports.content.steps import CLASS_NAMES
from recipes.reports.document import (
    Block,
    Bullets,
    Column,
    Command,
    Phrase,
    Plot,
    Report,
    Section,
    Series,
    Table,
    arm_colour,
    judged,
)
from recipes.results import figures
from recipes.results.tuning import (
    UNKNOWN_MODEL,
    Calibration,
    Candidate,
    Goal,
    LatencyCheck,
    Launch,
    Tuning,
)

_TERMS = {
    "base_ms": "every step",
    "decode_ms": "each decode",
    "decode_context_ms": "each token of each decode's context",
    "decode_knee_ms": "each decode beyond the first {decode_knee}",
    "draft_token_ms": "each draft",
    "prefill_base_ms": "a step with prompt tokens",
    "prefill_token_ms": "each prompt token",
    "prefill_context_ms": "each prompt token, for each before it",
    "launch_decode_ms": "each decode, in a launch",
    "gap_ms": "the host's time between steps",
    "transit_ms": "a request's way from its client and back",
    "transit_stream_ms": "each other stream, as is usual for vLLM (not fitted)",
    "intake_ms": "its way from the API server to the scheduler",
    "intake_token_ms": "each prompt token on that way",
}
_CLASSES = {**CLASS_NAMES, "prompt": "all with prompt tokens"}
_POOR_MATCH = 0.25
_SHOWN_DECODES, _SHOWN_CONTEXT = 8, 1024
_SHOWN_PROMPT_TOKENS = (0, 16, 128, 256, 512, 1024, 2048, 4096, 8192)


def calibration_report(calibration: Calibration) -> Report:
    terms: list[list[str | Phrase]] = [
        [
            name,
            Phrase("unknown", "warn")
            if name in calibration.unidentified
            else f"{calibration.cost[name]:.4g} ms",
            meaning.format_map(calibration.cost),
        ]
        for name, meaning in _TERMS.items()
        if name in calibration.cost and not _is_omitted(name, calibration)
    ]
    errors: list[list[str | Phrase]] = [
        [
            _CLASSES.get(name, name),
            figures.count(error.steps),
            percent(error.median),
            percent(error.p90),
            figures.change(error.total),
        ]
        for name, error in calibration.errors.items()
    ]
    term_columns = [
        Column("term", numeric=False),
        Column("cost"),
        Column("paid for", numeric=False),
    ]
    error_columns = [
        Column("class", numeric=False),
        *map(Column, ("steps", "median", "p90", "summed time")),
    ]
    warnings = [Phrase(warning, "warn") for warning in calibration_warnings(calibration)]
    return Report(
        title=f"Cost model of run {calibration.run_id}",
        facts=figures.machine(calibration.model, calibration.device),
        simulated=calibration.simulated,
        sections=[
            Section("Step times", list(_step_times(CostModel.parse(calibration.cost)))),
            Section("Terms", [Table(term_columns, terms), *_drafts(calibration)]),
            Section("Error on steps held out of the fit", [Table(error_columns, errors)]),
            Section("Error in predicted latencies", list(_latencies(calibration.latencies))),
        ],
        conclusion=[Bullets(warnings)] if warnings else [],
    )


def _is_omitted(term: str, calibration: Calibration) -> bool:
    """Whether to omit a term: it is 0, and is optional or already part of the cost curve."""
    if calibration.cost[term] or term in calibration.unidentified:
        return False
    in_curve = ("decode_ms", "prefill_token_ms") if calibration.cost.get("tokens_ms") else ()
    return term in ("decode_knee_ms", "launch_decode_ms", *in_curve)


def _step_times(cost: CostModel) -> Iterator[Block]:
    curve = cost.curve()
    assert curve.seen
    decodes = min(_SHOWN_DECODES, curve.seen.decodes)
    context = min(_SHOWN_CONTEXT, curve.seen.decode_context // max(1, curve.seen.decodes))
    rows: list[list[str | Phrase]] = []
    for tokens in _SHOWN_PROMPT_TOKENS:
        work = StepWork(decodes, decodes * context).with_prompt(0, tokens)
        remark: str | Phrase = ""
        if tokens > curve.seen.prefill_tokens:
            remark = Phrase("extrapolated", "warn")
        elif curve.floor_ms(work) > curve.device_ms(work):
            remark = "the host's time to launch it"
        if work.tokens:
            rows.append([figures.count(tokens), milliseconds(curve.step_ms(work)), remark])
    yield Phrase(f"Beside {counted(decodes, 'decode')} with {context:,} tokens of context each:")
    yield Table([Column("prompt tokens"), Column("step"), Column("", numeric=False)], rows)
    yield Phrase(
        f"The run's steps had up to {counted(curve.seen.prefill_tokens, 'prompt token')} and "
        f"{counted(curve.seen.decodes, 'decode')}. A simulation that goes beyond them says so."
    )
    if cost.chunk_block_tokens:
        yield Phrase(f"Chunks end with blocks of {cost.chunk_block_tokens:,} tokens.")


def _latencies(check: LatencyCheck | None) -> Iterator[Block]:
    if check is None:
        yield Phrase("Not known: that takes an engine's run with more requests under one policy.")
        return
    yield Phrase(
        f"{counted(check.requests, 'request')} of the run, simulated under the policy that they "
        "had. Other traffic and other policies may be further off."
    )
    rows: list[list[str | Phrase]] = [
        [
            METRICS[metric].label,
            figures.figure(metric, check.recorded[metric]),
            figures.figure(metric, check.simulated[metric]),
            figures.change(error),
        ]
        for metric, error in check.errors.items()
    ]
    columns = [Column("metric", numeric=False), *map(Column, ("recorded", "simulated", "error"))]
    yield Table(columns, rows)


def _drafts(calibration: Calibration) -> list[Phrase]:
    if not calibration.draft_tokens:
        return []
    share, chance = (percent(calibration.cost[key]) for key in ("draft_share", "draft_acceptance"))
    return [
        Phrase(
            f"{share} of the decodes had drafts (draft_share), each with a chance of {chance} "
            f"until the first miss (draft_acceptance). To simulate that, give --draft-tokens "
            f"{calibration.draft_tokens}."
        )
    ]


def calibration_warnings(calibration: Calibration) -> list[str]:
    found = [
        f"this run cannot identify {name}, so it is 0: {cause}"
        for name, cause in calibration.unidentified.items()
    ]
    if found:
        found.append("`stepdeck run calibration` makes a run that identifies every term")
    errors = calibration.latencies.errors if calibration.latencies else {}
    if poor := [METRICS[name].label for name, error in errors.items() if abs(error) > _POOR_MATCH]:
        found.append(
            f"the simulator misses the run's own {', '.join(poor)} by more than "
            f"{whole_percent(_POOR_MATCH)}, so take what it predicts as a direction"
        )
    return found + calibration.notes


def fit_notes(fit: Calibration | None) -> list[str]:
    if fit is None:
        return []
    steps = "prompt steps" if "prompt" in fit.errors else "steps"
    note = (
        f"the cost model was fitted to run {fit.run_id}; on held-out {steps} it is off by "
        f"{percent(fit.error.median)} at the median and {percent(fit.error.p90)} at p90"
    )
    if fit.latencies:
        misses = [
            f"{METRICS[m].label} {figures.change(e)}" for m, e in fit.latencies.errors.items()
        ]
        note += f". Replayed, that run's latencies come out at {', '.join(misses)}"
    return [note, *calibration_warnings(fit)]


def goal_text(goal: Goal) -> str:
    objective = METRICS[goal.objective]
    wish = f"{'most' if objective.better == 'higher' else 'lowest'} {objective.label}"
    limits = " and ".join(map(figures.limit_words, goal.limits))
    return f"{wish} with {limits}" if limits else wish


def tuning_report(tuning: Tuning) -> Report:
    lettered = {chr(ord("A") + place): each for place, each in enumerate(tuning.candidates)}
    notes = [*tuning.notes, *fit_notes(tuning.calibration)]
    measured = "A/B run (simulated too)" if tuning.simulated else "measured"
    sections = [
        Section("Notes", [Bullets([*map(Phrase, notes)])] if notes else []),
        Section(
            f"{tuning.searched or len(tuning.points)} policies searched (simulated)",
            [_front(tuning, lettered), _names(lettered)],
        ),
        Section(
            "Predicted (simulated)" + (f" beside {measured}" if tuning.run_id else ""),
            list(_standings(tuning, lettered)),
        ),
        Section(
            "Highest request rate within the limits (simulated)",
            list(_capacities(lettered, tuning.has_sessions)),
        ),
    ]
    return Report(
        title=f"Tuning for {tuning.workload}",
        facts=[f"Goal: {goal_text(tuning.goal)}"],
        simulated=tuning.simulated,
        sections=[section for section in sections if section.blocks],
        conclusion=list(_conclusion(tuning)),
    )


def _front(tuning: Tuning, lettered: dict[str, Candidate]) -> Plot:
    across, up = tuning.front_metrics
    of_rates = up == "requests_per_s"

    def place(metrics: Metrics) -> tuple[float, float]:
        return metrics.get(across) or 0.0, metrics.get(up) or 0.0

    def axis(metric: str) -> str:
        return f"{METRICS[metric].label} in {METRICS[metric].unit}".removesuffix(" in ")

    def lines(metric: str) -> dict[float, str]:
        return {
            each.value: figures.limit_words(each)
            for each in tuning.goal.limits
            if each.metric == metric
        }

    tried = [place(point.metrics) for point in tuning.points if not point.on_front]
    best = sorted(place(point.metrics) for point in tuning.points if point.on_front)
    series = [Series("tried", tried, False, "muted"), Series("front", best, True, "accent")]
    for index, (letter, candidate) in enumerate(lettered.items()):
        name = f"{letter} ({'candidate' if index else 'current'})"
        # A search of rates has each policy at its own, and not at that of the prediction.
        own = [p.metrics for p in tuning.points if p.change == candidate.change and of_rates]
        at = place(own[0] if own else candidate.predicted)
        series.append(Series(name, [at], False, arm_colour(index), letter))
    return Plot(
        "Trade-off front",
        axis(across) + ("; the lines are the limits" if lines(across) or lines(up) else ""),
        axis(up),
        series,
        log_x=True,
        log_y=True,
        marks=lines(across),
        levels=lines(up),
        essential=True,
    )


def _names(lettered: dict[str, Candidate]) -> Bullets:
    priced = any(each.prices for each in lettered.values())

    def words(candidate: Candidate) -> str:
        if not candidate.change:
            return "the current policy"
        price = figures.price_words(candidate.prices)
        remark = f", which takes {price}" if price else (", with no such price" if priced else "")
        return spell_assignments(candidate.change) + remark

    return Bullets([Phrase(f"{letter}: {words(each)}") for letter, each in lettered.items()])


def _standings(tuning: Tuning, lettered: dict[str, Candidate]) -> Iterator[Block]:
    proved = tuning.run_id is not None
    metrics = dict.fromkeys([tuning.goal.objective, *(each.metric for each in tuning.goal.limits)])
    rows: list[list[str | Phrase]] = []
    for letter, candidate in lettered.items():
        for index, metric in enumerate(metrics):
            row: list[str | Phrase] = ["" if index else letter, METRICS[metric].label]
            row.append(against_limits(tuning.goal.limits, metric, candidate.predicted))
            if proved:
                row.append(against_limits(tuning.goal.limits, metric, candidate.measured or {}))
                row += _against_current(candidate, metric)
            rows.append(row)
    columns = [Column("", numeric=False), Column("metric", numeric=False), Column("predicted")]
    if proved:
        columns.append(Column("A/B run" if tuning.simulated else "measured"))
        columns += [
            Column("against A"),
            Column("95% interval", spare=True),
            Column("outcome", numeric=False),
        ]
    used = [i for i in range(len(columns)) if any(row[i] not in ("", "exact") for row in rows)]
    yield Table([columns[i] for i in used], [[row[i] for i in used] for row in rows])
    if any(
        not limit.is_met(figures_of)
        for limit in tuning.goal.limits
        for c in tuning.candidates
        for figures_of in filter(None, (c.predicted, c.measured))
    ):
        yield Phrase("✗ is beyond its limit.", "dim")


def _against_current(candidate: Candidate, metric: str) -> list[str | Phrase]:
    found = [comparison for comparison in candidate.comparisons if comparison.metric == metric]
    if len(found) == 1:
        return [
            figures.change(found[0].change),
            figures.interval(found[0]),
            judged(found[0].outcome),
        ]
    outcomes = [comparison.outcome for comparison in found]
    return ["", "", ", ".join(f"{outcomes.count(o)} {o}" for o in dict.fromkeys(outcomes))]


def _capacities(lettered: dict[str, Candidate], has_sessions: bool) -> Iterator[Block]:
    rows: list[list[str | Phrase]] = [
        [
            rates[0].cell,
            *(
                rate_words(r.requests_per_s, has_sessions) if r.requests_per_s else "none"
                for r in rates
            ),
        ]
        for rates in zip(*(each.capacity for each in lettered.values()), strict=True)
    ]
    if rows:
        yield Table([Column("cell", numeric=False), *map(Column, lettered)], rows)


def _answer(tuning: Tuning, best: Candidate) -> Phrase:
    run = f"{'simulated ' if tuning.simulated else ''}A/B run {tuning.run_id}"
    name, gain = spell_assignments(best.change), _gain(tuning, best)
    match tuning.finding:
        case "confirmed":
            verb = "shows" if tuning.simulated else "confirms"
            return Phrase(f"{name} beats the current policy, as {run} {verb}{gain}.", "good")
        case "predicted":
            untested = "No engine has tested it"
            untested += f": run {tuning.run_id} is the same simulation" if tuning.run_id else ""
            return Phrase(f"The simulator favours {name}{gain}. {untested}.", "warn")
        case "unconfirmed":
            return Phrase(
                f"Nothing is shown to beat the current policy: {run} could not confirm {name}. "
                "More --repeats or --minutes may settle it.",
                "warn",
            )
    where = run if tuning.run_id else "the simulator"
    return Phrase(f"Nothing clearly beats the current policy in {where}; keep it.", "good")


def _gain(tuning: Tuning, best: Candidate) -> str:
    """The objective, and any limit that only `best` meets, against the current policy."""
    pair, objective = (best, tuning.candidates[0]), tuning.goal.objective
    ours, theirs = (each.measured or each.predicted for each in pair)
    if objective == "requests_per_s" and tuning.goal.limits and best.capacity:
        new, old = (fmean(c.requests_per_s or 0 for c in each.capacity) for each in pair)
        before = rate_words(old, tuning.has_sessions) if old else "none"
        return (
            f": a simulated highest rate of {rate_words(new, tuning.has_sessions)} against {before}"
        )
    met = [e.metric for e in tuning.goal.limits if e.usage(ours) <= 1 < e.usage(theirs)]
    return ": " + ", ".join(
        f"{METRICS[m].label} {figures.figure(m, ours.get(m))} "
        f"against {figures.figure(m, theirs.get(m))}"
        for m in dict.fromkeys([objective, *met])
    )


def _conclusion(tuning: Tuning) -> Iterator[Block]:
    best = next(
        (each for each in tuning.candidates if each.arm == tuning.best), tuning.candidates[0]
    )
    answer = _answer(tuning, best)
    if tuning.warnings and tuning.best:
        answer = Phrase(" ".join([*tuning.warnings, answer.text]), "warn")
    yield answer
    if tuning.finding == "keep" and not tuning.run_id and len(tuning.candidates) > 1:
        roomier = spell_assignments(tuning.candidates[1].change)
        more = f"Should the load grow, the simulator finds that {roomier} bears more."
        yield Phrase(" ".join([*tuning.warnings, more]))
    meets = best.predicted_meets_limits if best.measured is None else best.measured_meets_limits
    if not meets:
        yield Phrase("It does not meet every limit: ease a limit, or lower the load.", "warn")
    if tuning.command:
        yield Phrase("Nothing was changed. To apply it:")
        yield Command(tuning.command)
    yield from launch_blocks(tuning.launch, tuning.target, "a server")


def launch_blocks(launch: Launch | None, target: Target, what: str) -> Iterator[Block]:
    if launch is None:
        return
    text = f"To start {what} under this policy"
    if UNKNOWN_MODEL in shlex.split(launch.command):
        text += f", with your model for {UNKNOWN_MODEL}"
    if launch.env:
        text += (
            ". It needs the plug-in on vLLM's Python path, and STEPDECK_API_KEY for any other "
            "--host (docs/vllm.md)"
        )
    elif target == "vllm":
        text += ", in stock vLLM"
    yield Phrase(f"{text}:")
    variables = [f"{name}={shlex.quote(value)}" for name, value in launch.env.items()]
    yield Command(" ".join([*variables, launch.command]))


def rate_words(qps: float | None, has_sessions: bool) -> str:
    words = figures.figure("requests_per_s", qps)
    return words.replace("req/s", "sessions/s") if has_sessions else words
