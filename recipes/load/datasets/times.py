"""A column of arrival times: numbers, or dates in the usual spellings.

`1,234` and `01/02/2024` each have two readings. A column keeps both until one of its other values
rules one out; if none does and the two give different offsets, the file is refused.
"""

import re
import unicodedata
from array import array
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from engine_bridge.support.times import unit_seconds

# A value's two readings, in microseconds: with a decimal point and the month first, and with a
# decimal comma and the day first. None where that reading is impossible.
Readings = tuple[int | None, int | None]

_LATEST_US = 2**61
_FINE_UNITS = {"us|[µμ]s|microseconds?": 1.0, "ns|nanoseconds?": 1e-3}
_UNIX_SECONDS = 1e9, 4e9  # from 2001 to 2096
_MICROSECOND = timedelta(microseconds=1)
_EPOCH = datetime(1970, 1, 1)
_EPOCH_UTC = _EPOCH.replace(tzinfo=UTC)
_NUMBER = r"[+-]?(?:[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}})+|\d*)(?:{mark}\d*)?(?:[eE][+-]?\d+)?"
_POINT_NUMBER = re.compile(_NUMBER.format(group=",", mark=r"\."))
_COMMA_NUMBER = re.compile(_NUMBER.format(group=".", mark=","))
_MOMENT = re.compile(
    r"(?P<day>.{6,40}?),?(?:T| +| at )(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?)"
    r" ?(?P<half>[AP]M)? ?(?P<zone>Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?",
    re.IGNORECASE,
)
# A day and a month in figures, in either order, and then the year.
_NUMERIC_DAY = re.compile(r"(?<!\d)(?P<lead>\d\d?)(?P<mark>\W+)\d\d?\W+\d")
# dateutil takes what a date leaves out from a default. A whole date is the same under these two.
_DEFAULT_DAYS = datetime(2000, 1, 1), datetime(2004, 3, 3)
_DATE, _ZONED_DATE, _COUNT = "a date with no time zone", "a date with a time zone", "a number"


class AmbiguousTime(ValueError):
    def __init__(self, index: int, cause: str) -> None:
        super().__init__(cause)
        self.index = index


def unit_us(unit: str) -> float:
    """The microseconds in a unit such as `ms`; 0 for any other word."""
    fine = (size for names, size in _FINE_UNITS.items() if re.fullmatch(names, unit))
    return next(fine, unit_seconds(unit) * 1e6)


