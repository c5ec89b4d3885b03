import time
from datetime import date, datetime, timedelta

import pytest

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.times import BootTime, parse_age, parse_moment, parse_range, parse_window
from tests.time_zone import in_zone


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("500ms", 0.5),
        ("90s", 90),
        ("1h30m", 5400),
        (" 7 Days ", 604_800),
        ("1.5h ago", 5400),
        ("2 min", 120),
    ],
)
def test_ages(text, seconds):
    assert parse_age(text) == seconds


@pytest.mark.parametrize("text", ["30", "", "-1d", "3 months", "1,5h"])
def test_an_age_needs_a_unit_that_cannot_be_misread(text):
    with pytest.raises(BadInput, match="with its unit"):
        parse_age(text)


def test_moments():
    assert parse_moment("2026-01-31T14:05Z") == parse_moment("1769868300") == 1769868300
    assert parse_moment("2026-01-31 14:05") == datetime(2026, 1, 31, 14, 5).timestamp()
    assert parse_moment("15m") == pytest.approx(time.time() - 900, abs=60, rel=0)
    assert f"{datetime.fromtimestamp(parse_moment('9:05')):%H:%M}" == "09:05"
    assert -3600 <= time.time() - parse_moment("23:59") < 90_000
    assert isinstance(parse_moment("12.5"), BootTime)


@pytest.mark.parametrize(
    "text",
    [
        *("25:00", "01/02/2024", "2026-13-01", "soon", "nan", "13pm", "9:00 Mars/Base"),
        *("", "1,5h", "march", "someday", "9:00 EST", "monday 5"),  # dateutil would guess at most
    ],
)
def test_what_is_no_moment(text):
    with pytest.raises(BadInput, match="is not a time"):
        parse_moment(text)


@pytest.mark.parametrize(("text", "seconds"), [("1h30m", 5400), ("500ms", 0.5), ("2 min", 120)])
def test_a_trace_and_a_history_take_the_same_lengths(text, seconds):
    assert parse_window(text, None, None, timedelta())[0].total_seconds() == seconds
    assert time.time() - parse_moment(text) == pytest.approx(seconds, abs=30)


def test_days_and_zones_as_people_say_them():
    with in_zone("America/New_York"):
        yesterday = date.today() - timedelta(days=1)
        for text in ("yesterday 14:03", "Yesterday at 2:03 pm", f"{yesterday:%A} 14:03"):
            assert parse_moment(text) == parse_moment(f"{yesterday} 14:03")
        for back in range(7):
            day = date.today() - timedelta(days=back)
            assert parse_moment(f"{day:%A} 9am") == parse_moment(f"{day}T09:00")
        assert parse_moment("yesterday") == parse_moment(f"{yesterday} 12am")
        assert parse_moment("2026-07-01 14:00 Europe/Berlin") == parse_moment("2026-07-01 08:00")
        assert parse_moment("2026-01-01 12:00 UTC") == parse_moment("2026-01-01 7am")


@pytest.mark.parametrize(
    ("period", "since", "hours"),
    [
        ("7:00..7:30", "2025-10-26T07:00+01:00", 0.5),
        ("7:00..11:00", "2025-10-26T07:00+01:00", 4),
        ("23:00..4:00", "2025-10-25T23:00+02:00", 6),  # the clocks went back in that night
        ("2025-10-20 14:00..14:30", "2025-10-20T14:00+02:00", 0.5),
    ],
)
def test_a_ranges_times_of_day_are_those_of_its_run(period, since, hours):
    with in_zone("Europe/Berlin"):
        start, end = parse_range(f"3@{period}").moments(parse_moment("2025-10-26 08:00"))
    assert (start, end - start) == (parse_moment(since), hours * 3600)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("3@7:00", "not a range"), ("3@7:30..7:00", "not before"), ("3@1m..2m", "back from now")],
)
def test_what_is_no_range(text, cause):
    with pytest.raises(BadInput, match=cause):
        parse_range(text).moments(parse_moment("2025-10-26 08:00"))
