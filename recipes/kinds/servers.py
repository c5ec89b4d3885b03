"""The servers of a stored run or range, side by side."""

from statistics import fmean
from typing import Any, Literal

from msgspec import Struct

from engine_bridge.protocol.samples import Sample
from engine_bridge.support.arithmetic import ratio
from engine_bridge.telemetry.metrics import METRICS
from engine_bridge.telemetry.window import Window
from recipes.stored import StoredRun
from storage.inspect.servers import StoredServer, servers_of

_METRICS = (
    *("ttft_p50_ms", "ttft_p99_ms", "itl_p50_ms", "itl_p99_ms", "tpot_p50_ms", "e2e_p99_ms"),
    *("stall_total_ms", "retractions"),
)


class ServerFinding(Struct):
    """How a server stands out from the others."""

    title: str
    evidence: str
    remedy: dict[str, Any]
    note: str


class ServerSummary(Struct, kw_only=True):
    """One server in some time. What it did not report is None."""

    server: str
    url: str | None
    state: str | None
    problem: str | None
    source: Literal["steps", "metrics"] | None = None  # of its figures; None if it gave no event
    engine: str | None = None  # this and what follows it are of its latest boot
    version: str | None = None
    model: str | None = None
    device: str | None = None
    policy: dict[str, Any] | None = None
    boots: int = 0
    event_gaps: int = 0
    duration_s: float | None = None  # for which it was watched, and over which its rates are taken
    requests: int | None = None
    failed: int | None = None
    requests_per_s: float | None = None
    prompt_tokens_per_s: float | None = None
    output_tokens_per_s: float | None = None
    peak_running: float | None = None
    peak_waiting: float | None = None
    ttft_p50_ms: float | None = None
    ttft_p99_ms: float | None = None
    itl_p50_ms: float | None = None
    itl_p99_ms: float | None = None
    tpot_p50_ms: float | None = None
    e2e_p99_ms: float | None = None
    stall_total_ms: float | None = None
    stall_share: float | None = None  # of the time in steps with decodes
    cache_hit_rate: float | None = None
    retractions: float | None = None
    findings: list[ServerFinding] = []  # set by a caller, since they take a sample of steps


def server_summaries(run: StoredRun) -> list[ServerSummary]:
    """Every server that was watched in that time, in order of name."""
    found = []
    for stored in servers_of(run.history, run.run_id):
        if run.server not in (None, stored.server):
            continue
        if own := run.by_server.get(stored.server):
            found.append(_summary(stored, own, _watched_s(stored, own, run)))
        elif not run.is_period or _seen_within(stored, run):
            found.append(_without_events(stored, run))
    return found


def _seen_within(stored: StoredServer, run: StoredRun) -> tuple[float, float] | None:
    if stored.first_seen_unix is None or stored.last_seen_unix is None:
        return None
    start, end = run.unix_times
    start, end = max(start, stored.first_seen_unix), min(end, stored.last_seen_unix)
    return (start, end) if start < end else None


def _watched_s(stored: StoredServer, own: StoredRun, run: StoredRun) -> float:
    """A server that is idle before its first event or after its last must not look the busier,
    nor one the idler for the time before it started, or in which its /metrics was not sampled."""
    if own.windows.whole.scraped:
        return own.windows.whole.seconds
    moments = [*own.unix_times, *(_seen_within(stored, run) or ())]
    started = min(own.unix_times[0], *(boot.started_unix for boot in own.boots.values()))
    return max(moments) - max(min(moments), started)


def _without_events(stored: StoredServer, run: StoredRun) -> ServerSummary:
    summary = ServerSummary(
        server=stored.server, url=stored.url, state=stored.state, problem=stored.problem
    )
    events = run.history.events
    if stored.server in events.servers(run.run_id):
        span = events.ranges(run.run_id, stored.server)[-1]
        boot = events.boot(span.boot_id)
        summary.engine, summary.model, summary.device = boot.engine, boot.model, boot.device
        summary.version, summary.boots = boot.status.version if boot.status else None, 1
        seq = events.seek_time(span, boot.time_at(run.unix_times[1]))
        summary.policy = events.policy_at(span.boot_id, seq)
    return summary


def _summary(stored: StoredServer, own: StoredRun, seconds: float) -> ServerSummary:
    boot, window = own.boots[own.spans[-1].boot_id], own.windows.whole
    peaks, hit_rate = window.peaks | window.reported, None
    if window.scraped:
        window, hit_rate = with_samples(window, own)
    elif "cached_tokens" not in window.unknown:
        hit_rate = window.sums.cache_hit_rate
    figures: dict[str, Any] = {name: METRICS[name].of(window) for name in _METRICS}
    requests = window.requests if window.requests or not boot.missing else None
    return ServerSummary(
        server=stored.server,
        url=stored.url,
        state=stored.state,
        problem=stored.problem,
        source="metrics" if window.scraped else "steps",
        engine=boot.engine,
        version=boot.status.version if boot.status else None,
        model=boot.model,
        device=boot.device,
        policy=own.last_policy(),
        boots=len(own.boots),
        event_gaps=len(own.windows.event_gaps),
        duration_s=seconds,
        requests=None if requests is None else round(requests),
        failed=None if window.scraped or requests is None else round(window.lost),
        requests_per_s=ratio(requests, seconds),
        prompt_tokens_per_s=ratio(METRICS["prompt_tokens"].of(window), seconds),
        output_tokens_per_s=ratio(METRICS["output_tokens"].of(window), seconds),
        peak_running=peaks.get("peak_running"),
        peak_waiting=peaks.get("peak_waiting"),
        stall_share=ratio(figures["stall_total_ms"], window.sums.decode_ms),
        cache_hit_rate=hit_rate,
        **figures,
    )


def with_samples(totals: Window, own: StoredRun) -> tuple[Window, float | None]:
    """The window with the latencies and requests of its samples, and their hit rate."""
    window, rates, weights = Window.of([totals]), [], []
    for span in own.spans:
        before = None
        for sample in own.history.events.scan(span, kinds=[Sample]):
            assert isinstance(sample, Sample)
            if before is not None:  # the first one tells of the server's whole life
                window.add_rates(sample, seconds := sample.time - before.time)
                window.add_sample(sample, before)
                if sample.cache_hit_rate is not None and sample.prompt_tokens_per_s:
                    rates.append(sample.cache_hit_rate)
                    weights.append(sample.prompt_tokens_per_s * seconds)
            before = sample
    window.reported = totals.reported  # a lone sample's percentiles are not those of the whole
    return window, fmean(rates, weights) if sum(weights) else None
