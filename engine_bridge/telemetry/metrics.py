"""Every metric: its name, unit and direction, and how it is read from a window.

docs/metrics.md defines them. A metric that is added here works in recipes, recordings,
switchbacks, limits and the console, wherever its source is at hand.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from engine_bridge.support.arithmetic import ratio
from engine_bridge.telemetry.window import LOSSES, Latency, Metrics, Window

Direction = Literal["higher", "lower"]
Unit = Literal["", "ms", "s", "tok", "tok/s", "req/s", "share", "bytes"]
# `requests` and `steps` are known from an engine's events, and `client` only to a load generator.
Source = Literal["requests", "steps", "client"]

QUANTILES = {"p50": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99, "max": 1.0}  # the usual ones
USER_LATENCIES: tuple[Latency, ...] = ("ttft", "tpot", "itl", "e2e")


class LatencyFamily(NamedTuple):
    """A kind of duration. Each of its quantiles is a metric."""

    label: str
    source: Source
    reported: Iterable[str] = ()  # the quantiles that every trial and recording has


FAMILIES: dict[Latency, LatencyFamily] = {
    **{name: LatencyFamily(name.upper(), "requests", QUANTILES) for name in USER_LATENCIES},
    "queue": LatencyFamily("queue time", "requests"),
    "injected_ttft": LatencyFamily("injected TTFT", "client", ["p50"]),
    "others_ttft": LatencyFamily("TTFT beside the flood", "client"),
    "send_delay": LatencyFamily("send delay", "client", ["p50", "max"]),
    "stall": LatencyFamily("stall", "steps", ["p50", "p99", "max"]),
    "decode_step": LatencyFamily("decode step", "steps", ["p50", "p99"]),
    "schedule": LatencyFamily("scheduling", "steps", ["p99"]),
}
_QUANTILE_NAME = re.compile(rf"({'|'.join(FAMILIES)})_(p[1-9]\d?(?:_\d{{0,2}}[1-9])?|max)_ms")


@dataclass(frozen=True)
class Metric:
    name: str
    label: str
    unit: Unit
    better: Direction | None  # None where neither way is good in itself
    source: Source
    read: Callable[[Window], float | None] = lambda _: None
    # No client feels it: four short steps may serve better than one long one. So `better` holds
    # only where a criterion, a goal or `decide_by` asks for it.
    on_request: bool = False
    family: Latency | None = None
    quantile: float | None = None

    def of(self, window: Window) -> float | None:
        """None where the window did not measure it."""
        if self.name in window.reported:
            return window.reported[self.name]
        return self.read(window) if self._is_measured(window) else None

    def _is_measured(self, window: Window) -> bool:
        if self.source == "steps":
            return bool(window.sums.steps) and self.name not in window.unknown
        return True

    @property
    def is_wall_clock(self) -> bool:
        """Measured on the wall clock even in a simulation, and so never the same twice."""
        return self.family == "schedule"


def quantile_metric(family: Latency, level: str) -> Metric:
    """`level` is `max`, or such as `p95` or `p99_9`."""
    kind, shown = FAMILIES[family], level.replace("_", ".")
    quantile = 1.0 if level == "max" else round(float(shown[1:]) / 100, 6)
    label = "longest stall" if (family, level) == ("stall", "max") else f"{kind.label} {shown}"
    return Metric(
        *(f"{family}_{level}_ms", label, "ms", "lower", kind.source),
        read=lambda window: window.percentile(family, quantile),
        family=family,
        quantile=quantile,
    )


def _quantiles(*families: Latency) -> list[Metric]:
    return [quantile_metric(name, level) for name in families for level in FAMILIES[name].reported]


def _outcome(name: str, better: Direction | None) -> Metric:
    def read(window: Window) -> float | None:
        return window.outcomes.get(name, 0) if window.requests else None

    return Metric(name, name.replace("_", " "), "", better, "requests", read)


def _of_requests(
    name: str,
    label: str,
    unit: Unit,
    better: Direction | None,
    read: Callable[[Window], float | None],
) -> Metric:
    return Metric(name, label, unit, better, "requests", lambda w: read(w) if w.requests else None)


def _of_steps(
    name: str, label: str, unit: Unit, better: Direction | None, *, on_request: bool = False
) -> Metric:
    """One of StepSums."""
    return Metric(name, label, unit, better, "steps", lambda w: getattr(w.sums, name), on_request)


def _speed(tokens: float, busy_ms: float, window: Window) -> float | None:
    """Replicas run side by side, so this is their total."""
    return ratio(tokens, busy_ms / (1000 * window.replicas))


_REPORTED = [
    _of_requests("requests", "requests", "", None, lambda w: w.requests),
    _of_requests("completed", "completed", "", "higher", lambda w: w.completed),
    _outcome("cancelled", None),
    *(_outcome(name, "lower") for name in LOSSES),
    _outcome("unfinished", None),
    _of_requests("completed_share", "completion rate", "share", "higher", Window.completed_share),
    Metric("prompt_tokens", "prompt tokens", "tok", None, "requests", Window.prompt_tokens),
    Metric("output_tokens", "output tokens", "tok", None, "requests", Window.output_tokens),
    Metric("asked_prompt_tokens", "prompt tokens asked", "tok", None, "client"),
    Metric("asked_output_tokens", "output tokens asked", "tok", None, "client"),
    Metric("duration_s", "duration", "s", "lower", "client", lambda w: w.seconds or None),
    Metric(
        *("output_tokens_per_s", "throughput", "tok/s", "higher", "requests"),
        read=lambda w: ratio(METRICS["output_tokens"].of(w), w.seconds),
    ),
    _of_requests(
        "requests_per_s", "request rate", "req/s", "higher", lambda w: ratio(w.completed, w.seconds)
    ),
    Metric("goodput_per_s", "goodput", "req/s", "higher", "client"),
    Metric("goodput_share", "within limits", "share", "higher", "client"),
    *_quantiles(*USER_LATENCIES, "injected_ttft", "others_ttft"),
    Metric("tokens_per_chunk", "tokens per chunk", "", None, "client"),
    Metric("asked_qps", "rate asked", "req/s", None, "client"),
    Metric("achieved_qps", "rate achieved", "req/s", None, "client"),
    *_quantiles("send_delay"),
    Metric("peak_concurrency", "peak concurrency", "", None, "client"),
    _of_steps("steps", "steps", "", "lower", on_request=True),
    _of_steps("decode_only_steps", "decode-only steps", "", "lower", on_request=True),
    _of_steps("prefill_steps", "prefill steps", "", "lower", on_request=True),
    _of_steps("copacked_steps", "co-packed steps", "", None),
    _of_steps("contended_steps", "contended steps", "", "lower", on_request=True),
    _of_steps("stall_steps", "stall steps", "", "lower", on_request=True),
    _of_steps("stall_total_ms", "total stall time", "ms", "lower"),
    *_quantiles("stall", "decode_step", "schedule"),
    Metric(
        *("prefill_tokens_per_s", "prefill speed", "tok/s", "higher", "steps"),
        read=lambda w: _speed(w.sums.prefill_tokens, w.sums.prefill_ms, w),
    ),
    Metric(
        *("decode_tokens_per_s", "decode speed", "tok/s", "higher", "steps"),
        read=lambda w: _speed(w.sums.decode_tokens, w.sums.decode_ms, w),
    ),
    _of_steps("prefill_share", "prefill share", "share", None),
    Metric("retractions", "preemptions", "", "lower", "requests", Window.preemptions),
    _of_steps("cached_tokens", "cached tokens", "tok", "higher"),
    _of_steps("acceptance_rate", "drafts accepted", "share", None),
    _of_steps("tokens_per_decode", "tokens per decode", "", None),
    Metric(
        *("peak_running", "peak running", "", "higher", "steps"),
        read=lambda w: w.peaks.get("peak_running"),
        on_request=True,
    ),
    Metric(
        *("peak_memory_bytes", "peak memory", "bytes", "lower", "steps"),
        read=lambda w: w.peaks.get("peak_memory_bytes"),
    ),
]


class _Metrics(dict[str, Metric]):
    """Lists the reported metrics, and also knows any other quantile of a family."""

    def __missing__(self, name: str) -> Metric:
        if not (parts := _QUANTILE_NAME.fullmatch(name)):
            raise KeyError(name)
        return quantile_metric(*parts.groups())  # type: ignore[arg-type]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or bool(_QUANTILE_NAME.fullmatch(str(name)))


METRICS: _Metrics = _Metrics({metric.name: metric for metric in _REPORTED})
_LOAD_READERS: dict[str, tuple[str, Callable[[Window], float | None]]] = {
    "arrivals_per_s": (
        "arrivals a second",
        lambda w: ratio(w.totals.get("arrivals", 0), w.seconds),
    ),
    "mean_prompt_tokens": (
        "mean prompt tokens",
        lambda w: ratio(w.totals.get("arrived_tokens"), w.totals.get("arrivals")),
    ),
    "mean_output_tokens": (
        "mean output tokens",
        lambda w: ratio(w.totals.get("completed_tokens"), w.completed),
    ),
    "prompt_tokens_per_s": (
        "prompt tokens a second",
        lambda w: ratio(w.sums.prefill_tokens, w.seconds),
    ),
    "output_tokens_per_s": (
        "output tokens a second",
        lambda w: ratio(w.sums.output_tokens, w.seconds),
    ),
}
# The traffic itself, by which two recordings are told apart and a timeline is drawn.
LOAD = {
    name: Metric(name, label, "", None, "requests", read)
    for name, (label, read) in _LOAD_READERS.items()
}


def _for_each_server(metric: Metric) -> Metric:
    def read(window: Window) -> float | None:
        return ratio(metric.read(window), window.mean_servers)

    return replace(metric, label=f"{metric.label} per server", read=read)


def load_metrics(*windows: Window) -> dict[str, Metric]:
    """LOAD, to compare these windows by. The rates of a fleet are for each server, since servers
    come, go and switch at different times, and its own load is what moves a server's latency."""
    if all(window.most_servers == 1 for window in windows):
        return LOAD
    return {n: _for_each_server(m) if n.endswith("_per_s") else m for n, m in LOAD.items()}


GOODPUT = ("goodput_per_s", "goodput_share")


def metrics_of(window: Window, also: Iterable[str] = ()) -> Metrics:
    """The reported metrics and those named in `also`."""
    return {name: METRICS[name].of(window) for name in (*METRICS, *also)}
