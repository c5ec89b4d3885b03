"""A fleet's table: a row for each server and one for them all, live or from the history."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from engine_bridge.protocol.boot import Boot, host_and_port
from engine_bridge.protocol.events import StepEvent
from engine_bridge.support.arithmetic import ratio
from engine_bridge.support.version import VERSION
from engine_bridge.telemetry.launches import book_all
from engine_bridge.telemetry.metrics import METRICS
from engine_bridge.telemetry.window import Metrics, Window
from recipes.monitor.findings import Finding
from recipes.monitor.fleet import FLEET_TITLES, SLOW, ServerReading, fleet_findings
from recipes.monitor.limits import Attainment
from storage.db.records import Alert, ServerState

if TYPE_CHECKING:
    from recipes.kinds.servers import ServerSummary
    from recipes.monitor.server_watch import ServerWatch
    from recipes.stored import StoredRun

Condition = Literal[
    "dead", "slow", "lagging", "joining", "twice", "version", "in test", "metrics", "up",
    "left",
]  # fmt: skip
_LATENCIES = ("ttft_p50_ms", "ttft_p99_ms", "itl_p50_ms", "itl_p99_ms")
_SUMMARISED = (
    "requests_per_s",
    "output_tokens_per_s",
    *_LATENCIES,
    "stall_share",
    "cache_hit_rate",
)
_LAST_CONDITIONS: dict[str | None, Condition] = {
    "left": "left",
    "duplicate": "twice",
    "failing": "dead",
    "connecting": "dead",
}
_LAGGING_S = 5.0  # with no reply
_LIMIT_LULL_S = 3.0
_PAGES_SAMPLED, _PAGE_STEPS, _KEPT_OF_A_PAGE = 8, 400, 12
_WHOLE_RUN = 0.8  # a server that was there for less of it had other hours' load


class ServerRow(Struct, kw_only=True):
    """`figures` cover the last LATENCY_WINDOW_S seconds, or all of a stored run."""

    name: str
    condition: Condition = "up"
    problem: str | None = None
    url: str | None = None
    pod: str | None = None
    hostname: str | None = None
    engine: str | None = None
    version: str | None = None
    model: str | None = None
    device: str | None = None
    policy: dict[str, Any] = {}
    figures: Metrics = {}
    findings: list[Finding] = []
    attainment: list[Attainment] = []
    unwatchable: str | None = None  # why a limit cannot be judged on it


class FleetTable(Struct):
    rows: list[ServerRow]
    total: ServerRow


def live_table(
    watches: "Mapping[str, ServerWatch]", links: Mapping[str, ServerState]
) -> FleetTable:
    """A server that does not answer has no figures, and one that has left has no row."""
    rows, windows = [], []
    for name, link in sorted(links.items()):
        if link.condition == "left":
            continue
        row = ServerRow(name=name, condition="joining", problem=link.problem, url=link.url)
        if name != host_and_port(link.url):
            row.pod = name
        rows.append(row)
        if link.condition in ("failing", "duplicate") or link.problem:
            row.condition = "twice" if link.condition == "duplicate" else "dead"
        if (watch := watches.get(name)) and watch.source and (boot := watch.alerter.state.boot):
            row.url, row.pod, row.hostname = watch.source
            _describe(row, boot)
            if watch.is_answering and watch.caught_up:
                windows.append(_fill(row, watch))
            elif watch.caught_up and row.condition == "joining":
                row.condition, row.problem = "dead", "no reply has come"
    return FleetTable(rows, _total(rows, windows))


def _fill(row: ServerRow, watch: "ServerWatch") -> Window:
    state = watch.alerter.state
    reading, occupancy = ServerReading.of(state), state.occupancy()
    row.policy, row.attainment = state.policy, watch.attainment
    row.figures = _figures(reading.window, reading.seconds) | occupancy._asdict()
    if state.samples:
        row.figures["cache_hit_rate"] = state.samples[-1][1].cache_hit_rate
    elif not state.reports("cached_tokens"):
        row.figures["cache_hit_rate"] = None
    of_fleet = {finding.title: finding for finding in watch.alerter.fleet_findings}
    lasting = [alert for alert in watch.alerter.open if _is_shown(alert, state.now)]
    row.findings = [
        *of_fleet.values(),
        *(_as_finding(a) for a in lasting if a.title not in of_fleet),
    ]
    row.findings.sort(key=lambda each: (each.severity != "failure", each.title not in FLEET_TITLES))
    row.unwatchable = watch.unwatchable
    lease = state.status.lease if state.status else None
    in_test = bool(lease and not lease.expired)
    row.condition = _condition(row, is_scraped=reading.boot.is_scraped, in_test=in_test)
    if watch.silent_s > _LAGGING_S:
        row.condition, row.problem = "lagging", f"no reply for {watch.silent_s:.0f} s"
    return reading.window


def _is_shown(alert: Alert, now: float) -> bool:
    """An alert stays open through a lull. That steadies slowness, which comes and goes near its
    threshold, but would show a limit as broken beside a figure that meets it."""
    if alert.kind == "limit":
        return now - alert.seen_at <= _LIMIT_LULL_S
    return alert.title == SLOW or alert.title not in FLEET_TITLES


def stored_table(run: "StoredRun") -> FleetTable:
    """Each server's figures over the run, its last policy, and its last state."""
    from recipes.kinds.servers import server_summaries  # the recorder needs none of it

    summaries = server_summaries(run)
    found, alerts, rows = stored_findings(run, summaries), run.alerts(), []
    for summary in summaries:
        name = summary.server
        raised = {alert.title: _as_past_finding(alert) for alert in alerts if alert.server == name}
        findings = {finding.title: finding for finding in found.get(name, ())} | raised
        row = ServerRow(
            name=name,
            problem=summary.problem,
            policy=summary.policy or {},
            figures={figure: getattr(summary, figure) for figure in _SUMMARISED},
            findings=sorted(findings.values(), key=lambda each: each.title not in FLEET_TITLES),
            **{fact: getattr(summary, fact) for fact in ("engine", "version", "model", "device")},
        )
        row.condition = _LAST_CONDITIONS.get(summary.state) or _condition(
            row, is_scraped=summary.source == "metrics", in_test=False
        )
        rows.append(row)
    return FleetTable(rows, _total(rows, [own.windows.whole for own in run.by_server.values()]))


