"""The one grammar of times, as people type them.

A time is a number, a length such as `1h30m`, a time of day, or a date and time. Lengths count
back from now in a history, and on from the first request in a trace.
"""

import re
from datetime import UTC, datetime, time, timedelta

from engine_bridge.protocol.errors import BadInput

_UNITS = {
    0.001: "ms|msecs?|milliseconds?",
    1: "s|secs?|seconds?",
    60: "m|mins?|minutes?",
    3600: "h|hours?",
    86_400: "d|days?",
    7 * 86_400: "w|weeks?",
}
_NUMBER = r"\d{1,12}(?:\.\d*)?"
_PART = rf"({_NUMBER}) ?({'|'.join(_UNITS.values())})(?![a-z]) ?"
_FIRST_UNIX_TIME = 1e9  # in 2001; no engine runs for that many seconds
_CLOCK_SLACK = timedelta(hours=1)  # a time of day up to this far ahead is still today's

_Time = float | timedelta | time | datetime


class BootTime(float):
    """Seconds on a boot's own clock, where a plain float is a Unix time."""


def parse_age(text: str) -> float:
    """Seconds, from `500ms`, `90s`, `1h30m` or `7 days`."""
    if not isinstance(length := _parse(text), timedelta):
        raise BadInput(f"{text!r} is not an age; write one with its unit, such as 12h or 30d")
    return length.total_seconds()


def parse_moment(text: str) -> float:
    """A moment in the past as a Unix time, or as BootTime if it is a small number."""
    now = datetime.now().astimezone()
    try:
        match parsed := _parse(text):
            case float():
                return parsed if parsed >= _FIRST_UNIX_TIME else BootTime(parsed)
            case timedelta():
                return now.timestamp() - parsed.total_seconds()
            case time():
                today = datetime.combine(now.astimezone(parsed.tzinfo), parsed)
                ahead = today.astimezone() > now + _CLOCK_SLACK
                return (today - timedelta(days=ahead)).timestamp()
            case datetime():
                return parsed.timestamp()
    except (ValueError, OverflowError):  # a year that the platform cannot place
        pass
    raise BadInput(
        f"{text!r} is not a time; write 15m (ago), 14:05, 2026-01-31T14:05, "
        "or seconds on the engine's clock"
    )


def parse_offset(name: str, text: str | float, origin: datetime | None) -> timedelta:
    """From a trace's first request, which came at `origin`, to the time that `name` gives."""
    match parsed := _parse(text := str(text)):
        case float():
            return timedelta(seconds=parsed)
        case timedelta():
            return parsed
        case time() | datetime() if origin:
            origin = origin if origin.tzinfo else origin.replace(tzinfo=UTC)
            moment = datetime.combine(origin.date(), parsed) if isinstance(parsed, time) else parsed
            return (moment if moment.tzinfo else moment.replace(tzinfo=origin.tzinfo)) - origin
    if origin is None:
        raise BadInput(
            f'{name} must be a time after the first request, such as 90 or "15m", not '
            f"{text!r:.40}: this trace has no dates"
        )
    raise BadInput(
        f'{name} must be a time after the first request (90, "15m"), a time of day '
        f'("18:30") or a date and time ("2024-01-31 18:30"), not {text!r:.40}'
    )


def _parse(text: str) -> _Time | None:
    plain = text.strip()
    length = plain.lower().removesuffix("ago").strip()
    try:
        if re.fullmatch(_NUMBER, plain):
            return float(plain)
        if re.fullmatch(f"(?:{_PART}){{1,5}}", length):
            parts = re.findall(_PART, length)
            return timedelta(
                seconds=sum(float(count) * unit_seconds(unit) for count, unit in parts)
            )
        if re.match(r"\d\d?:", plain):
            return time.fromisoformat("0" * (plain[1] == ":") + plain)
        return datetime.fromisoformat(plain)
    except (ValueError, OverflowError):
        return None


def unit_seconds(unit: str) -> float:
    """The length of a unit such as `ms` or `minutes`; 0 for any other word."""
    return next((seconds for seconds, names in _UNITS.items() if re.fullmatch(names, unit)), 0)
