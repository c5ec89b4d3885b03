"""Alerts in words: one as it begins or ends, and a list of past ones."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from engine_bridge.protocol.policy import spell_assignments
from engine_bridge.support.display import date_and_time, milliseconds, time_of_day
from recipes.reports.document import Block, Bullets, Phrase
from recipes.stored import StoredRun
from storage.db.records import Alert

_ENDINGS = {
    "recovery": "",
    "restart": ", when the server restarted",
    "stop": ", and still held when watching ended",
}


def alert_words(alert: Alert) -> str:
    where = _where(alert)
    if alert.ended_unix is None:
        return f"{time_of_day(alert.unix_time)} ALERT {alert.title}{where}: {_why(alert)}"
    return f"{time_of_day(alert.ended_unix)} ENDED {alert.title}{where}: it {how_long(alert)}"


def alert_json(alert: Alert) -> dict[str, Any]:
    """The alert as JSON values, with `started` and `ended` formatted as in the `alerts` view."""
    times = {"started": alert.unix_time, "ended": alert.ended_unix}
    return msgspec.structs.asdict(alert) | {
        name: None if unix is None else _as_in_views(unix) for name, unix in times.items()
    }


def alert_list(run: StoredRun, alerts: Sequence[Alert], most: int, more: str) -> Iterator[Block]:
    """A list of the latest `most` alerts. `more` tells the reader where to find the rest."""
    if len(alerts) > most:
        yield Phrase(f"{len(alerts) - most:,} earlier ones are left out; {more}", "dim")
    if items := [
        Phrase(
            f"{date_and_time(alert.unix_time)} {alert.title}"
            f"{_where(alert) if run.is_fleet else ''}: {how_long(alert)}. {_why(alert)}",
            "bad" if alert.severity == "failure" else "plain",
        )
        for alert in alerts[-most:]
    ]:
        yield Bullets(items)


def how_long(alert: Alert) -> str:
    if alert.ended_at is None:
        return "has not ended"
    length = milliseconds(1000 * (alert.ended_at - alert.started_at))
    return f"lasted {length}{_ENDINGS[alert.ended_by or 'recovery']}"


def _where(alert: Alert) -> str:
    return f" on {alert.server}" if alert.server else ""


def _why(alert: Alert) -> str:
    remedy = f" Try {spell_assignments(alert.remedy)}." if alert.remedy else ""
    return f"{alert.evidence[:1].upper()}{alert.evidence[1:]}. Cause: {alert.cause}.{remedy}"


def _as_in_views(unix: float) -> str:
    return f"{datetime.fromtimestamp(round(unix, 3), UTC):%FT%T.%f}"[:-3] + "Z"
