"""Checks a server's recent metrics against SLO limits, and tracks SLO attainment."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.display import percent
from engine_bridge.telemetry.limits import Limit, LimitStatus
from engine_bridge.telemetry.metrics import METRICS, Metric
from recipes.judge.goals import parse_limits
from recipes.monitor.state import State
from recipes.monitor.view import LATENCY_WINDOW_S
from recipes.results.figures import figure, limit_words

# What a limit reads of another server's /metrics, other than a latency's histogram.
_SCRAPED_COUNTERS = {
    "output_tokens_per_s": "output_tokens",
    "requests_per_s": "requests",
    "retractions": "retractions",
}
_OF_OLDER_SAMPLES = ("ttft_p50_ms", "ttft_p99_ms", "itl_p50_ms", "itl_p99_ms", *_SCRAPED_COUNTERS)
COUNTS = ("seconds", "seconds_met", "samples", "samples_within")  # of an Attainment


class Attainment(Struct, kw_only=True):
    """One limit's current value, and its SLO attainment since watching began."""

    limit: str  # in words
    metric: str
    threshold: float
    value: float | None = None  # over the last window; None if nothing was measured in it
    met: bool | None = None
    seconds: int = 0  # in which it was measured
    seconds_met: int = 0
    samples: int = 0  # of a latency: requests, or for ITL token gaps
    samples_within: int = 0

    @property
    def words(self) -> str:
        if not self.seconds:
            return f"{self.limit}: nothing measured"
        parts = [f"{self.limit}: met {percent(self.seconds_met / self.seconds)} of the time"]
        if self.samples:
            metric = METRICS[self.metric]
            unit = "steps" if metric.source == "steps" else "requests"
            unit = "token gaps" if metric.family == "itl" else unit
            parts.append(f"{percent(self.samples_within / self.samples)} of {unit} were within it")
        if self.value is not None:
            parts.append(f"last {figure(self.metric, self.value)}")
        return "; ".join(parts)


def watched_limits(text: str | None) -> tuple[Limit, ...]:
    """The limits of `--slo`."""
    limits = () if text is None else parse_limits(text)
    for metric in (limit.definition for limit in limits):
        if metric.source == "client":
            raise BadInput(
                f"--slo cannot watch {metric.label}, which only a recipe's own client measures"
            )
    return limits


def check_watchable(limits: Iterable[Limit], boot: Boot) -> None:
    """Raise BadInput for a limit whose metric this server does not report."""
    for metric in (limit.definition for limit in limits):
        if lack := _why_unavailable(metric, boot):
            where = f"{boot.engine} at {boot.url}" if boot.url else "this run"
            advice = boot.how_to_get_steps if boot.url else ""
            raise BadInput(
                f"--slo cannot watch {metric.label} on {where}: {lack}. {advice}".strip()
            )


def _why_unavailable(metric: Metric, boot: Boot) -> str | None:
    if boot.is_scraped:
        if boot.scraped is None:
            return None if metric.name in _OF_OLDER_SAMPLES else "it was not recorded"
        if metric.family in boot.scraped and metric.quantile == 1:
            return "its /metrics has only buckets, which give a percentile but no maximum"
        needed = metric.family or _SCRAPED_COUNTERS.get(metric.name)
        return None if needed in boot.scraped else "its /metrics does not have that"
    if boot.missing:
        of_steps = metric.source == "steps" or metric.family == "itl"
        of_steps = of_steps or metric.name == "output_tokens_per_s"
        return None if of_steps else "its log tells only of steps"
    return None


class Limits:
    """Judges a state against limits once a second."""

    def __init__(self, limits: Sequence[Limit]) -> None:
        self.since = 0.0  # earlier moments only fill the window
        self.attainments = {
            limit: Attainment(limit=limit_words(limit), metric=limit.metric, threshold=limit.value)
            for limit in limits
        }
        self._misses = dict.fromkeys(limits, 0)

    def broken(self, state: State, moment: float) -> Iterator[LimitStatus]:
        """The standing of each limit that the window before `moment` breaks."""
        if not self.attainments or moment < self.since:
            return
        window, second = state.window(moment, LATENCY_WINDOW_S), state.total.window(moment, 1)
        for limit, own in self.attainments.items():
            now = limit.standing(window)
            if not (limit.is_ceiling or limit.definition.unit == "share" or _busy(state, moment)):
                now = LimitStatus(limit, None, None)
            own.value, own.met = now.value, now.met
            own.seconds += now.met is not None
            own.seconds_met += bool(now.met)
            if limit.definition.family and not state.sampled:
                latest = limit.standing(second)
                own.samples += latest.samples
                self._misses[limit] += latest.misses
                own.samples_within = max(own.samples - self._misses[limit], 0)
            if now.met is False:
                yield now


def _busy(state: State, moment: float) -> bool:
    """Whether the server had work at both ends of the window. If not, a low rate is no breach."""
    start = state.total.window(moment - LATENCY_WINDOW_S, 1).occupancy
    return all(each.running or each.waiting for each in (start, state.occupancy()))


class WatchOptions(Struct, frozen=True):
    """The recorder's options for SLOs, alerts and retention."""

    slo: str | None = None
    on_alert: str | None = None
    retention_days: float | None = None
    keep_steps_s: float | None = None

    def __post_init__(self) -> None:
        watched_limits(self.slo)
        if self.on_alert is not None and not self.on_alert.strip():
            raise BadInput("--on-alert is empty; give a shell command")
