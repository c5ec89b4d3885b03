"""The one grammar of times, as people type them.

A time is a number, a length such as `1h30m`, a time of day, or a date and time. Lengths count
back from now in a history, and on from the first request in a trace. A range is `RUN@FROM..TO`.
"""

import re
from datetime import UTC, datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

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
_CLOCK_SLACK_S = 3600  # a time of day up to this far ahead is still today's
_NIGHT_S = 12 * 3600  # a range may pass midnight to end this long after its run

# The forms that dateutil is given. Unchecked, it would guess at "01/02/2024" and at "1,5h".
_DAY_AND_CLOCK = re.compile(
    r"(?P<day>[a-z]+day|\d{4}-\d\d-\d\d)? ?(?:at )?"
    r"(?P<clock>(?:\d\d?:\d\d[\d:.,]*(?: ?[ap]m)?|(?:1[0-2]|0?\d) ?[ap]m)(?:Z|[+-][\d:]+)?)?",
    re.IGNORECASE,
)
_ZONE = re.compile(r"(.+) (UTC|utc|[A-Z][A-Za-z]+(?:/[\w+-]+){1,2})")

_Time = float | timedelta | time | datetime


class BootTime(float):
    """Seconds on a boot's own clock, where a plain float is a Unix time."""


def parse_age(text: str) -> float:
    """Seconds, from `500ms`, `90s`, `1h30m` or `7 days`."""
    if not isinstance(length := _parse(text), timedelta):
        raise BadInput(f"{text!r} is not an age; write one with its unit, such as 12h or 30d")
    return length.total_seconds()


def parse_moment(text: str, latest: float | None = None) -> float:
    """A moment in the past as a Unix time, or as BootTime if it is a small number.

    A time of day is the last such time before `latest`, which is now by default.
    """
    now = datetime.now(UTC)
    try:
        match parsed := _parse(text):
            case float():
                return parsed if parsed >= _FIRST_UNIX_TIME else BootTime(parsed)
            case timedelta():
                return now.timestamp() - parsed.total_seconds()
            case time():
                latest = now.timestamp() if latest is None else latest
                if (same_day := _on_day_of(latest, parsed)) <= latest + _CLOCK_SLACK_S:
                    return same_day
                return _on_day_of(latest, parsed, days_later=-1)
            case datetime():
                return parsed.timestamp()
    except (ValueError, OverflowError):  # a year that the platform cannot place
        pass
    raise BadInput(
        f"{text!r} is not a time; write 15m (ago), 14:05, yesterday 14:05, 2026-01-31T14:05, "
        "or seconds on the engine's clock"
    )


class RunRange(NamedTuple):
    """`RUN[/SERVER][@FROM..TO]` as it was typed. What was left out is empty."""

    run: str
    since: str = ""
    until: str = ""
    server: str = ""

    def __str__(self) -> str:
        server = f"/{self.server}" if self.server else ""
        period = f"@{self.since}..{self.until}" if self.since or self.until else ""
        return f"{self.run}{server}{period}"

    def moments(self, latest: float) -> tuple[float | None, float | None]:
        """The range's ends, as `parse_moment` gives them, in a run that ends at `latest`."""
        start, end = (parse_moment(t, latest) if t else None for t in (self.since, self.until))
        if start is None or end is None or isinstance(start, BootTime) != isinstance(end, BootTime):
            return start, end
        if isinstance(clock := _parse(self.until), time):  # it follows on from the start
            end = _on_day_of(start, clock)
            if end <= start and (next_day := _on_day_of(start, clock, 1)) < latest + _NIGHT_S:
                end = next_day
        if start >= end:
            message = f"{self.since} is not before {self.until}"
            if isinstance(_parse(self.until), timedelta):
                message += "; a length counts back from now"
            raise BadInput(message)
        return start, end


def parse_range(text: str) -> RunRange:
    run, at, period = text.partition("@")
    since, dots, until = period.partition("..")
    if at and not (dots and run.strip()):
        raise BadInput(
            f"{text!r} is not a range; write RUN@FROM..TO, such as last@14:00..14:30 or 3@10m.."
        )
    run, slash, server = run.partition("/")
    if slash and not (run.strip() and server.strip()):
        raise BadInput(f"{text!r} is not a run's server; write RUN/SERVER, such as last/pod-1")
    return RunRange(run, since.strip(), until.strip(), server.strip())


