"""Scales and labels that the charts share."""

import math

from engine_bridge.support.display import number

_ROUND = (1, 1.5, 2, 3, 4, 5, 6, 8, 10)


def round_up(value: float) -> float:
    """A round top for an axis, so that the scale does not twitch with each new point."""
    if value <= 0:
        return 1.0
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in _ROUND if step * power >= value * 0.999_999)


def tick(value: float) -> str:
    """A round number in few characters: 0, 1.5, 80, 2k."""
    text = number(float(value))
    digits = text.rstrip("kMG")
    return (digits.rstrip("0").rstrip(".") if "." in digits else digits) + text[len(digits) :]


def time_tick(ms: float) -> str:
    return f"{tick(ms)}ms" if ms < 1000 else f"{tick(ms / 1000)}s"


def span(seconds: float) -> str:
    """A rough length of time: 0.25 s, 18 s, 6 min, 3 h."""
    for unit, name in ((86_400, "d"), (3600, "h"), (60, "min")):
        if seconds >= unit * 2:
            return f"{seconds / unit:.0f} {name}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def bar(fraction: float, width: int, style: str) -> list[tuple[str, str]]:
    filled = round(min(max(fraction, 0), 1) * width)
    return [("━" * filled, style), ("┈" * (width - filled), "faint")]
