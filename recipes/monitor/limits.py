"""How a running engine stands against limits, over the last seconds of a `State`."""

from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import COMPLETED
from engine_bridge.support.display import percent
from engine_bridge.telemetry.histogram import Histogram
from recipes.analysis.goals import parse_limits
from recipes.monitor.buckets import TimeBucket
from recipes.monitor.state import State
from recipes.monitor.view import LATENCY_WINDOW_S
from recipes.reports.content.figures import figure, limit_words
from recipes.results.metrics import LATENCIES, METRICS, PERCENTILES
from recipes.results.tuning import Limit

_OVERDUE_MS = 1000.0  # a wait that has not ended counts once it is this long and beyond its limit

_RATES: dict[str, Callable[[TimeBucket], float]] = {
    "output_tokens_per_s": lambda window: window.sums.output_tokens,
    "requests_per_s": lambda window: sum(window.outcomes.get(name, 0) for name in COMPLETED),
}
_OF_STEPS: dict[str, Callable[[TimeBucket], float | None]] = {
    "stall_max_ms": lambda window: window.longest_stall.duration_ms if window.longest_stall else 0,
    "stall_total_ms": lambda window: window.sums.stall_total_ms,
    "stall_steps": lambda window: window.sums.stall_steps,
    "retractions": lambda window: window.sums.retractions,
    "failed": lambda window: window.outcomes.get("failed", 0),
    "rejected": lambda window: window.outcomes.get("rejected", 0),
    "oom": lambda window: window.outcomes.get("oom", 0),
}


class Attainment(Struct, kw_only=True):
    """How a limit stands now, and has stood since it was first watched."""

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
        told = f"{self.limit}: met {percent(self.seconds_met / self.seconds)} of the time"
        if self.samples:
            unit = "token gaps" if self.metric.startswith("itl") else "requests"
            told += f"; {percent(self.samples_within / self.samples)} of {unit} were within it"
        return told + f"; last {figure(self.metric, self.value)}" * (self.value is not None)


def watched_limits(text: str | None) -> tuple[Limit, ...]:
    """The limits of `--slo`."""
    limits = () if text is None else parse_limits(text)
    for limit in limits:
        if not (latency_of(limit) or limit.metric in _RATES | _OF_STEPS):
            others = ", ".join(METRICS[name].label for name in _RATES | _OF_STEPS)
            raise BadInput(
                f"--slo cannot watch {METRICS[limit.metric].label}; it watches TTFT, TPOT, ITL, "
                f"E2E, {others}"
            )
    return limits


def latency_of(limit: Limit) -> str | None:
    return name if (name := limit.metric.partition("_")[0]) in LATENCIES else None


class Limits:
    """Judges a state against limits once a second, and keeps their attainment."""

    def __init__(self, limits: Sequence[Limit]) -> None:
        self.since = 0.0  # earlier moments only fill the window
        self.attainments = {
            limit: Attainment(limit=limit_words(limit), metric=limit.metric, threshold=limit.value)
            for limit in limits
        }

    def broken(self, state: State, moment: float) -> Iterator[tuple[Limit, float]]:
        """Each limit that the window before `moment` breaks, with its metric's value."""
        if not self.attainments or moment < self.since:
            return
        window, second = (state.total.window(moment, span) for span in (LATENCY_WINDOW_S, 1))
        for limit, own in self.attainments.items():
            own.value = value = measure(limit, state, window, moment)
            own.met = None if value is None else limit.strain({limit.metric: value}) <= 1
            own.seconds += value is not None
            own.seconds_met += bool(own.met)
            if (latency := latency_of(limit)) and not state.sampled:
                counts = getattr(second, latency).counts
                own.samples += sum(counts.values())
                own.samples_within += sum(n for ms, n in counts.items() if ms <= limit.value)
            if value is not None and not own.met:
                yield limit, value


def measure(limit: Limit, state: State, window: TimeBucket, moment: float) -> float | None:
    """The limit's metric over the window that ends at `moment`."""
    if (latency := latency_of(limit)) and state.sampled:
        recent = (each for time, each in reversed(state.samples) if time <= moment)
        return getattr(next(recent, None), limit.metric, None)
    if latency:
        samples = Histogram()
        samples.merge(getattr(window, latency))
        for ms in unfinished_ms(latency, state, moment):
            if ms > max(limit.value, _OVERDUE_MS):
                samples.add(ms)
        return samples.percentile(PERCENTILES[limit.metric.split("_")[1]])
    if limit.metric in _OF_STEPS:
        measured = not state.sampled and (window.sums.steps or window.outcomes)
        return _OF_STEPS[limit.metric](window) if measured else None
    # A rate is low for no fault of the engine's if the window began, or ends, with nothing to do.
    start = state.total.window(moment - LATENCY_WINDOW_S, 1).occupancy
    if not all(each.running or each.waiting for each in (start, state.occupancy())):
        return None
    if state.sampled and limit.metric == "requests_per_s":
        return state.samples[-1][1].requests_per_s
    return _RATES[limit.metric](window) / LATENCY_WINDOW_S


def unfinished_ms(latency: str, state: State, moment: float) -> Iterator[float]:
    """How long open requests have waited so far. A hung engine ends no wait at all."""
    lives = state.requests
    for life in lives.live.values():
        since = None
        if latency == "e2e" or (latency == "ttft" and life.first_token is None):
            since = life.arrived
        elif latency == "itl" and life.state == "decode":
            step = lives.last_step(life.replica)
            since = lives.origin + step.time if step else None
        elif latency == "itl":
            since = life.paused_at
        if since is not None:
            yield 1000 * (moment - since)