def on_server(text: str, server: str | None) -> str:
    """The range `text`, narrowed to the server that `--server` names, if it names one."""
    if server is None:
        return text
    if (wanted := parse_range(text)).server not in ("", server):
        raise BadInput(f"{text} and --server {server} name different servers")
    if not server.strip() or "@" in server:
        raise BadInput(f"{server!r} is not a server's name; `stepdeck servers` lists them")
    return str(wanted._replace(server=server))


def _on_day_of(unix: float, clock: time, days_later: int = 0) -> float:
    """The Unix time of `clock` on the day of `unix`, or so many calendar days later: a day on
    which the clocks change does not have 24 hours."""
    day = datetime.fromtimestamp(unix, clock.tzinfo).date() + timedelta(days=days_later)
    return datetime.combine(day, clock).timestamp()


def parse_window(
    since: str | float | None, until: str | float | None, origin: datetime | None, span: timedelta
) -> tuple[timedelta | None, timedelta | None]:
    """A window's ends, as times after the first request of a trace, which came at `origin`.

    Times of day lie on that request's day, or else on the day beside it that the trace covers.
    """

    def window(days_later: int) -> tuple[timedelta | None, timedelta | None]:
        start = None if since is None else _offset("since", str(since), origin, days_later)
        if until is None:
            return start, None
        after = start or timedelta()
        days = (after.days + later for later in range(-1, 3))
        ends = [_offset("until", str(until), origin, day) for day in days]
        return start, next((end for end in ends if end > after), ends[-1])

    def is_covered(start: timedelta | None, end: timedelta | None) -> bool:
        start = start or timedelta()
        reaches = start.total_seconds() > -_NIGHT_S if end is None else end > timedelta()
        return reaches and start <= span

    windows = [window(days_later) for days_later in (0, 1, -1)]
    covered = (ends for ends in windows[: 2 if until is None else 3] if is_covered(*ends))
    return next(covered, windows[0])


def _offset(name: str, text: str, origin: datetime | None, days_later: int) -> timedelta:
    match parsed := _parse(text):
        case float():
            return timedelta(seconds=parsed)
        case timedelta():
            return parsed
        case time() | datetime() if origin:
            origin = origin if origin.tzinfo else origin.replace(tzinfo=UTC)
            zone = parsed.tzinfo or origin.tzinfo
            if isinstance(parsed, time):
                day = origin.astimezone(zone).date() + timedelta(days=days_later)
                parsed = datetime.combine(day, parsed)
            return parsed.replace(tzinfo=zone) - origin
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
    plain = " ".join(text.split())
    length = plain.lower().removesuffix("ago").strip()
    try:
        if re.fullmatch(_NUMBER, plain):
            return float(plain)
        if plain.lower() == "now":
            return timedelta()
        if re.fullmatch(f"(?:{_PART}){{1,5}}", length):
            parts = re.findall(_PART, length)
            return timedelta(
                seconds=sum(float(count) * unit_seconds(unit) for count, unit in parts)
            )
        return _on_calendar(plain)
    except (ValueError, OverflowError, KeyError, OSError):  # the last two for an unknown zone
        return None


def _on_calendar(text: str) -> time | datetime:
    """A time of day, or a day with an optional time. Raises ValueError for any other text."""
    from dateutil import parser

    zone = None
    if zoned := _ZONE.fullmatch(text):
        text, zone = zoned[1], UTC if zoned[2].upper() == "UTC" else ZoneInfo(zoned[2])
    parts = _DAY_AND_CLOCK.fullmatch(text)
    if not (parts and (parts["day"] or parts["clock"])):
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or zone)
    clock = parser.parse(parts["clock"] or "00:00").timetz()
    clock = clock.replace(tzinfo=clock.tzinfo or zone)
    if not parts["day"]:
        return clock
    today = datetime.now(clock.tzinfo)
    match parts["day"].lower():
        case "today":
            day = today
        case "yesterday":
            day = today - timedelta(days=1)
        case weekday_or_date:  # dateutil looks for a weekday from `default` onwards
            day = parser.parse(weekday_or_date, default=today - timedelta(days=6))
    return datetime.combine(day, clock)


def unit_seconds(unit: str) -> float:
    """The length of a unit such as `ms` or `minutes`; 0 for any other word."""
    return next((seconds for seconds, names in _UNITS.items() if re.fullmatch(names, unit)), 0)
