"""A watcher's figures as Prometheus series, for `record --metrics-port`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.datastructures import Headers

from engine_bridge.control.access import Guard, Level
from engine_bridge.control.errors import ApiError
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.support.sockets import cannot_listen, local_url
from engine_bridge.support.version import VERSION
from recipes.monitor.alerts import NOT_ANSWERING
from recipes.monitor.disk import DAY_S
from recipes.monitor.server_watch import ServerWatch
from recipes.monitor.totals import Tenants
from recipes.monitor.watcher import Watcher
from recipes.results.figures import limit_words

# Each series, less its `stepdeck_`, with its labels and help. Those that end in _total count.
SERIES = {
    "server_up": ("server", "1 if the server answers and is being recorded."),
    "server_info": ("server engine model", "What the server runs."),
    "server_restarts_total": ("server", "Restarts seen."),
    "events_missed_total": ("server", "Events that left the server's ring before they were read."),
    "finding": ("server finding severity", "1 while the finding is an open alert."),
    "slo_met": ("server limit", "1 if the limit is met now, 0 if not."),
    "slo_seconds_total": ("server limit", "Time in which the limit was measured."),
    "slo_broken_seconds_total": ("server limit", "Time in which the limit was broken."),
    "slo_samples_total": ("server limit", "Requests, or token gaps, held against the limit."),
    "slo_misses_total": ("server limit", "Those that were beyond it, or failed."),
    "stall_seconds_total": ("server cause", "Time for which decoding requests were held up."),
    "queue_seconds_total": ("server cause", "Time for which requests queued behind others."),
    "tenant_requests_total": ("server tenant", "Requests that arrived."),
    "tenant_stall_caused_seconds_total": ("server tenant", "Stall time caused by its prompts."),
    "tenant_stall_suffered_seconds_total": ("server tenant", "Stall time of its ended requests."),
    "tenant_queue_caused_seconds_total": ("server tenant", "Queue time behind its requests."),
    "tenant_queue_suffered_seconds_total": ("server tenant", "Queue time of its requests."),
    "tenant_slo_samples_total": ("tenant limit", "Ended requests held against the limit."),
    "tenant_slo_misses_total": ("tenant limit", "Those that were beyond it, or failed."),
    "recorder_info": ("version", "The recorder's version."),
    "recorder_healthy": ("", "1 if it can list servers, write the history and judge alerts."),
    "history_bytes": ("", "The history's size."),
    "history_growth_bytes_per_second": ("", "Its growth, over the last hour at most."),
    "disk_free_bytes": ("", "Free space on the history's disk."),
    "disk_full_in_seconds": ("", "Time until that disk is full; +Inf if it will not be."),
}

Point = tuple[str, tuple[str, ...], float]  # a series, its labels' values, and its value


class Exporter(Collector):
    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._tenants = watcher, watcher.keep_totals()
        self._counted: dict[tuple[str, tuple[str, ...]], float] = {}

    def collect(self) -> Iterable[Metric]:
        families = {name: _family(name) for name in SERIES}
        for name, labels, value in self._points():
            families[name].add_metric(labels, value)
        return families.values()

    def _points(self) -> list[Point]:
        watcher = self._watcher
        with watcher.servers() as watches:
            points = [*_of_recorder(watcher), *_of_tenants(self._tenants)]
            for name, link in watcher.recorder.state.servers.items():
                if link.condition not in ("left", "duplicate"):
                    is_up = name in watches and watches[name].is_answering
                    points.append(("server_up", (name,), is_up))
            for watch in watches.values():
                points += _of_server(watch)
            # A later step can lower a total, which Prometheus would take for a reset.
            self._counted = {
                (name, labels): max(value, self._counted.get((name, labels), 0))
                for name, labels, value in points
                if name.endswith("_total")
            }
            return [(*point[:2], self._counted.get(point[:2], point[2])) for point in points]


def _family(name: str) -> CounterMetricFamily | GaugeMetricFamily:
    labels, words = SERIES[name]
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"stepdeck_{name}", words, labels=labels.split())


def _of_recorder(watcher: Watcher) -> Iterator[Point]:
    disk, recorder = watcher.disk, watcher.recorder
    yield "recorder_info", (VERSION,), 1
    yield "recorder_healthy", (), watcher.is_watching and not recorder.own_problem
    if disk.size_bytes is not None:
        yield "history_bytes", (), disk.size_bytes
        yield "disk_free_bytes", (), disk.free_bytes
        yield "disk_full_in_seconds", (), disk.full_in_s
    if disk.bytes_per_day is not None:
        yield "history_growth_bytes_per_second", (), disk.bytes_per_day / DAY_S


def _of_tenants(tenants: Tenants) -> Iterator[Point]:
    for tenant, window in tenants.ended.items():
        for limit in tenants.limits:
            standing, labels = limit.standing(window), (tenant, limit_words(limit))
            yield "tenant_slo_samples_total", labels, standing.samples
            yield "tenant_slo_misses_total", labels, min(standing.misses, standing.samples)


def _of_server(watch: ServerWatch) -> Iterator[Point]:
    server, boot = watch.name, watch.alerter.state.boot
    if not (boot and watch.caught_up):
        return
    yield "server_info", (server, boot.engine or "", boot.model or ""), 1
    yield "server_restarts_total", (server,), watch.restarts
    yield "events_missed_total", (server,), watch.events_missed
    for alert in watch.alerter.open:
        if alert.kind == "finding" and alert.title != NOT_ANSWERING:
            yield "finding", (server, alert.title, alert.severity), 1
    for each in watch.attainment_since_caught_up:
        labels = server, each.limit
        if each.met is not None and watch.is_answering:
            yield "slo_met", labels, each.met
        yield "slo_seconds_total", labels, each.seconds
        yield "slo_broken_seconds_total", labels, each.seconds - each.seconds_met
        yield "slo_samples_total", labels, each.samples
        yield "slo_misses_total", labels, each.samples - each.samples_within
    if boot.is_scraped or not (totals := watch.totals):
        return
    for name, by_cause in (("stall", totals.stall_ms), ("queue", totals.queue_ms)):
        for cause, ms in by_cause.items():
            yield f"{name}_seconds_total", (server, cause), ms / 1000
    for tenant, own in totals.by_tenant.items():
        labels = server, tenant
        yield "tenant_requests_total", labels, own.requests
        yield "tenant_stall_caused_seconds_total", labels, own.stall_caused_ms / 1000
        yield "tenant_stall_suffered_seconds_total", labels, own.stall_suffered_ms / 1000
        yield "tenant_queue_caused_seconds_total", labels, own.queue_caused_ms / 1000
        yield "tenant_queue_suffered_seconds_total", labels, own.queue_suffered_ms / 1000


@contextmanager
def exporting(watcher: Watcher, host: str, port: int) -> Iterator[str]:
    """Serve the series of a watcher that has not started yet. Gives their URL."""
    registry = CollectorRegistry()
    registry.register(Exporter(watcher))
    try:
        server, thread = start_http_server(port, host, registry)
    except OSError as error:
        raise cannot_listen(host, port, error, "--metrics-port or --metrics-host") from None
    except UnicodeError:
        raise BadInput(f"--metrics-host {host!r} is not a host name") from None
    server.set_app(_kept_from_web_pages(make_wsgi_app(registry), host, port))
    try:
        yield f"{local_url(host, server.server_port)}/metrics"
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


def _kept_from_web_pages(app: WSGIApplication, host: str, port: int) -> WSGIApplication:
    guard = Guard(ServerOptions(host=host), port)

    def guarded(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        try:
            guard.check(Headers({"host": environ.get("HTTP_HOST", "localhost")}), Level.OPEN)
        except ApiError:
            start_response("403 Forbidden", [("Content-Type", "text/plain")])
            return [b"On loopback, ask for the series by an IP address or by localhost.\n"]
        return app(environ, start_response)

    return guarded
