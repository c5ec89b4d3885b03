import pytest

from engine_bridge.support.display import byte_size, milliseconds, number, percent, printable


@pytest.mark.parametrize(
    ("show", "value", "shown"),
    [
        (number, 1840, "1.84k"),
        (number, 999.7, "1.00k"),
        (number, 12, "12"),
        (milliseconds, 41.23, "41.2 ms"),
        (milliseconds, 999.7, "1.00 s"),
        (milliseconds, 200_000, "3m 20s"),
        (milliseconds, 7_500_000, "2h 05m"),
        (byte_size, 3 * 2**29, "1.50 GiB"),
        (percent, 0.0512, "5.1%"),
        *((show, None, "-") for show in (number, milliseconds, byte_size, percent)),
        (printable, "a\x1b[2J\x9bb\n\u202e[red]é", r"a\x1b[2J\x9bb\n\u202e[red]é"),
    ],
)
def test_shown(show, value, shown):
    assert show(value) == shown
