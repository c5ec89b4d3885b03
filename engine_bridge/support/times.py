"""Times and ages as people type them."""

import re
import time
from datetime import datetime, timedelta
from datetime import time as clock_time

from engine_bridge.protocol.errors import BadInput

_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_AGE_PART = r"(\d{1,9}(?:\.\d+)?) ?(s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?|w|weeks?) ?"
_FIRST_UNIX_TIME = 1e9  # in 2001; no engine runs for that many seconds


class BootTime(float):
    """Seconds on a boot's own clock, where a plain float is a Unix time."""


def parse_age(text: str) -> float:
    """Seconds, from `90s`, `15m`, `1h30m` or `7 days`."""
    plain = text.strip().lower().removesuffix("ago").strip()
    if not re.fullmatch(f"(?:{_AGE_PART}){{1,5}}", plain):
        raise BadInput(f"{text!r} is not an age; write one with its unit, such as 12h or 30d")
    return sum(float(count) * _UNIT_S[unit[0]] for count, unit in re.findall(_AGE_PART, plain))


def parse_moment(text: str) -> float:
    """From an age, a time of day, a date, a Unix time, or seconds on the engine's clock."""
    plain = text.strip()
    if re.fullmatch(r"\d{1,12}(\.\d+)?", plain):
        return float(plain) if float(plain) >= _FIRST_UNIX_TIME else BootTime(plain)
    try:
        if ":" in plain[:3]:
            clock = clock_time.fromisoformat(plain if plain[2:3] == ":" else f"0{plain}")
            today = datetime.combine(datetime.now(clock.tzinfo), clock)
            return (today - timedelta(days=today.timestamp() > time.time() + 3600)).timestamp()
        if plain[4:5] == "-":
            return datetime.fromisoformat(plain).timestamp()
        return time.time() - parse_age(plain)
    except (ValueError, OverflowError, BadInput):
        raise BadInput(
            f"{text!r} is not a time; write 15m (ago), 14:05, 2026-01-31T14:05, "
            "or seconds on the engine's clock"
        ) from None