class TimeColumn:
    """Collects a column's times, row by row.

    `unit` is the unit of a bare number: None means seconds, and "dates" allows no numbers. Unless
    the user `stated` it, a first number of the size of a Unix time sets the unit.
    """

    def __init__(self, name: str, unit: str | None, separator: str, *, stated: bool) -> None:
        self.unit_us = unit_us(unit or "s")
        self.unit_by_size = False
        self.has_decimals = False
        self._name = name
        self._may_infer_unit = not stated
        self._decimal_point = separator == ","
        self._kind: str | None = None
        self._values = array("q")
        self._other_indexes = array("q")
        self._other_values = array("q")
        self._first_ambiguous = ""
        self._possible = [True, True]

    def add(self, value: object) -> None:
        """Take the next row's time, or raise ValueError with the cause."""
        kind, (first, second) = self._read("" if value is None else str(value))
        if kind is not self._kind:
            if self._kind:
                raise ValueError(f"{self._name} {value!r:.40} is {kind}, after {self._kind}")
            self._kind = kind
        if first is None or second is None:
            self._possible[first is not None] = False
            if not any(self._possible):
                raise ValueError(
                    f"{self._name} {value!r:.40} does not agree with earlier rows on the decimal "
                    f"mark or on the order of day and month"
                )
        elif first != second and self._possible[1]:
            self._first_ambiguous = self._first_ambiguous or str(value)
            self._other_indexes.append(len(self._values))
            self._other_values.append(second)
        self._values.append((second or 0) if first is None else first)

    def repeat(self) -> None:
        """Give the next row the last one's time."""
        self._values.append(self._values[-1])

    @property
    def origin(self) -> datetime | None:
        """The date that the microseconds count from, if the column has dates."""
        return {_DATE: _EPOCH, _ZONED_DATE: _EPOCH_UTC}.get(self._kind or "")

    def microseconds(self) -> NDArray[np.int64]:
        values = np.frombuffer(self._values, dtype=np.int64)
        if not (self._possible[1] and self._other_indexes):
            return values
        others = values.copy()
        others[self._other_indexes] = self._other_values
        if self._possible[0] and np.ptp(others - values):
            doubt, fix = ("day and month", "write dates as 2024-01-31")
            if self._kind is _COUNT:
                doubt, fix = ("decimals and thousands", "write 1234.5, with commas between cells")
            cause = (
                f"{self._name} {self._first_ambiguous!r} is ambiguous: no row tells {doubt} apart"
            )
            raise AmbiguousTime(self._other_indexes[0], f"{cause}; {fix}")
        return others

    def _read(self, text: str) -> tuple[str, Readings]:
        if text[4:5] == "-" == text[7:8]:
            try:
                kind, microseconds = _since_epoch(datetime.fromisoformat(text))
            except ValueError:
                pass
            else:
                return kind, (microseconds, microseconds)
        text = unicodedata.normalize("NFKC", text).strip()
        if not text:
            raise ValueError(f"{self._name} has no value")
        kind, readings = _moment(text) if ":" in text else (_COUNT, self._number(text))
        if readings == (None, None):
            raise ValueError(
                f"{self._name} must be {'a number or ' if self.unit_us else ''}a date and time "
                f"such as 2024-01-31 18:15:46.68, not {text!r:.40}"
            )
        return kind, readings

    def _number(self, text: str) -> Readings:
        if not self.unit_us or len(text) > 40:
            return None, None
        first = second = None
        if _POINT_NUMBER.fullmatch(text):
            first = self._scaled(re.sub("[, '’]", "", text))
            if self._decimal_point and "." in text:
                return first, None
        if _COMMA_NUMBER.fullmatch(text):
            second = self._scaled(re.sub("[. '’]", "", text).replace(",", "."))
        return first, second

    def _scaled(self, text: str) -> int | None:
        try:
            number = float(text)
        except ValueError:
            return None
        if self._may_infer_unit:
            self._may_infer_unit = False
            for size in (1e6, 1e3, 1.0, 1e-3):
                if _UNIX_SECONDS[0] < number * size / 1e6 < _UNIX_SECONDS[1]:
                    self.unit_us, self.unit_by_size = size, True
        self.has_decimals |= "." in text
        return round(us) if abs(us := number * self.unit_us) < _LATEST_US else None


def _since_epoch(moment: datetime) -> tuple[str, int]:
    # Dates with no zone are taken as they stand, whatever this machine's daylight saving does.
    if moment.tzinfo is None:
        return _DATE, (moment - _EPOCH) // _MICROSECOND
    if not 1 < moment.year < 9999:
        raise ValueError(f"the year {moment.year} is out of range")
    return _ZONED_DATE, (moment - _EPOCH_UTC) // _MICROSECOND


def _moment(text: str) -> tuple[str, Readings]:
    if not (parts := _MOMENT.fullmatch(text)):
        return _DATE, (None, None)
    hour = int(parts["hour"])
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"].upper() == "PM")
    zone = "Z" if (parts["zone"] or "").isalpha() else parts["zone"] or ""
    try:
        clock = time.fromisoformat(f"{hour:02}{parts['rest']}{zone}")
    except ValueError:
        return _DATE, (None, None)
    first, second = (
        None if day is None else _since_epoch(datetime.combine(day, clock))[1]
        for day in _day_readings(parts["day"])
    )
    return _ZONED_DATE if zone else _DATE, (first, second)


@lru_cache(maxsize=4096)  # dateutil is slow, and a trace has few different days
def _day_readings(text: str) -> tuple[date | None, date | None]:
    """A date as read with the month first, and with the day first. None rules a reading out."""
    month_first = _whole_date(text, day_first=False)
    if not (numeric := _NUMERIC_DAY.search(text)):
        return month_first, month_first
    day_first, lead = _whole_date(text, day_first=True), int(numeric["lead"])
    # Where the order asked for is impossible, dateutil takes another without saying so.
    if month_first and month_first.month != lead:
        month_first = None
    if day_first and day_first.day != lead:
        day_first = None
    if numeric["mark"].startswith("."):  # those who write 14.03.2024 all put the day first
        return day_first, day_first
    return month_first, day_first


def _whole_date(text: str, *, day_first: bool) -> date | None:
    """None unless the text has a year, a month and a day, set apart, and nothing else."""
    from dateutil import parser

    try:
        one, other = (
            parser.parse(text, default=default, dayfirst=day_first, ignoretz=True)
            for default in _DEFAULT_DAYS
        )
    except (ValueError, ArithmeticError):
        return None
    is_whole = one == other and one.time() == time.min and not re.search(r"\d{5}", text)
    return one.date() if is_whole else None
