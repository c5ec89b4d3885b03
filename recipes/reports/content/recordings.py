"""The report of a recording or an imported log: what happened, with nothing to compare it to."""

from collections.abc import Iterator
from itertools import zip_longest

from engine_bridge.protocol.events import policy_changes
from engine_bridge.protocol.policy import spell_assignments
from engine_bridge.support.display import counted, date_and_time, milliseconds, percent
from engine_bridge.support.times import on_server
from engine_bridge.telemetry.metrics import METRICS, QUANTILES
from engine_bridge.telemetry.window import Latency, Window
from recipes.kinds.servers import server_summaries
from recipes.reports.content.alerts import alert_list
from recipes.reports.content.cells import CellView, charts
from recipes.reports.content.coverage import left_out, some_names, when_and_where
from recipes.reports.content.servers import load_and_latency, troubles
from recipes.reports.content.steps import profile_tables
from recipes.reports.content.timeline import timeline_plots
from recipes.reports.document import Block, Bullets, Column, Phrase, Report, Section, Table
from recipes.results import figures
from recipes.stored import StoredRun
from storage.db.records import Run
from storage.inspect.switches import change_of, rollouts
from storage.inspect.windows import StoredWindows

_ALERTS = 5
_LONGEST_GAPS = 5
_POLICY_CHANGES = 10
_LATENCIES: dict[Latency, str] = {
    "queue": "queue time",
    "ttft": "TTFT",
    "tpot": "TPOT",
    "e2e": "E2E",
    "itl": "ITL, of all tokens",
}
_FIGURES = (
    *("duration_s", "prompt_tokens", "output_tokens", "cached_tokens", "output_tokens_per_s"),
    *("steps", "decode_step_p50_ms", "decode_step_p99_ms", "stall_steps", "stall_total_ms"),
    *("stall_p50_ms", "stall_p99_ms", "stall_max_ms", "prefill_share", "retractions"),
    *("acceptance_rate", "tokens_per_decode", "peak_running"),
)


def recording_report(run: StoredRun) -> Report:
    record, window, result = run.record, run.windows.whole, run.result()
    servers = server_summaries(run) if run.is_fleet else []
    sections = [
        Section("Summary", [_figures(window)] if window.seconds else []),
        Section("Servers", list(load_and_latency(servers)) if servers else []),
        Section("Alerts", list(alert_list(run, run.alerts(), _ALERTS, "see `stepdeck findings`."))),
        Section("Timeline", list(timeline_plots(run))),
        Section("Requests, as the engine saw them", list(_requests(window))),
        Section("Steps", list(_steps(CellView(result, result.cells[0])))),
        Section("Longest gaps between tokens", list(_longest_gaps(run))),
        Section("Policy", list(_policy(run))),
    ]
    state = None if record.state == "finished" else record.state
    machine = figures.machine(record.model, record.device)
    when = run.when if run.is_period else date_and_time(record.started_unix)
    facts = [record.label, servers and counted(len(servers), "server"), *machine, when, state]
    what = "Part of run" if run.is_period else "Run"
    return Report(
        title=f"{what} {run.run_id}: {run.server or record.name}",
        facts=[str(fact) for fact in facts if fact],
        simulated=record.simulated,
        sections=[section for section in sections if section.blocks],
        conclusion=[*_caveats(record, run.windows), *left_out(run), *troubles(servers)],
    )


def _figures(window: Window) -> Table:
    rows: list[list[str | Phrase]] = [
        [METRICS[name].label, figures.figure(name, value)]
        for name in _FIGURES
        if (value := METRICS[name].of(window)) is not None
    ]
    peaks = window.peaks | window.reported
    if (waiting := peaks.get("peak_waiting")) is not None:
        rows.append(["peak waiting", figures.count(waiting)])
    if window.scraped:
        usage = peaks["peak_kv_usage"]
        rows.append(["peak KV use", "not reported" if usage is None else percent(usage)])
    half = (len(rows) + 1) // 2
    pairs = zip_longest(rows[:half], rows[half:], fillvalue=["", ""])
    columns = [Column("metric", numeric=False), Column("value")]
    return Table(columns * 2, [[*left, *right] for left, right in pairs])


