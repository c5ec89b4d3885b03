"""A trace cell's `since` and `until`."""

import re
from datetime import UTC, datetime, time, timedelta

from engine_bridge.protocol.errors import BadInput

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_OFFSET = re.compile(r"(\d{1,9}(?:\.\d*)?) ?(ms|s|min|m|h|d|)")


def offset_us(name: str, bound: str | float, origin: datetime | None) -> int:
    """Microseconds from a trace's first request, which came at `origin`, to `bound`."""
    text = str(bound).strip()
    if offset := _OFFSET.fullmatch(text.lower()):
        return round(float(offset[1]) * _SECONDS[offset[2]] * 1e6)
    if origin is None:
        raise BadInput(
            f'{name} must be a time after the first request, such as 90 or "15m", not '
            f"{text!r:.40}: this trace has no dates"
        )
    origin = origin if origin.tzinfo else origin.replace(tzinfo=UTC)
    try:
        if re.match(r"\d\d?:", text):
            clock = time.fromisoformat("0" * (text[1] == ":") + text)
            moment = datetime.combine(origin.date(), clock)
        else:
            moment = datetime.fromisoformat(text)
    except ValueError:
        raise BadInput(
            f'{name} must be a time after the first request (90, "15m"), a time of day '
            f'("18:30") or a date and time ("2024-01-31 18:30"), not {text!r:.40}'
        ) from None
    moment = moment if moment.tzinfo else moment.replace(tzinfo=origin.tzinfo)
    return (moment - origin) // timedelta(microseconds=1)
