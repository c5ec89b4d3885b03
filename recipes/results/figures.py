"""Metrics, limits and changes as words and figures."""

from collections.abc import Sequence

from engine_bridge.support.display import byte_size, milliseconds, number, percent
from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.metrics import METRICS
from recipes.results.runs import ClassTime, Comparison, StallShape
from recipes.results.tuning import Price


def count(value: float) -> str:
    """Counts are exact, since a difference of a few steps is often the finding."""
    return f"{value:,.0f}" if float(value).is_integer() or abs(value) >= 100 else f"{value:.1f}"


def figure(metric: str, value: float | None) -> str:
    if value is None:
        return "-"
    match METRICS[metric].unit:
        case "ms":
            return milliseconds(value)
        case "s":
            return milliseconds(value * 1000)
        case "share":
            return percent(value)
        case "bytes":
            return byte_size(value)
        case "" | "tok":
            return count(value)
        case unit:
            return f"{number(float(value))} {unit}"


def limit_words(limit: Limit, *, broken: bool = False) -> str:
    word = "under" if limit.is_ceiling != broken else "over"
    return f"{METRICS[limit.metric].label} {word} {figure(limit.metric, limit.value)}"


def price_words(prices: Sequence[Price]) -> str:
    """Such as `longest stall from 80 ms to 159 ms`."""

    def words(price: Price) -> str:
        name = price.metric
        label = "the highest rate" if name == "requests_per_s" else METRICS[name].label
        value = figure(name, price.value) if price.value else "none"
        return f"{label} from {figure(name, price.current)} to {value}"

    return ", ".join(map(words, prices))


def signed_time(value_ms: float | None) -> str:
    rounded = None if value_ms is None else round(value_ms, 2) + 0.0
    return ("+" if rounded and rounded > 0 else "") + milliseconds(rounded)


def change(fraction: float | None) -> str:
    if fraction is not None and fraction >= 9:
        return f"{number(1 + fraction)}×"
    if fraction is not None and abs(fraction) < 0.0005:
        return "0.0%"
    return percent(fraction, signed=True)


def interval(comparison: Comparison) -> str:
    if comparison.low is None or comparison.high is None:
        return "-"
    if comparison.low == comparison.high:
        return "exact"
    if comparison.low < 0 and comparison.high >= 9:
        return "very wide"
    return change_range(comparison.low, comparison.high)


def change_range(first: float | None, last: float | None) -> str:
    """Two changes in one unit: percentages, or multiples if either is too large for that."""
    ends = [change(first), change(last)]
    if first is not None and last is not None and max(first, last) >= 9:
        ends = [f"{number(1 + end)}×" for end in (first, last)]
    return " to ".join(dict.fromkeys(ends))


def from_to(metric: str, before: float, after: float) -> str:
    """Such as `507 → 61.0 ms`."""
    old, new = figure(metric, before), figure(metric, after)
    unit = new.partition(" ")[2]
    return f"{old.removesuffix(f' {unit}')} → {new}"


def steps_by_mean(time: ClassTime | StallShape | None) -> str:
    """Such as `12 × 28.9 ms`. A mean over trials or replicas may be under one step."""
    if time is None or not time.steps:
        return "none"
    if time.steps < 1:
        return f"{milliseconds(time.mean_ms)}, now and then"
    return f"{round(time.steps):,} × {milliseconds(time.mean_ms)}"


def machine(model: str | None, device: str | None) -> list[str]:
    """The model and the device. A simulation's model name already says that it has no device."""
    return [fact for fact in (model, device) if fact and fact != "simulated"]


def engine_and_version(engine: str | None, version: str | None) -> str:
    """The version is stepdeck's, which in another engine is that of the plug-in."""
    if version and engine != "stepdeck":
        return f"{engine} with plug-in {version}"
    return " ".join(filter(None, (engine, version)))
