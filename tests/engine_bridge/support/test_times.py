import time
from datetime import datetime

import pytest

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.times import BootTime, parse_age, parse_moment, parse_offset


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


@pytest.mark.parametrize("text", ["25:00", "01/02/2024", "2026-13-01", "soon", "nan"])
def test_what_is_no_moment(text):
    with pytest.raises(BadInput, match="is not a time"):
        parse_moment(text)


@pytest.mark.parametrize(("text", "seconds"), [("1h30m", 5400), ("500ms", 0.5), ("2 min", 120)])
def test_a_trace_and_a_history_take_the_same_lengths(text, seconds):
    assert parse_offset("since", text, None).total_seconds() == seconds
    assert time.time() - parse_moment(text) == pytest.approx(seconds, abs=30)