def stored_findings(
    run: "StoredRun", summaries: "Sequence[ServerSummary]"
) -> dict[str, list[Finding]]:
    """The fleet findings of the run as a whole. A server that has gone has no policy to differ."""
    longest_s = max((summary.duration_s or 0 for summary in summaries), default=0)
    readings = []
    for summary in summaries:
        if own := run.by_server.get(summary.server):
            seconds = summary.duration_s or 0
            policy = None if summary.state in _LAST_CONDITIONS else summary.policy
            seconds = seconds if seconds >= _WHOLE_RUN * longest_s else 0
            readings.append(_stored_reading(own, seconds, policy or {}))
    return fleet_findings(readings)


def _stored_reading(run: "StoredRun", seconds: float, policy: dict[str, Any]) -> ServerReading:
    """`run` holds one server. Its steps are sampled at even distances through its longest boot."""
    from recipes.kinds.servers import with_samples

    events, window = run.history.events, run.windows.whole
    if window.scraped:
        window, _ = with_samples(window, run)
    span = max(run.spans, key=lambda span: span.last_seq - span.first_seq)
    stride = max((span.last_seq - span.first_seq) // _PAGES_SAMPLED, _PAGE_STEPS)
    sample: dict[int, StepEvent] = {}
    for after in range(span.first_seq - 1, span.last_seq, stride):
        page = events.read(span, after, _PAGE_STEPS, [StepEvent], thinned_ok=True)
        book_all(steps := [event for event in page if isinstance(event, StepEvent)])
        for has_prompt in (False, True):
            kind = [step for step in steps if bool(step.prefill_tokens) == has_prompt]
            sample |= {step.seq: step for step in kind[:: len(kind) // _KEPT_OF_A_PAGE + 1]}
    boot = run.boots[run.spans[-1].boot_id]
    was_switched = policy != boot.policy or bool(boot.status and boot.status.policy_version)
    return ServerReading(boot, window, seconds, policy, was_switched, [*sample.values()])


def _describe(row: ServerRow, boot: Boot) -> None:
    row.engine, row.model, row.device = boot.engine, boot.model, boot.device
    row.version = boot.status.version if boot.status else None


def _condition(row: ServerRow, *, is_scraped: bool, in_test: bool) -> Condition:
    if any(finding.title == SLOW for finding in row.findings):
        return "slow"
    if is_scraped:
        return "metrics"
    if in_test:
        return "in test"
    return "up" if row.version in (None, VERSION) else "version"


def _as_finding(alert: Alert) -> Finding:
    severity: Literal["pressure", "failure"] = (
        "failure" if alert.severity == "failure" else "pressure"
    )
    evidence = alert.evidence if alert.worst is None else f"at worst, {alert.evidence}"
    return Finding(alert.title, evidence, alert.remedy or {}, severity, note=alert.cause)


def _as_past_finding(alert: Alert) -> Finding:
    return replace(_as_finding(alert), evidence=f"for a time, {alert.evidence}")


def _figures(window: Window, seconds: float) -> Metrics:
    sums = window.sums
    return {
        "requests_per_s": ratio(window.totals.get("arrivals", window.completed), seconds),
        "output_tokens_per_s": ratio(sums.output_tokens, seconds),
        **{name: METRICS[name].of(window) for name in _LATENCIES},
        "stall_share": ratio(sums.stall_total_ms, sums.decode_ms),
        "cache_hit_rate": sums.cache_hit_rate,
    }


def _total(rows: Sequence[ServerRow], windows: Sequence[Window]) -> ServerRow:
    """Latencies are those of all the requests together, not a mean of the servers'. Plain /metrics
    counts towards them only if no server has steps."""
    figures = _figures(Window.of([each for each in windows if not each.scraped] or windows), 0)
    for name in ("requests_per_s", "output_tokens_per_s", "running", "waiting"):
        known = [value for row in rows if (value := row.figures.get(name)) is not None]
        figures[name] = sum(known) if known else None
    return ServerRow(name="all", figures=figures)
