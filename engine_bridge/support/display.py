"""Figures and users' text as a person should see them. What was not measured is `-`."""

import re
import time
from collections.abc import Sequence

NO_USER = "(no user)"  # stands for the `user` of requests that named none

# Control characters, and the marks that reorder or break a line.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(value: object, *, keep_lines: bool = False) -> str:
    """`value` with each character that a terminal would obey spelt out, as in `\\x1b`."""
    parts = str(value).split("\n") if keep_lines else [str(value)]
    return "\n".join(_UNSAFE.sub(lambda match: ascii(match[0])[1:-1], part) for part in parts)


def listing(parts: Sequence[str], last: str = " and ") -> str:
    """Such as `a, b and c`."""
    return last.join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def number(value: float | None) -> str:
    """About three digits: 0.42, 41.2, 1.84k, 12.0M."""
    if value is None:
        return "-"
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= unit * 0.9995:
            return _digits(value / unit) + suffix
    return str(value) if isinstance(value, int) else _digits(value)


def milliseconds(value: float | None) -> str:
    """A time given in milliseconds: 41.2 ms, 1.84 s, 3m 20s, 2h 05m."""
    if value is None:
        return "-"
    if value < 0:
        return "-" + milliseconds(-value)
    if value < 999.5:
        return f"{_digits(value)} ms"
    if value < 99_950:
        return f"{_digits(value / 1000)} s"
    minutes, seconds = divmod(round(value / 1000), 60)
    return f"{minutes}m {seconds:02}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02}m"


def rough_time(seconds: float) -> str:
    """A rough length of time: 0.25 s, 18 s, 6 min, 3 h."""
    for unit, name in ((86_400, "d"), (3600, "h"), (60, "min")):
        if seconds >= unit * 2:
            return f"{seconds / unit:.0f} {name}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def byte_size(value: float | None) -> str:
    if value is None:
        return "-"
    for power, suffix in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if abs(value) >= 2**power:
            return f"{_digits(value / 2**power)} {suffix}"
    return f"{value:.0f} B"


def percent(fraction: float | None, *, signed: bool = False) -> str:
    return "-" if fraction is None else f"{fraction:{'+' if signed else ''}.1%}"


def whole_percent(fraction: float | None) -> str:
    """Two digits: 0.9%, 24%."""
    if fraction is None:
        return "-"
    return f"{fraction:.1%}" if 0 < fraction < 0.0995 else f"{fraction:.0%}"


def time_of_day(unix: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(unix))


def date_and_time(unix: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix))


def elapsed(seconds: float) -> str:
    minutes, second = divmod(int(max(seconds, 0)), 60)
    if minutes < 60:
        return f"{minutes}:{second:02}"
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}"


def _digits(value: float) -> str:
    size = abs(value)
    return f"{value:.{0 if size >= 99.95 or size == 0 else 1 if size >= 9.995 else 2}f}"