def _requests(window: Window) -> Iterator[Block]:
    if not window.requests:
        return
    endings = ", ".join(f"{count:,} {name}" for name, count in window.outcomes.items())
    yield Phrase(f"{counted(round(window.requests), 'request')}: {endings}.")
    rows: list[list[str | Phrase]] = []
    for name, label in _LATENCIES.items():
        samples = window.latencies[name]
        if any(levels := [samples.percentile(level) for level in QUANTILES.values()]):
            rows.append([label, figures.count(samples.count), *map(milliseconds, levels)])
    if rows:
        yield Table([Column("", numeric=False), *map(Column, ("count", *QUANTILES))], rows)
    if window.completed < window.requests:
        yield Phrase(
            "A wait that was cut short counts wherever it is longer than the figure.", "dim"
        )


def _steps(cell: CellView) -> Iterator[Block]:
    if profile := cell.trials[0].profile:
        yield from profile_tables(profile)
    yield from charts(cell)


def _longest_gaps(run: StoredRun) -> Iterator[Block]:
    rows: list[list[str | Phrase]] = [
        [
            date_and_time(run.boots[gap.boot_id].unix_time(gap.time)),
            *([run.boots[gap.boot_id].server] if run.is_fleet else []),
            milliseconds(gap.gap_ms),
            figures.count(gap.delayed_count),
            gap.filled_by,
        ]
        for gap in run.longest_gaps(_LONGEST_GAPS)
    ]
    if rows:
        where = [Column("ended"), *([Column("server", numeric=False)] if run.is_fleet else [])]
        yield Table([*where, Column("gap"), Column("delayed"), Column("filled by", False)], rows)


def _policy(run: StoredRun) -> Iterator[Block]:
    yield from _first_policies(run)
    by_number = rollouts(run.switches)
    shown = [
        f"switch {number}, {when_and_where(run, rollout)}: {spell_assignments(change_of(rollout))}"
        for number, rollout in list(by_number.items())[-_POLICY_CHANGES:]
    ]
    if left := len(by_number) - len(shown):
        shown.insert(0, f"{left:,} earlier switches are in the policy_changes view")
    if shown:
        yield Bullets([*map(Phrase, shown)])
        source = on_server(str(run.run_id), run.server)
        yield Phrase(f"Before and after: stepdeck compare {source} --switch N", "dim")


def _first_policies(run: StoredRun) -> Iterator[Block]:
    """The commonest policy in full, and how each other differs from it."""
    runs = run.by_server if run.is_fleet else {"": run}
    firsts = {name: policy for name, own in runs.items() if (policy := own.first_policy())}
    if not (policies := list(firsts.values())):
        return
    usual = max(policies, key=policies.count)
    yield Phrase(f"At the start: {spell_assignments(usual)}")
    others: dict[str, list[str]] = {}
    for name, policy in firsts.items():
        if change := spell_assignments(policy_changes(usual, policy)):
            others.setdefault(change, []).append(name)
    for change, names in others.items():
        yield Phrase(f"But {some_names(names)} had {change}", "warn")


def _caveats(run: Run, windows: StoredWindows) -> Iterator[Block]:
    if run.note:
        yield Phrase(
            f"{'Note' if run.state == 'finished' else run.state.capitalize()}: {run.note}", "warn"
        )
    if windows.event_gaps:
        holes = counted(len(windows.event_gaps), "gap")
        yield Phrase(
            f"The record has {holes}, so its totals are too low; see the gaps view.", "warn"
        )
    if windows.is_thinned:
        yield Phrase(
            "--keep-steps has thinned some of this time. These figures count every step, but the "
            "steps view lacks those that the thinned view sums.",
            "dim",
        )
    if windows.whole.scraped:
        several = len(windows.whole.servers) > 1
        subject, whose = (
            ("These servers report", "their") if several else ("This server reports", "its")
        )
        yield Phrase(f"{subject} no steps, so the figures come from {whose} /metrics.", "dim")
    elif not windows.whole.sums.steps:
        yield Phrase("Nothing was recorded: the engine ran no step in this time.", "warn")
