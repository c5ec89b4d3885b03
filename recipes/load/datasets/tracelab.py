"""TraceLab's JSON rows, which tell their times as a list of events."""

from datetime import datetime, timedelta
from typing import Any

from recipes.load.datasets.layouts import TRACELAB_ROUNDS

_INPUTS = ("user_message", "tool_result")
_OUTPUTS = ("text", "reasoning", "tool_call")


def with_times(row: dict[str, Any]) -> dict[str, Any]:
    """The row with when it was sent, which is at its last input, and how long its reply took."""
    try:
        events = [
            (event.get("event_type"), datetime.fromisoformat(event["timestamp"]))
            for event in row.get(TRACELAB_ROUNDS.time) or ()
            if event.get("timestamp")
        ]
        if not events:
            return row | {TRACELAB_ROUNDS.time: None}
        first = min(at for _, at in events)
        sent = max((at for kind, at in events if kind in _INPUTS), default=first)
        replied = max([sent, *(at for kind, at in events if kind in _OUTPUTS)])
    except (AttributeError, TypeError, ValueError):
        raise ValueError("timing_events must be a list of objects with ISO timestamps") from None
    reply_ms = (replied - sent) / timedelta(milliseconds=1)
    return row | {TRACELAB_ROUNDS.time: sent.isoformat(), str(TRACELAB_ROUNDS.reply): reply_ms}
